"""The parts of a Deployment that both modes read from the flags alike."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

from sglang_nebula.cluster.budget import (
    Budget,
    BudgetError,
    Footprint,
    Placement,
    split_memory,
)
from sglang_nebula.cluster.host_memory import free_host_bytes
from sglang_nebula.compat.algorithm import NAME, algorithm_flags
from sglang_nebula.compat.cpu.platform import ATTENTION_BACKEND, POOL_TOKENS
from sglang_nebula.compat.flags import flag_name
from sglang_nebula.errors import LaunchError
from sglang_nebula.launch.refusals import flag_group
from sglang_nebula.policy.router.supervisor import Limits
from sglang_nebula.protocol.stage import Stage

# The attention backends that take any page size and any model with full attention. The first runs on every GPU.
PLAIN_BACKENDS = ("flashinfer", "fa3", "triton")
_CANNOT_VERIFY = ("torch_native", "flex_attention", "dual_chunk_flash_attn")
_WORKER_FLAGS = {"log_level", "page_size", "dist_timeout", "enable_p2p_check", "random_seed", "forward_hooks"}
_DRAFT_MODEL_FLAGS = {"trust_remote_code", "download_dir", "json_model_override_args", "model_impl"}
# How the target is split, offloaded and used. A draft model is an ordinary one.
_TARGET_GROUPS = ("model", "parallel", "exec.moe", "exec.offload", "exec.overlap", "exec.mamba", "exec.features")
_ALSO_FOR_A_DRAFT = {"enable_fp32_lm_head", "enable_tf32_matmul", "mamba_ssm_dtype"}
_NOT_FOR_A_WORKER = {"tp_size", "pp_size", "dp_size", "enable_dp_attention", "load_balance_method"}
_SCHEDULER_GROUPS = ("schedule", "memory")
_OF_THE_TARGETS_SCHEDULER = ("hicache", "enable_hierarchical_cache", "swa_", "mamba_", "max_mamba_")
# What a worker's own Scheduler reads, beyond those groups. No API key is among them.
_SCHEDULER_FLAGS = (
    *("tokenizer_path", "tokenizer_mode", "tokenizer_backend", "skip_tokenizer_init", "served_model_name"),
    *("stream_interval", "weight_version", "reasoning_parser", "enable_strict_thinking", "strip_thinking_cache"),
    *(f"constrained_json_{name}" for name in ("whitespace_pattern", "disable_any_whitespace", "max_whitespace_cnt")),
    *("decode_log_interval", "enable_request_time_stats_logging", "kv_events_config", "stat_loggers"),
    *("enable_metrics", "enable_metrics_for_all_schedulers", "extra_metric_labels"),
    *("enable_trace", "otlp_traces_endpoint", "otlp_service_name", "trace_modules"),
)
# The router applies these, or the budget does. A worker's radix cache is how restored KV reaches a prefill.
_NOT_FOR_A_SCHEDULER = (
    *("max_queued_requests", "max_running_requests", "max_total_tokens", "mem_fraction_static"),
    *("abort_on_priority_when_disabled", "disable_radix_cache", "enable_mixed_chunk"),
)


def prefill_chunk(args: Any) -> int:
    return int(min(limit for limit in (args.chunked_prefill_size, args.max_prefill_tokens) if limit > 0))


def lease_rounds(given: dict[str, Any]) -> int | None:
    """None if a lease lasts until a move pays."""
    rounds: int | None = given.get("nebula_lease_rounds", 1 if given.get("nebula_kv_restore") == "full" else None)
    return rounds


def model_flags(stage: Stage, args: Any, given: dict[str, Any]) -> dict[str, Any]:
    """A worker's flags, but for sizes. The draft is an ordinary model to SGLang, so it gets decode graphs."""
    flags = {
        name: value
        for name, value in given.items()
        if name in _WORKER_FLAGS | _ALSO_FOR_A_DRAFT
        or (flag_group(name).startswith("exec.") and flag_group(name) not in _TARGET_GROUPS)
    }
    flags |= {"device": args.device, "dtype": args.dtype, "disable_overlap_schedule": True}
    if stage is Stage.TARGET:
        groups = *_TARGET_GROUPS, "lora", "mm"
        flags |= {name: given[name] for name in given if flag_group(name) in groups and name not in _NOT_FOR_A_WORKER}
        # SGLang may have chosen these for the model and the GPU, and the budget depends on them.
        flags |= {name: getattr(args, name) for name in ("model_path", "dtype", "kv_cache_dtype")}
        flags |= {"disable_hybrid_swa_memory": args.disable_hybrid_swa_memory}
        if given.get("enable_dp_attention"):
            flags["attn_dp_size"] = given.get("dp_size", 1)
    else:
        flags |= {name: value for name, value in given.items() if name in _DRAFT_MODEL_FLAGS}
        flags |= {
            "model_path": args.speculative_draft_model_path or args.model_path,  # which may hold an MTP head
            "revision": given.get(
                "speculative_draft_model_revision" if args.speculative_draft_model_path else "revision"
            ),
            "load_format": given.get("speculative_draft_load_format", given.get("load_format", "auto")),
            "decrypted_config_file": args.decrypted_draft_config_file,
            "quantization": given.get("speculative_draft_model_quantization")
            and args.speculative_draft_model_quantization,
            "kv_cache_dtype": given.get("speculative_draft_kv_cache_dtype", given.get("kv_cache_dtype", "auto")),
            "swa_full_tokens_ratio": 1.0,  # a drafter keeps its rows itself, and frees none early
        }
        for name in ("prefill_attention_backend", "decode_attention_backend"):
            flags.pop(name, None)
        if flags.get("attention_backend") not in (*PLAIN_BACKENDS, ATTENTION_BACKEND):  # it may suit only the target
            flags.pop("attention_backend", None)
        if args.nebula_draft_dtype is not None and (args.nebula_draft_dtype, args.device) != ("auto", "cpu"):
            flags["dtype"] = args.nebula_draft_dtype
        if "speculative_draft_attention_backend" in given:
            flags["attention_backend"] = given["speculative_draft_attention_backend"]

    if "use_ray" in given and os.path.exists(flags["model_path"]):
        flags["model_path"] = os.path.abspath(flags["model_path"])  # an actor has its own working directory
    if args.device == "cpu":
        flags["disable_custom_all_reduce"] = True
        flags.setdefault("attention_backend", ATTENTION_BACKEND)
    for name in ("attention_backend", "prefill_attention_backend", "decode_attention_backend"):
        backend = flags.get(name, ATTENTION_BACKEND)
        if backend in _CANNOT_VERIFY or (args.device == "cpu" and backend != ATTENTION_BACKEND):
            raise LaunchError(f"{flag_name(name)} {backend} is not supported with --spec-mode: it cannot verify here")
    return flags


