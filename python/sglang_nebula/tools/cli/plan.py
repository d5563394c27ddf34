"""`plan`: what to deploy."""

import argparse
import math
from functools import partial
from typing import Any

from tqdm import tqdm

from sglang_nebula.profiles.format import PairProfile, load_profile
from sglang_nebula.protocol.stage import Stage
from sglang_nebula.tools.cli import plan_splits
from sglang_nebula.tools.cli.options import (
    Output,
    add_workload,
    count,
    plot_file,
    positive,
    server_command,
    table,
    workload_from,
)
from sglang_nebula.tools.sim.baselines import num_replicas, replica_capacity
from sglang_nebula.tools.sim.pictures import plot_plan
from sglang_nebula.tools.sim.planner import DEPTHS, Option, Search
from sglang_nebula.tools.sim.scenario import Scenario

_NAMES = {
    "pooled": "Pooled speculation",
    "colocated": "Co-located speculation",
    "plain": "Plain decoding",
    "auto": "Automatic placement",
}


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--devices", type=count, required=True, help="how many there are")
    add_workload(parser)
    parser.add_argument("--depth", type=count, help=f"default: search {DEPTHS[0]} to {DEPTHS[-1]}")
    parser.add_argument("--max-time-per-token", type=positive, metavar="MS", help="a limit on the mean")
    parser.add_argument("--plot", type=plot_file, metavar="FILE", help="draw throughput against time per token")
    plan_splits.configure(parser)


def run(args: argparse.Namespace) -> Output:
    """Compare automatic placement with the best pooled, co-located and plain deployments, and splits of a target."""
    profile = load_profile(args.profile)
    result, text = _plan_pools(args, profile)
    result["split"], advice = plan_splits.run(args, profile)
    return result, f"{text}\n\n{advice}".rstrip()


def _plan_pools(args: argparse.Namespace, profile: PairProfile) -> tuple[dict[str, Any], str]:
    limit_ms = args.max_time_per_token
    is_block = profile.head and profile.head.algorithm == "DFLASH"  # whose costs hold only for the size that was timed
    depths = [args.depth or profile.depth] if args.depth or is_block else DEPTHS
    search = Search(profile, args.devices, workload_from(args), depths)
    options = search.run(partial(tqdm, desc="Simulating", unit="layout", leave=False, disable=None))
    if args.plot:
        plot_plan(options, args.devices, limit_ms, args.plot)

    found = {policy: option for policy in options if (option := search.best(options[policy], limit_ms))}
    ranked = [each.kind for each in search.ranked([*found.values()])] if found else []
    result = {
        "method": "simulated",
        "profile": profile.describe(),
        "winner": ranked[0] if ranked else None,
        **{policy: _describe(found[policy]) if policy in found else None for policy in options},
    }
    if not ranked:
        fastest = min(each.summary.time_per_token_ms for tried in options.values() for each in tried)
        verdict = f"No deployment keeps to {limit_ms:g} ms a token. The fastest takes {fastest:.1f} ms."
        return result, f"{verdict}\nSimulated from the {profile.describe()}."

    rates = [found[policy].summary.tokens_per_s for policy in ranked]
    margins = [f"{rates[0] / rate:.2f}x {_NAMES[policy].lower()}" for policy, rate in zip(ranked, rates, strict=True)]
    margin = f", with {' and '.join(margins[1:])}" if margins[1:] else ""
    if args.rate:
        margin = f": {rates[0]:,.0f} tokens/s over the run, of {args.rate * args.new_tokens:,.0f} asked for"
    lines = [
        f"{_NAMES[ranked[0]]} wins{margin}.",
        f"Simulated on {args.devices} devices, from the {profile.describe()}.",
        "",
        table([_HEADER, *(_row(found[policy]) for policy in ranked)]),
    ]
    for policy in options:
        if policy not in found:
            reason = (
                f"none keeps to {limit_ms:g} ms a token" if options[policy] else "none fits these devices and this load"
            )
            lines += ["", f"{_NAMES[policy]}: {reason}."]
    for policy in ranked:
        lines += ["", f"{_NAMES[policy]}:", f"  {launch_command(found[policy].scenario)}"]
    if args.draft_load:
        aside = math.ceil(args.draft_load) * profile.draft.devices
        lines += ["", f"Only a pool shares its draft. The others set {aside} of the devices aside to serve it."]
    if own := "pooled" in found and found["pooled"].summary.own:
        lines += [f"In the pool, the draft model's own requests take {own.time_per_token_ms:,.1f} ms a token."]
    return result, "\n".join(lines)


