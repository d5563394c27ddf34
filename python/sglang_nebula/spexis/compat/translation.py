"""From SGLang's Req to what the scheduler and the stages need to know about it."""

from random import Random
from typing import Any

from sglang.srt.environ import envs
from sglang.srt.sampling.sampling_params import TOP_K_ALL

from sglang_nebula.protocol.sampling import LogprobQuery, Sampling
from sglang_nebula.spexis.request import Request

# A key of `custom_params`. False opts a request out of speculation.
SPECULATE_PARAM = "nebula_speculate"
# Uniform already, and finite in float32: dividing a masked logit by infinity would give NaN.
_HOTTEST = 1e30


def to_request(req: Any, epoch: int, slots: list[int], seeds: Random) -> Request:
    params = req.sampling_params
    if params.sampling_seed is None:
        # Kept on the Req, so that a retraction does not change it.
        params.sampling_seed = seeds.getrandbits(63)
    return Request(
        epoch,
        tokens=[*req.origin_input_ids, *req.output_ids],
        slots=slots,
        max_length=len(req.origin_input_ids) + params.max_new_tokens,
        sampling=_sampling(req),
        speculate=(params.custom_params or {}).get(SPECULATE_PARAM, True),
    )


def _sampling(req: Any) -> Sampling:
    params = req.sampling_params
    greedy = params.top_k == 1  # which is how SGLang spells temperature 0
    return Sampling(
        prompt_length=len(req.origin_input_ids),
        temperature=0.0 if greedy else min(float(params.temperature), _HOTTEST),
        top_k=None if params.top_k >= TOP_K_ALL else int(params.top_k),
        top_p=float(params.top_p),
        min_p=float(params.min_p),
        seed=int(params.sampling_seed),
        frequency_penalty=float(params.frequency_penalty),
        presence_penalty=float(params.presence_penalty),
        repetition_penalty=float(params.repetition_penalty),
        logit_bias=tuple((int(token), float(bias)) for token, bias in (params.logit_bias or {}).items()),
        min_new_tokens=int(params.min_new_tokens),
        stop_tokens=_stop_tokens(req) if params.min_new_tokens else (),
        logprobs=_logprob_query(req) if req.return_logprob else None,
    )


def _stop_tokens(req: Any) -> tuple[int, ...]:
    tokens = {*(req.sampling_params.stop_token_ids or ()), *(req.eos_token_ids or ())}
    tokens |= {req.tokenizer.eos_token_id, *(req.tokenizer.additional_stop_token_ids or ())}
    return tuple(token for token in tokens if token is not None and 0 <= token < req.vocab_size)


def _logprob_query(req: Any) -> LogprobQuery:
    # A request that was retracted after its prefill has its prompt logprobs already.
    scores_prompt = 0 <= req.logprob_start_len < len(req.origin_input_ids) and not req.output_ids
    return LogprobQuery(
        top=req.logprob.top_logprobs_num,
        token_ids=tuple(req.logprob.token_ids_logprob or ()),
        prompt_from=req.logprob_start_len if scores_prompt else None,
        tempered=req.sampling_params.max_new_tokens > 0 and not envs.SGLANG_RETURN_ORIGINAL_LOGPROB.get(),
    )
