"""Options and argument types that the subcommands share."""

import argparse
import math
import os
import sys
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

Output = tuple[object, str]  # for --json, and for people
_PLOT_SUFFIXES = (".png", ".svg", ".pdf")


def count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a whole number above 0, not {text!r}")
    return int(text)


def up_to(most: int) -> Callable[[str], int]:
    def bounded(text: str) -> int:
        if len(text) > 20 or count(text) > most:
            raise argparse.ArgumentTypeError(f"expected {most:,} at most, not {text[:20]}")
        return count(text)

    return bounded


def whole(text: str) -> int:
    return 0 if text == "0" else count(text)


def _number(is_valid: Callable[[float], bool], expected: str) -> Callable[[str], float]:
    def number(text: str) -> float:
        if not is_valid(float(text)):
            raise argparse.ArgumentTypeError(f"expected {expected}, not {text!r}")
        return float(text)

    return number


positive = _number(lambda value: 0 < value < math.inf, "a number above 0")


def within(least: float, most: float) -> Callable[[str], float]:
    return _number(lambda value: least <= value <= most, f"a number from {least:,g} to {most:,.0f}")


share = within(0, 1)
MOST_DEVICES = 1024
workers, depth = up_to(MOST_DEVICES), up_to(32)


class Stated(argparse.Action):
    """For an option whose default gives way to what a dataset or a profile says."""

    def __call__(self, parser: Any, namespace: argparse.Namespace, values: Any, option_string: Any = None) -> None:
        setattr(namespace, self.dest, values)
        namespace.stated = {*getattr(namespace, "stated", ()), self.dest}


def stated(args: argparse.Namespace, name: str) -> Any:
    """None unless the user gave it."""
    return getattr(args, name) if name in getattr(args, "stated", ()) else None


def tell(notes: Iterable[str]) -> None:
    for note in notes:
        print(f"sglang-nebula: note: {note}", file=sys.stderr)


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


def table(rows: Sequence[Sequence[str]]) -> str:
    """The first column is aligned left, and the others right."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ("  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]) for row in rows)
    return "\n".join(line.rstrip() for line in lines)
