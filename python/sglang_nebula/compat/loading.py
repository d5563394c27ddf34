"""Loads a model into a worker's process."""

import re
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from typing import Any, TypeVar

import msgspec
import setproctitle
import torch
from sglang.srt.configs.model_config import ModelConfig
from sglang.srt.disaggregation.kv_events import KVEventsConfig, ZmqEventPublisher
from sglang.srt.distributed import bootstrap
from sglang.srt.distributed.parallel_state import get_self_pp_group
from sglang.srt.environ import envs
from sglang.srt.layers.dp_attention import initialize_dp_attention
from sglang.srt.layers.moe import initialize_moe_config
from sglang.srt.layers.quantization.fp4_utils import initialize_fp4_gemm_config
from sglang.srt.layers.quantization.fp8_utils import initialize_fp8_gemm_config
from sglang.srt.layers.quantization.unquant import initialize_bf16_gemm_config
from sglang.srt.mem_cache.swa_memory_pool import SWAKVPool
from sglang.srt.model_executor.hook_manager import register_forward_hooks
from sglang.srt.model_executor.model_runner import ModelRunner
from sglang.srt.plugins import load_plugins
from sglang.srt.runtime_context import (
    SpawnRanks,
    create_context,
    get_context,
    get_device,
    get_observability,
    get_parallel,
    get_spec,
    use_context,
)
from sglang.srt.utils.numa_utils import get_numa_node_if_available, numa_bind_to_node

from sglang_nebula.cluster.budget import GIB
from sglang_nebula.compat import graphs, memory, process, rendezvous
from sglang_nebula.compat.cpu import slots
from sglang_nebula.compat.flags import settle
from sglang_nebula.compat.hooks import install_hooks
from sglang_nebula.compat.ranks import own_ranks
from sglang_nebula.compat.scheduler import TargetScheduler
from sglang_nebula.compat.server_state import Details
from sglang_nebula.errors import LaunchError
from sglang_nebula.launch.deployment import StagePlan, WorkerPlan

Loaded = TypeVar("Loaded", bound=TargetScheduler)
Scope = Callable[[], AbstractContextManager[object]]


def _skip_kv_mover(original: Any, pool: Any) -> None:
    """SGLang warms up a Triton kernel that moves accepted KV out of a tree. A chain's is already in place."""
    if get_spec().speculative_eagle_topk in (None, 1) and get_spec().speculative_algorithm != "NGRAM":
        pool._kv_copy_config = None
    else:
        original(pool)


HOOKS: dict[str, Callable[..., Any]] = {
    **graphs.HOOKS,
    **memory.HOOKS,
    "mem_cache.memory_pool.MHATokenToKVPool._init_kv_copy_and_warmup": _skip_kv_mover,
}


def _enter_sglang(flags: dict[str, Any], log_prefix: str, rank: int, meeting_place: int | None) -> Any:
    """Set this process up as one of SGLang's schedulers would be. Returns its ServerArgs."""
    load_plugins()
    install_hooks(HOOKS)
    rendezvous.prepare(meeting_place, flags.get("dist_init_addr"))
    # One rank's GPU may hold another worker too. The budget has allowed for that, and the pool's size is checked.
    envs.SGLANG_ENABLE_TP_MEMORY_INBALANCE_CHECK.set(False)
    server_args = process.resolve_flags(flags)
    # Our CPU platform turns the overlap loop off for a plain server. A worker runs what it would on a GPU.
    settle(server_args, disable_overlap_schedule=flags.get("disable_overlap_schedule", False))
    # It sees only the GPUs of its worker's ranks on this machine.
    gpu = rank % (flags.get("tp_size", 1) * flags.get("pp_size", 1) // flags.get("nnodes", 1))
    process.enter(server_args, log_prefix, rank, 0 if flags["device"] == "cpu" else gpu)
    if flags["device"] != "cpu" and (node := get_numa_node_if_available(server_args, gpu)) is not None:
        numa_bind_to_node(node)
    return server_args


def load_runner(
    flags: dict[str, Any],
    log_prefix: str = "",
    rank: int = 0,
    meeting_place: int | None = None,
    before_graphs: Callable[[Any], None] = lambda runner: None,
    read_config: Callable[[Any], Any] = ModelConfig.from_server_args,
) -> Any:
    """Bring SGLang up in this process as far as a ModelRunner with its pool, attention backend and graphs."""
    server_args = _enter_sglang(flags, log_prefix, rank, meeting_place)
    bootstrap.init_parallel_runtime(server_args=server_args, device=flags["device"], dist_port=0)
    # SGLang's Scheduler, not its ModelRunner, is what normally chooses these kernels, for the whole process.
    initialize_fp8_gemm_config()
    initialize_fp4_gemm_config()
    initialize_bf16_gemm_config()
    return _make_runner(server_args, read_config(server_args), before_graphs)


def _make_runner(server_args: Any, config: Any, before_graphs: Callable[[Any], None] = lambda runner: None) -> Any:
    """In the current runtime context, which has its groups of ranks."""
    bootstrap.init_layer_runtime(model_config=config)
    initialize_moe_config()
    runner = ModelRunner(
        model_config=config,
        mem_fraction_static=server_args.mem_fraction_static,
        gpu_id=get_device().gpu_id,
        nccl_port=0,
        server_args=server_args,
    )
    runner.alloc_memory_pool()
    if isinstance(pool := runner.token_to_kv_pool, SWAKVPool):
        # With no Scheduler to free them early, the rows of sliding-window layers are numbered as the others are.
        pool.full_to_swa_index_mapping[:-1] = torch.arange(len(pool.full_to_swa_index_mapping) - 1)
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
    read_config: Callable[[Any], Any] = ModelConfig.from_server_args,
) -> Any:
    """`size_flag` is how the user sets the size of its pool."""
    setproctitle.setproctitle(f"sglang::nebula_{name}")
    runner = load_runner(plan.server_args, f" {name}", rank, meeting_place, before_graphs, read_config)
    _check_pool(runner, plan, name, size_flag)
    return runner


