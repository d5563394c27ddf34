"""How many workers there are, and where each runs."""

import os
import re
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from sglang_nebula.cluster.budget import Placement
from sglang_nebula.compat.machine import device_type
from sglang_nebula.errors import LaunchError
from sglang_nebula.launch.deployment import WorkerPlan, on_gpus
from sglang_nebula.protocol.stage import Stage

# How long an idle OpenMP thread spins before it sleeps: enough to bridge the gaps within a pass.
_CPU_SPINS = 100_000


def visible_gpus() -> list[str]:
    count, named = torch.cuda.device_count(), os.environ.get("CUDA_VISIBLE_DEVICES")
    return [name.strip() for name in named.split(",")[:count]] if named else [str(gpu) for gpu in range(count)]


def checked_gpus(args: Any) -> list[str]:
    """Those that workers could use: none on a CPU."""
    on_cpu = device_type() == "cpu"
    if args.device != device_type():
        raise LaunchError(
            f"--device {args.device} is not supported with --spec-mode here: it needs an NVIDIA GPU, or a machine "
            "with no accelerator visible"
        )
    return [] if on_cpu else visible_gpus()


def usable_gpus(args: Any, num_gpus: int) -> range:
    """For workers whose GPUs the user has not listed."""
    if args.base_gpu_id < 0 or args.gpu_id_step < 1 or (args.base_gpu_id and args.base_gpu_id >= num_gpus):
        raise LaunchError(f"--base-gpu-id and --gpu-id-step leave none of the {num_gpus} visible GPUs")
    return range(args.base_gpu_id, num_gpus, args.gpu_id_step)


def numa_nodes(args: Any, gpus: Sequence[str]) -> dict[str, int] | None:
    """`--numa-node` has one for each visible GPU."""
    if args.numa_node is None:
        return None
    if not 0 < len(gpus) <= len(args.numa_node):
        raise LaunchError(f"--numa-node must name a node for each of the {len(gpus)} visible GPUs")
    return {f"cuda:{name}": node for name, node in zip(gpus, args.numa_node, strict=False)}


def place_workers(args: Any, num_gpus: int, ranks: Mapping[Stage, int]) -> list[Placement]:
    """`ranks` has the size of a worker, for each stage that has a model."""
    listed = {stage: _listed_gpus(args, stage, num_gpus) for stage in ranks}
    counts = {
        stage: getattr(args, f"nebula_{stage}_workers") or -(-len(listed[stage]) // ranks[stage]) for stage in ranks
    }
    for stage, size in ranks.items():
        groups = [set(listed[stage][first : first + size]) for first in range(0, len(listed[stage]), size)]
        if groups and list(map(len, groups)) != [size] * counts[stage]:
            each = "a GPU" if size == 1 else f"{size} different GPUs"
            raise LaunchError(
                f"--nebula-{stage}-devices must name {each} for each of the {counts[stage]} {stage} workers"
            )
    usable = usable_gpus(args, num_gpus)
    if num_gpus == 0:
        return [Placement(stage, None) for stage in ranks for _ in range((counts[stage] or 1) * ranks[stage])]

    unlisted = [gpu for gpu in usable if not any(gpu in gpus for gpus in listed.values())]
    missing = {stage: 0 if listed[stage] else counts[stage] * ranks[stage] for stage in ranks}

    def take_the_rest(stage: Stage, spared: int = 0) -> None:
        counts[stage] = max((len(unlisted) - sum(missing.values()) - spared) // ranks[stage], 1)
        missing[stage] = counts[stage] * ranks[stage]

    # A drafter can feed about three targets. Otherwise a pool of unstated size takes the GPUs that are left.
    if Stage.DRAFT in ranks and not any(counts.values()):
        take_the_rest(Stage.TARGET, spared=max(len(usable) // 4, ranks[Stage.DRAFT]))
    for stage in ranks:
        if not counts[stage]:
            take_the_rest(stage)
    if len(usable) == max(ranks.values()) and all(missing[stage] <= ranks[stage] for stage in ranks):
        unlisted = [gpu for stage in ranks for gpu in usable[: missing[stage]]]  # there is just room for one worker
    if sum(missing.values()) > len(unlisted):
        raise LaunchError(
            f"the workers need {sum(missing.values())} GPUs, but {len(unlisted)} of the {num_gpus} visible are "
            "free; to share GPUs, repeat them in --nebula-draft-devices and --nebula-target-devices"
        )
    free = iter(unlisted)
    return [
        Placement(stage, gpu) for stage in ranks for gpu in listed[stage] or [next(free) for _ in range(missing[stage])]
    ]


def _listed_gpus(args: Any, stage: Stage, num_gpus: int) -> list[int]:
    """Takes `0 1`, `0,1` or a list of integers."""
    value = getattr(args, f"nebula_{stage}_devices")
    items = [] if value is None else value if isinstance(value, list | tuple) else [value]
    names = [name for item in items for name in re.split(r"\s*,\s*|\s+", str(item).strip())]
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


def gpu_reserve(mem_fraction_static: float) -> int:
    """The bytes that SGLang's default fraction stands for. Activations and graphs need as many on a smaller GPU."""
    totals = (torch.cuda.get_device_properties(gpu).total_memory for gpu in range(torch.cuda.device_count()))
    return int(min(totals) * (1 - mem_fraction_static))


def plan_workers(
    placements: Sequence[Placement], gpus: Sequence[str], ranks: Mapping[Stage, int], stages_apart: bool = False
) -> list[WorkerPlan]:
    """On a CPU each target gets a share of the cores, on which drafters take turns with it.

    Splitting the cores between the stages would leave some idle whenever the stages are out of balance, and a
    single request always leaves them so. But stages that are to overlap must be apart.
    """
    cores = min(len(os.sched_getaffinity(0)), torch.get_num_threads())
    targets = sum(each.stage is Stage.TARGET for each in placements) // ranks[Stage.TARGET]
    groups = 2 if stages_apart and cores > 1 else 1
    shares = max(min(targets, cores // groups // max(ranks.values())), 1)
    workers = []
    for stage, size in ranks.items():
        own = [each.gpu for each in placements if each.stage is stage]
        for number in range(len(own) // size):
            if names := [gpus[gpu] for gpu in own[number * size : (number + 1) * size] if gpu is not None]:
                workers.append(on_gpus(stage, names, _threads(cores // len(placements), 0)))
            else:
                share = number % shares + (shares if groups > 1 and stage is Stage.DRAFT else 0)
                environment = _threads(cores // groups // shares // size, _CPU_SPINS)
                workers.append(WorkerPlan(stage=stage, devices=(f"cpu:{share}",), environment=environment))
    return workers


def _threads(count: int, spins: int) -> dict[str, str]:
    """More busy threads than cores is catastrophic, and so are threads that spin on while a peer computes."""
    settings = {"OMP_NUM_THREADS": str(max(count, 1)), "OMP_WAIT_POLICY": "PASSIVE", "GOMP_SPINCOUNT": str(spins)}
    return {name: value for name, value in settings.items() if name not in os.environ}
