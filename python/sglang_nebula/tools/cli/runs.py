"""`simulate` and `emulate`."""

import argparse
from typing import get_args

from sglang_nebula.policy.settings import DraftPlacement, Overlap
from sglang_nebula.profiles.format import load_profile
from sglang_nebula.profiles.hardware import INTERCONNECTS
from sglang_nebula.tools.cli.options import (
    Output,
    Stated,
    count,
    depth,
    output_file,
    plot_file,
    share,
    stated,
    table,
    up_to,
    whole,
    within,
    workers,
)
from sglang_nebula.tools.cli.workloads import add_workload, workload_from
from sglang_nebula.tools.sim.emulate import emulate
from sglang_nebula.tools.sim.pictures import plot_run, write_trace
from sglang_nebula.tools.sim.scenario import SGLANG_RESERVE, Arrangement, Layout, LengthAware, Scenario, ScenarioError
from sglang_nebula.tools.sim.simulate import simulate
from sglang_nebula.tools.sim.summary import Summary
from sglang_nebula.tools.sim.workload import Workload

_OF_A_PIPELINE = (
    *("pp_size", "tp_size", "interconnect", "kv_tokens"),
    *("length_aware", "reserve_tokens"),
)
_OF_THE_POOLS = (
    *("draft_workers", "target_workers", "draft_batch", "draft_speeds", "target_speeds", "draft_load"),
    *("depth", "adaptive_depth", "selective", "overlap", "kv_restore", "lease_rounds", "ideal"),
    *("draft_placement", "phases"),
)


def speeds(text: str) -> tuple[float, ...]:
    return tuple(within(0.01, 100)(each) for each in text.split(","))


def lease_rounds(text: str) -> int | str:
    if text != "auto" and not (text.isdecimal() and int(text)):
        raise argparse.ArgumentTypeError(f"expected auto or a whole number above 0, not {text!r}")
    return text if text == "auto" else int(text)


def configure_emulate(parser: argparse.ArgumentParser) -> None:
    add_workload(parser, may_swing=True)
    defaults = Layout()
    for stage in ("draft", "target"):
        parser.add_argument(f"--{stage}-workers", type=workers, default=1, help="default: 1")
        parser.add_argument(f"--{stage}-batch", type=count, help="default: from the profile")
        parser.add_argument(f"--{stage}-speeds", type=speeds, default=(1.0,), help="of unequal workers, as in 1,2")
    parser.add_argument(
        "--draft-placement",
        choices=get_args(DraftPlacement),
        default=defaults.draft_placement,
        help="as the server's: with auto or target, each target holds a drafter; default: %(default)s",
    )
    parser.add_argument("--depth", type=depth, default=defaults.depth, help="default: %(default)s")
    parser.add_argument("--adaptive-depth", action="store_true", help="choose each round's depth, up to --depth")
    parser.add_argument("--selective", action="store_true", help="drop proposals that are not worth verifying")
    parser.add_argument("--overlap", choices=get_args(Overlap), default="off", help="draft while a target verifies")
    parser.add_argument(
        "--draft-priority", type=whole, default=defaults.draft_priority, help="as the server's; default: %(default)s"
    )
    parser.add_argument(
        "--draft-share", type=share, default=defaults.draft_share, help="as the server's; default: %(default)s"
    )
    parser.add_argument("--kv-restore", choices=["missing", "full"], default="missing")
    parser.add_argument(
        "--lease-rounds",
        type=lease_rounds,
        metavar="N|auto",
        help="after which a request returns to its pool; default: auto, but 1 with --kv-restore full or --ideal",
    )
    parser.add_argument("--max-running", type=count, help="the most requests admitted at once")
    parser.add_argument("--prefill-chunk", type=count, default=defaults.prefill_chunk, help="default: %(default)s")


