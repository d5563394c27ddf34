"""Measure what the host costs, on real CPU servers. It runs one server at a time, and needs an idle machine.

    python benchmark/host.py [ROW ...] [--before PYTHONPATH]

    throughput  Tokens a CPU second of all processes, with a useless draft and default flags, against plain SGLang.
                128 requests of 128 new tokens, not streamed. It is also measured with a separate drafter.
    round       The CPU time of one request's speculative round, without the HTTP server and without the time in
                `ModelRunner.forward`. 128 requests of 512 new tokens on 1D+1T, in batches of 64, at acceptance 0.7.
    router      The router's and the relay's part of that.
    growth      Time and peak memory for 32 prompts of 200 tokens, then for 10x as many, then for 10x as long.
    kv          KV restored on 2D+2T, against --nebula-kv-restore full. 32 prompts of 1,000 tokens, and 32 new tokens.
    failover    The longest pause in eight streams when the busiest target, or drafter, of 2D+2T is killed.
    start       The README's 2D+2T SmolLM2 server: the time until it is healthy, and its memory after one request.

All rows but `start` use a one-layer model with 256 tokens and one thread a process, give medians, and check every
answer. Rows that can share a server do. To compare with another version, install that with
`uv pip install --no-deps --target FOLDER SOURCE`, and pass `--before FOLDER`.
"""

import argparse
import contextlib
import json
import os
import shlex
import shutil
import statistics
import sys
import tempfile
from functools import partial
from pathlib import Path
from typing import NamedTuple

import host_loads as loads
import pass_timer
from black_box import BenchmarkError, serve
from checkpoints import ONE_LAYER, build_model
from published import smol
from tables import print_header, print_row

from sglang_nebula.tools.sweep.errors import SweepError

ROWS = ("throughput", "round", "router", "growth", "kv", "failover", "start")
ACCEPTANCE = 0.7
# Room for every load at once, so that no request is parked or retracted.
POOL_TOKENS = 131072
TWO_BY_TWO = ("--nebula-draft-workers", 2, "--nebula-target-workers", 2)
ONE_BY_ONE = ("--nebula-draft-workers", 1)
FIXED_DEPTH = ("--nebula-depth", "fixed")


class Contender(NamedTuple):
    name: str
    path: str | None = None  # where its sglang_nebula is installed, if not in this environment
    flags: tuple[str, ...] = ()


