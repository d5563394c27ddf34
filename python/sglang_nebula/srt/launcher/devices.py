"""How many workers there are, and where each runs."""

import os
from collections.abc import Sequence
from typing import Any

import torch

from sglang_nebula.cluster.budget import Placement
from sglang_nebula.core.messages import Stage
from sglang_nebula.srt.deployment import WorkerPlan
from sglang_nebula.srt.errors import LaunchError

# How long an idle OpenMP thread spins before it sleeps: enough to bridge the gaps within a pass.
_CPU_SPINS = 100_000


def visible_gpus() -> list[str]:
    count, named = torch.cuda.device_count(), os.environ.get("CUDA_VISIBLE_DEVICES")
    return [name.strip() for name in named.split(",")[:count]] if named else [str(gpu) for gpu in range(count)]


def place_workers(args: Any, num_gpus: int, stages: Sequence[Stage] = tuple(Stage)) -> list[Placement]:
    """`stages` are those that have a model."""
    listed = {stage: _listed_gpus(args, stage, num_gpus) for stage in stages}
    counts = {stage: getattr(args, f"nebula_{stage}_workers") or len(listed[stage]) for stage in stages}
    for stage in stages:
        if listed[stage] and counts[stage] != len(listed[stage]):
            raise LaunchError(
                f"--nebula-{stage}-devices must name a GPU for each of the {counts[stage]} {stage} workers"
            )
    if num_gpus == 0:
        return [Placement(stage, None) for stage in stages for _ in range(counts[stage] or 1)]

    unlisted = [gpu for gpu in range(num_gpus) if not any(gpu in gpus for gpus in listed.values())]
    missing = {stage: 0 if listed[stage] else counts[stage] for stage in stages}
    # A drafter can feed about three targets. Otherwise a pool of unstated size takes the GPUs that are left.
    if Stage.DRAFT in stages and not any(counts.values()):
        missing[Stage.DRAFT] = counts[Stage.DRAFT] = max(num_gpus // 4, 1)
    for stage in stages:
        if not counts[stage]:
            missing[stage] = max(len(unlisted) - sum(missing.values()), 1)
    if num_gpus == 1 and max(missing.values()) <= 1:
        unlisted = [0, 0]
    if sum(missing.values()) > len(unlisted):
        raise LaunchError(
            f"{sum(missing.values())} workers need a GPU each, but {len(unlisted)} of the {num_gpus} visible are "
            "free; to share GPUs, repeat them in --nebula-draft-devices and --nebula-target-devices"
        )
    free = iter(unlisted)
    return [
        Placement(stage, gpu)
        for stage in stages
        for gpu in listed[stage] or [next(free) for _ in range(missing[stage])]
    ]


def _listed_gpus(args: Any, stage: Stage, num_gpus: int) -> list[int]:
    """Takes `0 1`, `0,1` or a list of integers."""
    value = getattr(args, f"nebula_{stage}_devices")
    items = [] if value is None else value if isinstance(value, list | tuple) else [value]
    names = [name.strip() for item in items for name in str(item).split(",")]
    for name in names:
        if not name.isdecimal():
            raise LaunchError(f"--nebula-{stage}-devices takes GPU numbers, not {name!r}")
        if int(name) >= num_gpus:
            raise LaunchError(f"--nebula-{stage}-devices names GPU {name}, but {num_gpus} GPUs are visible")
    return [int(name) for name in names]


def gpu_room(gpu: int, mem_fraction_static: float) -> int:
    """Bytes for weights and KV. It asks NVML, as `mem_get_info` would leave a context on the device."""
    total = torch.cuda.get_device_properties(gpu).total_memory
    return int(total * mem_fraction_static) - torch.cuda.device_memory_used(gpu)


def plan_workers(placements: Sequence[Placement], gpus: Sequence[str], stages_apart: bool = False) -> list[WorkerPlan]:
    """On a CPU each target gets a share of the cores, on which drafters take turns with it.

    Splitting the cores between the stages would leave some idle whenever the stages are out of balance, and a
    single request always leaves them so. But stages that are to overlap must be apart.
    """
    cores = min(len(os.sched_getaffinity(0)), torch.get_num_threads())
    targets = sum(each.stage is Stage.TARGET for each in placements)
    groups = 2 if stages_apart and cores > 1 else 1
    shares = min(targets, cores // groups)
    workers: list[WorkerPlan] = []
    for placement in placements:
        number = sum(each.stage is placement.stage for each in workers)
        if placement.gpu is None:
            first = shares if groups > 1 and placement.stage is Stage.DRAFT else 0
            device, environment = f"cpu:{first + number % shares}", _threads(cores // groups // shares, _CPU_SPINS)
        else:
            name = gpus[placement.gpu]
            device, environment = f"cuda:{name}", _threads(cores // len(placements), 0) | {"CUDA_VISIBLE_DEVICES": name}
        workers.append(WorkerPlan(stage=placement.stage, device=device, environment=environment))
    return workers


def _threads(count: int, spins: int) -> dict[str, str]:
    """More busy threads than cores is catastrophic, and so are threads that spin on while a peer computes."""
    settings = {"OMP_NUM_THREADS": str(max(count, 1)), "OMP_WAIT_POLICY": "PASSIVE", "GOMP_SPINCOUNT": str(spins)}
    return {name: value for name, value in settings.items() if name not in os.environ}
