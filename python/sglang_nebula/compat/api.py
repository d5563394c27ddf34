"""Our changes to SGLang's API. The hooks sit on its TokenizerManager, under both HTTP and `sgl.Engine`."""

import asyncio
import copy
import os
import sys
from functools import wraps
from itertools import count
from typing import Any

from fastapi import BackgroundTasks
from sglang.srt.managers.io_struct import GenerateReqInput
from sglang.srt.runtime_context import get_exec

from sgl_kernel_nebula.sampling import noise_key
from sglang_nebula.cluster.sockets import MAX_FRAME_BYTES
from sglang_nebula.compat import logprob_limits, stopping
from sglang_nebula.compat.fields import check_request
from sglang_nebula.compat.hooks import Hook
from sglang_nebula.compat.requests import CALL_PARAM
from sglang_nebula.compat.secrets import hide_in_command, secrets_of
from sglang_nebula.errors import UnsupportedError

_LONG_TEXT = 10_000  # characters, which take some milliseconds to tokenize
_ABORT_AFTER_S = 2.0  # as in SGLang
_serials = count()  # of requests, whose ids are their clients' to choose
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


def _generate(original: Hook, manager: Any, request: Any, http_request: Any = None) -> Any:
    admit(manager, request, is_http=http_request is not None)
    return original(manager, request, http_request)


def admit(manager: Any, request: Any, *, is_http: bool) -> None:
    """Once for each request."""
    if not hasattr(request, "_serial"):
        stopping.refuse_if_stopping(manager)
        if isinstance(request, GenerateReqInput):
            check_request(manager, request, is_http=is_http)
        request._serial = next(_serials)


async def _tokenize(original: Hook, manager: Any, request: Any) -> Any:
    # Before SGLang reads any field: it would fetch an image, for one.
    _check_fields(manager, request)
    await asyncio.sleep(0)  # other clients get a turn between the prompts of a batch
    return await original(manager, request)


async def _tokenize_texts(original: Hook, manager: Any, texts: Any, *args: Any, **kwargs: Any) -> Any:
    """A long text is tokenized on a thread. Only SGLang's dynamic batcher, which has one of its own, needs the loop."""
    work, is_single = original(manager, texts, *args, **kwargs), isinstance(texts, str)
    length = len(texts) if is_single else sum(map(len, texts or ()))
    if length < _LONG_TEXT or (is_single and manager.async_dynamic_batch_tokenizer):
        return await work
    return await asyncio.to_thread(asyncio.run, work)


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
    if getattr(request, "return_logprob", False):
        logprob_limits.check_count(request, len(input_ids or embeds or ()), manager.context_len)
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


def _make_message(original: Hook, manager: Any, request: Any, *args: Any, **kwargs: Any) -> Any:
    message = original(manager, request, *args, **kwargs)
    if getattr(request, "return_logprob", False) and logprob_limits.prefers_arrays(
        request, len(message.input_ids or ())
    ):
        message.return_flat_raw_top_logprobs = True
    if call := getattr(manager.rid_to_state.get(request.rid), "call", None):
        params = message.sampling_params
        params.custom_params = (params.custom_params or {}) | {CALL_PARAM: call}
    return message


def _stream(original: Hook, manager: Any, obj: Any, state: Any, request: Any = None) -> Any:
    outputs = original(manager, obj, state, request)
    wants_lists = getattr(obj, "return_logprob", False) and not obj.return_flat_raw_top_logprobs
    return logprob_limits.with_lists(manager, state, outputs) if wants_lists else outputs


def _open_states(original: Hook, manager: Any, request: Any, *args: Any) -> None:
    original(manager, request, *args)
    serial = getattr(request, "_serial", None)
    call = f"{os.getpid()}.{serial}" if isinstance(request.rid, list) else None
    for rid in _rids(request):
        state = manager.rid_to_state[rid]
        state.serial, state.call = serial, call


def _rids(request: Any) -> list[str]:
    return request.rid if isinstance(request.rid, list) else [request.rid]


def _abort_after_stream(original: Hook, manager: Any, request: Any) -> BackgroundTasks:
    """In case its client has gone. SGLang goes by the `rid` alone, which a newer request may have by then."""

    async def abort() -> None:
        await asyncio.sleep(_ABORT_AFTER_S)
        for rid in _rids(request) if hasattr(request, "_serial") else ():
            if getattr(manager.rid_to_state.get(rid), "serial", None) == request._serial:
                manager.abort_request(rid)

    tasks = BackgroundTasks()
    tasks.add_task(abort)
    return tasks


async def _send(original: Hook, manager: Any, tokenized: Any, *args: Any, **kwargs: Any) -> Any:
    """SGLang sends each of `n` choices with one shared SamplingParams, whose seed moves on after each."""
    shared = tokenized.sampling_params
    if shared.n > 1 and shared.sampling_seed is not None:
        tokenized.sampling_params = copy.copy(shared)
        shared.sampling_seed = noise_key(shared.sampling_seed, -1)
    if shared.n > 1:
        await asyncio.sleep(0)
    return await original(manager, tokenized, *args, **kwargs)


def _report_acceptance(original: Hook, manager: Any, meta_info: dict[str, Any], output: Any, index: int) -> None:
    """SGLang assumes the full depth in every round, but we propose nothing that could not be used."""
    original(manager, meta_info, output, index)
    if "spec_verify_ct" in meta_info:
        proposed = output.spec_num_cap_tokens[index] - meta_info["spec_verify_ct"]
        meta_info["spec_num_proposed_drafts"] = proposed
        meta_info["spec_accept_rate"] = meta_info["spec_num_correct_drafts"] / max(proposed, 1)


def _dump_without_secrets(original: Hook, manager: Any, *args: Any, **kwargs: Any) -> Any:
    """The dump has the command line."""
    sys.argv[1:] = [hide_in_command(f" {each}", manager.server_args)[1:] for each in sys.argv[1:]]
    return original(manager, *args, **kwargs)


def _flags_for_dump(original: Hook, manager: Any) -> Any:
    return manager.server_args.resolved_dict() if secrets_of(manager.server_args) else original(manager)


_METHOD_HOOKS: dict[str, Hook] = {
    "generate_request": _generate,
    "_init_req_state": _open_states,
    "_tokenize_one_request": _tokenize,
    "_tokenize_texts": _tokenize_texts,
    "_create_tokenized_object": _make_message,
    "_stream_one_response": _stream,
    "dump_requests_before_crash": _dump_without_secrets,
    "_server_args_for_dump": _flags_for_dump,
    "create_abort_task": _abort_after_stream,
    "_validate_one_request": _validate,
    "_send_one_request": _send,
    "_calculate_spec_decoding_metrics": _report_acceptance,
    **{name: _refuse(name) for name in (*_REFUSED_CALLS, *_CALLS_OF_TARGETS)},
}
HOOKS = {
    f"managers.tokenizer_manager.TokenizerManager.{method}": _only_in_nebula(hook)
    for method, hook in _METHOD_HOOKS.items()
} | {
    "managers.tokenizer_manager.SignalHandler.running_phase_sigquit_handler": stopping.fail_requests_first,
}