_HEADER = ["", "workers", "batch", "depth", "running", "tokens/s", "ms/token", "first token, ms", "rounds/s"]


def _row(option: Option) -> list[str]:
    layout, summary = option.scenario.layout, option.summary
    workers, batch, depth = str(layout.target_workers), "auto", f"0 to {layout.depth}"
    if layout.policy == "pooled" and layout.draft_workers:
        workers = f"{layout.draft_workers}D+{workers}T"
    if option.kind == "pooled":
        depth = str(layout.depth)
        batch = f"{option.scenario.batch_limit(Stage.DRAFT)}/{layout.target_batch}"
    elif not layout.adaptive_depth:
        workers, batch = str(num_replicas(option.scenario)), str(replica_capacity(option.scenario))
        depth = str(option.scenario.depth)
    return [
        option.kind,
        workers,
        batch,
        depth,
        str(layout.max_running),
        f"{summary.tokens_per_s:,.0f}",
        f"{summary.time_per_token_ms:,.1f}",
        f"{summary.time_to_first_token_ms:,.0f}",
        f"{summary.rounds_per_s:,.0f}",
    ]


def _describe(option: Option) -> dict[str, Any]:
    layout, summary = option.scenario.layout, option.summary
    settings = ("draft_workers", "target_workers", "draft_batch", "target_batch", "max_running", "overlap")
    figures = ("tokens_per_s", "rounds_per_s", "time_per_token_ms", "time_to_first_token_ms")
    return {
        **{name: getattr(layout, name) for name in settings},
        "depth": option.scenario.depth,
        **{name: getattr(summary, name) for name in figures},
        "command": launch_command(option.scenario),
    }


def launch_command(scenario: Scenario) -> str:
    profile, layout = scenario.profile, scenario.layout
    flags: dict[str, object] = {"model-path": profile.target.model}
    if profile.target.devices > 1:
        flags["tp-size"] = profile.target.devices
    if layout.policy != "plain":
        flags |= {"speculative-draft-model-path": profile.draft.model, "speculative-num-steps": layout.depth}
    if layout.adaptive_depth:
        flags |= {
            "spec-mode": "nebula",
            "nebula-draft-placement": layout.draft_placement,
            "nebula-target-workers": layout.target_workers,
            "max-running-requests": layout.max_running,
        }
    elif layout.policy == "pooled":
        flags |= {
            "spec-mode": "nebula",
            "nebula-depth": "fixed",
            "nebula-draft-workers": layout.draft_workers,
            "nebula-target-workers": layout.target_workers,
            "nebula-draft-batch": scenario.batch_limit(Stage.DRAFT),
            "nebula-target-batch": layout.target_batch,
            "max-running-requests": layout.max_running,
        }
        if profile.draft.devices > 1:
            flags["nebula-draft-tp-size"] = profile.draft.devices
        if scenario.workload.draft_load:
            flags["nebula-draft-port"] = 30001
    elif layout.draft_placement != "pool":
        flags |= {
            "spec-mode": "nebula",
            "nebula-draft-placement": "target",
            "nebula-target-workers": num_replicas(scenario),
            "max-running-requests": layout.max_running,
        }
    else:
        # SGLang applies this limit to each replica.
        flags |= {"dp-size": num_replicas(scenario), "max-running-requests": replica_capacity(scenario)}
    if layout.policy == "colocated" or (profile.head and layout.policy != "plain"):
        flags |= {
            "speculative-algorithm": profile.head.algorithm if profile.head else "STANDALONE",
            "speculative-eagle-topk": 1,
            "speculative-num-draft-tokens": layout.depth + 1,
        }
    if flags.get("speculative-algorithm") == "DFLASH":  # a block is one step
        del flags["speculative-num-steps"]
    return server_command(flags)
