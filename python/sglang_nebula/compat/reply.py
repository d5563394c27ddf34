"""SGLang's record of one request on a target, with our stop check and a way to go on from another worker's reply."""

import math
import time
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import fields
from http import HTTPStatus
from typing import Any

import msgspec
import numpy as np
import torch
from sglang.srt.managers.mm_utils import extend_mrope_positions_for_retracted_request
from sglang.srt.managers.schedule_batch import FINISH_ABORT, Req
from sglang.srt.managers.scheduler_components.output_streamer import DEFAULT_FORCE_STREAM_INTERVAL
from sglang.srt.runtime_context import get_observability
from sglang.srt.sampling.custom_logit_processor import CustomLogitProcessor

from sglang_nebula.compat.moving import FINISH_LENGTH
from sglang_nebula.compat.outputs import decode_other, encode_other
from sglang_nebula.compat.requests import GRAMMAR_FIELDS, speculates
from sglang_nebula.compat.time_limit import OutOfTimeError, cpu_time_limit
from sglang_nebula.policy.forecast import Outlook
from sglang_nebula.policy.worker.target_request import TargetRequest
from sglang_nebula.protocol.leases import Abort, Resume
from sglang_nebula.protocol.sampling import Logprobs
from sglang_nebula.sampling.grammar import ThreadedGrammar

ClientKey = tuple[str, str | None]  # a request's `rid` is unique only within its HTTP process
Outcome = bool | str  # of work that each rank times: whether it is done, or why it has failed
Agree = Callable[[list[Outcome]], list[Outcome]]  # gives the first rank's

# The CPU time for a request's `stop_regex`: the most that it can save up, and what each token adds.
_REGEX_MOST_S, _REGEX_TOKEN_S = 0.1, 0.005
_SLOW_REGEX = (
    f"The stop_regex of this request took more than the limit of {1e3 * _REGEX_TOKEN_S:g} ms of CPU time a token, "
    f"or {_REGEX_MOST_S:g} s at once. Avoid repeats within repeats."
)


class _HiddenStates(list[Any]):
    """A block for the prompt, then a row for each token. SGLang appends a block for any prefill, even a later one."""

    def append(self, block: Any) -> None:
        super().append(block[-1] if self else block)


