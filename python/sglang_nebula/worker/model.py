"""What a drafter and a verifier need of a model. No call but a scored `extend` waits for the device."""

from typing import NamedTuple, Protocol

import torch

from sglang_nebula.kv.streams import upload
from sglang_nebula.protocol.sampling import Logprobs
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
    context_length: int
    decode_rows: int  # the most rows that `decode` takes
    verify_width: int  # SGLang's GPU backends and graphs know only one

    def extend(self, segments: list[Segment], *, score: bool) -> tuple[torch.Tensor, list[dict[int, Logprobs]]]:
        """`[segments, vocab]` after each last token. With `score`, also the prompt logprobs that are asked for."""

    def decode(self, sequences: list[Sequence], positions: list[int], tokens: torch.Tensor) -> torch.Tensor:
        """`[rows, vocab]` for one token a row. A sequence may have several rows, at consecutive positions."""

    def verify(self, segments: list[Segment]) -> torch.Tensor:
        """`[segments, verify_width, vocab]` after every token. A shorter segment is padded, within the context."""

    def agree(self, values: torch.Tensor) -> torch.Tensor:
        """The first rank's values, on every rank of the worker."""


def decode_segments(model: Model, segments: list[Segment]) -> torch.Tensor:
    """`[tokens, vocab]` from one decode pass. It has no padding, but each row reads its whole context."""
    return model.decode(
        [each.sequence for each in segments for _ in each.tokens],
        [each.start + offset for each in segments for offset in range(len(each.tokens))],
        upload([token for each in segments for token in each.tokens], model.device),
    )
