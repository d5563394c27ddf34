"""Reads SGLang's request fields as our own types."""

from collections.abc import Iterable
from typing import Any

from sglang.srt.environ import envs
from sglang.srt.sampling.sampling_params import TOP_K_ALL

from sglang_nebula.protocol.sampling import LogprobQuery, Sampling

# A key of `custom_params`. False opts a request out of speculation.
SPECULATE_PARAM = "nebula_speculate"
CALL_PARAM = "nebula_call"  # from the HTTP server to the router. SGLang's message has no field for it.
GRAMMAR_FIELDS = ("json_schema", "regex", "ebnf", "structural_tag")
# Uniform already, and finite in float32: dividing a masked logit by infinity would give NaN.
_HOTTEST = 1e30


def speculates(params: Any) -> bool:
    return bool((params.custom_params or {}).get(SPECULATE_PARAM, True))


def sampling_of(params: Any, prompt_length: int, stop_tokens: Iterable[int], logprobs: LogprobQuery | None) -> Sampling:
    """`params` are SGLang's SamplingParams, with a seed. `stop_tokens` are the model's own."""
    greedy = params.top_k == 1  # which is how SGLang spells temperature 0
    return Sampling(
        prompt_length=prompt_length,
        temperature=0.0 if greedy else min(float(params.temperature), _HOTTEST),
        top_k=None if params.top_k >= TOP_K_ALL else int(params.top_k),
        top_p=float(params.top_p),
        min_p=float(params.min_p),
        seed=int(params.sampling_seed) % 2**64,
        frequency_penalty=float(params.frequency_penalty),
        presence_penalty=float(params.presence_penalty),
        repetition_penalty=float(params.repetition_penalty),
        logit_bias=tuple((int(token), float(bias)) for token, bias in (params.logit_bias or {}).items()),
        min_new_tokens=int(params.min_new_tokens),
        stop_tokens=_in_range({*(params.stop_token_ids or ()), *stop_tokens}) if params.min_new_tokens else (),
        logprobs=logprobs,
    )


def logprob_query(
    params: Any, top: int, token_ids: Iterable[int] | None, prompt_from: int | None = None
) -> LogprobQuery:
    tempered = params.max_new_tokens > 0 and not envs.SGLANG_RETURN_ORIGINAL_LOGPROB.get()
    return LogprobQuery(top, tuple(token_ids or ()), prompt_from, tempered)


def stop_tokens_of(eos_token_ids: Iterable[int] | None, tokenizer: Any) -> list[int]:
    """The tokens at which SGLang ends any reply of a model."""
    tokens = {*(eos_token_ids or ())}
    if tokenizer is not None:
        tokens |= {tokenizer.eos_token_id, *(tokenizer.additional_stop_token_ids or ())}
    return sorted(token for token in tokens if token is not None)


def _in_range(tokens: set[int]) -> tuple[int, ...]:
    """A client can name any integer, and a message holds only 64 bits."""
    return tuple(sorted(token for token in tokens if 0 <= token < 1 << 31))
