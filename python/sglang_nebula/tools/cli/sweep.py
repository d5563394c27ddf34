"""`sweep`: measure real servers over a range of loads."""

import argparse
import contextlib
import re
import shlex
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple, TypeVar

import msgspec
from tqdm import tqdm

from sglang_nebula.tools.cli.options import Output, count, positive, table, tell
from sglang_nebula.tools.dataset.files import read_dataset
from sglang_nebula.tools.sweep import report
from sglang_nebula.tools.sweep.errors import SweepError
from sglang_nebula.tools.sweep.points import DEFAULT_NEW_TOKENS, Level, Point, Traffic, default_requests
from sglang_nebula.tools.sweep.servers import base_url, launched

_Item = TypeVar("_Item")
_RESULTS = "results.json"


class _Server(NamedTuple):
    name: str
    url: str | None
    words: list[str]  # with which to launch it otherwise


def server(text: str) -> _Server:
    match = re.fullmatch(r"(\w[\w.+-]*)=\s*(\S.*)", text, re.DOTALL)
    if match is None:
        raise argparse.ArgumentTypeError(f"expected NAME=URL or NAME=FLAGS, not {text!r}")
    name, rest = match.groups()
    if rest.startswith(("http://", "https://")):
        return _Server(name, base_url(rest), [])
    if "--" not in rest:
        raise argparse.ArgumentTypeError(f"{rest!r} is neither a URL that starts with http:// nor flags")
    return _Server(name, None, shlex.split(rest))


def _list_of(kind: Callable[[str], _Item]) -> Callable[[str], list[_Item]]:
    def values(text: str) -> list[_Item]:
        return [kind(each.strip()) for each in text.split(",")]

    return values


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--server",
        type=server,
        action="append",
        required=True,
        metavar="NAME=URL|FLAGS",
        help="a running server, or the flags of one to launch; repeat it to compare",
    )
    loads = parser.add_mutually_exclusive_group(required=True)
    loads.add_argument("--clients", type=_list_of(count), help="as in 1,8,32")
    loads.add_argument("--rates", type=_list_of(positive), help="requests a second, as in 0.5,1,2")
    parser.add_argument("--output", type=Path, required=True, metavar="FOLDER", help="for the results and the logs")
    parser.add_argument("--requests", type=_list_of(count), help="for all loads or for each; default: 16 or more")
    prompts = parser.add_mutually_exclusive_group()
    prompts.add_argument(
        "--dataset", type=Path, metavar="FILE", help="of conversations or prompts, or a trace; default: random tokens"
    )
    prompts.add_argument("--prompt-tokens", type=count, default=Traffic.prompt_tokens, help="default: %(default)s")
    parser.add_argument("--new-tokens", type=count, help=f"default: as in the file's replies, or {DEFAULT_NEW_TOKENS}")
    parser.add_argument("--no-chat-template", action="store_true", help="send a file's prompts as they are")
    parser.add_argument("--no-flush", action="store_true", help="leave a server's prefix cache alone")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--bench-args", type=shlex.split, default=[], metavar="FLAGS", help="for SGLang's benchmark")


def run(args: argparse.Namespace) -> Output:
    """Measure servers over request rates or client counts, with SGLang's serving benchmark."""
    levels = _levels(args)
    traffic = _traffic(args, most_requests=max(level.requests for level in levels))
    if len({each.name for each in args.server}) < len(args.server):
        raise SweepError("each --server needs a name of its own")
    if (args.output / _RESULTS).exists():
        raise SweepError(f"{args.output} already holds a sweep; name another --output")
    args.output.mkdir(parents=True, exist_ok=True)

    points: list[Point] = []
    failures: list[str] = []
    result = {"method": "measured", "points": points, "failures": failures}
    with tqdm(total=len(args.server) * len(levels), unit="point") as bar:
        for number, (name, url, words) in enumerate(args.server, 1):
            bar.set_description(f"Starting {name}")
            try:
                with contextlib.nullcontext(url) if url else launched(words, args.output / f"{name}.log") as address:
                    for index, level in enumerate(levels, 1):
                        bar.set_description(f"Measuring {name} at {level}")
                        # A cache that is not flushed should not have seen the prompts.
                        fresh = replace(traffic, seed=args.seed + index * args.no_flush)
                        points.append(fresh.measure(name, address, level, args.output / f"{name}-{index}.bench.log"))
                        _save(result, points, args.output)
                        bar.update()
            except SweepError as error:
                failures.append(f"{name}: {error}")
                bar.update(number * len(levels) - bar.n)
    if points:
        _save(result, points, args.output)
    if failures:
        kept = f"\nThe {len(points)} points that were measured are in {args.output}." if points else ""
        raise SweepError("\n".join(failures) + kept)
    return result, f"{table(report.rows(points))}\n\nMeasured. The table, JSON and a plot are in {args.output}."


def _levels(args: argparse.Namespace) -> list[Level]:
    loads = [(each, None) for each in args.clients or ()] + [(None, each) for each in args.rates or ()]
    requests = args.requests or [default_requests(*load) for load in loads]
    if len(requests) not in (1, len(loads)):
        raise SweepError(f"--requests needs one number, or one for each of the {len(loads)} loads")
    levels = [Level(requests[index % len(requests)], *load) for index, load in enumerate(loads)]
    if short := [level for level in levels if level.requests < (level.clients or 0)]:
        raise SweepError(f"{short[0].requests} requests cannot keep {short[0].clients} clients busy")
    return levels


def _traffic(args: argparse.Namespace, most_requests: int) -> Traffic:
    dataset = read_dataset(args.dataset).without_repeats() if args.dataset else None
    tell(dataset.notes if dataset else ())
    if dataset and len(dataset.records) < most_requests:
        # A repeated prompt would hit the prefix cache, and flatter the server.
        raise SweepError(
            f"{args.dataset} has {len(dataset.records)} prompts, too few for {most_requests}; lower --requests"
        )
    return Traffic(
        records=dataset.records if dataset else None,
        prompt_tokens=args.prompt_tokens,
        new_tokens=args.new_tokens,
        chat_template=not args.no_chat_template,
        flush_cache=not args.no_flush,
        seed=args.seed,
        more_flags=args.bench_args,
    )


def _save(result: object, points: list[Point], folder: Path) -> None:
    """After every point, so that an interruption loses none."""
    partial = folder / f".{_RESULTS}.partial"
    partial.write_bytes(msgspec.json.format(msgspec.json.encode(result)) + b"\n")
    partial.replace(folder / _RESULTS)
    (folder / "table.txt").write_text(table(report.rows(points)) + "\n", encoding="utf-8")
    report.plot(points, folder / "latency.png")
