"""What a worker needs of a model. No call waits for the device, unless it says so."""

from collections.abc import Callable, Sequence
from typing import Generic, NamedTuple, Protocol, TypeVar

import numpy as np
import torch

from sglang_nebula.kv.records import PoolRecords
from sglang_nebula.policy.costs import padded_width
from sglang_nebula.policy.worker.slots import Row
from sglang_nebula.sampling.transfer import Column

# A decode pass that lacks only its tokens. It returns `[tokens, vocab]`.
Pass = Callable[[torch.Tensor], torch.Tensor]
T = TypeVar("T", Column, torch.Tensor)


class Segments(NamedTuple):
    """For each request of a pass, consecutive tokens. The device's table must have their slots."""

    rows: list[int]
    starts: list[int]  # the position of each one's first token
    widths: list[int]
    tokens: torch.Tensor  # of all, one after another


class Decodes(NamedTuple):
    """Decode passes that follow each other."""

    rows: Column  # of each token of each pass
    positions: Column
    sizes: list[int]  # the number of tokens in each pass


class Verdicts(NamedTuple):
    """Of a verification that may still be running. Each line has every column's token, then the number accepted."""

    on_device: torch.Tensor
    read: Callable[[], list[list[int]]]  # it waits for them


class RoundInputs(NamedTuple, Generic[T]):
    """What a round of drafting reads, besides its passes' rows and positions."""

    tokens: T  # of the first pass
    sources: T  # for each chain, its row of that pass's logits
    ranks: T  # of each chain's first token. On the host it is empty if all are 0.
    samplings: T  # each chain's row of the sampling state
    keys: T  # `[passes, chains]`, of the noise
    # `[3, rows]`, for the first pass and for the later ones. For each row, these have the numbers of its
    # request's rows before and after it, and of the positions whose slots they all share.
    first_groups: T
    chain_groups: T


class RoundShifts(NamedTuple):
    """What only the device knows of a round with one chain for each request, and two rows in its first pass."""

    accepted: torch.Tensor  # by which each request's positions are further on
    tokens: torch.Tensor  # of the first pass
    keys: torch.Tensor


# It runs a round's passes and samples after each. It is told whether to look at the ranks.
RoundProgram = Callable[[Sequence[Pass], RoundInputs[torch.Tensor], bool], list[torch.Tensor]]
# It returns the program's results for each chain, or None if no graph is large enough.
RoundReplay = Callable[[Decodes, RoundInputs[Column], RoundShifts | None], list[torch.Tensor] | None]


class Model(Protocol):
    """Each pass computes KV for its tokens. Its logits are float32, and last only until the next pass."""

    device: torch.device
    vocab_size: int
    context_length: int
    page_size: int
    decode_rows: int  # the most tokens that `decode` takes
    num_slots: int
    has_round_graphs: bool
    # Whether it has recurrent layers. Each pass moves their state on, so `decode` takes only one token a request.
    has_state: bool
    hidden_states: torch.Tensor | None  # of the latest pass's tokens, if the server returns them
    verify_width: int  # the largest of its `verify_widths`

    def map_slots(self, rows: list[Row]) -> None:
        """Bring the device's table up to date with rows whose slots are kept on the host."""

    def fork(self, forks: list[Row], parents: list[int]) -> None:
        """Map new rows, each of which has the slots of its parent row up to its own start."""

    def slots(self, rows: list[int], starts: list[int], widths: list[int]) -> torch.Tensor:
        """Of these positions, as the device's table has them at this point of the current stream."""

    def records(self) -> PoolRecords: ...

    def describe_row(self, row: int, adapter: str | None, position_offset: int) -> None:
        """For its passes from now on: a LoRA adapter, and by how much images have shifted its rotary positions."""

    def extend(self, segments: Segments) -> torch.Tensor:
        """`[segments, vocab]` after each one's last token."""

    def decode(self, segments: Segments) -> torch.Tensor:
        """`[tokens, vocab]` after every token. It has no padding, but each token reads its whole context."""

    def prepare(self, decodes: Decodes, *others: Column) -> tuple[list[Pass], Sequence[torch.Tensor]]:
        """The passes, and the other columns on the device, all from one upload."""

    def capture_rounds(self, program: RoundProgram) -> RoundReplay | None:
        """Each whole round in one graph, which reads a context once for all its chains. None if it cannot."""

    def verify(self, segments: Segments, shifts: torch.Tensor | None = None) -> torch.Tensor:
        """`[segments, width, vocab]` after every token. All segments have the same one of the `verify_widths`.

        `shifts` move each one's start by less than the largest. A backend that plans on the host waits for them.
        """

    def take_part(self, width: int) -> None:
        """With no tokens, in a pass that other replicas run with so many for each request."""

    def keep_accepted(self, accepted: torch.Tensor) -> None:
        """After `verify`, which leaves recurrent state alone: move it past one token and these many proposals."""

    def agree(self, values: torch.Tensor) -> torch.Tensor:
        """The first rank's values, on every rank of its replica."""


def width_for(model: Model, longest: int) -> int:
    """To which a verification pads its chains. Some kernels note recurrent state correctly only at the largest."""
    return model.verify_width if model.has_state else padded_width(longest, model.verify_width)


def by_token(rows: list[int], starts: list[int], widths: list[int]) -> tuple[Column, Column]:
    """Each token's row and position."""
    if (total := sum(widths)) == len(widths) and min(widths):
        return np.array(rows), np.array(starts)
    counts = np.array(widths)
    return np.array(rows).repeat(counts), (np.array(starts) - counts.cumsum() + counts).repeat(counts) + np.arange(
        total
    )
