"""How much KV the running requests will hold over the next iterations, after Spexis."""

import math
from bisect import bisect_left, bisect_right, insort
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from itertools import accumulate
from typing import NamedTuple

HORIZONS = (4, 8, 16, 32, 64)  # the remaining lengths that a predictor tells apart
WINDOW = HORIZONS[-1]
_LENGTHS_KEPT = 512
# Counted as if they had outlived every horizon, so that a few short replies are not taken for the rule.
_DOUBTS = 4
_NEGLIGIBLE = 1e-3


class Outlook(NamedTuple):
    """What is known of one request's length."""

    length: int
    output: int
    most_left: int  # by `max_new_tokens`
    ends_within: int = 0  # the predictor's nearest horizon, if it names one


@lru_cache(maxsize=256)
def generated(stages: int, accuracy: float) -> list[list[tuple[int, float]]]:
    """For each iteration from 1 on, the numbers of tokens that a request may have added, with their chances.

    Spexis's chances are of a token landing on exactly that iteration. They are scaled here to sum to 1.
    """
    table = []
    for iteration in range(1, WINDOW + 1):
        chances: dict[int, float] = {}
        for wrong in range(iteration // stages + 1):
            right = iteration - stages * wrong
            chance = math.comb(right + wrong, right) * accuracy**right * (1 - accuracy) ** wrong
            chances[right + wrong] = chances.get(right + wrong, 0.0) + chance
        floor = _NEGLIGIBLE * max(chances.values())
        total = sum(chance for chance in chances.values() if chance >= floor)
        table.append([(tokens, chance / total) for tokens, chance in chances.items() if chance >= floor])
    return table


class Forecast:
    def __init__(self, stages: int, precisions: Sequence[float] = ()) -> None:
        """`precisions` are a predictor's, by horizon. Without them, the lengths of past replies stand in."""
        self.stages = stages
        self._precisions = dict(zip(HORIZONS, precisions, strict=False))
        self._recent: deque[int] = deque()
        self._sorted: list[int] = []

    @property
    def mean_output(self) -> float:
        return sum(self._recent) / len(self._recent) if self._recent else WINDOW

    def observe(self, output: int) -> None:
        """A reply has ended by itself, with this many tokens."""
        self._recent.append(output)
        insort(self._sorted, output)
        if len(self._recent) > _LENGTHS_KEPT:
            del self._sorted[bisect_left(self._sorted, self._recent.popleft())]

    def memory(
        self, requests: Iterable[Outlook], accuracy: float, held: int | None = None, caution: float = 0.0
    ) -> list[float]:
        """Tokens of KV at iterations 1 to WINDOW. `held` is what they have now, if not the sum of their lengths.

        Spexis takes the mean, which half of all futures exceed. This adds `caution` standard deviations of what
        the requests that end will release.
        """
        ending, freeing, varying = ([0.0] * (WINDOW + 1) for _ in range(3))
        count = total = 0
        for request in requests:
            count, total = count + 1, total + request.length
            before = 0.0
            for tokens, chance in self._endings(request):
                ending[tokens] += chance
                freeing[tokens] += chance * request.length
                varying[tokens] += chance * (1 - 2 * before - chance) * request.length**2
                before += chance
        scale = held / total if held is not None and total else 1.0
        ended, freed, varied = (list(accumulate(each)) for each in (ending, freeing, varying))
        estimates = []
        for outcomes in generated(self.stages, min(max(round(accuracy, 2), 0.01), 0.99)):
            added = finished = released = variance = 0.0
            for tokens, chance in outcomes:
                added += chance * tokens
                finished += chance * ended[tokens]
                released += chance * freed[tokens]
                variance += chance * varied[tokens]
            released = max(released - caution * math.sqrt(max(variance, 0.0)), 0.0)
            estimates.append(scale * (total - released) + (count - finished) * added)
        return estimates

    def _endings(self, request: Outlook) -> Iterator[tuple[int, float]]:
        """After how many more tokens it may end, each with its chance."""
        so_far = 0.0
        if self._precisions:
            if 0 < request.ends_within < request.most_left:
                yield request.ends_within, (so_far := self._precisions[request.ends_within])
        else:
            lengths = self._sorted
            shorter = bisect_right(lengths, request.output)
            for horizon in HORIZONS[: bisect_left(HORIZONS, request.most_left)]:
                within = bisect_right(lengths, request.output + horizon) - shorter
                chance = within / (len(lengths) - shorter + _DOUBTS)
                yield horizon, chance - so_far
                so_far = chance
        if request.most_left <= WINDOW:
            yield max(request.most_left, 0), 1 - so_far
