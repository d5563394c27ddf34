"""Our changes to SGLang's API. The hooks sit on its TokenizerManager, under both HTTP and `sgl.Engine`."""

import copy
from collections.abc import Callable
from functools import wraps
from typing import Any

from sgl_kernel_nebula.sampling import noise_key
from sglang_nebula.cluster.sockets import MAX_FRAME_BYTES
from sglang_nebula.compat.requests import SPECULATE_PARAM
from sglang_nebula.errors import UnsupportedError

Hook = Callable[..., Any]

_MAX_LOGPROBS = MAX_FRAME_BYTES // 32  # they take 14 bytes each, and a frame may hold more than one request's
_REFUSED_FIELDS = (
    "image_data",
    "video_data",
    "audio_data",
    "input_embeds",
    "positional_embed_overrides",
    "session_params",
    "custom_logit_processor",
    "return_hidden_states",
    "return_routed_experts",
    "return_indexer_topk",
    "return_sampling_mask",
    "multi_item_delimiter_indices",
    "token_indices_to_pool",
)
# These act on the model of one scheduler, and here there are many.
_REFUSED_CALLS = (
    "open_session",
    "load_lora_adapter",
    "load_lora_adapter_from_tensors",
    "unload_lora_adapter",
    "update_weights_from_disk",
    "update_weights_from_tensor",
    "update_weights_from_distributed",
    "update_weights_from_ipc",
    "begin_weight_update",
    "end_weight_update",
    "init_weights_update_group",
    "destroy_weights_update_group",
    "init_weights_send_group_for_remote_instance",
    "send_weights_to_remote_instance",
    "get_weights_by_name",
    "check_weights",
    "release_memory_occupation",
    "resume_memory_occupation",
    "start_profile",
    "stop_profile",
    "start_expert_distribution_record",
    "stop_expert_distribution_record",
    "dump_expert_distribution_record",
    "slow_down",
    "set_internal_state",
)


def _only_in_nebula(hook: Hook) -> Hook:
    """One process may run a plain engine after one of ours."""

    @wraps(hook)
    def guarded(original: Hook, manager: Any, *args: Any, **kwargs: Any) -> Any:
        if hasattr(manager.server_args, "_deployment"):
            return hook(original, manager, *args, **kwargs)
        return original(manager, *args, **kwargs)

    return guarded


def _refuse(name: str) -> Hook:
    def hook(*args: Any, **kwargs: Any) -> None:
        raise UnsupportedError(name)

    return hook


async def _tokenize(original: Hook, manager: Any, request: Any) -> Any:
    # Before SGLang reads any field: it would fetch an image, for one.
    _check_fields(request)
    return await original(manager, request)


def _validate(original: Hook, manager: Any, request: Any, input_ids: list[int]) -> None:
    """What would crash a worker must not get that far."""
    _check_fields(request)
    vocab_size = manager.model_config.vocab_size
    if not input_ids:
        raise ValueError("the prompt is empty")
    if not 0 <= min(input_ids) <= max(input_ids) < vocab_size:
        raise ValueError(f"input_ids must be from 0 to {vocab_size - 1}")
    if not 0 <= (getattr(request, "top_logprobs_num", 0) or 0) <= vocab_size:
        raise ValueError(f"top_logprobs_num must be from 0 to {vocab_size}")
    if getattr(request, "return_logprob", False) and (request.logprob_start_len or 0) >= 0:
        chunk = manager.server_args._deployment.policy.prefill_chunk
        scored = min(len(input_ids) - (request.logprob_start_len or 0), chunk)
        if (count := scored * ((request.top_logprobs_num or 0) + len(request.token_ids_logprob or ()))) > _MAX_LOGPROBS:
            raise ValueError(
                f"top_logprobs_num and token_ids_logprob ask for {count} logprobs from one chunk of the prompt, "
                f"and the limit is {_MAX_LOGPROBS}"
            )
    original(manager, request, input_ids)


def _check_fields(request: Any) -> None:
    for name in _REFUSED_FIELDS:
        if getattr(request, name, None) not in (None, False, "", []):
            raise UnsupportedError(name)
    params = request.sampling_params or {}
    # SGLang checks the ranges of these, but not their types.
    for name in ("max_new_tokens", "min_new_tokens", "stream_interval"):
        if not isinstance(params.get(name), int | None):
            raise ValueError(f"{name} must be an integer")
    for name in ("json_schema", "regex", "ebnf", "structural_tag"):
        if not isinstance(params.get(name), str | None):
            raise ValueError(f"{name} must be a string")
    if not all(isinstance(bias, int | float) for bias in dict(params.get("logit_bias") or {}).values()):
        raise ValueError("logit_bias must map token ids to numbers")
    if (params.get("beam_width") or 1) > 1:
        raise UnsupportedError("beam_width")
    if not isinstance((params.get("custom_params") or {}).get(SPECULATE_PARAM, True), bool):
        raise ValueError(f"custom_params.{SPECULATE_PARAM} must be true or false")


def _send(original: Hook, manager: Any, tokenized: Any, *args: Any, **kwargs: Any) -> Any:
    """SGLang sends each of `n` choices with one shared SamplingParams, whose seed moves on after each."""
    shared = tokenized.sampling_params
    if shared.n > 1 and shared.sampling_seed is not None:
        tokenized.sampling_params = copy.copy(shared)
        shared.sampling_seed = noise_key(shared.sampling_seed, -1)
    return original(manager, tokenized, *args, **kwargs)


def _report_acceptance(original: Hook, manager: Any, meta_info: dict[str, Any], output: Any, index: int) -> None:
    """SGLang assumes the full depth in every round, but we propose nothing that could not be used."""
    original(manager, meta_info, output, index)
    if "spec_verify_ct" in meta_info:
        proposed = output.spec_num_cap_tokens[index] - meta_info["spec_verify_ct"]
        meta_info["spec_num_proposed_drafts"] = proposed
        meta_info["spec_accept_rate"] = meta_info["spec_num_correct_drafts"] / max(proposed, 1)


_METHOD_HOOKS: dict[str, Hook] = {
    "_tokenize_one_request": _tokenize,
    "_validate_one_request": _validate,
    "_send_one_request": _send,
    "_calculate_spec_decoding_metrics": _report_acceptance,
    **{name: _refuse(name) for name in _REFUSED_CALLS},
}
HOOKS = {
    f"managers.tokenizer_manager.TokenizerManager.{method}": _only_in_nebula(hook)
    for method, hook in _METHOD_HOOKS.items()
}
