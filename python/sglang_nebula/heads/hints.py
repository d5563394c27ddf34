"""What a length predictor makes of each token. It is kept by slot, so a CUDA graph can write it for any batch."""

import torch

from sglang_nebula.heads.length import LengthPredictor


class LengthHints:
    def __init__(self, predictor: LengthPredictor, num_slots: int) -> None:
        self._predictor = predictor
        self._by_slot = predictor.horizons.new_zeros(num_slots)

    def write(self, states: torch.Tensor, slots: torch.Tensor) -> None:
        self._by_slot[slots] = self._predictor.ends_within(states)

    def at(self, slots: torch.Tensor) -> torch.Tensor:
        """The predicted bound on the tokens that follow each, or 0 if no end is expected."""
        return self._by_slot[slots]
