"""Checks the fields of a request as it arrives, before any work is done on it. Each error names its field."""

import math
import re
from collections.abc import Callable, Iterator, Mapping
from numbers import Integral, Real
from typing import Any

from sglang.srt.sampling.sampling_params import MAX_STOP_COUNT, MAX_STOP_REGEX_COUNT, MAX_STOP_REGEX_LEN, SamplingParams

from sglang_nebula.compat.requests import GRAMMAR_FIELDS, SPECULATE_PARAM
from sglang_nebula.compat.time_limit import OutOfTimeError, cpu_time_limit
from sglang_nebula.errors import UnsupportedError

MAX_CHOICES = 1024  # `n`
MAX_REPLIES = 8192  # for one HTTP request: its prompts times `n`
MAX_STOP_LENGTH = 1024  # characters. After each token, SGLang compares every prefix of a stop string.
CHARACTERS_A_TOKEN = 32  # A text that has more for each token of the context is not even tokenized.

_STOP_LIMITS = {"stop": (MAX_STOP_COUNT, MAX_STOP_LENGTH), "stop_regex": (MAX_STOP_REGEX_COUNT, MAX_STOP_REGEX_LEN)}
_STOP_TOKEN_IDS = 1 << 20  # Clients send one list to several models, so an id may be of another vocabulary.
_COMPILE_S = 0.1  # for all of a request's `stop_regex`
_BY_PROMPT = ("sampling_params", "return_logprob", "logprob_start_len", "top_logprobs_num")
# SGLang checks the lengths of these in a batch, but lets a single prompt have a list.
_ALSO_BY_PROMPT = ("rid", "lora_path", "custom_logit_processor", "return_hidden_states", "return_sampling_mask")
_INTEGERS = ("max_new_tokens", "min_new_tokens", "stream_interval", "n", "beam_width", "sampling_seed")
_NUMBERS = (
    "temperature",
    "top_p",
    "top_k",
    "min_p",
    *(f"{kind}_penalty" for kind in ("frequency", "presence", "repetition")),
)
_SWITCHES = ("ignore_eos", "skip_special_tokens", "spaces_between_special_tokens", "no_stop_trim")
_KINDS: dict[str, tuple[Any, str]] = {
    **dict.fromkeys(_INTEGERS, (Integral, "an integer")),
    **dict.fromkeys(_NUMBERS, (Real, "a number")),
    **dict.fromkeys((*_SWITCHES, "ebnf_full_assistant"), (Integral, "true or false")),
    **dict.fromkeys(GRAMMAR_FIELDS, (str, "a string")),
    **dict.fromkeys(("stop", "stop_regex"), (str | list | tuple, "a string or a list of strings")),
    **dict.fromkeys(("logit_bias", "custom_params"), (Mapping, "an object")),
    "stop_token_ids": (list | tuple | set, "a list of token ids"),
    "watermark": (object, ""),
}


def check_request(manager: Any, request: Any, *, is_http: bool) -> None:
    """`request` is a GenerateReqInput that has not been normalized, so any field may be a list, by prompt."""
    for start in _each(request.logprob_start_len):
        if not (isinstance(start, Integral) and -1 <= int(start) < 1 << 31):
            raise ValueError(f"logprob_start_len must be -1 or a position in the prompt, not {start!r}")
    if not _is_within(request.priority or 0, -(1 << 63)):
        raise ValueError("priority must be an integer of 64 bits")
    choices, patterns = 1, set()
    for params in _each(request.sampling_params):
        if not isinstance(params, Mapping):
            raise ValueError("sampling_params must be an object, or a list of them")
        _check_params({**(manager.preferred_sampling_params or {}), **params}, manager.model_config.vocab_size)
        choices = params.get("n", 1)
        patterns.update(_strings(params.get("stop_regex")))
    _check_patterns(patterns)
    prompts = _prompts(request)
    length = len(prompts) if prompts else 1 if choices > 1 else None  # SGLang makes a batch for `n`
    for name in (*_BY_PROMPT, *(() if length else _ALSO_BY_PROMPT)):
        if isinstance(value := getattr(request, name), list) and len(value) != length:
            raise ValueError(f"{name} must have an item for each prompt of a batch, or be no list")
    if is_http and (count := choices * len(prompts or [None])) > MAX_REPLIES:
        raise ValueError(f"the prompts of a batch, times n, are {count} replies, and the limit is {MAX_REPLIES}")
    most = CHARACTERS_A_TOKEN * manager.context_len
    if not manager.allow_auto_truncate and (longest := max(map(len, _each(request.text)), default=0)) > most:
        raise ValueError(
            f"text has {longest} characters, and is longer than the model's context length ({manager.context_len} "
            f"tokens), for which the limit is {most}"
        )


