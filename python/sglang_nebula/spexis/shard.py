"""What a stage needs of its share of the model. Logits are float32, and last only until the next pass."""

from typing import Protocol

import torch

from sglang_nebula.protocol.sampling import Logprobs
from sglang_nebula.spexis.sequences import Job


class Shard(Protocol):
    """Of a stage before the last."""

    slot_table: torch.Tensor  # by a sequence's row and a position

    def pass_on(self, jobs: list[Job], *, is_prefill: bool) -> tuple[torch.Tensor, torch.Tensor]:
        """Run its layers, and start sending to the next stage. Returns each token's residual stream and slot."""

    def head(self, states: torch.Tensor) -> torch.Tensor:
        """Logits, by the model's final norm and head. Only the first stage has them."""


class LastShard(Protocol):
    def finish_prefills(self, jobs: list[Job]) -> tuple[torch.Tensor, list[dict[int, Logprobs]]]:
        """`[jobs, vocab]` after each one's last token, and the prompt logprobs that each asks for."""

    def finish_rounds(self, jobs: list[Job]) -> torch.Tensor:
        """`[jobs, vocab]`, for jobs of one token."""

    def agree(self, values: torch.Tensor) -> torch.Tensor:
        """The first rank's values, on every rank of the stage."""