def load_scheduler(
    plan: StagePlan,
    name: str,
    size_flag: str,
    rank: int,
    meeting_place: int | None,
    kind: type[Loaded],
    before_graphs: Callable[[Any], None] = lambda runner: None,
) -> Loaded:
    """As `load_plan`, but with SGLang's Scheduler around the runner."""
    setproctitle.setproctitle(f"sglang::nebula_{name}")
    install_hooks(kind.hooks | (slots.HOOKS if plan.server_args["device"] == "cpu" else {}))
    server_args = _enter_sglang(_with_own_event_ports(plan.server_args, name), f" {name}", rank, meeting_place)
    loaded = kind(server_args, partial(_fit_pool, plan, name), before_graphs)
    if not plan.slot_bytes:
        _check_pool(loaded.runner, plan, name, size_flag)
    return loaded


def _fit_pool(plan: StagePlan, name: str) -> None:
    """The weights are loaded, and so their size no longer has to be estimated."""
    if not plan.slot_bytes:
        return
    weight_bytes = torch.cuda.memory_allocated()
    (tokens,) = own_ranks().least([plan.fitting_tokens(weight_bytes)])
    if tokens < 2 * plan.spare_slots:
        raise LaunchError(
            f"too little memory: the weights of {name} take {weight_bytes / GIB:.2f} GiB, and leave no KV"
        )
    get_context().override("nebula", max_total_tokens=tokens)


def load_second_model(plan: StagePlan, name: str, size_flag: str) -> tuple[Any, Scope]:
    """Another runner in a process that has a model. All use of it must be inside the scope that comes with it.

    SGLang reads its flags from a global runtime context. This model gets one of its own, and so is as ordinary as it
    would be in its own process, with decode graphs. It is split over the first model's ranks, or is whole on each.
    """
    server_args, parallel = process.resolve_flags(plan.server_args), get_parallel()
    is_split = plan.ranks == parallel.tp_size
    ranks = SpawnRanks(world_rank=parallel.tp_rank if is_split else 0, dp_rank=None, gpu_id=get_device().gpu_id)
    context = create_context(server_args, role="scheduler", ranks=ranks)
    groups = {field: group for field, group in parallel._stamp.items() if field.endswith("_group")}
    # SGLang's pipeline group of this rank alone serves as any group of one.
    context.parallel.override_permanently(**groups if is_split else dict.fromkeys(groups, get_self_pp_group()))
    with use_context(context):
        initialize_dp_attention(server_args)
        runner = _make_runner(server_args, ModelConfig.from_server_args(server_args))
    _check_pool(runner, plan, name, size_flag)
    return runner, partial(use_context, context)


def with_draft_memory(details: bytes, draft_runner: Any) -> bytes:
    """Add to a Scheduler's description what the draft model beside it takes, in GiB, for `/server_info`."""
    described = msgspec.json.decode(details, type=Details)
    usage = described.memory_usage
    usage["draft_weight"] = round(draft_runner.weight_load_mem_usage, 3)
    usage["draft_kvcache"] = round(float(draft_runner.token_to_kv_pool.mem_usage), 3)
    usage["graph"]["draft_decode"] = round(sum(draft_runner.graph_memory_usage.values()), 3)
    return msgspec.json.encode(described)


def worker_name(plan: StagePlan, worker_id: str, rank: int) -> str:
    return f"{worker_id} TP{rank}" if plan.ranks > 1 else worker_id


def _with_own_event_ports(flags: dict[str, Any], name: str) -> dict[str, Any]:
    """Each target publishes its cache's events, at a port as far past the given one as its number, like a DP rank."""
    if not flags.get("kv_events_config"):
        return flags
    config, number = KVEventsConfig.from_cli(flags["kv_events_config"]), int(re.sub(r"\D", "", name.split()[0]) or 0)
    for field in ("endpoint", "replay_endpoint"):
        setattr(config, field, ZmqEventPublisher.offset_endpoint_port(getattr(config, field), number))
    return flags | {"kv_events_config": config.model_dump_json()}


def _check_pool(runner: Any, plan: StagePlan, name: str, size_flag: str) -> None:
    if runner.max_total_num_tokens + runner.page_size <= plan.pool_tokens:
        raise LaunchError(
            f"too little memory: {name} has room for {runner.max_total_num_tokens} tokens of KV, not "
            f"{plan.pool_tokens}; lower {size_flag}"
        )


def add_user_hooks(runner: Any) -> None:
    """Those of `--forward-hooks`, once all graphs are captured."""
    if hooks := get_observability().forward_hooks:
        register_forward_hooks(runner.model, hooks)


def use_threads(worker: WorkerPlan) -> None:
    if threads := worker.environment.get("OMP_NUM_THREADS"):
        torch.set_num_threads(int(threads))  # a forked process has its template's
