"""Shrinks a stage's batches when its workers die of them, as they do when a large one runs out of memory.

No single request is at fault then. Each would pass its trial alone, and the same batch would form again.
"""

# Batches before the limit doubles. Each further death multiplies this, so that deaths grow ever rarer.
_FIRST_HOLD, _HOLD_GROWTH = 32, 4


class Throttle:
    def __init__(self) -> None:
        self.limit: int | None = None  # of requests in a batch
        self._hold = self._left = 0

    def died_again(self, size: int) -> None:
        """Under a batch of `size`, some of which had been through a death already."""
        self._hold = self._left = _FIRST_HOLD if self.limit is None else self._hold * _HOLD_GROWTH
        self.limit = max(min(size, self.limit or size) // 2, 1)

    def survived(self, num_batches: int, full_limit: int) -> bool:
        """Returns whether the limit has changed."""
        self._left -= num_batches
        if self.limit is None or self._left > 0:
            return False
        self.limit, self._left = 2 * self.limit if self.limit < full_limit else None, self._hold
        return True
