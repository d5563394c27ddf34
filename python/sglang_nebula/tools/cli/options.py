"""Options and argument types that the subcommands share."""

import argparse
import math
import os
import shlex
from collections.abc import Callable, Sequence
from pathlib import Path

from sglang_nebula.profiles.format import built_in_names
from sglang_nebula.tools.sim.scenario import Workload

Output = tuple[object, str]  # for --json, and for people
_PLOT_SUFFIXES = (".png", ".svg", ".pdf")


def count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a whole number above 0, not {text!r}")
    return int(text)


def whole(text: str) -> int:
    return 0 if text == "0" else count(text)


def _number(is_valid: Callable[[float], bool], expected: str) -> Callable[[str], float]:
    def number(text: str) -> float:
        if not is_valid(float(text)):
            raise argparse.ArgumentTypeError(f"expected {expected}, not {text!r}")
        return float(text)

    return number


positive = _number(lambda value: 0 < value < math.inf, "a number above 0")
load = _number(lambda value: 0 <= value < math.inf, "a number from 0 up")
share = _number(lambda value: 0 <= value <= 1, "a number from 0 to 1")


def output_file(text: str) -> Path:
    """Checked before the work, so that none is lost."""
    path = Path(text)
    if path.is_dir() or not path.parent.is_dir():
        raise argparse.ArgumentTypeError(f"{text} is not a file in a folder that exists")
    if not os.access(path.parent, os.W_OK):
        raise argparse.ArgumentTypeError(f"{text} is in a folder that cannot be written")
    return path


def plot_file(text: str) -> Path:
    if Path(text).suffix.lower() not in _PLOT_SUFFIXES:
        raise argparse.ArgumentTypeError(f"{text} must end in one of {', '.join(_PLOT_SUFFIXES)}")
    return output_file(text)


def counts(text: str) -> tuple[int, ...]:
    return tuple(count(each) for each in text.split(","))


def add_workload(parser: argparse.ArgumentParser, *, may_swing: bool = False) -> None:
    names, defaults = built_in_names(), Workload()
    parser.add_argument("--profile", default=names[0], metavar="NAME|FILE", help=f"built in: {', '.join(names)}")
    parser.add_argument("--requests", type=count, default=defaults.requests, help="default: %(default)s")
    parser.add_argument("--prompt-tokens", type=count, default=defaults.prompt_tokens, help="default: %(default)s")
    parser.add_argument("--new-tokens", type=count, default=defaults.new_tokens, help="default: %(default)s")
    parser.add_argument(
        "--acceptance", type=share, default=defaults.acceptance, help="of each token; default: %(default)s"
    )
    arrivals = parser.add_mutually_exclusive_group()
    arrivals.add_argument("--rate", type=positive, help="Poisson arrivals a second; default: one burst")
    arrivals.add_argument("--clients", type=count, help="each sends a request when its last one ends")
    if may_swing:
        arrivals.add_argument("--phases", type=counts, default=(), help="numbers of clients in turn, as in 8,512,8")
        parser.add_argument(
            "--phase-seconds", type=positive, default=defaults.phase_seconds, help="default: %(default)s"
        )
    parser.add_argument(
        "--draft-load", type=load, default=0.0, help="the draft model's own traffic, in drafters that it would fill"
    )
    parser.add_argument("--seed", type=int, default=defaults.seed)


def workload_from(args: argparse.Namespace) -> Workload:
    return Workload(**{name: value for name, value in vars(args).items() if name in Workload.__dataclass_fields__})


def server_command(flags: dict[str, object]) -> str:
    words = [word for name, value in flags.items() for word in (f"--{name}", str(value))]
    return shlex.join(["python", "-m", "sglang.launch_server", *words])


def table(rows: Sequence[Sequence[str]]) -> str:
    """The first column is aligned left, and the others right."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ("  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]) for row in rows)
    return "\n".join(line.rstrip() for line in lines)
