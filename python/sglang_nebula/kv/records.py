"""A pool's buffers, grouped for copying. A *record* is all that moves together: a token's KV, or a request's state."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import torch

from sgl_kernel_nebula.kv_copy import KVPlanes, gather_kv, scatter_kv

Locate = Callable[[torch.Tensor], torch.Tensor]


class Rows(NamedTuple):
    """Buffers of one shape, in each of which a record has one row."""

    planes: KVPlanes
    locate: Locate | None = None  # from slots to those rows, if they are numbered otherwise


def rows_of(buffers: Iterable[torch.Tensor], locate: Locate | None = None) -> list[Rows]:
    """For buffers of any shapes."""
    alike = defaultdict(list)
    for buffer in buffers:
        if buffer.numel():
            alike[buffer.shape, buffer.dtype].append(buffer)
    return [Rows(KVPlanes(each), locate) for each in alike.values()]


class Records:
    """In a staging buffer, `[records, any]`, each record's groups of rows lie one after another."""

    def __init__(self, groups: list[Rows]) -> None:
        self._groups = groups
        self.device = groups[0].planes.device
        self.num_bytes = sum(each.planes.token_bytes for each in groups)
        self.translates = any(each.locate for each in groups)

    def locate(self, slots: torch.Tensor) -> torch.Tensor:
        """The *places* of these records, `[groups, records]`, as they are at this point of the current stream."""
        if not self.translates:
            return slots.expand(len(self._groups), -1)
        return torch.stack([each.locate(slots) if each.locate else slots for each in self._groups])

    def gather(self, places: torch.Tensor, staging: torch.Tensor) -> None:
        for arguments in self._parts(places, staging):
            gather_kv(*arguments)

    def scatter(self, places: torch.Tensor, staging: torch.Tensor) -> None:
        for arguments in self._parts(places, staging):
            scatter_kv(*arguments)

    def _parts(
        self, places: torch.Tensor, staging: torch.Tensor
    ) -> Iterator[tuple[KVPlanes, torch.Tensor, torch.Tensor]]:
        start = 0
        for (planes, _), rows in zip(self._groups, places, strict=True):
            yield planes, rows, staging[:, start : start + planes.token_bytes].unflatten(1, planes.token_shape)
            start += planes.token_bytes


class PoolRecords(NamedTuple):
    tokens: Records
    states: Records | None = None  # of a recurrent model
    window: int = 0  # the positions before a token for which its sliding-window layers need rows
    lacks_window: Locate | None = None  # for each slot, whether those rows have been freed

    @property
    def state_pages(self) -> int:
        """The pages of an arena that one request's state fills."""
        return -(-self.states.num_bytes // self.tokens.num_bytes) if self.states else 0
