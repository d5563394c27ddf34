"""A stage's work on the device. This is all of it for a stage that is neither the first nor the last."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import torch

from sglang_nebula.kv.streams import upload
from sglang_nebula.policy.worker.slots import Row
from sglang_nebula.protocol.sampling import Sampling
from sglang_nebula.sampling.rows import SamplingRows
from sglang_nebula.spexis.messages import Guessed, Judged
from sglang_nebula.worker.model import Segments


class Passed(NamedTuple):
    """A pass of a stage's layers. Its tensors last until the next."""

    values: torch.Tensor  # the residual stream by token. On the last stage, float32 logits by request.
    tokens: torch.Tensor
    slots: torch.Tensor


class Shard(Protocol):
    """A stage's share of the model. A pass takes its input from the stage before, and starts sending its output on."""

    device: torch.device
    vocab_size: int
    slot_table: torch.Tensor  # by a request's row and a position

    def map_slots(self, rows: list[Row]) -> None: ...
    def pass_on(self, segments: Segments, *, is_prefill: bool) -> Passed: ...

    def skip(self, num_tokens: int) -> None:
        """Take a pass's input, and compute nothing. Only the last stage may."""

    def head(self, states: torch.Tensor) -> torch.Tensor:
        """Logits, by the model's final norm and head. The first stage has them if it needs them."""

    def agree(self, values: torch.Tensor) -> torch.Tensor:
        """The first rank's values, on every rank of the stage."""


class Choices(NamedTuple):
    """Where tokens are to be chosen, by request. These are the arguments of `SamplingRows.sampler`."""

    rows: list[int]
    positions: list[int]
    masks: dict[int, list[bytes]]
    assumed: list[list[int]] | None = None


class Stage:
    is_first = is_last = False

    def __init__(self, shard: Shard) -> None:
        self.shard = shard

    def assign(self, rows: list[int], params: list[Sampling], outputs: list[Sequence[int]]) -> None:
        """These requests' prefills are about to end."""

    def count(self, rows: list[int], tokens: list[Sequence[int]]) -> None:
        """They have been committed."""

    def release(self, row: int) -> None:
        """Its request has left."""

    def finish(self, passed: Passed, choices: Choices) -> Judged | None:
        """After each pass. Only the last stage reads the `choices`, and has a result."""

    def guess(self, indices: list[int], choices: Choices) -> Guessed:
        """For these rows of the latest step. Only the first stage does."""
        return Guessed()

    # What the timer calls.

    def rehearse_round(self, rows: list[Row], context: int, depth: int, sampling: Sampling) -> None:
        indices, size = [row.index for row in rows], len(rows)
        self.shard.map_slots(rows)
        self.assign(indices, [sampling] * size, [()] * size)
        segments = Segments(indices, [context - 1] * size, [1] * size, upload([0] * size, self.shard.device))
        self.finish(self.shard.pass_on(segments, is_prefill=False), choices := Choices(indices, [context] * size, {}))
        if depth:
            self.guess(list(range(size)), choices)
        for index in indices:
            self.release(index)

    def rehearse_prefill(self, row: Row, num_tokens: int) -> None:
        self.shard.map_slots([row])
        segments = Segments([row.index], [0], [num_tokens], upload([0] * num_tokens, self.shard.device))
        self.finish(self.shard.pass_on(segments, is_prefill=True), Choices([row.index], [num_tokens], {}))


class SamplingStage(Stage):
    def __init__(self, shard: Shard, num_rows: int) -> None:
        super().__init__(shard)
        self._sampling = SamplingRows(num_rows, shard.vocab_size, shard.device)

    def assign(self, rows: list[int], params: list[Sampling], outputs: list[Sequence[int]]) -> None:
        self._sampling.assign(rows, params, outputs)

    def count(self, rows: list[int], tokens: list[Sequence[int]]) -> None:
        self._sampling.count(rows, tokens)

    def release(self, row: int) -> None:
        self._sampling.release(row)