def plain_backend(args: Any, given: dict[str, Any]) -> str:
    """SGLang's choice suits this machine's GPUs, and those of a cluster may be older."""
    if args.device == "cpu":
        return ATTENTION_BACKEND
    is_fit = args.attention_backend in PLAIN_BACKENDS and "use_ray" not in given
    return str(args.attention_backend) if is_fit else PLAIN_BACKENDS[0]


def scheduler_flags(stage: Stage, args: Any, given: dict[str, Any], depth: int) -> dict[str, Any]:
    """The further flags of a worker that answers requests, and so is one of SGLang's Schedulers."""
    flags = {
        name: value
        for name, value in given.items()
        if flag_group(name) in _SCHEDULER_GROUPS
        and name not in _NOT_FOR_A_SCHEDULER
        and (stage is Stage.TARGET or not name.startswith(_OF_THE_TARGETS_SCHEDULER))
    }
    if stage is Stage.TARGET:
        flags |= {"page_size": args.page_size, "swa_full_tokens_ratio": args.swa_full_tokens_ratio}
    else:
        flags["disable_hybrid_swa_memory"] = True  # it shares its pool with a drafter
    flags |= {name: getattr(args, name) for name in _SCHEDULER_FLAGS}
    if "use_ray" in given and os.path.exists(args.tokenizer_path):
        flags["tokenizer_path"] = os.path.abspath(args.tokenizer_path)
    return (
        flags
        | _speculation_flags(args, given, depth)
        | {"disable_overlap_schedule": "disable_overlap_schedule" in given}
    )


def _speculation_flags(args: Any, given: dict[str, Any], depth: int) -> dict[str, Any]:
    if args.speculative_algorithm == NAME:
        return algorithm_flags(depth)
    flags = {name: value for name, value in given.items() if flag_group(name) == "spec"}
    if "use_ray" in given and os.path.exists(path := flags.get("speculative_draft_model_path", "")):
        flags["speculative_draft_model_path"] = os.path.abspath(path)
    return flags | {name: getattr(args, name) for name in algorithm_flags(depth)}


def limits(args: Any) -> Limits:
    return Limits(
        silence_s=args.nebula_heartbeat_timeout,
        batch_s=args.watchdog_timeout,
        start_s=args.nebula_start_timeout,
        outage_s=args.nebula_outage_timeout,
    )


def host_room(args: Any, given: dict[str, Any]) -> int:
    return int(free_host_bytes() * (given.get("mem_fraction_static", 0.9) if args.device == "cpu" else 0.9))


def settle_budget(
    given: dict[str, Any],
    placements: Sequence[Placement],
    footprints: Mapping[Stage, Footprint],
    host_bytes: int,
    rooms: Sequence[int],
    arena_tokens: int | None,
    gpu_names: Sequence[str] = (),
) -> Budget:
    try:
        return split_memory(
            placements,
            footprints,
            host_bytes=host_bytes,
            gpu_bytes={each.gpu: rooms[each.gpu] for each in placements if each.gpu is not None},
            arena_tokens=arena_tokens,
            cpu_pool_tokens=max(POOL_TOKENS, given.get("context_length", 0)),
            gpu_names=gpu_names,
        )
    except BudgetError as error:
        raise LaunchError(str(error)) from error