def name_culprit(find_error: Callable[[Any], str | None], body: Any) -> str | None:
    """SGLang's check of a JSON body says what is wrong with a value, but not whose it is."""
    if (error := find_error(body)) is None or not isinstance(body, dict):
        return error
    return next((f"{name}: {own}" for name, part in _parts(body) if (own := find_error(part))), error)


def _parts(body: dict[str, Any]) -> Iterator[tuple[str, dict[str, Any]]]:
    for params in _each(body.get("sampling_params")):
        for name, value in params.items() if isinstance(params, dict) else ():
            yield name, {"sampling_params": {name: value}}
    for name, value in body.items():
        yield name, {name: value}


def _is_within(value: Any, least: int) -> bool:
    """And within 64 bits."""
    return isinstance(value, Real) and not value < least and value < 1 << 63


def _each(value: Any) -> list[Any]:
    return [each for each in (value if isinstance(value, list) else [value]) if each is not None]


def _prompts(request: Any) -> list[Any] | None:
    """Those of a batch, or None for a single one."""
    if request.text is not None:
        if request.text == [] or not all(isinstance(each, str) for each in _each(request.text)):
            raise ValueError("text must be a string, or a list of strings that is not empty")
        return request.text if isinstance(request.text, list) else None
    if ids := request.input_ids:
        return ids if isinstance(ids[0], list) else None
    if (embeds := request.input_embeds) is None or ids is not None:
        return None
    if not (len(embeds) and len(embeds[0])):
        raise ValueError("input_embeds is empty")
    return embeds if isinstance(embeds[0][0], list) else None


def _check_params(params: dict[str, Any], vocab_size: int) -> None:
    for name, value in params.items():
        if name not in _KINDS:
            raise ValueError(f"{name} is not a sampling parameter")
        kind, description = _KINDS[name]
        if not (isinstance(value, kind) or (value is None and name != "n")):
            raise ValueError(f"{name} must be {description}")
    if not 1 <= params.get("n", 1) <= MAX_CHOICES:
        raise ValueError(f"n must be from 1 to {MAX_CHOICES}, not {params['n']}")
    if (params.get("beam_width") or 1) > 1:
        raise UnsupportedError("beam_width")
    for name in ("max_new_tokens", "min_new_tokens", "stream_interval", "top_k"):
        if not -1 <= (params.get(name) or 0) < 1 << 63 or (name == "stream_interval" and params.get(name) in (0, -1)):
            raise ValueError(f"{name} is out of range: {params[name]}")
    num_ids = max(vocab_size, _STOP_TOKEN_IDS)
    for token in params.get("stop_token_ids") or ():
        if not (token is None or (isinstance(token, Integral) and 0 <= int(token) < num_ids)):
            raise ValueError(f"stop_token_ids must be from 0 to {num_ids - 1}, not {token!r}")
    for token, bias in (params.get("logit_bias") or {}).items():
        if not (str(token).strip().isdecimal() and isinstance(bias, Real) and not math.isnan(bias)):
            raise ValueError(f"logit_bias must map token ids, from 0 to {vocab_size - 1}, to numbers")
    if not isinstance((params.get("custom_params") or {}).get(SPECULATE_PARAM, True), bool):
        raise ValueError(f"custom_params.{SPECULATE_PARAM} must be true or false")
    _check_stops(params)
    SamplingParams(**params).verify(vocab_size)


def _check_stops(params: dict[str, Any]) -> None:
    for name, (count, length) in _STOP_LIMITS.items():
        texts = _strings(params.get(name))
        if len(texts) > count or not all(isinstance(each, str) and len(each) <= length for each in texts):
            raise ValueError(f"{name} takes at most {count} strings, of up to {length} characters")


def _strings(value: Any) -> Any:
    return [value] if isinstance(value, str) else value or []


def _check_patterns(patterns: set[str]) -> None:
    if not patterns:
        return
    try:
        with cpu_time_limit(_COMPILE_S):
            for pattern in patterns:
                re.compile(pattern)
    except (re.error, OverflowError, RecursionError) as error:
        raise ValueError(f"stop_regex {pattern!r} is not a regular expression: {error}") from None
    except OutOfTimeError:
        raise ValueError(f"stop_regex took more than the limit of {_COMPILE_S:g} s of CPU time to compile") from None
