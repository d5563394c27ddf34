"""A table on the device that has room only for the requests that need it."""

from collections.abc import Collection

import numpy as np
import torch
from numpy.typing import NDArray

NO_SLOT = -1


class TablePool:
    """Lends a line of `table`, a *slot*, to a request's row. The table doubles when it is full, and never shrinks."""

    def __init__(self, num_rows: int, width: int, dtype: torch.dtype, device: torch.device) -> None:
        self.table = torch.empty((0, width), dtype=dtype, device=device)
        self.slots = np.full(num_rows, NO_SLOT, np.int64)  # by row
        self._free: list[int] = []

    @property
    def num_used(self) -> int:
        return len(self.table) - len(self._free)

    def take(self, rows: Collection[int]) -> NDArray[np.int64]:
        """Give a slot to each of these rows, which have none. The slots hold whatever was left in them."""
        if len(rows) > len(self._free):
            self._grow(min(max(self.num_used + len(rows), 2 * len(self.table)), len(self.slots)))
        slots = np.array([self._free.pop() for _ in rows], np.int64)
        self.slots[list(rows)] = slots
        return slots

    def release(self, row: int) -> None:
        if (slot := int(self.slots[row])) != NO_SLOT:
            self._free.append(slot)
            self.slots[row] = NO_SLOT

    def find(self, rows: NDArray[np.int64]) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        """The indices in `rows` of those that have a slot, and their slots."""
        slots = self.slots[rows]
        indices = np.flatnonzero(slots != NO_SLOT)
        return indices, slots[indices]

    def _grow(self, size: int) -> None:
        old = self.table
        # A tensor made in inference mode could not be updated outside it.
        with torch.inference_mode(False):
            self.table = torch.empty((size, old.shape[1]), dtype=old.dtype, device=old.device)
        self.table[: len(old)] = old
        self._free += range(size - 1, len(old) - 1, -1)
