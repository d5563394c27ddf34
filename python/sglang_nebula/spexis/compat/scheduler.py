"""SGLang's Scheduler as one rank of a pipeline.

It keeps all that a target's does. Only the event loop is ours: SGLang's binds each request to one of several fixed
batches, which has a single step in flight, so a request could never start on a guess.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, Protocol

import msgspec
import numpy as np
from sglang.srt.layers.logits_processor import LogitsProcessorOutput
from sglang.srt.managers.utils import GenerationBatchResult
from sglang.srt.runtime_context import get_spec
from sglang.srt.utils import DynamicGradMode

from sglang_nebula.compat.algorithm import algorithm_flags
from sglang_nebula.compat.scheduler import TargetScheduler
from sglang_nebula.compat.speculative_worker import UNUSED
from sglang_nebula.spexis.compat.shard import SrtShard
from sglang_nebula.spexis.stage import Passed

_PROMPT_LISTS = [f"input_{kind}_logprobs_{part}" for kind in ("top", "token_ids") for part in ("val", "idx")]


class StageDriver(Protocol):
    def prefill(self, run: Callable[[], tuple[Passed, bytes]]) -> None: ...


def _without_speculation() -> AbstractContextManager[object]:
    """The Scheduler takes slots as for chains of proposals. The model only ever decodes, and needs no other graphs."""
    context: AbstractContextManager[object] = get_spec().override(**dict.fromkeys(algorithm_flags(0)))
    return context


def _in_order(original: Callable[..., Any], *args: Any) -> list[list[int]]:
    """SGLang queues the requests whose grammars are ready in the order of a set, and a copy of one may have another."""
    return [sorted(indices) for indices in original(*args)]


class StageScheduler(TargetScheduler):
    hooks = TargetScheduler.hooks | {"constrained.grammar_manager.GrammarManager._pp_sync_ready_failed": _in_order}
    shard: SrtShard
    running_mbs = mbs = ()  # the batches of SGLang's own loop

    def commit_oldest(self) -> None:
        self._commit(*self.result_queue.popleft())

    def commit_now(self) -> None:
        while self.result_queue:
            self.commit_oldest()

    def take_prompt_logprobs(self, encoded: bytes) -> None:
        """The last stage's, for the prefill that is being committed."""
        assert self._committing
        output = self._committing[1].logits_output = LogitsProcessorOutput(next_token_logits=None)
        if encoded:
            values, *lists = msgspec.msgpack.decode(encoded)
            vars(output).update(zip(_PROMPT_LISTS, lists, strict=True), input_token_logprobs=np.array(values))

    # What SGLang calls.

    @DynamicGradMode()
    def event_loop_pp(self) -> None:
        while True:
            if self._driver.step():
                batch = self._planned
                result = self.run_batch(batch)
                self.result_queue.append((batch.copy(), result))
                if result is not batch:
                    self._unmerged = batch
            elif not self.result_queue:
                self._sched_idled = True
                self.on_idle()

    def init_tp_model_worker(self) -> None:
        with _without_speculation():
            super().init_tp_model_worker()

    def init_all_attention_backends(self) -> None:
        with _without_speculation():
            super().init_all_attention_backends()

    def init_all_cuda_graphs(self) -> None:
        with _without_speculation():
            super().init_all_cuda_graphs()

    def _next_of_sglang(self, *, may_admit: bool) -> Any:
        batch = super()._next_of_sglang(may_admit=may_admit)
        self._unmerged = None
        return batch

    def _make_worker(self, driver: Any) -> Any:
        return _PrefillWorker(self.tp_worker, self.shard, driver)


class _PrefillWorker:
    """What SGLang runs a prefill with."""

    def __init__(self, worker: Any, shard: SrtShard, driver: StageDriver) -> None:
        self._worker, self._shard, self._driver = worker, shard, driver

    def begin_batch(self) -> None:
        """A stage plans and computes on one stream, so no event orders them."""

    def forward_batch_generation(self, batch: Any, **options: Any) -> Any:
        result = GenerationBatchResult(next_draft_input=UNUSED)

        def forward(received: Any) -> Any:
            output = self._worker.forward_batch_generation(batch, pp_proxy_tensors=received, is_verify=True)
            result.logits_output, result.can_run_cuda_graph = output.logits_output, output.can_run_cuda_graph
            return output.logits_output or output.pp_hidden_states_proxy_tensors

        def run() -> tuple[Passed, bytes]:
            passed = self._shard.between_stages(batch, forward)
            return passed, _prompt_logprobs(result.logits_output) if batch.return_logprob else b""

        self._driver.prefill(run)
        return result


def _prompt_logprobs(output: Any) -> bytes:
    if output is None:
        return b""
    output.finalize_input_logprobs()
    if output.input_token_logprobs is None:
        return b""
    lists = [getattr(output, name) for name in ("input_token_logprobs", *_PROMPT_LISTS)]
    return msgspec.msgpack.encode(lists, enc_hook=lambda tensor: tensor.tolist())
