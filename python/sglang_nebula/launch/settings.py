"""The parts of a Deployment that both modes read from the flags alike."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

from sglang.srt.utils.common import get_free_cpu_memory

from sglang_nebula.cluster.budget import (
    Budget,
    BudgetError,
    Footprint,
    Placement,
    split_memory,
)
from sglang_nebula.compat.cpu.platform import ATTENTION_BACKEND, POOL_TOKENS
from sglang_nebula.policy.router.supervisor import Limits
from sglang_nebula.errors import LaunchError
from sglang_nebula.launch.supported import flag_group
from sglang_nebula.protocol.stage import Stage

# Those whose verify pass takes a plain causal chain. The first replaces an unsupported default.
_GPU_BACKENDS = ("flashinfer", "fa3", "triton")
_WORKER_FLAGS = {"log_level", "page_size", "dist_timeout", "enable_p2p_check", "random_seed", "forward_hooks"}
_DRAFT_MODEL_FLAGS = {"trust_remote_code", "download_dir", "json_model_override_args", "model_impl"}


def prefill_chunk(args: Any) -> int:
    return int(min(limit for limit in (args.chunked_prefill_size, args.max_prefill_tokens) if limit > 0))


def model_flags(stage: Stage, args: Any, given: dict[str, Any]) -> dict[str, Any]:
    """A worker's flags, but for sizes. The draft is an ordinary model to SGLang, so it gets decode graphs."""
    flags = {name: value for name, value in given.items() if name in _WORKER_FLAGS or "exec." in flag_group(name)}
    flags |= {"device": args.device, "dtype": args.dtype, "disable_overlap_schedule": True}
    if stage is Stage.TARGET:
        flags |= {name: value for name, value in given.items() if flag_group(name) == "model"}
        flags |= {"model_path": args.model_path, "dtype": args.dtype}
    else:
        flags |= {name: value for name, value in given.items() if name in _DRAFT_MODEL_FLAGS}
        flags |= {
            "model_path": args.speculative_draft_model_path,
            "revision": given.get("speculative_draft_model_revision"),
            "load_format": given.get("speculative_draft_load_format", given.get("load_format", "auto")),
            "decrypted_config_file": args.decrypted_draft_config_file,
            "quantization": args.speculative_draft_model_quantization,
            "kv_cache_dtype": args.speculative_draft_kv_cache_dtype or args.kv_cache_dtype,
        }
        if args.nebula_draft_dtype is not None and (args.nebula_draft_dtype, args.device) != ("auto", "cpu"):
            flags["dtype"] = args.nebula_draft_dtype
        if "speculative_draft_attention_backend" in given:
            flags["attention_backend"] = given["speculative_draft_attention_backend"]

    if "use_ray" in given and os.path.exists(flags["model_path"]):
        flags["model_path"] = os.path.abspath(flags["model_path"])  # an actor has its own working directory
    if args.device == "cpu":
        flags["disable_custom_all_reduce"] = True
    supported = (ATTENTION_BACKEND,) if args.device == "cpu" else _GPU_BACKENDS
    # SGLang's choice suits this machine's GPUs, and those of a cluster may be older.
    default = args.attention_backend if args.attention_backend in supported and "use_ray" not in given else supported[0]
    if flags.setdefault("attention_backend", default) not in supported:
        raise LaunchError(
            f"--attention-backend {flags['attention_backend']} is not supported with --spec-mode; "
            f"use {' or '.join(supported)}"
        )
    return flags


def limits(args: Any) -> Limits:
    return Limits(
        silence_s=args.nebula_heartbeat_timeout,
        batch_s=args.watchdog_timeout,
        start_s=args.nebula_start_timeout,
        outage_s=args.nebula_outage_timeout,
    )


def host_room(args: Any, given: dict[str, Any]) -> int:
    return int(get_free_cpu_memory() * (given.get("mem_fraction_static", 0.9) if args.device == "cpu" else 0.9))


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
