"""Checks that a Ray cluster can hold the workers, and says how much room they will have there."""

import json
import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from importlib.util import find_spec
from typing import Any, NamedTuple

from sglang_nebula.cluster.budget import Placement
from sglang_nebula.cluster.network import LOOPBACK, interface_with
from sglang_nebula.cluster.on_ray.survey import Machine, existing_cluster, survey
from sglang_nebula.errors import LaunchError, as_launch_error
from sglang_nebula.launch.deployment import RayPlan, WorkerPlan
from sglang_nebula.protocol.stage import Stage


class RayLayout(NamedTuple):
    plan: RayPlan
    # As if each rank's GPU were on this machine, and the smallest that Ray might give it.
    placements: list[Placement]
    rooms: list[int]
    gpu_names: list[str]
    ranks_elsewhere: int  # at least


def check_installed() -> None:
    if missing := [name for name in ("ray", "nixl_cu13") if not find_spec(name)]:
        raise LaunchError(f"--use-ray needs {' and '.join(missing)}: pip install 'sglang-nebula[ray]' on each machine")


def lay_out(
    args: Any,
    ranks: Mapping[Stage, int],
    paths: Mapping[Stage, str],
    own_rooms: Sequence[int],
    *,
    reserve_bytes: int,
    wants_cpu: bool,
) -> RayLayout:
    """`own_rooms` are those of this machine's GPUs. Without any, all workers compute on CPUs.

    Each GPU keeps `reserve_bytes` free. What is in use is not counted, as Ray will choose GPUs that nobody holds.
    """
    host = args.nebula_host or LOOPBACK
    if not interface_with(host):
        raise LaunchError(f"--nebula-host must be one of this machine's IPv4 addresses, not {host!r}")
    resources = {stage: _resources(args, stage) | ({"GPU": size} if own_rooms else {}) for stage, size in ranks.items()}
    address, machines = _find_machines(args, [path for path in paths.values() if os.path.isabs(path)], own_rooms)
    if not (own_rooms or wants_cpu) and any(each.gpu_bytes for each in machines):
        raise LaunchError(
            "the Ray cluster has GPUs, but this process sees none: launch where one is visible, or add --device cpu"
        )

    counts = {stage: getattr(args, f"nebula_{stage}_workers") or 1 for stage in ranks}
    _check_fit(machines, resources, counts)
    placements: list[Placement] = []
    rooms: list[int] = []
    names: list[str] = []
    for stage, size in ranks.items():
        eligible = [each for each in machines if _room_on(each, resources[stage])]
        for machine in eligible:
            _check_machine(machine, stage, paths[stage], host)
        smallest = min(eligible, key=lambda each: each.gpu_bytes)
        room = min(int(smallest.gpu_bytes * args.mem_fraction_static), smallest.gpu_bytes - reserve_bytes)
        for _ in range(counts[stage] * size):
            placements.append(Placement(stage, len(rooms) if own_rooms else None))
            if own_rooms:
                rooms.append(room if address else min(own_rooms))
                names.append(f"a GPU of {smallest.address}, which --nebula-{stage}-resources allows for a {stage}")
    gpus_here = int(sum(each.resources.get("GPU", 0) for each in machines if each.is_here))
    plan = RayPlan(address=address, host=host, resources=resources)
    return RayLayout(plan, placements, rooms, names, max(len(rooms) - gpus_here, 0))


def for_any_node(worker: WorkerPlan) -> WorkerPlan:
    """Without the GPUs that stood in for Ray's."""
    return replace(worker, devices=tuple(name for name in worker.devices if not name.startswith("cuda:")))


def _resources(args: Any, stage: Stage) -> dict[str, float]:
    value = getattr(args, f"nebula_{stage}_resources")
    try:
        amounts = json.loads(value) if isinstance(value, str) else {} if value is None else value
        if "GPU" not in amounts and all(
            type(each) in (int, float) and 0 < each < math.inf for each in amounts.values()
        ):
            return dict(amounts)
    except (ValueError, TypeError, AttributeError):
        pass
    raise LaunchError(
        f"--nebula-{stage}-resources takes positive amounts of Ray resources other than GPU, as in "
        f"""'{{"accelerator_type:L4": 0.01}}', not {value!r}"""
    )


def _find_machines(args: Any, paths: Sequence[str], own_rooms: Sequence[int]) -> tuple[str | None, list[Machine]]:
    with as_launch_error("cannot find the Ray cluster"):
        address = existing_cluster()
    if address is None:
        if args.nebula_draft_resources or args.nebula_target_resources:
            raise LaunchError("Ray resources choose among the nodes of a cluster, but none is running: set RAY_ADDRESS")
        return None, [Machine(LOOPBACK, True, {"GPU": len(own_rooms)})]
    if "://" in address:
        raise LaunchError(f"RAY_ADDRESS must be the head's host:port, not {address}: launch on a node of the cluster")
    with as_launch_error(f"cannot use the Ray cluster at {address}"):
        return address, survey(address, paths)


def _room_on(machine: Machine, needed: Mapping[str, float]) -> float:
    """For how many workers that need these resources."""
    multiples = (math.floor(machine.resources.get(name, 0) / amount + 1e-9) for name, amount in needed.items())
    return min(multiples, default=math.inf)


def _check_fit(
    machines: Sequence[Machine], resources: Mapping[Stage, Mapping[str, float]], counts: Mapping[Stage, int]
) -> None:
    """Refuses only what cannot fit, however Ray places it."""
    for stage, needed in resources.items():
        room = sum(_room_on(each, needed) for each in machines)
        if room < counts[stage]:
            raise LaunchError(
                f"the Ray cluster has room for {room:g} {stage} workers of {json.dumps(needed)} on one node each, "
                f"not {counts[stage]}"
            )
    for name in {name for needed in resources.values() for name in needed}:
        wanted = sum(counts[stage] * needed.get(name, 0) for stage, needed in resources.items())
        if wanted > (total := sum(each.resources.get(name, 0) for each in machines)) + 1e-9:
            raise LaunchError(
                f"the workers need {wanted:g} of Ray's {name}, which they cannot share, and it has {total:g}"
            )


def _check_machine(machine: Machine, stage: Stage, path: str, host: str) -> None:
    subject = f"Ray may put a {stage} on {machine.address}, which"
    if machine.problem or path in machine.missing_paths:
        problem = machine.problem or f"has no {path}"
        raise LaunchError(f"{subject} {problem}; mend that, or keep it away with --nebula-{stage}-resources")
    if host.startswith("127.") and not interface_with(machine.address) and not machine.address.startswith("127."):
        raise LaunchError(f"{subject} cannot reach loopback: add --nebula-host with this machine's address")
