"""A worker process, from loading its model to serving."""

import logging
import os
import sys
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

import msgspec
import setproctitle
import torch
from sglang.srt.configs.model_config import ModelConfig
from sglang.srt.distributed import bootstrap, get_tp_group
from sglang.srt.environ import envs
from sglang.srt.layers.moe import initialize_moe_config
from sglang.srt.layers.quantization.fp4_utils import initialize_fp4_gemm_config
from sglang.srt.layers.quantization.fp8_utils import initialize_fp8_gemm_config
from sglang.srt.layers.quantization.unquant import initialize_bf16_gemm_config
from sglang.srt.model_executor.hook_manager import register_forward_hooks
from sglang.srt.model_executor.model_runner import ModelRunner
from sglang.srt.plugins import load_plugins
from sglang.srt.runtime_context import SpawnRanks, get_observability, publish
from sglang.srt.utils import configure_logger, suppress_other_loggers
from tqdm import tqdm

from sgl_kernel_nebula.kv_copy import KVPlanes
from sglang_nebula.cluster.sites import Seat
from sglang_nebula.cluster.sockets import Link
from sglang_nebula.cluster.turns import take_turn
from sglang_nebula.core.costs import Profile
from sglang_nebula.core.messages import Ready, Stage
from sglang_nebula.kv.arena import Arena, HostArena
from sglang_nebula.kv.dma import DmaWorker
from sglang_nebula.kv.gate import Permit
from sglang_nebula.kv.streams import current_stream
from sglang_nebula.srt import rendezvous
from sglang_nebula.srt.deployment import Assignment, Deployment
from sglang_nebula.srt.errors import LaunchError
from sglang_nebula.srt.flags import NebulaServerArgs
from sglang_nebula.srt.hooks import install_hooks
from sglang_nebula.srt.runner import graphs
from sglang_nebula.srt.runner.model import SrtModel
from sglang_nebula.worker.calibration import THOROUGH, Calibration
from sglang_nebula.worker.drafter import ModelDrafter
from sglang_nebula.worker.loop import Compute, Worker
from sglang_nebula.worker.verifier import Verifier

logger = logging.getLogger(__name__)


def _skip_kv_mover(original: Any, pool: Any) -> None:
    """SGLang warms up a Triton kernel that moves accepted KV out of a tree. A chain's is already in place."""
    pool._kv_copy_config = None


def _skip_thread_binding(original: Any, **kwargs: Any) -> None:
    """It is for SGLang's own CPU kernels, and wants a NUMA node for each rank."""


def _keep_heads(original: Any, model_config: Any, *args: Any, **kwargs: Any) -> Any:
    """On a CPU SGLang pads the heads to suit the ranks, but only its own CPU engine loads weights to match."""
    return model_config


HOOKS: dict[str, Callable[..., Any]] = {
    **graphs.HOOKS,
    "mem_cache.memory_pool.MHATokenToKVPool._init_kv_copy_and_warmup": _skip_kv_mover,
    "distributed.bootstrap._bind_threads_if_cpu": _skip_thread_binding,
    "configs.update_config.adjust_config_with_unaligned_cpu_tp": _keep_heads,
}


def load_runner(flags: dict[str, Any], log_prefix: str = "", rank: int = 0, meeting_place: int | None = None) -> Any:
    """Bring SGLang up in this process as far as a ModelRunner with its pool, attention backend and graphs."""
    load_plugins()
    install_hooks(HOOKS)
    rendezvous.keep_local(meeting_place)
    # One rank's GPU may hold another worker too. The budget has allowed for that, and the pool's size is checked.
    envs.SGLANG_ENABLE_TP_MEMORY_INBALANCE_CHECK.set(False)
    server_args = NebulaServerArgs(**flags)
    server_args.resolve_once()
    configure_logger(server_args, prefix=log_prefix)
    suppress_other_loggers()
    gpu_id = 0 if flags["device"] == "cpu" else rank  # a worker sees only its own GPUs
    publish(server_args, role="scheduler", ranks=SpawnRanks(world_rank=rank, dp_rank=None, gpu_id=gpu_id))
    config = ModelConfig.from_server_args(server_args)
    bootstrap.init_parallel_runtime(server_args=server_args, device=flags["device"], dist_port=0)
    bootstrap.init_layer_runtime(model_config=config)
    # SGLang's Scheduler, not its ModelRunner, is what normally chooses these kernels.
    initialize_moe_config()
    initialize_fp8_gemm_config()
    initialize_fp4_gemm_config()
    initialize_bf16_gemm_config()
    runner = ModelRunner(
        model_config=config,
        mem_fraction_static=flags["mem_fraction_static"],
        gpu_id=gpu_id,
        nccl_port=0,
        server_args=server_args,
    )
    runner.alloc_memory_pool()
    runner.init_attention_backends()
    with get_observability().override(forward_hooks=None):  # they must not be captured, and more graphs follow
        runner.init_cuda_graphs()
    return runner


def _open_arena(access: int | Permit, pages: int, planes: KVPlanes) -> Arena:
    if isinstance(access, int):
        return HostArena(access, pages, planes.token_shape, planes.device)
    from sglang_nebula.kv.remote import RemoteArena  # only with the `ray` extra

    return RemoteArena(access, pages, planes.token_shape)


