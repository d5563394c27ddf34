"""Selective speculation: which of the first stage's guesses are worth a row of the next step."""

from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from sglang_nebula.policy.steady import effective_batch, share_of_rows, step_size

_BINS = 32
_DOUBTS = 4  # wrong guesses that are added to those kept, so that a few lucky ones are not taken for the rule
_FADE = 0.98  # of all counts, at each review
_REVIEW_EVERY = 32  # judged guesses
# When all guesses are dropped, one step in this many still makes them, to notice when they would pay.
_PROBE_EVERY = 16
_WORTH_A_CHANGE = 1.02  # to or from plain pipelining


class Choice(NamedTuple):
    share: float  # of a step's rows, whose guesses are dropped
    accuracy: float  # of those that are kept
    first_bin: int = 0  # of confidence, that is kept


def choices(trials: Sequence[float], hits: Sequence[float], stages: int) -> Iterator[Choice]:
    """What dropping each number of bins would come to. They go from the least confident up."""
    total = sum(trials)
    for first in range(len(trials)):
        if kept := sum(trials[first:]):
            accuracy = sum(hits[first:]) / (kept + _DOUBTS)
            yield Choice(share_of_rows(max(1 - kept / total, 0.0), stages, accuracy), accuracy, first)
    yield Choice(1.0, 0.0, _BINS)


def tokens_per_s(choice: Choice, requests: float, stages: int, step_s: Callable[[float], float]) -> float:
    """Table 1's last column."""
    rows = step_size(requests, stages, choice.share)
    return effective_batch(requests, stages, choice.accuracy, choice.share) / step_s(rows)


class Selector:
    def __init__(self, stages: int, share: float | None) -> None:
        """With no `share`, it is the one that would be the fastest at the acceptance so far."""
        self.share = share or 0.0
        self._is_fixed = share is not None
        self._stages, self._first_bin = stages, 0
        self._trials, self._hits = [0.0] * _BINS, [0.0] * _BINS
        self._unreviewed = 0
        self._owed = 0.0  # drops, so that a fraction of one is not lost on a small step

    @property
    def is_review_due(self) -> bool:
        return not self._is_fixed and self._unreviewed >= _REVIEW_EVERY

    def wants_guesses(self, step: int) -> bool:
        return self.share < 1 or (not self._is_fixed and step % _PROBE_EVERY == 0)

    def count_drops(self, rows: int, confidences: Sequence[float]) -> int:
        """How many of a step's guesses to drop. The least confident come first."""
        if self.share == 1:
            return len(confidences)
        if not self._is_fixed:  # a share of each step would drop good guesses where a step has few
            return bisect_left(confidences, self._first_bin, key=_bin)
        self._owed = min(self._owed + self.share * rows, rows + 1.0)
        drops = min(int(self._owed), len(confidences))
        self._owed -= drops
        return drops

    def refund(self, missed_steps: int) -> None:
        """A dropped guess turns out to have followed a wrong one. It was lost anyway, so count as if it was kept."""
        self._owed += 1 + self.share * missed_steps

    def observe(self, confidence: float, was_right: bool) -> None:
        """Dropped guesses are judged too, so no choice hides the evidence against it."""
        index = _bin(confidence)
        self._trials[index] += 1
        self._hits[index] += was_right
        self._unreviewed += 1

    def review(self, requests: int, step_s: Callable[[float, bool], float]) -> None:
        """`step_s` is by its rows, and by whether it makes guesses."""

        def rate(choice: Choice) -> float:
            is_change = (choice.share < 1) != (self.share < 1)
            expected = tokens_per_s(choice, requests, self._stages, lambda rows: step_s(rows, choice.share < 1))
            return expected / _WORTH_A_CHANGE if is_change else expected

        if not (self.is_review_due and requests):
            return
        self.share, _, self._first_bin = max(choices(self._trials, self._hits, self._stages), key=rate)
        self._trials = [count * _FADE for count in self._trials]
        self._hits = [count * _FADE for count in self._hits]
        self._unreviewed = 0


def _bin(confidence: float) -> int:
    """They are narrower at the low end, where the cut usually falls."""
    return min(int(confidence**0.5 * _BINS), _BINS - 1)
