"""SGLang's Scheduler with its own speculative worker, which drafts, verifies and accepts in one call."""

from collections.abc import Callable
from functools import partial
from typing import Any, Protocol, cast

import torch
from sglang.srt.managers.scheduler import Scheduler
from sglang.srt.runtime_context import get_spec
from sglang.srt.sampling.sampling_params import SamplingParams
from sglang.srt.speculative.spec_info import SpecInputType

from sglang_nebula.compat.moving import MAKES_SAMPLING_INFO
from sglang_nebula.compat.reply import Reply
from sglang_nebula.compat.scheduler import Prefill, TargetScheduler
from sglang_nebula.compat.speculative_worker import Driver, SamplingDriver
from sglang_nebula.stock.trees import Proposed
from sglang_nebula.stock.verifier import Round, Steer

_GREEDY = SamplingParams(temperature=0.0, top_k=1)
_OURS = ("has_grammar", "return_logprob")  # of a batch of rounds


class StockDriver(Driver, SamplingDriver, Protocol):
    def may_run_rounds(self) -> bool:
        """For all running requests. If it says so and the pool is full, SGLang retracts some."""

    def ends_in_flight(self, reply: Reply) -> bool:
        """Whether its lease is sure to end with the batch in flight."""

    def verify_with(self, run: Round, lengths: torch.Tensor) -> None:
        """Launch the planned rounds. `lengths` has each request's positions with KV."""


def _as_if_greedy(original: Callable[..., Any], cls: type, batch: Any, *args: Any) -> Any:
    own = [reply.sampling_params for reply in batch.reqs]
    for reply in batch.reqs:
        reply.sampling_params = _GREEDY
    try:
        return original(cls, batch, *args)
    finally:
        for reply, params in zip(batch.reqs, own, strict=True):
            reply.sampling_params = params


class StockScheduler(TargetScheduler):
    hooks = TargetScheduler.hooks | {
        MAKES_SAMPLING_INFO: _as_if_greedy,
        # What these two would refuse is our sampler's job.
        "speculative.uno_validation.validate_uno_request": lambda original, request: None,
        "speculative.uno_worker_v2.UnoWorkerV2._validate_batch": lambda original, worker, batch: None,
    }
    joins_without_prefill = False  # only a prefill gives SGLang's drafter the state that it goes on from
    _driver: StockDriver
    _steer: Steer | None = None

    # As in SGLang.
    maybe_init_draft_worker = Scheduler.maybe_init_draft_worker
    init_overlap = Scheduler.init_overlap
    _relay_forward_payload = Scheduler._relay_forward_payload

    @property
    def draft_runners(self) -> tuple[Any, ...]:
        """Those with KV of their own. It lies at the same slots as the target's."""
        return tuple(self.draft_worker._draft_model_runners())

    def plan_batch(self, *, may_admit: bool) -> Prefill | list[Reply] | None:
        """A prefill, or the requests of a batch of rounds. There are none in one that only joins other replicas'."""
        batch = self._next_of_sglang(may_admit=may_admit)
        if batch is None:
            return None
        return self._describe_prefill(batch) if batch.forward_mode.is_extend() else batch.reqs[:]

    def commit_rounds(self, replies: list[Reply], to_send: list[Reply], num_tokens: int, num_rounds: int) -> None:
        assert self._committing
        accepted = (self._committing[1].accept_lens - 1).tolist()
        self.draft_worker.on_verify_complete_cpu(accepted, batch_size=len(accepted))
        super().commit_rounds(replies, to_send, num_tokens, num_rounds)

    def release(self, reply: Reply) -> None:
        self.draft_worker.note_request_finished(rid=reply.rid, natural_stop=False)
        super().release(reply)

    def flush(self) -> None:
        super().flush()
        self.draft_worker.clear_cache_pool()

    # What SGLang's loop calls.

    def update_running_batch(self, batch: Any) -> Any:
        self.running_batch = batch
        batch.filter_batch(reqs_to_exclude=list(filter(self._driver.ends_in_flight, batch.reqs)))
        if batch.is_empty() or not self._driver.may_run_rounds():
            return None
        return Scheduler.update_running_batch(self, batch)

    def process_batch_result(self, batch: Any, result: Any) -> None:
        if batch.forward_mode.is_idle():
            result.copy_done.synchronize()
        else:
            super().process_batch_result(batch, result)

    # Our sampler, between SGLang's passes.

    def _make_worker(self, driver: Driver) -> Any:
        for worker, around in ((self.draft_worker, self._run_round), (self.tp_worker, self._run_target)):
            worker.forward_batch_generation = partial(around, worker.forward_batch_generation)
        return self.draft_worker

    def _run_round(self, original: Callable[..., Any], batch: Any, **options: Any) -> Any:
        self._is_prefill = batch.forward_mode.is_extend()
        if not batch.forward_mode.is_decode():
            return original(batch, **options)
        results, size, ours = [], len(batch.reqs), {name: getattr(batch, name) for name in _OURS}

        def run(steer: Steer | None) -> tuple[torch.Tensor, torch.Tensor]:
            self._steer = steer
            vars(batch).update(dict.fromkeys(_OURS, False))
            results.append(result := original(batch, **options))
            vars(batch).update(ours)
            self._steer = None
            return result.next_token_ids.view(size, -1), result.accept_lens

        self._driver.verify_with(run, batch.seq_lens)
        return results[0]

    def _run_target(
        self, original: Callable[..., Any], batch: Any = None, forward_batch: Any = None, **options: Any
    ) -> Any:
        if not self._is_prefill:
            output = original(batch, forward_batch, **options)
            if self._steer:
                own = forward_batch or batch
                logits = self._whole_logits(output.logits_output).unflatten(0, (-1, own.spec_info.draft_token_num))
                self._steer(logits, self._proposed(own))
            return output
        outputs = []

        def prefill() -> torch.Tensor:
            outputs.append(original(batch, forward_batch, **options | {"is_verify": True}))  # and so without sampling
            return cast(torch.Tensor, outputs[0].logits_output.next_token_logits)

        verdicts = self._driver.sample(prefill)
        outputs[0].next_token_ids = verdicts[:, 0].contiguous()
        return outputs[0]

    def _proposed(self, batch: Any) -> Proposed | None:
        if (spec_info := batch.spec_info).spec_input_type is SpecInputType.UNO_DRAFT:
            return None
        tokens = getattr(spec_info, "draft_token", batch.input_ids).view(-1, spec_info.draft_token_num).long()
        if get_spec().speculative_eagle_topk == 1 and not self.spec_algorithm.is_ngram():
            return Proposed(tokens)
        height = getattr(spec_info, "max_tree_depth", tokens.shape[1])
        return Proposed(tokens, spec_info.retrieve_next_token, spec_info.retrieve_next_sibling, height)

    def _whole_logits(self, output: Any) -> torch.Tensor:
        """For a greedy batch, DFlash would leave each rank with its own part of the vocabulary."""
        processor = getattr(self.draft_worker, "_target_logits_processor", None)
        if processor is not None and processor.is_deferred_shard(output.next_token_logits):
            output.next_token_logits = processor.finish_deferred_gather(output.next_token_logits)
        return cast(torch.Tensor, output.next_token_logits)
