"""What a drafter and a verifier need of a model. No call but a scored `extend` waits for the device."""

from typing import NamedTuple, Protocol

import torch

from sglang_nebula.core.messages import Logprobs
from sglang_nebula.worker.sequences import Sequence


class Segment(NamedTuple):
    """Consecutive tokens of one request, the first of them at position `start`."""

    sequence: Sequence
    start: int
    tokens: list[int]


class Model(Protocol):
    """Each pass computes KV for its tokens. Its logits are float32, and last only until the next pass."""

    device: torch.device
    vocab_size: int
    decode_rows: int  # the most rows that `decode` takes

    def extend(self, segments: list[Segment], *, score: bool) -> tuple[torch.Tensor, list[dict[int, Logprobs]]]:
        """`[segments, vocab]` after each last token. With `score`, also the prompt logprobs that are asked for."""

    def decode(self, sequences: list[Sequence], positions: list[int], tokens: torch.Tensor) -> torch.Tensor:
        """`[rows, vocab]` for one token a row. A sequence may have several rows, at consecutive positions."""

    def verify(self, segments: list[Segment]) -> torch.Tensor:
        """`[segments, width, vocab]` after every token, where `width` is at least the longest segment's."""
