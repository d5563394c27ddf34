"""An emulated network: messages are held back on arrival, for as long as they would have been on their way."""

import math
from collections import deque
from collections.abc import Iterable
from typing import Generic, TypeVar

T = TypeVar("T")


class DelayLine(Generic[T]):
    def __init__(self, delay_s: float) -> None:
        self._delay_s = delay_s
        self._held: deque[tuple[float, T]] = deque()

    @property
    def wake_at(self) -> float:
        return self._held[0][0] if self._held else math.inf

    def exchange(self, arrived: Iterable[T], now: float) -> list[T]:
        """Take the messages that have arrived, and return those that are due."""
        self._held += ((now + self._delay_s, message) for message in arrived)
        due = []
        while self.wake_at <= now:
            due.append(self._held.popleft()[1])
        return due
