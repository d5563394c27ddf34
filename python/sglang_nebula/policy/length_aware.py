"""Length-aware admission: a request waits when taking it now is predicted to cost more, in evictions, than it gains."""

from collections.abc import Iterable, Sequence

from sglang_nebula.policy.costs import Profile
from sglang_nebula.policy.forecast import WINDOW, Forecast, Outlook
from sglang_nebula.policy.steady import beats_per_token, step_size

_CAUTION = 1.0  # standard deviations
_REVIEW_TOKENS = 8


def gain(period: float, batch: int, prefill_ratio: float, delay: int, waits: Sequence[int]) -> float:
    """Spexis's G: throughput with the request delayed, over throughput with it admitted.

    Times are in iterations: `period` between two arrivals, `delay` until it would evict no one, and `waits` from
    each eviction to its recomputation. `prefill_ratio` is the time of an iteration that has a prefill.
    """
    recomputation = (period + (len(waits) + 1) * (prefill_ratio - 1)) / (period + prefill_ratio - 1)
    return recomputation * (batch + 1 - delay / period) / (batch + 1 - sum(waits) / period)


class LengthAwareAdmission:
    def __init__(self, capacity: int, forecast: Forecast) -> None:
        """`capacity` is in tokens of KV."""
        self.forecast = forecast
        self._capacity = capacity
        self._refused: object = None

    def admits(
        self, newcomer: Outlook, running: Iterable[Outlook], batch: int, held: int, accuracy: float, costs: Profile
    ) -> bool:
        """There are `batch` of `running`, with `held` tokens of KV between them."""
        if not batch or held + newcomer.length + (batch + 1) * WINDOW <= self._capacity:
            return True
        # A refusal stands until a request comes or goes, or all have grown by a few tokens.
        if (state := (newcomer, batch, held // (_REVIEW_TOKENS * batch))) != self._refused:
            own = self.forecast.memory([newcomer], accuracy)
            memory = self.forecast.memory(running, accuracy, held, _CAUTION)
            self._refused = state if self._gain(newcomer, own, memory, batch, accuracy, costs) > 1 else None
        return self._refused is None

    def _gain(
        self, newcomer: Outlook, own: list[float], memory: list[float], batch: int, accuracy: float, costs: Profile
    ) -> float:
        room = [self._capacity - tokens for tokens in memory]
        excess = [needed - free for needed, free in zip(own, room, strict=True)]
        waits: list[int] = []
        evicted = 0.0
        while len(waits) < batch and (wait := sum(tokens > evicted for tokens in excess)):
            # The newest goes first, and then requests of the usual size.
            evicted += memory[0] / batch if waits else newcomer.length
            waits.append(wait)
        if not waits:
            return 1.0
        fits = (start for start in range(1, WINDOW) if all(map(float.__le__, own, room[start:])))
        delay, stages = next(fits, WINDOW), self.forecast.stages
        # By Little's law. G is about what happens within one period, so that must be long enough to hold it.
        period = max(self.forecast.mean_output * beats_per_token(stages, accuracy) / batch, delay, waits[0])
        rows = step_size(batch, stages, 1 - accuracy)
        return gain(period, batch, 1 + costs.prefill(newcomer.length) / costs.step(rows), delay, waits)
