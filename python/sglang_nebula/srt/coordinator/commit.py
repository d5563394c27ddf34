"""Commits a verdict's tokens to SGLang's Req, one at a time, exactly as plain decoding would have.

SGLang's own path for a run of tokens checks stops in list order rather than by position.
"""

from dataclasses import dataclass, field
from typing import Any

from sglang.srt.layers.logits_processor import LogitsProcessorOutput

from sglang_nebula.core.request import Request
from sglang_nebula.core.scheduler import Verdict
from sglang_nebula.protocol.sampling import Logprobs


@dataclass(eq=False)
class LiveRequest:
    """An admitted request, as SGLang and the core each know it."""

    req: Any
    core: Request
    pages: list[int]  # a copy of its row of SGLang's page table, which the core reads as it grows
    spare_pages: Any = None  # for the tail of a compressed prompt
    guessed: int = 0  # tokens of the round so far
    prompt_logprobs: dict[int, Logprobs] = field(default_factory=dict)


def commit(live: LiveRequest, verdict: Verdict, processor: Any) -> int:
    """Returns the tokens of the round that this ends, if any. `processor` is SGLang's SchedulerBatchResultProcessor.

    A pipeline's round is a run of right guesses and the token after them.
    """
    req, outcome = live.req, verdict.outcome
    live.prompt_logprobs |= outcome.prompt_logprobs
    kept = 0
    while kept < len(outcome.tokens) and not req.finished():
        token = outcome.tokens[kept]
        if req.return_logprob:
            _add_logprobs(live, token, outcome.logprobs[kept], processor.logprob_result_processor)
        req.output_ids.append(token)
        processor._maybe_update_reasoning_tokens(req, token)
        req.update_finish_state()
        if req.grammar is not None:
            processor._accept_grammar_tokens(req, token)
            req.grammar.finished = req.finished()
        kept += 1

    if not kept:
        return 0
    req.kv.kv_committed_len = req.seqlen - 1
    if verdict.ends_prefill:
        req.time_stats.set_prefill_finished_time()
        return 0
    req.time_stats.set_last_decode_finish_time()
    if verdict.goes_on and not req.finished():
        live.guessed += kept
        return 0
    earlier, live.guessed = live.guessed, 0
    if live.core.speculate:
        req.spec_verify_ct += 1
        # Proposals past a stop count as never made.
        accepted = min(outcome.accepted + verdict.goes_on, kept)
        req.spec_num_correct_drafts += earlier + accepted
        req.spec_num_cap_tokens += 1 + earlier + (kept if accepted == kept else verdict.proposed)
        req.update_spec_correct_drafts_histogram(earlier + accepted)
    return earlier + kept


def _add_logprobs(live: LiveRequest, token: int, logprobs: Logprobs, processor: Any) -> None:
    req, query = live.req, live.core.sampling.logprobs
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
