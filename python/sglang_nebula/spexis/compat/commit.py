"""Commits a verdict's token to SGLang's Req, exactly as plain decoding would have."""

from dataclasses import dataclass, field
from typing import Any

from sglang.srt.layers.logits_processor import LogitsProcessorOutput

from sglang_nebula.protocol.sampling import Logprobs
from sglang_nebula.spexis.request import Request
from sglang_nebula.spexis.scheduler import Verdict


@dataclass(eq=False)
class LiveRequest:
    """An admitted request, as SGLang and the pipeline's scheduler each know it."""

    req: Any
    request: Request
    guessed: int = 0  # tokens of the round so far
    prompt_logprobs: dict[int, Logprobs] = field(default_factory=dict)


def commit(live: LiveRequest, verdict: Verdict, processor: Any) -> int:
    """Returns the tokens of the round that this ends, if any. `processor` is SGLang's SchedulerBatchResultProcessor.

    A round is a run of right guesses and the token after them.
    """
    req, outcome = live.req, verdict.outcome
    live.prompt_logprobs |= outcome.prompt_logprobs
    if (token := outcome.token) is None:
        return 0
    if outcome.logprobs:
        _add_logprobs(live, token, outcome.logprobs, processor.logprob_result_processor)
    req.output_ids.append(token)
    processor._maybe_update_reasoning_tokens(req, token)
    req.update_finish_state()
    if req.grammar is not None:
        processor._accept_grammar_tokens(req, token)
        req.grammar.finished = req.finished()

    req.kv.kv_committed_len = req.seqlen - 1
    if verdict.ends_prefill:
        req.time_stats.set_prefill_finished_time()
        return 0
    req.time_stats.set_last_decode_finish_time()
    if verdict.goes_on and not req.finished():
        live.guessed += 1
        return 0
    earlier, live.guessed = live.guessed, 0
    if live.request.speculate:
        req.spec_verify_ct += 1
        req.spec_num_correct_drafts += earlier + verdict.goes_on
        req.spec_num_cap_tokens += 1 + earlier + verdict.is_followed
        req.update_spec_correct_drafts_histogram(earlier + verdict.goes_on)
    return earlier + 1


def _add_logprobs(live: LiveRequest, token: int, logprobs: Logprobs, processor: Any) -> None:
    req, query = live.req, live.request.sampling.logprobs
    assert query is not None
    queried_ids = list(query.token_ids)
    output = LogitsProcessorOutput(
        next_token_logits=None,
        # A request for no tokens gets the distribution of the next one, but no choice from it.
        next_token_logprobs=[logprobs.value] if req.sampling_params.max_new_tokens else None,
        next_token_top_logprobs_val=[logprobs.top_values],
        next_token_top_logprobs_idx=[logprobs.top_ids],
        next_token_token_ids_logprobs_val=[logprobs.queried_values],
        next_token_token_ids_logprobs_idx=[queried_ids],
    )
    rows: list[Logprobs] = []
    if query.prompt_from is not None and not req.output_ids:
        scored = range(query.prompt_from + 1, len(req.origin_input_ids))
        # SGLang expects a last row for the token after the prompt, and discards it.
        rows = [*(live.prompt_logprobs[position] for position in scored), logprobs]
        live.prompt_logprobs.clear()
        output.input_token_logprobs = tuple(row.value for row in rows)
        output.input_top_logprobs_val = [[row.top_values for row in rows]]
        output.input_top_logprobs_idx = [[row.top_ids for row in rows]]
        output.input_token_ids_logprobs_val = [[row.queried_values for row in rows]]
        output.input_token_ids_logprobs_idx = [[queried_ids] * len(rows)]
    processor.add_logprob_return_values(0, req, 0, [token], len(rows), output)
