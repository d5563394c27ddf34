"""The requests that a drafter or a pipeline's stage has on its device, and the slots that they occupy."""

from dataclasses import dataclass, field


@dataclass(eq=False, slots=True)
class Row:
    """One row of the device's table of slots by position."""

    index: int
    slots: list[int] = field(default_factory=list)
    num_mapped: int = 0  # slots that the device's table already has


class SlotTable:
    def __init__(self, num_slots: int, num_rows: int, page_size: int) -> None:
        self.num_used_slots = 0
        self._num_slots, self._page_size = num_slots - num_slots % page_size, page_size
        # Row 0 and page 0 are where SGLang sends a graph's padding.
        self._free_rows = list(range(num_rows, 0, -1))
        self._free_pages: list[int] = []
        self._num_touched_pages = 0

    def new_row(self) -> Row | None:
        return Row(self._free_rows.pop()) if self._free_rows else None

    def grow(self, row: Row, num_slots: int) -> bool:
        """To that many in all, or not at all."""
        size = self._page_size
        num_pages = -(-(num_slots - len(row.slots)) // size)
        if self.num_used_slots + num_pages * size > self._num_slots:
            return False
        for _ in range(num_pages):
            self._num_touched_pages += not self._free_pages
            page = self._free_pages.pop() if self._free_pages else self._num_touched_pages
            row.slots += range(page * size, (page + 1) * size)
            self.num_used_slots += size
        return True

    def release(self, row: Row) -> None:
        self._free_rows.append(row.index)
        self._free_pages += [slot // self._page_size for slot in reversed(row.slots[:: self._page_size])]
        self.num_used_slots -= len(row.slots)