class Reply(Req):
    # What every round touches. In slots these lie together, and not among SGLang's hundreds of fields.
    __slots__ = (
        *("request", "row", "speculates", "_send_every", "_surely_runs_to", "_stop_tokens"),
        *("output_ids", "kv", "grammar", "finished_reason", "send_token_offset"),
        *("spec_verify_ct", "spec_num_correct_drafts", "spec_num_cap_tokens", "spec_correct_drafts_histogram"),
    )
    ends_within = 0  # by the length predictor
    was_delayed = False
    arrived_at = 0.0  # at the router, on SGLang's clock
    agree: Agree
    _regex_left_s = _REGEX_MOST_S
    _tail: str | None = None
    # SGLang's own.
    grammar: Any
    finished_reason: Any
    stream: bool
    logprob_start_len: int
    spec_verify_ct: int
    spec_num_correct_drafts: int
    spec_num_cap_tokens: int
    to_finish: Any
    hidden_states: list[Any]

    def take_up(
        self, request: TargetRequest, resume: Resume | None, processor: Any, model_stop_tokens: list[int]
    ) -> None:
        """`processor` is SGLang's SchedulerBatchResultProcessor."""
        self.request, self._processor = request, processor
        self.row = 0  # of the device's table of slots. SGLang forgets it at the end, before the last write-back.
        params = self.sampling_params
        self.speculates = speculates(params)
        # SGLang takes its latency metrics from the pieces of a reply, even of one that is not streamed.
        unstreamed = DEFAULT_FORCE_STREAM_INTERVAL if get_observability().enable_metrics else math.inf
        self._send_every = 1 if self.stream else unstreamed
        # Short of this length, only a stop token can end it, and nothing else needs to see each token.
        reasons = self.require_reasoning or processor.model_config.self_opened_think_start_ids
        reasons = reasons or self.custom_logit_processor
        self._surely_runs_to = 0 if reasons or params.stop_strs or params.stop_regex_strs else params.max_new_tokens - 1
        self._stop_tokens = frozenset((*model_stop_tokens, *(params.stop_token_ids or ())))
        if output := request.tokens[len(self.origin_input_ids) :]:
            self.output_ids.extend(output)
            processor._maybe_update_reasoning_tokens(self, list(output))
            self.retracted_stain = True  # so that no later prefill counts its tokens as cached
        if resume:
            self._resume(resume)

    @property
    def key(self) -> ClientKey:
        return self.rid, self.http_worker_ipc

    @property
    def is_finished(self) -> bool:
        return self.finished_reason is not None

    @property
    def has_stopped_by_itself(self) -> bool:
        return not isinstance(self.finished_reason, FINISH_ABORT | FINISH_LENGTH | None)

    @property
    def has_grammar(self) -> bool:
        return self.grammar is not None

    @property
    def logprobs_a_prompt_token(self) -> int:
        is_scored = 0 <= self.logprob_start_len < len(self.origin_input_ids)
        return int(self.logprob.top_logprobs_num + len(self.logprob.token_ids_logprob or ())) if is_scored else 0

    @property
    def most_reusable_tokens(self) -> int:
        """The rest must be computed, for their logits."""
        return int(self._compute_max_prefix_len(self.seqlen))

    def outlook(self, num_shared_tokens: int = 0) -> Outlook:
        output = len(self.output_ids)
        most_left = self.sampling_params.max_new_tokens - output
        return Outlook(self.seqlen - num_shared_tokens, output, most_left, self.ends_within)

    def masks(self, proposals: list[int]) -> list[bytes]:
        masks: list[bytes] = self.grammar.masks(proposals)
        return masks

    @property
    def grammar_field(self) -> str:
        return next((name for name in GRAMMAR_FIELDS if getattr(self.sampling_params, name)), "grammar")

    def fail_at_next_token(self, abort: Abort) -> None:
        self.to_finish = FINISH_ABORT(abort.message, HTTPStatus(abort.status or HTTPStatus.BAD_REQUEST))

    @property
    def num_slots(self) -> int:
        return int(self.kv.kv_allocated_len)

    @property
    def is_short_of_minimum(self) -> bool:
        return bool(len(self.output_ids) < self.sampling_params.min_new_tokens)

    @property
    def position_offset(self) -> int:
        """An image takes fewer rotary positions than tokens, in a model whose positions have three axes."""
        shift = self.multimodal_inputs and self.multimodal_inputs.mrope_position_delta
        return 0 if shift is None else int(shift)

    def process_logits(self, logits: torch.Tensor) -> torch.Tensor:
        """With the client's own processor. If that fails, so does this request, and no other."""
        try:
            process = CustomLogitProcessor.from_str(self.custom_logit_processor)
            return logits.copy_(process(logits.clone(), [self.sampling_params.custom_params]))
        except Exception as error:
            self.to_finish = FINISH_ABORT(f"custom_logit_processor failed: {error!r}", HTTPStatus.BAD_REQUEST)
            return logits

    def add_hidden_state(self, state: list[float]) -> None:
        if not self.is_finished:
            self.hidden_states[len(self.hidden_states) if self.return_hidden_states is True else 0 :] = [state]

    def catch_up(self) -> None:
        """Once SGLang has read its images and compiled its grammar. The reply may have begun elsewhere."""
        if len(self.origin_input_ids) != self.request.sampling.prompt_length and not self.to_finish:
            message = "This model expands images only in its scheduler, which --spec-mode does not support."
            self.to_finish = FINISH_ABORT(message, HTTPStatus.BAD_REQUEST)
        if (images := self.multimodal_inputs) and images.mrope_positions is not None:
            count = len(self.output_ids)
            images.mrope_positions = extend_mrope_positions_for_retracted_request(images.mrope_positions, count)
        if self.grammar is not None and not self.to_finish:
            self._surely_runs_to = 0
            self.grammar = ThreadedGrammar(self.grammar, self.vocab_size, self.output_ids)

    def abandon_grammar(self) -> None:
        if isinstance(self.grammar, Future):
            self.grammar.cancel()
        elif isinstance(self.grammar, ThreadedGrammar):
            self.grammar.abandon()

    def commit(self, run: list[int], num_proposals: int | None, logprobs: list[Logprobs] | None) -> bool:
        """Append a verdict's tokens, and cut `run` where the reply ends. Returns whether it has any to send.

        With no `num_proposals`, the caller counts the round.
        """
        output, accepted = self.output_ids, len(run) - 1
        if len(output) + accepted < self._surely_runs_to and self._stop_tokens.isdisjoint(run):
            output.fromlist(run)
        elif not self._append_singly(run) and accepted >= len(run):  # proposals past a stop count as never made
            accepted = num_proposals = len(run)
        if logprobs:
            self._add_logprobs(run, logprobs)
        self.kv.kv_committed_len += len(run)
        if num_proposals is not None:
            self.count_round(accepted, num_proposals)
        if len(output) - self.send_token_offset < self._send_every and self.finished_reason is None:
            return False
        self.stream = True  # or SGLang would send only at exact multiples of its interval, which a run can skip
        return True

    def count_round(self, accepted: int, num_proposals: int) -> None:
        if self.speculates:
            self.spec_verify_ct += 1
            self.spec_num_correct_drafts += accepted
            self.spec_num_cap_tokens += 1 + num_proposals
            try:
                self.spec_correct_drafts_histogram[accepted] += 1
            except IndexError:
                self.update_spec_correct_drafts_histogram(accepted)

    def is_worth_sending(self) -> bool:
        """Whether it has gathered as many tokens as SGLang would send. The caller then sends them."""
        if is_worth := len(self.output_ids) - self.send_token_offset >= DEFAULT_FORCE_STREAM_INTERVAL:
            self.stream = True
        return is_worth and self.finished_reason is None

    def end(self, abort: Abort | None) -> None:
        """With no `abort`, SGLang drops it without a word to the client."""
        status = HTTPStatus(abort.status) if abort and abort.status else None
        self.finished_reason = FINISH_ABORT(abort and abort.message, status)
        self.finished_output = abort is None

    def hand_over(self) -> Resume:
        counts = self.spec_verify_ct, self.spec_num_correct_drafts, self.spec_num_cap_tokens
        resume = Resume(self.send_token_offset, self.cached_tokens, self.retraction_count, *counts)
        resume.accepted_histogram = self.spec_correct_drafts_histogram
        if self.return_hidden_states is True:
            resume.hidden_states = msgspec.msgpack.encode(self.hidden_states)
        if self.return_logprob and self.send_token_offset < len(self.output_ids):
            unsent = {
                name: value[self.send_token_offset :] if name.startswith("output") else value
                for name, value in self._logprob_lists().items()
                if name.startswith("output") or not self.input_logprob_sent
            }
            resume.logprobs = msgspec.msgpack.encode(unsent, enc_hook=encode_other)
        return resume

    def _resume(self, resume: Resume) -> None:
        self.cached_tokens = resume.cached_tokens if self.output_ids else 0
        self.retraction_count, self.spec_correct_drafts_histogram = resume.retractions, resume.accepted_histogram
        self.spec_verify_ct, self.spec_num_correct_drafts = resume.rounds, resume.accepted
        self.spec_num_cap_tokens = resume.verified_tokens
        if resume.hidden_states and self.return_hidden_states is True:
            self.hidden_states = _HiddenStates(msgspec.msgpack.decode(resume.hidden_states))
        if sent := resume.num_sent_tokens:
            self.send_token_offset = self.send_output_token_logprobs_offset = sent
            # The detokenizer has the end of the prompt too.
            self.send_decode_id_offset = self.init_incremental_detokenize()[1] + sent
            self.input_logprob_sent = True
        if not self.return_logprob:
            return
        for name, value in self._logprob_lists().items():
            if name.startswith("output"):
                value.extend([None] * sent * self._records(name))
        for name, value in (msgspec.msgpack.decode(resume.logprobs) if resume.logprobs else {}).items():
            if name.startswith("output"):
                getattr(self.logprob, name).extend(value)
            else:
                setattr(self.logprob, name, decode_other(np.ndarray, value) if name.endswith("_flat") else value)

    def _records(self, name: str) -> bool:
        """Whether this list of SGLang's grows with the output."""
        if name.startswith("output_top"):
            return bool(self.logprob.top_logprobs_num)
        return not name.startswith("output_token_ids") or self.logprob.token_ids_logprob is not None

    def _logprob_lists(self) -> dict[str, Any]:
        values = {each.name: getattr(self.logprob, each.name) for each in fields(self.logprob)}
        return {
            name: value for name, value in values.items() if name.startswith(("input", "output")) and value is not None
        }

    def _append_singly(self, run: list[int]) -> bool:
        """As plain decoding would. Returns whether it goes on.

        SGLang's check of a whole run takes stop strings in the order of their list, not of the text.
        """
        for count, token in enumerate(run, 1):
            self.output_ids.append(token)
            self._processor._maybe_update_reasoning_tokens(self, token)
            self.update_finish_state()
            if self.grammar is not None:
                self.grammar.accept_token(token)
            if self.is_finished:
                del run[count:]
                return False
        return True

    def _check_str_based_finish(self, num_tokens: int = 1) -> bool:
        """SGLang's, within the budget for `stop_regex`."""
        if not self.sampling_params.stop_regex_strs:
            return bool(super()._check_str_based_finish(num_tokens))
        self._tail = super().tail_str(num_tokens)  # its decoding is not the pattern's cost
        budget_s, began, has_stopped = min(self._regex_left_s + _REGEX_TOKEN_S, _REGEX_MOST_S), time.thread_time(), None
        with suppress(OutOfTimeError), cpu_time_limit(budget_s):
            has_stopped = super()._check_str_based_finish(num_tokens)
        self._regex_left_s = budget_s - (time.thread_time() - began)
        if self.agree([has_stopped is not None and self._regex_left_s >= 0]) != [True]:
            self.finished_reason, self.finished_len = FINISH_ABORT(_SLOW_REGEX, HTTPStatus.BAD_REQUEST), None
        elif has_stopped is None:  # only this rank was slow
            super()._check_str_based_finish(num_tokens)
        self._tail = None
        return self.is_finished

    def tail_str(self, num_tokens: int = 1) -> str:
        return str(super().tail_str(num_tokens)) if self._tail is None else self._tail

    def _add_logprobs(self, run: list[int], logprobs: list[Logprobs]) -> None:
        lists = self.logprob
        for token, each in zip(run, logprobs, strict=False):
            lists.output_token_logprobs_val.append(each.value)
            lists.output_token_logprobs_idx.append(token)
            if lists.top_logprobs_num:
                lists.output_top_logprobs_val.append(each.top_values)
                lists.output_top_logprobs_idx.append(each.top_ids)
            if lists.token_ids_logprob is not None:
                lists.output_token_ids_logprobs_val.append(each.queried_values)
                lists.output_token_ids_logprobs_idx.append(lists.token_ids_logprob)
