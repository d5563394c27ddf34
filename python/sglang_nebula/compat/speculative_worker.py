"""What SGLang's Scheduler runs a batch with, and the `Driver` to which a target's decisions are left."""

from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any, Protocol

import torch
from sglang.srt.managers.schedule_batch import ScheduleBatch
from sglang.srt.managers.utils import GenerationBatchResult
from sglang.srt.model_executor.forward_batch_info import ForwardMode

from sglang_nebula.compat.reply import Reply


class Driver(Protocol):
    """What SGLang's loop calls. It may launch one batch before it has the last one committed."""

    def step(self) -> bool:
        """Returns whether it has planned a batch, with `plan_prefill` or `plan_rounds`."""

    def verify(self) -> None:
        """Launch the planned rounds."""

    def commit(self) -> None:
        """Wait for the oldest batch. It must call `commit_prefill` or `commit_rounds`."""

    def validated(self, reply: Reply) -> None:
        """Its grammar is ready, or it is finished because SGLang has refused it."""

    def retracted(self, reply: Reply) -> None:
        """It has lost its slots, which nothing has overwritten yet."""

    def admits(self, reply: Reply, chosen: Sequence[Reply]) -> bool: ...


class SamplingDriver(Protocol):
    def sample(self, prefill: Callable[[], torch.Tensor]) -> torch.Tensor:
        """Launch the planned prefill, which returns its logits, and return the verdicts."""


class _Unused:
    """Stands in for parts of SGLang whose jobs we do ourselves, such as its sampling state and its map of futures."""

    penalizer_orchestrator = SimpleNamespace(is_required=False)
    spec_algo = SimpleNamespace(is_none=lambda: False)
    dsa_topk_indices = None
    has_watermark_candidates = False

    def _ignore(self, *args: Any, **kwargs: Any) -> "_Unused":
        return self

    filter_batch = merge_batch = copy_for_forward = _ignore
    resolve_seq_lens_cpu = _resolve_spec_extras = publish = publish_load_stat = _ignore


UNUSED = _Unused()


class RoundsBatch(ScheduleBatch):
    """Stands for a batch of rounds in SGLang's loop, and for its result. The verifier has the tensors."""

    forward_mode = ForwardMode.DECODE
    can_run_cuda_graph = False
    delay_sample_func = None

    def __init__(self, replies: list[Reply]) -> None:
        self.reqs = replies

    def copy(self) -> "RoundsBatch":
        return self


class SpeculativeWorker:
    """What SGLang runs a prefill with."""

    def __init__(self, target_worker: Any, driver: SamplingDriver) -> None:
        self.last_shared_read_runner = target_worker.model_runner
        self._target_worker, self._driver = target_worker, driver

    def begin_batch(self) -> None:
        """SGLang changes its tables after this event. One that an earlier pass has left would not cover the batch."""
        self.last_shared_read_runner.shared_read_done_event = None

    def forward_batch_generation(self, batch: Any, **options: Any) -> Any:
        result = GenerationBatchResult(next_draft_input=UNUSED)
        self.begin_batch()

        def prefill() -> torch.Tensor:
            output = self._target_worker.forward_batch_generation(batch, is_verify=True)  # and so without sampling
            result.logits_output, result.can_run_cuda_graph = output.logits_output, output.can_run_cuda_graph
            logits: torch.Tensor = output.logits_output.next_token_logits
            return logits

        result.next_token_ids = self._driver.sample(prefill)
        return result