def _load(
    deployment: Deployment,
    stage: Stage,
    name: str,
    access: int | Permit,
    rank: int = 0,
    meeting_place: int | None = None,
) -> tuple[Any, SrtModel, Calibration]:
    """The runner, and all that a worker computes and copies with."""
    plan, policy = deployment.stages[stage], deployment.policy
    name += f" TP{rank}" * (plan.ranks > 1)
    setproctitle.setproctitle(f"sglang::nebula_{name}")
    runner = load_runner(plan.server_args, f" {name}", rank, meeting_place)
    if runner.max_total_num_tokens < plan.pool_tokens:
        raise LaunchError(
            f"too little memory: {name} has room for {runner.max_total_num_tokens} tokens of KV, not "
            f"{plan.pool_tokens}; lower --nebula-{stage}-kv-tokens"
        )
    model = SrtModel(runner, policy.depth)
    if hooks := get_observability().forward_hooks:
        register_forward_hooks(runner.model, hooks)
    planes = model.kv_planes()
    arena = _open_arena(access, deployment.arena_pages(stage), planes)
    compute: Compute = (
        ModelDrafter(model, policy.depth, deployment.target_vocab_size, confidences=policy.selective)
        if stage is Stage.DRAFT
        else Verifier(model)
    )
    return (
        runner,
        model,
        Calibration(
            stage=stage,
            policy=policy,
            compute=compute,
            stream=current_stream(model.device),
            dma=DmaWorker(planes, arena),
            max_length=plan.max_length - policy.depth,
            max_batch=plan.max_batch,
            num_slots=plan.pool_tokens,
            page_size=runner.page_size,
            spare_pages=range(deployment.arena_tokens + 1, deployment.arena_pages(stage) + 1),
            ranks=plan.ranks,
            agree=get_tp_group().broadcast_object,
        ),
    )


def _settle_costs(parts: Calibration, known: Profile | None, *, is_remote: bool) -> Profile:
    round_trip_s = parts.measure_round_trip() if is_remote else 0.0
    if known is None:
        return msgspec.structs.replace(parts.measure().costs, round_trip_s=round_trip_s)
    if is_remote:  # what is known is for a mapped arena
        restore, write_back = parts.measure_link()
        known = msgspec.structs.replace(known, restore_bytes_per_s=restore, write_back_bytes_per_s=write_back)
    parts.warm_up()
    return msgspec.structs.replace(known, round_trip_s=round_trip_s)


@torch.no_grad()
def run_worker(
    argument: tuple[Assignment, Seat], meeting_place: int, arena_descriptor: int = -1, turn: int | None = None
) -> None:
    """One rank. Only the first takes a turn, and the others wait for it."""
    assignment, seat = argument
    deployment, worker = assignment.deployment, assignment.worker
    stage, plan = worker.stage, deployment.stages[worker.stage]
    address, rank, access = seat.address, seat.rank, seat.permit or arena_descriptor
    if threads := worker.environment.get("OMP_NUM_THREADS"):
        torch.set_num_threads(int(threads))  # a forked process has its template's
    runner, model, parts = _load(deployment, stage, address.worker_id, access, rank, meeting_place)
    with nullcontext() if turn is None else take_turn(turn):
        parts.agree(0.0)  # on the host, as waiting in a device's collective would keep that busy
        costs = _settle_costs(parts, assignment.costs, is_remote=bool(seat.permit))
    # On a CPU, the rows of one request read its context once, so padding never helps.
    pads = stage is Stage.TARGET and runner.device != "cpu"
    if pads:
        costs = msgspec.structs.replace(costs, verify_width=model.verify_width)
    batch_limit, token_limit = deployment.policy.batch_limits(stage, costs.step, plan.batch_limit, plan.max_batch)
    link = f" through NIXL, with a round trip of {costs.round_trip_s * 1e3:.1f} ms" if seat.permit else ""
    logger.info(
        "Ready: a step of one token takes %.1f ms; batch limit %d; KV is restored at %.2f GB/s%s",
        *(costs.step(1) * 1e3, batch_limit, costs.restore_bytes_per_s / 1e9, link),
    )
    rows = runner.max_running_requests
    spec = Ready(stage, batch_limit, plan.pool_tokens, rows, runner.page_size, costs, token_limit, seat.devices)
    compute = Verifier(model, costs, plan.max_batch) if pads else parts.compute
    Worker(Link(address, rank), spec, compute, parts.dma, parts.stream).run()


@torch.no_grad()
def measure_worker(argument: tuple[Deployment, Stage], arena_descriptor: int, result_descriptor: int) -> None:
    """Write a Measurement to the last descriptor, in place of serving."""
    deployment, stage = argument
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # the parent's output may be JSON
    *_, parts = _load(deployment, stage, stage, arena_descriptor)
    with tqdm(total=parts.num_points(), desc=f"Timing the {stage}", unit="point") as bar:
        measurement = replace(parts, effort=THOROUGH, on_point=bar.update).measure()
        bar.update(bar.total - bar.n)
    os.write(result_descriptor, msgspec.json.encode(measurement))
