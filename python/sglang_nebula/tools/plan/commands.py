"""The command that launches a deployment."""

import shlex
from pathlib import Path

from sglang_nebula.profiles.format import PairProfile
from sglang_nebula.tools.plan.fleet import Fleet
from sglang_nebula.tools.plan.trials import Trial
from sglang_nebula.tools.sim.scenario import Layout

Flags = dict[str, object]


def server_command(profile: PairProfile, flags: Flags) -> str:
    flags = {"model-path": profile.target.model} | flags
    words = [word for name, value in flags.items() if value is not None for word in (f"--{name}", str(value))]
    return shlex.join(["python", "-m", "sglang.launch_server", *words, *profile.flags])


def launch_command(trial: Trial, fleet: Fleet, adapter: Path | None = None) -> str:
    candidate, layout = trial.candidate, trial.layout
    profile, is_ours = candidate.profile, candidate.kind in ("auto", "pooled", "spexis")
    flags: Flags = {"tp-size": profile.target.devices if profile.target.devices > 1 else None}
    if layout.is_pipeline:
        flags = pipeline_flags(layout.pp_size, layout.tp_size, is_ours, adapter)
    elif is_ours:
        flags |= _drafter_flags(profile, layout) | _worker_flags(profile, layout)
        flags["nebula-draft-port"] = 30001 if trial.goal.workload.draft_load else None
    else:
        flags |= _drafter_flags(profile, layout) if candidate.kind == "colocated" else {}
        flags["dp-size"] = (layout.max_running or 1) // (layout.target_batch or 1)
    # SGLang applies this limit to each of its replicas.
    flags["max-running-requests"] = layout.target_batch if "dp-size" in flags else layout.max_running
    if len(fleet.cards) > 1 and is_ours:
        flags["nebula-target-devices"] = ",".join(map(str, candidate.target_gpus))
        flags["nebula-draft-devices"] = ",".join(map(str, candidate.draft_gpus)) or None
    elif candidate.target_gpus.start and not is_ours:
        flags["base-gpu-id"] = candidate.target_gpus.start
    return server_command(profile, flags)


def pipeline_flags(stages: int, tp_size: int, speculates: bool, adapter: Path | None) -> Flags:
    flags: Flags = {"pp-size": stages, "tp-size": tp_size}
    return flags | {"spec-mode": "spexis", "spexis-adapter": adapter} if speculates else flags


def _drafter_flags(profile: PairProfile, layout: Layout) -> Flags:
    flags: Flags = {"speculative-draft-model-path": profile.draft.model, "speculative-num-steps": layout.depth}
    if layout.policy == "colocated" or profile.head:
        algorithm = profile.head.algorithm if profile.head else "STANDALONE"
        flags |= {
            "speculative-algorithm": algorithm,
            "speculative-num-steps": None if algorithm == "DFLASH" else layout.depth,  # a block is one step
            "speculative-eagle-topk": 1,
            "speculative-num-draft-tokens": layout.depth + 1,
        }
    return flags


def _worker_flags(profile: PairProfile, layout: Layout) -> Flags:
    flags: Flags = {"spec-mode": "nebula", "nebula-target-workers": layout.target_workers}
    if layout.draft_placement != "pool":
        return flags | {"nebula-draft-placement": layout.draft_placement}
    flags |= {"nebula-draft-placement": "pool", "nebula-draft-workers": layout.draft_workers}
    flags["nebula-draft-tp-size"] = profile.draft.devices if profile.draft.devices > 1 else None
    if not layout.adaptive_depth:
        flags["nebula-depth"] = "fixed"
        flags |= {"nebula-draft-batch": layout.draft_batch, "nebula-target-batch": layout.target_batch}
    return flags
