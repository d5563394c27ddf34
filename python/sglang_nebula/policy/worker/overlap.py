"""Whether drafters work ahead of verifications (SPECTRE, arXiv 2605.08151), and what follows a rollback.

docs/drafting.md derives the rates.
"""

from sglang_nebula.policy.evidence import Evidence
from sglang_nebula.policy.settings import Policy
from sglang_nebula.policy.worker.throughput import Throughput
from sglang_nebula.protocol.stage import DRAFT

_PRIOR, _PRIOR_WEIGHT, _MEMORY = 0.7, 2, 256
_MARGIN = 1.02  # by which working ahead must win


def plain_share(rollback: float, acceptance: float) -> float:
    """Of a request's overlapped steps, if each rollback is followed by a plain one."""
    return rollback / (rollback + acceptance)


def tokens_per_step(length: float, rollback: float, acceptance: float) -> float:
    """Of those steps. A verification of proposals commits `length` tokens."""
    return length - plain_share(rollback, acceptance) * (length - 1)


class OverlapControl:
    def __init__(self, policy: Policy) -> None:
        self.is_on = False
        self.steps_plainly = False  # after a rollback, in place of waiting for a fresh draft
        self._policy = policy
        self._tokens = Evidence()  # that the draft gets right, given the ones before
        self._reuses = Evidence()  # of a lookahead beside a verification of proposals
        self._accepted = Evidence()  # proposals, for each such verification

    def judged(self, proposed: int, accepted: int, has_lookahead: bool) -> None:
        if not proposed:
            return
        self._tokens.add(accepted, min(accepted + 1, proposed), _MEMORY * proposed)
        self._accepted.add(accepted, 1, _MEMORY)
        if not has_lookahead:
            # What would have become of one. So the ratio is known without trying.
            self._reuses.add((accepted == proposed) * self._acceptance(), 1, _MEMORY)

    def settled(self, assumed: int, reused: bool) -> None:
        (self._reuses if assumed else self._tokens).add(reused, 1, _MEMORY)

    def update(self, throughput: Throughput, requests: int, context: float, depth: int) -> None:
        # With a place for every request in the drafters' batches, a lookahead never takes a certain step's.
        places = sum(each.spec.batch_limit for each in throughput.pools[DRAFT])
        ordinary = throughput.rounds_per_s(requests, context, depth, depth)
        self.is_on = bool(depth and ordinary) and requests <= places and not throughput.stages_share
        self.is_on = self.is_on and throughput.drafters_keep_up(requests, context, depth)
        if not self.is_on:
            return
        acceptance = self._acceptance()
        length = 1 + self._accepted.chance(sum(acceptance**index for index in range(1, depth + 1)), _PRIOR_WEIGHT)
        rollback = 1 - self._reuses.chance(acceptance ** (depth + 1), _PRIOR_WEIGHT)

        verified = depth * (1 - plain_share(rollback, acceptance))
        steps_per_s = throughput.rounds_per_s(requests, context, depth + 1, verified, overlapped=True)
        if_plain = tokens_per_step(length, rollback, acceptance) * steps_per_s

        # Among batch-mates, a request that waits misses a whole step.
        steps_per_s, missed = throughput.rounds_per_s(requests, context, depth + 1, depth, overlapped=True), 1.0
        if requests <= min(map(len, throughput.pools.values())):
            missed = (1 / ordinary - 1 / throughput.rounds_per_s(requests, context, 0, depth)) * steps_per_s
        if_waiting = length * steps_per_s / (1 + rollback * missed)

        # Without lookaheads, the stages can still overlap by taking turns on two halves of the requests.
        ordinary = max(ordinary, throughput.rounds_per_s(max(requests // 2, 1), context, depth, depth, requests > 1))
        self.steps_plainly = if_plain > if_waiting
        self.is_on = self._policy.overlap == "on" or max(if_plain, if_waiting) > _MARGIN * length * ordinary

    def _acceptance(self) -> float:
        return self._tokens.chance(_PRIOR, _PRIOR_WEIGHT)
