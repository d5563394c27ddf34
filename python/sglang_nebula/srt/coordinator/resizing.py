"""Finds a place for a worker that is added to a running server."""

from collections.abc import Sequence
from dataclasses import replace

from sglang.srt.utils.common import get_free_cpu_memory

from sglang_nebula.cluster.budget import GIB, PROCESS_BYTES, SHARED_GPU_BYTES
from sglang_nebula.core.messages import Stage
from sglang_nebula.core.supervisor import ResizeError
from sglang_nebula.srt.deployment import Deployment, WorkerPlan


def plan_new_worker(
    deployment: Deployment, stage: Stage, gpu: int | None, placed: Sequence[WorkerPlan], loading: Sequence[Stage]
) -> WorkerPlan:
    """It gets a pool of its stage's size. Workers of the `loading` stages have yet to take their memory."""
    if gpu is not None and gpu >= len(deployment.gpus):
        raise ResizeError(f"there is no GPU {gpu}: {len(deployment.gpus)} are visible")
    needed, free = sum(_host_bytes(deployment, each) for each in (stage, *loading)), get_free_cpu_memory()
    if needed > free:
        raise ResizeError(f"too little memory on the host: {needed / GIB:.2f} GiB needed, {free / GIB:.2f} GiB free")

    if not deployment.stages[stage].weight_bytes:
        if gpu is not None:
            raise ResizeError("an n-gram drafter takes no device")
        return next(each for each in deployment.workers if each.stage is stage)
    model = replace(deployment.workers[0], stage=stage)
    if not deployment.gpus:
        shares = sorted({each.device for each in deployment.workers if each.stage is stage})
        taken = [each.device for each in placed if each.stage is stage]
        return replace(model, device=min(shares, key=taken.count))
    name = _choose_gpu(deployment, stage, gpu, placed)
    return replace(model, device=f"cuda:{name}", environment=model.environment | {"CUDA_VISIBLE_DEVICES": name})


def _choose_gpu(deployment: Deployment, stage: Stage, gpu: int | None, placed: Sequence[WorkerPlan]) -> str:
    tenants = {name: [each.stage for each in placed if each.device == f"cuda:{name}"] for name in deployment.gpus}
    name = next((name for name in tenants if not tenants[name]), None) if gpu is None else list(tenants)[gpu]
    if name is None:
        raise ResizeError('every visible GPU has a worker: drain one, or name a "device" that has room to share')
    # Alone, it can only fail itself. Beside others, it could take the memory that their batches need.
    needed = sum(_device_bytes(deployment, each) for each in (stage, *tenants[name]))
    needed += len(tenants[name]) * SHARED_GPU_BYTES
    if tenants[name] and needed > deployment.gpus[name]:
        raise ResizeError(
            f"too little memory on GPU {gpu}: its workers would need {needed / GIB:.2f} GiB of "
            f"{deployment.gpus[name] / GIB:.2f}"
        )
    return name


def _device_bytes(deployment: Deployment, stage: Stage) -> int:
    plan = deployment.stages[stage]
    return plan.weight_bytes + plan.pool_tokens * plan.token_bytes


def _host_bytes(deployment: Deployment, stage: Stage) -> int:
    return PROCESS_BYTES + (0 if deployment.gpus else _device_bytes(deployment, stage))