class Benchmark:
    def __init__(self, folder, rows, repeats, requests):
        self.folder, self.rows, self.repeats, self.requests = folder, rows, repeats, requests
        self.figures = {}  # by label, then by the contender's name
        self.labels = []  # in the order of the table
        self.target = build_model(folder / "target", ONE_LAYER)
        self.draft = build_model(folder / "draft", ONE_LAYER, ACCEPTANCE)
        self.useless_draft = build_model(folder / "useless-draft", ONE_LAYER, 0.0)
        # A copy, because this folder's other modules could hide some that the server imports.
        (folder / "hooks").mkdir()
        shutil.copy(pass_timer.__file__, folder / "hooks")

    def plain(self, contender):
        with self._serve(contender, "throughput", "--model-path", self.target, "--max-total-tokens", POOL_TOKENS) as it:
            self._throughput(contender, it)

    def useless(self, contender):
        with self._serve(contender, "throughput", *self._nebula(self.useless_draft)) as server:
            self._throughput(contender, server)

    def useless_in_pool(self, contender):
        with self._serve(contender, "pool", *self._nebula(self.useless_draft), *ONE_BY_ONE) as server:
            self._throughput(contender, server, ", with a separate drafter")

    def batches_of_64(self, contender):
        passes = Path(tempfile.mkdtemp(prefix="passes-", dir=self.folder))
        hook = {"target_modules": ["model"], "hook_factory": "pass_timer:install", "config": {"folder": str(passes)}}
        flags = *ONE_BY_ONE, *FIXED_DEPTH, "--nebula-target-batch", 64, "--nebula-draft-batch", 64
        with self._serve(
            contender, "round", *self._nebula(self.draft), *flags, "--forward-hooks", json.dumps([hook])
        ) as server:
            loads.warm_up(server, self.requests // 4)
            if "growth" in self.rows:
                self._repeat(contender, loads.growth, server, self.requests // 4, passes, server.rss_bytes())
            if {"round", "router"} & self.rows:
                loads.warm_up(server, self.requests)
                self._repeat(contender, loads.round_costs, server, self.requests, passes)

    def two_by_two(self, contender):
        with self._serve(contender, "2d2t", *self._nebula(self.draft), *TWO_BY_TWO, *FIXED_DEPTH) as server:
            loads.warm_up(server, self.requests // 4)
            if "kv" in self.rows:
                self._repeat(contender, loads.restored_kv, server, self.requests // 4, "by default")
            if "failover" in self.rows:
                self._repeat(contender, loads.failover, server)

    def full_restores(self, contender):
        flags = *self._nebula(self.draft), *TWO_BY_TWO, *FIXED_DEPTH, "--nebula-kv-restore", "full"
        with self._serve(contender, "full", *flags) as server:
            loads.warm_up(server, self.requests // 4)
            self._repeat(contender, loads.restored_kv, server, self.requests // 4, "in full")

    def readme(self, contender):
        target, draft = smol("360M"), smol("135M")
        flags = "--spec-mode", "nebula", "--model-path", target, "--speculative-draft-model-path", draft, *TWO_BY_TWO
        with self._serve(contender, "readme", *flags, one_thread=False) as server:
            self._record(contender, [loads.start_up(server)])

    def _throughput(self, contender, server, layout=""):
        # An adaptive server also learns here that its draft is useless.
        loads.throughput(server, "warm-up", self.requests)
        self._repeat(contender, loads.throughput, server, self.requests, layout)

    def _nebula(self, draft):
        pools = "--max-total-tokens", "--nebula-target-kv-tokens", "--nebula-draft-kv-tokens"
        sizes = [word for flag in pools for word in (flag, POOL_TOKENS)]
        return "--spec-mode", "nebula", "--model-path", self.target, "--speculative-draft-model-path", draft, *sizes

    def _serve(self, contender, name, *flags, one_thread=True):
        print(f"Starting {contender.name}: {name}", file=sys.stderr, flush=True)
        path = filter(None, [contender.path, str(self.folder / "hooks"), os.environ.get("PYTHONPATH")])
        variables = {"PYTHONPATH": os.pathsep.join(path), "CUDA_VISIBLE_DEVICES": ""}
        if one_thread:
            variables |= {"OMP_NUM_THREADS": 1, "TOKENIZERS_PARALLELISM": "false"}
        return serve([*flags, *contender.flags], self.folder / f"{contender.name}-{name}.log", **variables)

    def _repeat(self, contender, load, server, *arguments):
        self._record(contender, [load(server, seed, *arguments) for seed in range(self.repeats)])

    def _record(self, contender, runs):
        place = len(self.labels)
        for label in dict.fromkeys(label for run in runs for label in run):
            # A figure that only a later contender has goes beside its neighbours.
            if label not in self.labels:
                self.labels.insert(place, label)
            place = self.labels.index(label) + 1
            values = [run[label] for run in runs if label in run]
            self.figures.setdefault(label, {})[contender.name] = statistics.median(values)
            print(f"  {label}: {', '.join(map(spell, values))}", file=sys.stderr, flush=True)


def spell(value):
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def with_ratios(labels, figures):
    """The figures, each followed by any ratio that is made from it."""
    for label in labels:
        values = figures[label]
        if any(values.values()) or not label.startswith("Of that"):  # some processes only sleep
            yield label, values
        if label.startswith("Tokens a CPU second") and (plain := figures.get("Tokens a CPU second", {}).get("plain")):
            yield "Against plain SGLang, x", {name: value / plain for name, value in values.items()}
        elif label == "Restored in full, MiB":
            default = figures.get("Restored by default, MiB", {})
            shares = {name: 100 * default[name] / full for name, full in values.items() if name in default and full}
            yield "Restored by default, % of full", shares
        elif label.startswith(("Time to start", "Memory as")) and {"before", "now"} <= values.keys():
            yield "Against before, x", {"now": values["now"] / values["before"]}


def steps(benchmark, contenders):
    """Each server to start, in an order that keeps the figures to compare close in time, since machines drift."""
    servers = [
        ({"throughput"}, benchmark.useless),
        ({"throughput"}, benchmark.useless_in_pool),
        ({"round", "router", "growth"}, benchmark.batches_of_64),
        ({"kv", "failover"}, benchmark.two_by_two),
        ({"kv"}, benchmark.full_restores),
        ({"start"}, benchmark.readme),
    ]
    chosen = [partial(start, each) for rows, start in servers if rows & benchmark.rows for each in contenders]
    if "throughput" in benchmark.rows:
        # Plain SGLang needs this project's CPU platform.
        chosen.insert(1, partial(benchmark.plain, Contender("plain", contenders[-1].path)))
    return chosen


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("rows", nargs="*", metavar="ROW", help="default: all")
    parser.add_argument("--before", metavar="PYTHONPATH", help="also measure the version that is installed there")
    parser.add_argument("--only-before", action="store_true", help="leave out this environment's version")
    parser.add_argument("--flags", type=shlex.split, default=[], help="more flags for this version, as --flags='...'")
    parser.add_argument("--repeats", type=int, default=3, help="default: %(default)s")
    parser.add_argument("--requests", type=int, default=128, help="scales every load; default: %(default)s")
    args = parser.parse_args()
    if unknown := [row for row in args.rows if row not in ROWS]:
        parser.error(f"there is no row {unknown[0]!r}: choose from {', '.join(ROWS)}")
    if args.repeats < 1 or args.requests < 4:
        parser.error("--repeats must be at least 1, and --requests at least 4")
    if args.only_before and not args.before:
        parser.error("--only-before needs --before")
    if args.before:
        folders = [Path(each).resolve() for each in args.before.split(os.pathsep)]
        # Without its own entry points, the server would load this environment's.
        if not any(any(folder.glob("sglang_nebula-*.dist-info")) for folder in folders):
            parser.error(f"sglang-nebula is not installed in {args.before}")
        args.before = os.pathsep.join(map(str, folders))
    return args


def main():
    args = parse_arguments()
    contenders = [Contender("before", args.before)] if args.before else []
    if not args.only_before:
        contenders.append(Contender("now", flags=tuple(args.flags)))
    folder = Path(tempfile.mkdtemp(prefix="nebula-benchmark-"))
    print(f"Measured on {len(os.sched_getaffinity(0))} cores. The logs are in {folder}.", flush=True)
    benchmark, failures = Benchmark(folder, set(args.rows or ROWS), args.repeats, args.requests), []
    with contextlib.suppress(KeyboardInterrupt):
        for step in steps(benchmark, contenders):
            try:
                step()
            except (BenchmarkError, SweepError, OSError) as error:
                failures.append(f"{step.args[0].name} failed: {error}")
                print(failures[-1], file=sys.stderr, flush=True)

    names = ["plain"] * ("throughput" in benchmark.rows) + [each.name for each in contenders]
    print_header("Measure", *(name.capitalize() for name in names))
    for label, values in with_ratios(benchmark.labels, benchmark.figures):
        print_row(label, *(spell(values[name]) if name in values else "-" for name in names))
    sys.exit("\n".join(failures) or None)


if __name__ == "__main__":
    main()