def configure_simulate(parser: argparse.ArgumentParser) -> None:
    configure_emulate(parser)
    parser.add_argument("--policy", choices=get_args(Arrangement), default="pooled", help="on the same devices")
    parser.add_argument(
        "--ideal", action="store_true", help="start after prefill; KV moves freely and always fits; no host time"
    )
    parser.add_argument("--plot", type=plot_file, metavar="FILE", help="draw the rate and a timeline")
    parser.add_argument("--trace", type=output_file, metavar="FILE", help="write a timeline for Perfetto")
    group, defaults = parser.add_argument_group("with --policy pipelined or spexis"), Layout()
    group.add_argument("--pp-size", type=up_to(64), default=defaults.pp_size, help="stages; default: %(default)s")
    group.add_argument("--tp-size", type=up_to(64), default=1, help="devices of each stage; default: 1")
    group.add_argument(
        "--interconnect", choices=INTERCONNECTS, default="pcie", action=Stated, help="default: the GPU's own"
    )
    group.add_argument("--kv-tokens", type=up_to(100_000_000), help="default: what the devices have room for")
    group.add_argument("--drop-share", type=share, help="of each step's guesses; default: from acceptance")
    group.add_argument("--length-aware", choices=get_args(LengthAware), default=defaults.length_aware)
    group.add_argument(
        "--reserve-tokens",
        type=count,
        default=SGLANG_RESERVE,
        action=Stated,
        help="as SGLANG_CLIP_MAX_NEW_TOKENS_ESTIMATION; default: %(default)s, which length-aware admission replaces",
    )


def run_simulate(args: argparse.Namespace) -> Output:
    """Run a workload through the server's own policy in virtual time."""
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
    args.interconnect, args.reserve_tokens = stated(args, "interconnect"), stated(args, "reserve_tokens")
    given = {name: value for name, value in vars(args).items() if name in Layout.__dataclass_fields__}
    layout = Layout(**given, restore_full=args.kv_restore == "full")
    _refuse_strays(args, layout)
    profile = load_profile(args.profile)
    return Scenario(profile, layout, workload_from(args, profile), getattr(args, "ideal", False))


def _refuse_strays(args: argparse.Namespace, layout: Layout) -> None:
    defaults = vars(Layout()) | vars(Workload()) | {"kv_restore": "missing", "ideal": False}
    needs = [
        (("draft_priority", "draft_share"), args.draft_load, "--draft-load"),
        (("draft_workers",), layout.draft_placement == "pool", "--draft-placement pool"),
        (("phase_seconds",), args.phases, "--phases"),
        (("requests",), not args.phases, "a load without --phases"),
    ]
    for names, is_met, needed in needs:
        for name in names:
            if getattr(args, name) != defaults[name] and not is_met:
                raise ScenarioError(f"--{name.replace('_', '-')} needs {needed}")
    strays = _OF_THE_POOLS if layout.is_pipeline else _OF_A_PIPELINE
    for name in strays if layout.policy == "spexis" else (*strays, "drop_share"):
        if getattr(args, name, defaults[name]) != defaults[name]:
            raise ScenarioError(f"--{name.replace('_', '-')} has no use with --policy {layout.policy}")
    if layout.policy == "spexis" and layout.pp_size < 2:
        raise ScenarioError("--policy spexis needs a --pp-size of 2 or more")


def _render(summary: Summary) -> str:
    heading = f"{summary.policy} on {summary.devices} devices, {summary.method} from the {summary.profile}"
    overall = [
        ["rounds/s", f"{summary.rounds_per_s:,.1f}"],
        ["tokens/s", f"{summary.tokens_per_s:,.1f}"],
        ["time to first token, ms", f"{summary.time_to_first_token_ms:,.1f}"],
        ["p99 time to first token, ms", f"{summary.p99_time_to_first_token_ms:,.1f}"],
        ["time per token, ms", f"{summary.time_per_token_ms:,.1f}"],
        ["p99 time per token, ms", f"{summary.p99_time_per_token_ms:,.1f}"],
    ]
    if pipeline := summary.pipeline:
        overall += [
            ["effective batch", f"{pipeline.effective_batch:,.1f}"],
            ["rows a step", f"{pipeline.mean_rows:,.1f}"],
            ["acceptance", "-" if pipeline.acceptance is None else f"{pipeline.acceptance:.1%}"],
            ["recomputed tokens", f"{pipeline.recomputed_tokens:,}"],
        ]
        return f"{heading}, with ESTIMATED costs of stages\n\n{table(overall)}"
    overall += [
        ["SM-weighted utilisation", "unknown" if summary.sm_utilization is None else f"{summary.sm_utilization:.1%}"],
        ["service fraction", f"{summary.service_fraction:.1%}"],
        ["KV restored, GB", f"{summary.restored_bytes / 1e9:,.1f}"],
        ["migrations", f"{summary.migrations:,}"],
    ]
    overall += [
        [f"tokens/s with {each.clients:,} clients", f"{each.tokens_per_s:,.1f}"] for each in summary.phases or ()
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
    return "\n\n".join([heading, table(overall), table([["", "draft", "target"], *stages])])
