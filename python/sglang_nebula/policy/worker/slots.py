"""The requests that a drafter or a pipeline's stage has on its device, and the slots that they occupy."""

from dataclasses import dataclass, field


@dataclass(eq=False, slots=True)
class Row:
    """One row of the device's table of slots by position."""

    index: int
    slots: list[int] = field(default_factory=list)
    num_mapped: int = 0  # slots that the device's table already has
    start: int = 0  # the position of the first slot. The positions before it are shared with another row.


class SlotTable:
    def __init__(self, num_slots: int, num_rows: int, page_size: int) -> None:
        self.num_used_slots = 0
        self._num_slots, self._page_size = num_slots - num_slots % page_size, page_size
        # Row 0 and page 0 are where SGLang sends a graph's padding.
        self._free_rows = list(range(num_rows, 0, -1))
        self._free_slots: list[int] = []  # in whole pages
        self._untouched = page_size  # the first slot that has never been used

    def new_row(self) -> Row | None:
        return Row(self._free_rows.pop()) if self._free_rows else None

    def grow(self, row: Row, num_slots: int) -> bool:
        """To that many in all, or not at all."""
        size, free = self._page_size, self._free_slots
        count = max(-(-(num_slots - len(row.slots)) // size) * size, 0)
        if self.num_used_slots + count > self._num_slots:
            return False
        self.num_used_slots += count
        if reused := min(count, len(free)):
            row.slots += free[-reused:]
            del free[-reused:]
        row.slots += range(self._untouched, self._untouched + count - reused)
        self._untouched += count - reused
        return True

    def release(self, row: Row) -> None:
        self._free_rows.append(row.index)
        self._free_slots += row.slots
        self.num_used_slots -= len(row.slots)
