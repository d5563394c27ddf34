"""What a length predictor makes of each token. It is kept by slot, so a CUDA graph can write it for any batch."""

import torch

from sglang_nebula.core.messages import Outcome
from sglang_nebula.heads.length import LengthPredictor
from sglang_nebula.kv.streams import upload
from sglang_nebula.worker.sequences import Job


class LengthHints:
    def __init__(self, predictor: LengthPredictor, num_slots: int) -> None:
        self._predictor = predictor
        self._by_slot = predictor.horizons.new_zeros(num_slots)

    def write(self, states: torch.Tensor, slots: torch.Tensor) -> None:
        self._by_slot[slots] = self._predictor.ends_within(states)

    def read(self, jobs: list[Job], outcomes: list[Outcome]) -> list[Outcome]:
        """Give each outcome the hint of the last position that it keeps."""
        slots = [job.sequence.slots[job.end - 1 + each.accepted] for job, each in zip(jobs, outcomes, strict=True)]
        for outcome, hint in zip(outcomes, self._by_slot[upload(slots, self._by_slot.device)].tolist(), strict=True):
            outcome.ends_within = hint
        return outcomes
