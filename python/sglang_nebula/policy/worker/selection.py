"""Selective speculation (after Spexis): a batch's least confident proposals are not verified.

Only the end of a chain is ever cut, and the target's tokens do not depend on what is proposed, so no choice
made here can bias sampling.
"""

from collections.abc import Callable, Sequence
from itertools import accumulate
from operator import mul

from sglang_nebula.policy.evidence import Evidence
from sglang_nebula.policy.worker.target_request import TargetRequest

# A confidence is turned into a chance of acceptance by what became of others in its bin.
_BINS, _PRIOR_WEIGHT, _MEMORY = 10, 4, 256
# One batch in this many is verified whole. Otherwise a bin that looks hopeless would never be tried again.
_WHOLE_EVERY = 16
_CUTS = 8  # the most that are tried for one batch
_MARGIN = 1.01  # a cut has to be worth this much


class Selection:
    def __init__(self) -> None:
        self._bins = [Evidence() for _ in range(_BINS)]
        self._batches = 0

    def trim(self, requests: Sequence[TargetRequest], rounds_per_s: Callable[[int, float], float]) -> int:
        """Cut a draft batch to the most tokens a second, and return how many proposals were dropped.

        `rounds_per_s` takes the depth that was drafted, and the mean number of proposals that are verified.
        """
        self._batches += 1
        if self._batches % _WHOLE_EVERY == 0:
            return 0
        # A proposal yields a token only if all before it pass too, so within a request these fall.
        ranked = sorted(
            (-value, position, index)
            for index, request in enumerate(requests)
            for position, value in enumerate(self._yields(request.confidences))
        )
        tokens = list(accumulate((-value for value, _, _ in ranked), initial=float(len(requests))))
        drafted = max(len(request.proposals) for request in requests)

        def worth(kept: int) -> float:
            return tokens[kept] * rounds_per_s(drafted, kept / len(requests)) * (_MARGIN if kept == len(ranked) else 1)

        kept = max({len(ranked) * cut // _CUTS for cut in range(_CUTS + 1)}, key=worth)
        for _, position, index in ranked[kept:]:
            del requests[index].proposals[position:]
        return len(ranked) - kept

    def chances(self, confidences: Sequence[float]) -> list[float]:
        """That each proposal passes, if those before it do."""
        return [self._bins[_bin(each)].chance(each, _PRIOR_WEIGHT) for each in confidences]

    def observe(self, request: TargetRequest, accepted: int) -> tuple[float, float]:
        """Learn from a verdict. Returns the successes and trials that the dropped proposals would have added.

        Without those, acceptance would be measured on confident proposals alone, and the depth set too high.
        """
        judged = min(accepted + 1, len(request.proposals))
        for position, confidence in enumerate(request.confidences[:judged]):
            self._bins[_bin(confidence)].add(position < accepted, 1, _MEMORY)
        dropped = self._yields(request.confidences[accepted:]) if accepted == len(request.proposals) else []
        return (sum(dropped), 1 + sum(dropped[:-1])) if dropped else (0.0, 0.0)

    def _yields(self, confidences: Sequence[float]) -> list[float]:
        return list(accumulate((self._bins[_bin(each)].chance(each, _PRIOR_WEIGHT) for each in confidences), mul))


def _bin(confidence: float) -> int:
    return min(int(confidence * _BINS), _BINS - 1)
