"""Finds a place for a worker that is added to a running server."""

from collections.abc import Sequence
from dataclasses import replace

from sglang_nebula.cluster.budget import GIB, PROCESS_BYTES, SHARED_GPU_BYTES
from sglang_nebula.cluster.host_memory import free_host_bytes
from sglang_nebula.launch.deployment import Deployment, WorkerPlan, on_gpus
from sglang_nebula.policy.router.supervisor import ResizeError
from sglang_nebula.protocol.stage import Stage


def plan_new_worker(
    deployment: Deployment, stage: Stage, gpu: int | None, placed: Sequence[WorkerPlan], loading: Sequence[Stage]
) -> WorkerPlan:
    """It gets a pool of its stage's size. Workers of the `loading` stages have yet to take their memory."""
    if stage is Stage.DRAFT and deployment.policy.draft_placement == "target":
        raise ResizeError("with --nebula-draft-placement target, each target drafts for itself: add a target")
    if gpu is not None and deployment.ray:
        raise ResizeError('with --use-ray, Ray chooses the "device"')
    if gpu is not None and gpu >= len(deployment.gpus):
        raise ResizeError(f"there is no GPU {gpu}: {len(deployment.gpus)} are visible")
    needed, free = sum(_host_bytes(deployment, each) for each in (stage, *loading)), free_host_bytes()
    if needed > free and not (deployment.ray and deployment.ray.address):
        raise ResizeError(f"too little memory on the host: {needed / GIB:.2f} GiB needed, {free / GIB:.2f} GiB free")

    peers = [replace(each, stage=stage) for each in deployment.workers if stage in deployment.models_of(each.stage)]
    if not peers[0].devices and gpu is not None:
        raise ResizeError("an n-gram drafter takes no device")
    if not (deployment.gpus and peers[0].devices):
        taken = [each.devices for each in placed if each.stage is stage]
        return min(peers, key=lambda each: taken.count(each.devices))
    return on_gpus(stage, _choose_gpus(deployment, stage, gpu, placed), peers[0].environment)


def _choose_gpus(deployment: Deployment, stage: Stage, gpu: int | None, placed: Sequence[WorkerPlan]) -> list[str]:
    """The first that are free, or `gpu` and those after it."""
    tenants = {name: [each.stage for each in placed if f"cuda:{name}" in each.devices] for name in deployment.gpus}
    ranks = deployment.stages[stage].ranks
    free = [name for name in tenants if not (tenants[name] or name in deployment.avoided_gpus)]
    names = (free if gpu is None else list(tenants)[gpu:])[:ranks]
    if len(names) < ranks:
        raise ResizeError(
            f'a {stage} needs {ranks} of the GPUs, and there are {len(names)}: drain a worker, or name a "device" '
            "from which on they have room to share"
        )
    for name in names:
        # Alone, it can only fail itself. Beside others, it could take the memory that their batches need.
        workers = stage, *tenants[name]
        needed = sum(_device_bytes(deployment, each) for each in workers)
        needed += (sum(len(deployment.models_of(each)) for each in workers) - 1) * SHARED_GPU_BYTES
        if tenants[name] and needed > deployment.gpus[name]:
            raise ResizeError(
                f"too little memory on GPU {list(tenants).index(name)}: its workers would need "
                f"{needed / GIB:.2f} GiB of {deployment.gpus[name] / GIB:.2f}"
            )
    return names


def _device_bytes(deployment: Deployment, stage: Stage) -> int:
    plans = (deployment.stages[each] for each in deployment.models_of(stage))
    return sum(plan.weight_bytes + plan.pool_bytes for plan in plans)


def _host_bytes(deployment: Deployment, stage: Stage) -> int:
    per_rank = PROCESS_BYTES + (0 if deployment.gpus else _device_bytes(deployment, stage))
    return deployment.stages[stage].ranks * per_rank
