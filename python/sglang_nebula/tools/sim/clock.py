"""Virtual time."""

import heapq
from collections.abc import Callable
from itertools import count

# Times are kept in whole nanoseconds, so that events which are simultaneous on paper stay so.
_TICKS_PER_S = 1_000_000_000


class Clock:
    def __init__(self) -> None:
        self.now = 0.0
        self._events: list[tuple[int, int, Callable[[], object]]] = []
        self._order = count()

    def at(self, time: float, action: Callable[[], object]) -> None:
        heapq.heappush(self._events, (round(max(time, self.now) * _TICKS_PER_S), next(self._order), action))

    def advance(self) -> bool:
        """Run all events of the next instant, with any that they add to it. Returns False when none is left."""
        if not self._events:
            return False
        tick = self._events[0][0]
        self.now = tick / _TICKS_PER_S
        while self._events and self._events[0][0] == tick:
            heapq.heappop(self._events)[2]()
        return True
