"""`simulate` and `emulate`."""

import argparse
from typing import get_args

from sglang_nebula.cli.options import (
    Output,
    add_workload,
    count,
    output_file,
    plot_file,
    positive,
    table,
    whole,
    workload_from,
)
from sglang_nebula.core.policy import Overlap
from sglang_nebula.profiles.format import load_profile
from sglang_nebula.sim.emulate import emulate
from sglang_nebula.sim.pictures import plot_run, write_trace
from sglang_nebula.sim.scenario import Arrangement, Layout, Scenario, ScenarioError
from sglang_nebula.sim.simulate import simulate
from sglang_nebula.sim.summary import Summary


def speeds(text: str) -> tuple[float, ...]:
    return tuple(positive(each) for each in text.split(","))


def configure_emulate(parser: argparse.ArgumentParser) -> None:
    add_workload(parser)
    defaults = Layout()
    for stage in ("draft", "target"):
        parser.add_argument(f"--{stage}-workers", type=count, default=1, help="default: 1")
        parser.add_argument(f"--{stage}-batch", type=count, help="default: from the profile")
        parser.add_argument(f"--{stage}-speeds", type=speeds, default=(1.0,), help="of unequal workers, as in 1,2")
    parser.add_argument("--depth", type=count, default=defaults.depth, help="default: %(default)s")
    parser.add_argument("--adaptive-depth", action="store_true", help="choose each round's depth, up to --depth")
    parser.add_argument("--selective", action="store_true", help="drop proposals that are not worth verifying")
    parser.add_argument("--overlap", choices=get_args(Overlap), default="off", help="draft while a target verifies")
    parser.add_argument(
        "--draft-priority", type=whole, default=defaults.draft_priority, help="as the server's; default: %(default)s"
    )
    parser.add_argument("--kv-restore", choices=["missing", "full"], default="missing")
    parser.add_argument("--max-running", type=count, help="the most requests admitted at once")
    parser.add_argument("--prefill-chunk", type=count, default=defaults.prefill_chunk, help="default: %(default)s")


def configure_simulate(parser: argparse.ArgumentParser) -> None:
    configure_emulate(parser)
    parser.add_argument("--policy", choices=get_args(Arrangement), default="pooled", help="on the same devices")
    parser.add_argument("--ideal", action="store_true", help="start after prefill; KV moves freely and always fits")
    parser.add_argument("--plot", type=plot_file, metavar="FILE", help="draw the rate and a timeline")
    parser.add_argument("--trace", type=output_file, metavar="FILE", help="write a timeline for Perfetto")


def run_simulate(args: argparse.Namespace) -> Output:
    """Run a workload through the scheduler in virtual time."""
    summary, records = simulate(_scenario(args))
    if args.plot:
        plot_run(records, summary, args.plot)
    if args.trace:
        write_trace(records, summary, args.trace)
    return summary, _render(summary)


def run_emulate(args: argparse.Namespace) -> Output:
    """Run a workload in real time, through real worker processes whose models only wait."""
    summary, _ = emulate(_scenario(args))
    return summary, _render(summary)


def _scenario(args: argparse.Namespace) -> Scenario:
    given = {name: value for name, value in vars(args).items() if name in Layout.__dataclass_fields__}
    layout = Layout(**given, restore_full=args.kv_restore == "full")
    if layout.draft_priority != Layout.draft_priority and not args.draft_load:
        raise ScenarioError("--draft-priority needs --draft-load")
    return Scenario(load_profile(args.profile), layout, workload_from(args), getattr(args, "ideal", False))


def _render(summary: Summary) -> str:
    overall = [
        ["rounds/s", f"{summary.rounds_per_s:,.1f}"],
        ["tokens/s", f"{summary.tokens_per_s:,.1f}"],
        ["time to first token, ms", f"{summary.time_to_first_token_ms:,.1f}"],
        ["time per token, ms", f"{summary.time_per_token_ms:,.1f}"],
        ["p99 time per token, ms", f"{summary.p99_time_per_token_ms:,.1f}"],
        ["SM-weighted utilisation", "unknown" if summary.sm_utilization is None else f"{summary.sm_utilization:.1%}"],
        ["service fraction", f"{summary.service_fraction:.1%}"],
        ["KV restored, GB", f"{summary.restored_bytes / 1e9:,.1f}"],
        ["migrations", f"{summary.migrations:,}"],
    ]
    if own := summary.own:
        overall += [
            ["draft model's own tokens/s", f"{own.tokens_per_s:,.1f}"],
            ["  asked for", f"{own.asked_tokens_per_s:,.1f}"],
            ["  time per token, ms", f"{own.time_per_token_ms:,.1f}"],
            ["  p99 time per token, ms", f"{own.p99_time_per_token_ms:,.1f}"],
            ["  longest wait for a token, ms", f"{own.longest_wait_ms:,.1f}"],
        ]
    labels = {
        "mean_batch": "mean batch",
        "mean_compute_ms": "mean compute, ms",
        "mean_gap_ms": "mean gap, ms",
        "exposed_kv_wait_ms": "exposed KV wait, ms",
    }
    stages = [
        [label, *(f"{getattr(stage, name):,.1f}" if stage else "-" for stage in (summary.draft, summary.target))]
        for name, label in labels.items()
    ]
    heading = f"{summary.policy} on {summary.devices} devices, {summary.method} from the {summary.profile}"
    return "\n\n".join([heading, table(overall), table([["", "draft", "target"], *stages])])
