"""The flags of SGLang's that we refuse, and why. We honour every other one."""

from typing import NamedTuple

from sglang_nebula.compat.flags import NebulaServerArgs


class Refusal(NamedTuple):
    reason: str
    names: tuple[str, ...]  # the beginnings of flags' names, or whole groups of flags as `group:`
    instead: str = "Leave it out"


_SPEC_FLAGS = (
    *(f"speculative_draft_{name}" for name in ("model_", "load_format", "kv_cache_dtype", "attention_backend")),
    *("speculative_num_steps", "speculative_num_draft_tokens", "speculative_eagle_topk"),
    "speculative_algorithm",
)
_OF_NODES = ("nnodes", "node_rank", "dist_init_addr")
REFUSALS = (
    Refusal(
        "it is for one of SGLang's own drafters", ("spec:",), "Name that with --speculative-algorithm, or leave it out"
    ),
    Refusal(
        "the router, not a second server, decides where a request's KV goes",
        ("disagg:",),
        "Add targets with --nebula-target-workers",
    ),
    Refusal(
        "there is no next token to propose",
        ("exec.dllm:", "is_embedding", "prefill_only_disable_kv_cache", "enable_mis"),
        "Serve this model without --spec-mode",
    ),
    Refusal(
        "our sampler chooses the tokens",
        ("exec.deterministic:", "enable_watermark", "watermark_", "sampling_mask_max_tokens"),
        "Leave it out: for repeatable text, give each request a seed",
    ),
    Refusal(
        "it is recorded by KV slot or for SGLang's own decode batches, and would not follow a request",
        (
            *("enable_return_routed_experts", "enable_return_indexer_topk", "enable_return_aux_hidden_states"),
            *("aux_hidden_state_capture", "return_aux_hidden_state_layer_ids", "enable_mfu_metrics"),
            *("enable_forward_pass_metrics", "kv_canary", "debug_tensor_dump_", "msprobe_dump_config"),
        ),
        "Record it on a server without --spec-mode",
    ),
    Refusal(
        "the arenas need each token's KV in rows of its own, whole on a rank",
        (
            *("enable_page_major_kv_layout", "enable_unified_memory", "enable_hisparse", "hisparse_", "c128_page_size"),
            *("dcp_", "attn_cp_size", "enable_prefill_cp", "cp_strategy", "enable_cp_", "enable_kv_cache_sharding"),
            *("enable_dsa_cache_layer_split", "enable_encoder_swa_", "enable_decoder_swa_", "swa_prefix_tails"),
        ),
        "To fit more KV, use --tp-size or --kv-cache-dtype",
    ),
    Refusal(
        "a snapshot needs a request's whole recurrent state in one slot",
        ("enable_linear_replayssm", "linear_replayssm_", "mamba_radix_cache_strategy", "uses_mamba_radix_cache"),
    ),
    Refusal(
        "restored KV reaches a prefill through SGLang's own radix cache",
        (
            *("radix_cache_backend", "enable_lmcache", "lmcache_", "enable_flexkv", "flexkv_", "enable_linker_"),
            *("enable_unified_cache_external_linker", "unified_cache_external_linker", "enable_session_radix_cache"),
        ),
        "To cache more, raise --max-total-tokens or use --enable-hierarchical-cache",
    ),
    Refusal(
        "a target chooses its own batches, from the requests that are ready",
        (
            *("prefill_decode_interval", "enable_dynamic_chunking", "num_continuous_decode_steps"),
            *("scheduler_recv_interval", "enable_prefill_delayer", "prefill_delayer_", "min_free_slots_delay"),
            *("enable_two_batch_overlap", "tbo_", "pp_max_micro_batch_size", "pp_async_batch_depth"),
            *("enable_lora_overlap_loading", "lora_drain_wait_threshold"),
        ),
        "Tune them with --nebula-target-batch and --chunked-prefill-size",
    ),
    Refusal(
        "the router starts, replaces and resizes workers, each on one machine",
        (
            *(*_OF_NODES, "nccl_port", "gated_launch_port", "dwdp_size"),
            *("elastic_ep_", "ep_join_", "max_ep_size", "enable_dp_attention_local_control_broadcast"),
        ),
        "For several machines use --use-ray, and to resize use /nebula/workers",
    ),
    Refusal(
        "a worker must be able to load its model again, alone and at any time",
        (
            *("weight_cache_mode", "startup_weight_load_mode", "delete_ckpt_after_loading"),
            *("checkpoint_engine_wait_weights_before_ready", "remote_instance_weight_loader_start_seed"),
        ),
        "Keep the checkpoint at --model-path",
    ),
    Refusal(
        "an image's features wait in the router, which sees no GPU, and may be sent to any target",
        ("mm_feature_transport", "enable_mm_global_cache", "mm_global_cache_backend"),
    ),
    Refusal(
        "that server talks to a Scheduler directly", ("grpc_mode", "smg_grpc_mode", "grpc_port"), "Use the HTTP routes"
    ),
)
# Of these groups a pipeline honours only the listed flags.
_IN_A_PIPELINE: dict[str, tuple[str, ...]] = {
    "schedule": (
        *("mem_fraction_static", "max_running_requests", "max_queued_requests", "max_total_tokens"),
        *("chunked_prefill_size", "max_prefill_tokens", "schedule_", "retraction_policy", "priority_scheduling_"),
        *("enable_priority_scheduling", "disable_", "default_priority_value", "abort_on_", "enable_mixed_chunk"),
        *("page_size", "swa_full_tokens_ratio"),
    ),
    "memory": ("disable_radix_cache", "radix_eviction_policy"),
    "exec.features": ("enable_fp32_lm_head", "enable_tf32_matmul", "disable_outlines_disk_cache"),
    "parallel": ("tp_size", "pp_size", "dist_timeout", "enable_p2p_check", "load_balance_method", *_OF_NODES),
    **dict.fromkeys(("lora", "mm", "exec.mamba", "exec.overlap"), ()),
}
_NOT_IN_A_PIPELINE = (
    *("enable_streaming_session", "numa_node", "prefill_attention_backend", "decode_attention_backend"),
    *("enable_eplb", "expert_distribution_recorder_mode"),
)


def flag_group(name: str) -> str:
    return str(NebulaServerArgs._NS_BY_FIELD.get(name, "nebula"))


def reason_to_refuse(name: str, mode: str) -> str | None:
    group = flag_group(name)
    is_honoured = name.startswith(_SPEC_FLAGS) or (mode == "spexis" and name in _OF_NODES)
    for reason, names, instead in () if is_honoured else REFUSALS:
        if name.startswith(names) or f"{group}:" in names:
            return f"{reason}. {instead}"
    is_pooled = name in _NOT_IN_A_PIPELINE or not name.startswith(_IN_A_PIPELINE.get(group, ""))
    return "it is for --spec-mode nebula. Use that mode, or leave it out" if mode == "spexis" and is_pooled else None
