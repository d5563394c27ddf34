"""A worker's requests whose input is ready, or about to be. Every batch is rebuilt from these."""

from itertools import takewhile
from typing import Generic, TypeVar

from sglang_nebula.policy.delay_bound import DelayBound

T = TypeVar("T")


class ReadyQueue(Generic[T]):
    def __init__(self, bound: DelayBound) -> None:
        self.ready: dict[T, float] = {}  # since when, the oldest first
        self.expected: dict[T, float] = {}  # predictions, roughly in order
        self.may_come_at: float | None = None  # a further input, of no request in particular
        self._bound = bound

    def add(self, request: T, now: float) -> None:
        self.expected.pop(request, None)
        self.ready.setdefault(request, now)

    def discard(self, request: T) -> None:
        self.ready.pop(request, None)
        self.expected.pop(request, None)

    def next_expected_at(self, now: float) -> float | None:
        """When other work should next be out of the way. An input is waited for until the slack has passed."""
        slack_s, times = self._bound.slack_s, (self._first_expected_at(now), self.may_come_at)
        if (soonest := min((at for at in times if at is not None and at + slack_s > now), default=None)) is None:
            return None
        return soonest if soonest > now else soonest + slack_s

    def _first_expected_at(self, now: float) -> float | None:
        """An input that is overdue is no longer counted on."""
        slack_s = self._bound.slack_s  # added as in `wait_until`, so that both round alike
        for request in list(takewhile(lambda each: self.expected[each] + slack_s <= now, self.expected)):
            del self.expected[request]
        return next(iter(self.expected.values()), None)

    def wait_until(self, now: float, free_at: float) -> float | None:
        """A batch with places left waits for an input, if that delays no member past its deadline."""
        if (expected_at := self._first_expected_at(now)) is None:
            return None
        deadline = self._bound.latest_start(next(iter(self.ready.values())), free_at)
        if max(expected_at, now) >= deadline or not self._waiting_pays(now, deadline):
            return None
        return min(expected_at + self._bound.slack_s, deadline)

    def _waiting_pays(self, now: float, deadline: float) -> bool:
        """Whether those to come would lose more time behind a batch that starts now than the ready lose by waiting."""
        ends_at, num_ready = now + self._bound.round_s, len(self.ready)
        for count, expected_at in enumerate(self.expected.values(), start=1):
            if expected_at >= deadline:
                break
            if count * (ends_at - expected_at) > num_ready * (expected_at - now):
                return True
        return False
