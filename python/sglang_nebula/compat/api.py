"""Our changes to SGLang's API. The hooks sit on its TokenizerManager, under both HTTP and `sgl.Engine`."""

import copy
from collections.abc import Callable
from functools import wraps
from typing import Any

from sglang.srt.runtime_context import get_exec

from sgl_kernel_nebula.sampling import noise_key
from sglang_nebula.cluster.sockets import MAX_FRAME_BYTES
from sglang_nebula.compat.requests import SPECULATE_PARAM
from sglang_nebula.errors import UnsupportedError

Hook = Callable[..., Any]

_MAX_LOGPROBS = MAX_FRAME_BYTES // 32  # they take 14 bytes each, and a frame may hold more than one request's
_FLOAT_BYTES = 9  # in msgpack
_MEDIA = ("image_data", "video_data", "audio_data")
_REFUSED_FIELDS = (
    *("return_routed_experts", "return_indexer_topk", "return_sampling_mask"),
    *("multi_item_delimiter_indices", "token_indices_to_pool"),
)
# These are for one Scheduler, and here there are many.
_REFUSED_CALLS = (
    *("init_weights_send_group_for_remote_instance", "send_weights_to_remote_instance"),
    *("slow_down", "set_internal_state"),
)
# Only targets that are SGLang's Schedulers have these: a pipeline and the draft port do not.
_FIELDS_OF_TARGETS = (
    *(*_MEDIA, "input_embeds", "positional_embed_overrides"),
    *("session_params", "custom_logit_processor", "return_hidden_states"),
)
# Each with the setting that allows it. SGLang's own refusals do not name the field.
_FIELDS_TO_ENABLE = {
    "custom_logit_processor": "enable_custom_logit_processor",
    "return_hidden_states": "return_hidden_states_mode",
}
_CALLS_OF_TARGETS = (
    *("open_session", "load_lora_adapter", "load_lora_adapter_from_tensors", "unload_lora_adapter"),
    *(f"update_weights_from_{source}" for source in ("disk", "tensor", "distributed", "ipc")),
    *("begin_weight_update", "end_weight_update", "init_weights_update_group", "destroy_weights_update_group"),
    *("get_weights_by_name", "check_weights", "release_memory_occupation", "resume_memory_occupation"),
    *("start_profile", "stop_profile"),
    *(f"{action}_expert_distribution_record" for action in ("start", "stop", "dump")),
)


def _only_in_nebula(hook: Hook) -> Hook:
    """One process may run a plain engine after one of ours."""

    @wraps(hook)
    def guarded(original: Hook, manager: Any, *args: Any, **kwargs: Any) -> Any:
        if hasattr(manager.server_args, "_deployment"):
            return hook(original, manager, *args, **kwargs)
        return original(manager, *args, **kwargs)

    return guarded


def _has_targets(manager: Any) -> bool:
    return bool(manager.server_args.spec_mode == "nebula")


def _refuse(name: str) -> Hook:
    def hook(original: Hook, manager: Any, *args: Any, **kwargs: Any) -> Any:
        if name in _CALLS_OF_TARGETS and _has_targets(manager):
            return original(manager, *args, **kwargs)
        raise UnsupportedError(name)

    return hook


async def _tokenize(original: Hook, manager: Any, request: Any) -> Any:
    # Before SGLang reads any field: it would fetch an image, for one.
    _check_fields(manager, request)
    return await original(manager, request)


def _validate(original: Hook, manager: Any, request: Any, input_ids: list[int]) -> None:
    """What would crash a worker must not get that far."""
    _check_fields(manager, request)
    vocab_size, embeds = manager.model_config.vocab_size, getattr(request, "input_embeds", None)
    if not (input_ids or embeds or getattr(request, "session_params", None)):
        raise ValueError("the prompt is empty")
    has_media = any(getattr(request, name, None) for name in _MEDIA)  # whose tokens SGLang has put in
    if input_ids and not (min(input_ids) >= 0 and (has_media or max(input_ids) < vocab_size)):
        raise ValueError(f"input_ids must be from 0 to {vocab_size - 1}")
    _check_vectors(manager.model_config, request, len(input_ids or embeds or ()))
    if not 0 <= (getattr(request, "top_logprobs_num", 0) or 0) <= vocab_size:
        raise ValueError(f"top_logprobs_num must be from 0 to {vocab_size}")
    if getattr(request, "return_logprob", False) and (request.logprob_start_len or 0) >= 0:
        chunk = manager.server_args._deployment.policy.prefill_chunk
        scored = min(len(input_ids or ()) - (request.logprob_start_len or 0), chunk)
        if (count := scored * ((request.top_logprobs_num or 0) + len(request.token_ids_logprob or ()))) > _MAX_LOGPROBS:
            raise ValueError(
                f"top_logprobs_num and token_ids_logprob ask for {count} logprobs from one chunk of the prompt, "
                f"and the limit is {_MAX_LOGPROBS}"
            )
    original(manager, request, input_ids)


def _check_vectors(config: Any, request: Any, prompt_length: int) -> None:
    width = config.hidden_size
    if any(len(each) != width for each in getattr(request, "input_embeds", None) or ()):
        raise ValueError(f"each of input_embeds must have {width} numbers")
    if getattr(request, "return_hidden_states", False) is True:
        new_tokens = (request.sampling_params or {}).get("max_new_tokens", 128)
        length = config.context_len if new_tokens is None else prompt_length + new_tokens
        if length > (most := MAX_FRAME_BYTES // 4 // _FLOAT_BYTES // width):
            raise ValueError(f"return_hidden_states allows {most} tokens, with the prompt and max_new_tokens")


def _check_fields(manager: Any, request: Any) -> None:
    def has(name: str) -> bool:
        return getattr(request, name, None) not in (None, False, "", [])

    for name in filter(has, _REFUSED_FIELDS if _has_targets(manager) else (*_REFUSED_FIELDS, *_FIELDS_OF_TARGETS)):
        raise UnsupportedError(name)
    for name in filter(has, _FIELDS_TO_ENABLE):
        if not getattr(get_exec().features, setting := _FIELDS_TO_ENABLE[name]):
            raise ValueError(f"{name} needs a server that is launched with --{setting.replace('_', '-')}")
    for name in filter(has, _MEDIA):
        if manager.mm_processor is None:
            raise ValueError(f"{name} is not supported by this model")
        if has("session_params"):
            raise UnsupportedError(f"{name} in a session")
    if has("input_embeds") and has("session_params"):
        raise UnsupportedError("input_embeds in a session")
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
    **{name: _refuse(name) for name in (*_REFUSED_CALLS, *_CALLS_OF_TARGETS)},
}
HOOKS = {
    f"managers.tokenizer_manager.TokenizerManager.{method}": _only_in_nebula(hook)
    for method, hook in _METHOD_HOOKS.items()
}
