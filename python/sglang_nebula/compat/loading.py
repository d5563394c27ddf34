"""Loads a model into a worker's process."""

from collections.abc import Callable
from typing import Any

import setproctitle
import torch
from sglang.srt.configs.model_config import ModelConfig
from sglang.srt.distributed import bootstrap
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

from sglang_nebula.compat import graphs, rendezvous
from sglang_nebula.compat.flags import NebulaServerArgs
from sglang_nebula.compat.hooks import install_hooks
from sglang_nebula.errors import LaunchError
from sglang_nebula.launch.deployment import StagePlan, WorkerPlan


def _skip_kv_mover(original: Any, pool: Any) -> None:
    """SGLang warms up a Triton kernel that moves accepted KV out of a tree. A chain's is already in place."""
    pool._kv_copy_config = None


HOOKS: dict[str, Callable[..., Any]] = {
    **graphs.HOOKS,
    "mem_cache.memory_pool.MHATokenToKVPool._init_kv_copy_and_warmup": _skip_kv_mover,
}


def load_runner(
    flags: dict[str, Any],
    log_prefix: str = "",
    rank: int = 0,
    meeting_place: int | None = None,
    before_graphs: Callable[[Any], None] = lambda runner: None,
) -> Any:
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
    before_graphs(runner)
    with get_observability().override(forward_hooks=None):  # they must not be captured, and more graphs follow
        runner.init_cuda_graphs()
    return runner


def load_plan(
    plan: StagePlan,
    name: str,
    size_flag: str,
    rank: int,
    meeting_place: int | None,
    before_graphs: Callable[[Any], None] = lambda runner: None,
) -> Any:
    """`size_flag` is how the user sets the size of its pool."""
    setproctitle.setproctitle(f"sglang::nebula_{name}")
    runner = load_runner(plan.server_args, f" {name}", rank, meeting_place, before_graphs)
    if runner.max_total_num_tokens < plan.pool_tokens:
        raise LaunchError(
            f"too little memory: {name} has room for {runner.max_total_num_tokens} tokens of KV, not "
            f"{plan.pool_tokens}; lower {size_flag}"
        )
    return runner


def add_user_hooks(runner: Any) -> None:
    """Those of `--forward-hooks`, once all graphs are captured."""
    if hooks := get_observability().forward_hooks:
        register_forward_hooks(runner.model, hooks)


def use_threads(worker: WorkerPlan) -> None:
    if threads := worker.environment.get("OMP_NUM_THREADS"):
        torch.set_num_threads(int(threads))  # a forked process has its template's
