"""From SGLang's Req to what the scheduler and the stages need to know about it."""

from random import Random
from typing import Any

from sglang_nebula.compat.requests import logprob_query, sampling_of, speculates, stop_tokens_of
from sglang_nebula.protocol.sampling import LogprobQuery
from sglang_nebula.spexis.request import Request


def to_request(req: Any, epoch: int, slots: list[int], seeds: Random) -> Request:
    params = req.sampling_params
    if params.sampling_seed is None:
        # Kept on the Req, so that a retraction does not change it.
        params.sampling_seed = seeds.getrandbits(63)
    stop_tokens = stop_tokens_of(req.eos_token_ids, req.tokenizer) if params.min_new_tokens else ()
    logprobs = _logprob_query(req) if req.return_logprob else None
    return Request(
        epoch,
        tokens=[*req.origin_input_ids, *req.output_ids],
        slots=slots,
        max_length=len(req.origin_input_ids) + params.max_new_tokens,
        sampling=sampling_of(params, len(req.origin_input_ids), stop_tokens, logprobs),
        speculate=speculates(params),
    )


def _logprob_query(req: Any) -> LogprobQuery:
    # A request that was retracted after its prefill has its prompt logprobs already.
    scores_prompt = 0 <= req.logprob_start_len < len(req.origin_input_ids) and not req.output_ids
    prompt_from = req.logprob_start_len if scores_prompt else None
    return logprob_query(req.sampling_params, req.logprob.top_logprobs_num, req.logprob.token_ids_logprob, prompt_from)
