"""How long a target waits for one drafter. A request whose draft is late takes a plain step (SPECTRE)."""

import math

from sglang_nebula.protocol.counters import Counters

# A draft is late after this many times as long as it should take, but a busy host alone must not make it so.
_GRACE, _LEAST_PATIENCE_S = 4.0, 0.5
# The breaker opens when drafts are late this many times in a row, and stays open for this many deadlines.
_TRIP_AFTER, _PAUSE = 3, 10
_LEARNING_RATE = 0.25


class Patience:
    def __init__(self, counters: Counters, latency_s: float) -> None:
        self.latency_s = latency_s  # from an ask to its reply
        self.paused_until = -math.inf
        self._counters = counters
        self._misses = 0

    def allowed_s(self, predicted_s: float = 0.0) -> float:
        return max(_GRACE * (self.latency_s + predicted_s), _LEAST_PATIENCE_S)

    def replied(self, latency_s: float) -> None:
        self.latency_s += _LEARNING_RATE * (latency_s - self.latency_s)
        self._misses = 0

    def missed(self, now: float) -> None:
        """The count stands through a pause, so one more miss after it starts the next."""
        self._misses += 1
        if self._misses >= _TRIP_AFTER and now >= self.paused_until:
            self.paused_until = now + _PAUSE * self.allowed_s()
            self._counters.breaker_trips += 1
