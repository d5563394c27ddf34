"""Which of the stages' slots hold KV.

The prefix cache outlives the stages. After a restart it still names slots, but their KV has to be computed again.
"""

from collections.abc import Iterable, Sequence


class FilledSlots:
    def __init__(self, num_slots: int) -> None:
        self._is_filled = bytearray(num_slots + 1)  # they count from 1

    def count_leading(self, slots: Sequence[int], limit: int) -> int:
        """The first position whose slot is empty, or else `limit`."""
        is_filled, position = self._is_filled, 0
        while position < limit and is_filled[slots[position]]:
            position += 1
        return position

    def add(self, slots: Iterable[int]) -> None:
        for slot in slots:
            self._is_filled[slot] = True

    def discard(self, slots: Iterable[int]) -> None:
        for slot in slots:
            self._is_filled[slot] = False

    def clear(self) -> None:
        self._is_filled = bytearray(len(self._is_filled))
