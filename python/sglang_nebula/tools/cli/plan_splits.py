"""The part of `plan` that recommends among tensor, pipeline and speculative parallelism."""

import argparse

import msgspec

from sglang_nebula.profiles.format import PairProfile
from sglang_nebula.profiles.splitting import INTERCONNECTS
from sglang_nebula.tools.cli.options import Output, server_command, share, table, workload_from
from sglang_nebula.tools.sim.scenario import Layout
from sglang_nebula.tools.sim.splits import Estimate, compare_splits

_ONE_MACHINE = 8  # devices
_HEADER = ["", "stages", "ranks each", "running", "drop share", "tokens/s", "ms/token"]


def configure(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("for one target on all devices")
    group.add_argument("--interconnect", choices=INTERCONNECTS, default=Layout.interconnect, help="default: pcie")
    group.add_argument(
        "--guess-accuracy", type=share, default=0.78, help="of an adapter after half of the layers; default: 0.78"
    )


def run(args: argparse.Namespace, profile: PairProfile) -> Output:
    if args.devices == 1 or profile.device != "cuda":
        return None, ""
    if args.devices > _ONE_MACHINE:
        return None, f"To compare ways to split one target, plan for one machine: {_ONE_MACHINE} devices at most."
    estimates = compare_splits(
        profile, args.devices, workload_from(args), args.interconnect, args.guess_accuracy, args.max_time_per_token
    )
    if not estimates:
        return None, "One target on all devices: no split fits them and this load."
    best = estimates[0]
    command = _command(best, profile)
    lines = [
        f"One target on all devices: {best.method} wins.",
        f"ESTIMATED by a cost model, for {args.interconnect} and a guess accuracy of {args.guess_accuracy:g}. It "
        f"{'gives each its capacity, whatever --rate says, and ' * bool(args.rate)}leaves prefill out, so compare "
        "these rows only with each other.",
        "",
        table([_HEADER, *map(_row, estimates)]),
        "",
        f"  {command}",
    ]
    result = {"method": "estimated", "winner": best.method, "command": command}
    return result | {"options": msgspec.to_builtins(estimates)}, "\n".join(lines)


def _row(each: Estimate) -> list[str]:
    dropped = f"{each.drop_share:.2f}" if each.method.endswith("SP") else "-"
    figures = f"{each.tokens_per_s:,.0f}", f"{each.time_per_token_ms:,.1f}"
    return [each.method, str(each.stages), str(each.tp_size), str(each.running), dropped, *figures]


def _command(best: Estimate, profile: PairProfile) -> str:
    flags: dict[str, object] = {"model-path": profile.target.model, "pp-size": best.stages, "tp-size": best.tp_size}
    if best.method.endswith("SP"):
        flags |= {"spec-mode": "spexis", "spexis-adapter": "ADAPTER"}
    if best.method == "SP":
        flags["spexis-drop-share"] = "0"
    return server_command(flags | {"max-running-requests": best.running})
