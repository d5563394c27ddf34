"""The steady rate of both pools, in closed form. Plans and selection choose by it."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from sglang_nebula.policy.costs import CostModel, Load
from sglang_nebula.protocol.stage import DRAFT, TARGET, Stage
from sglang_nebula.protocol.workers import Ready

# Enough of a large pool to stand for it, so that a choice does not cost more as workers are added.
_SAMPLE = 4
# What both hosts take for a batch, and for each of its requests. A round that waits for its draft cannot hide it.
_HAND_OVER_S, _REQUEST_S = 0.0012, 3e-5
# What the hosts add to a lookahead, from its ask to the launch that uses it, and for each of its chains.
_TURNAROUND_S, _CHAIN_S = 1e-3, 1e-5


class Peer(NamedTuple):
    spec: Ready
    costs: CostModel


def _at_once(workers: Sequence[Peer]) -> int:
    """How many of them can compute at the same time."""
    count, taken = 0, set[str]()
    for worker in workers:
        if taken.isdisjoint(worker.spec.devices):
            count += 1
            taken.update(worker.spec.devices)
    return max(count, 1)


class Throughput:
    def __init__(self, pools: Mapping[Stage, Sequence[Peer]]) -> None:
        self.pools = pools
        drafting, verifying = ({name for each in pools[stage] for name in each.spec.devices} for stage in Stage)
        self.stages_share = bool(drafting & verifying)
        self._samples = {stage: pool[:_SAMPLE] for stage, pool in pools.items()}
        self._at_once = {stage: _at_once(pool) for stage, pool in pools.items()}
        self._all_at_once = _at_once([*pools[DRAFT], *pools[TARGET]])
        self._draft_slots = sum(each.spec.num_slots for each in pools[DRAFT])

    @property
    def has_round_graphs(self) -> bool:
        return all(each.spec.profile.shares_contexts for each in self.pools[DRAFT])

    @property
    def can_queue(self) -> bool:
        """Only a draft that is one graph can start from verdicts that the host has not read."""
        return self.stages_share and self.has_round_graphs and all(each.spec.drafter for each in self.pools[TARGET])

    def rounds_per_s(self, requests: int, context: float, drafted: int, verified: float, waits: bool = True) -> float:
        """For `requests` of `context` tokens, with `drafted` proposals a round and `verified` of them judged.

        The rate is that of the tightest bound: a request's trip through both stages, the devices of either stage,
        all devices together, which differs when the stages share them, or the drafters' links.
        """
        target_s, target_share_s = self._stage_s(TARGET, requests, context, 1, verified)
        draft_s, draft_share_s = self._stage_s(DRAFT, requests, context, drafted, 0) if drafted else (0.0, 0.0)
        host_s = _HAND_OVER_S + _REQUEST_S * requests / len(self.pools[TARGET]) if drafted and waits else 0.0
        return 1 / max(
            (target_s + draft_s + host_s) / requests,
            target_share_s / self._at_once[TARGET],
            draft_share_s / self._at_once[DRAFT],
            (target_share_s + draft_share_s) / self._all_at_once,
            self._overflow_s(requests * context) / requests if drafted else 0.0,
        )

    def waiting_per_s(self, requests: int, context: float, depth: int) -> float:
        """Rounds, if each target verifies all of its requests together and then waits for their drafts."""
        rate = self.rounds_per_s(requests, context, depth, depth)
        if self.stages_share or not rate or self._feeds(requests) == 1:
            return rate
        return min(rate, self._in_two_batches_per_s(requests, context, depth))

    def queued_per_s(self, requests: int, context: float, depth: int) -> float:
        """Rounds, if the device never waits for the host. 0 unless one batch and the pool hold all of the drafts."""
        most = sum(each.spec.batch_limit for each in self.pools[DRAFT])
        if requests > most or self._overflow_s(requests * context):
            return 0.0
        return self.rounds_per_s(requests, context, depth, depth, waits=False)

    def turns_per_s(self, requests: int, context: float, depth: int) -> float:
        """Rounds, if each target has two batches that take turns."""
        if requests < 2 * len(self.pools[TARGET]) or not self.pools[DRAFT]:
            return 0.0
        target_s, target_share_s = self._stage_s(TARGET, -(-requests // 2), context, 1, depth)
        return min(
            requests / 2 / target_s,
            self._at_once[TARGET] / target_share_s,
            self._in_two_batches_per_s(requests, context, depth),
        )

    def ahead_per_s(self, requests: int, context: float, depth: int, fan_out: int, steps: int) -> float:
        """Steps of a request, if drafts for `fan_out` outcomes are made during each. 0 if a batch has no room."""
        if not self.pools[DRAFT]:
            return 0.0
        drafter, num_batches = self.pools[DRAFT][0], min(self._feeds(requests), 2)
        share = -(-requests // len(self.pools[DRAFT]))
        if share * fan_out > drafter.spec.batch_limit or self._overflow_s(requests * context):
            return 0.0
        size = -(-share // num_batches)
        load = Load(size, round(size * context), steps=steps, first_rows=size * (depth + 1), chains=size * fan_out)
        host_s = _TURNAROUND_S + _CHAIN_S * load.chains + drafter.spec.profile.round_trip_s
        draft_s = num_batches * drafter.costs.typical_s(load) + host_s
        target_s, target_share_s = self._stage_s(TARGET, requests, context, 1, depth)
        return min(requests / max(target_s, draft_s), self._at_once[TARGET] / target_share_s)

    def round_s(self, context: float, depth: int) -> float:
        """The time to draft for one request."""
        return self._stage_s(DRAFT, 1, context, depth, 0)[0]

    def drafters_keep_up(self, requests: int, context: float, depth: int) -> bool:
        """Whether they have time to spare: a drafter for each request, or a draft that fits beside each verification.

        Targets drift apart, so each needs a draft batch of its own, and any may be verifying half of its share.
        """
        if not self.pools[DRAFT]:
            return False
        feeds = self._feeds(requests)
        draft_s, _ = self._stage_s(DRAFT, -(-requests // feeds), context, depth + (feeds > 1), 0)
        target_s, _ = self._stage_s(TARGET, -(-requests // 2), context, 1, depth)
        return requests <= len(self.pools[DRAFT]) or feeds * draft_s <= target_s

    def draft_s(self, load: Load) -> float:
        return self.pools[DRAFT][0].costs.typical_s(load)

    def _feeds(self, requests: int) -> int:
        """The targets that each drafter works for."""
        return -(-min(requests, len(self.pools[TARGET])) // len(self.pools[DRAFT]))

    def _in_two_batches_per_s(self, requests: int, context: float, depth: int) -> float:
        """The drafters' most, when what arrives during one of their batches makes up the next."""
        draft_s, share_s = self._stage_s(DRAFT, -(-requests // 2), context, depth, 0)
        overflow_s = self._overflow_s(requests * context)
        return 1 / max(2 * draft_s / requests, share_s / self._at_once[DRAFT], overflow_s / requests)

    def _overflow_s(self, tokens: float) -> float:
        """What does not fit on the drafters crosses their links once in each cycle of all requests."""
        drafters = self.pools[DRAFT]
        return drafters[0].costs.restore_s(max(tokens - self._draft_slots, 0)) / len(drafters) if drafters else 0.0

    def _stage_s(
        self, stage: Stage, requests: int, context: float, steps: int, proposals: float
    ) -> tuple[float, float]:
        """A batch's time, and one request's share of it."""
        if not self.pools[stage]:
            return math.inf, math.inf
        fair_share, sample = -(-requests // len(self.pools[stage])), self._samples[stage]
        total_s = rate = 0.0
        for worker in sample:
            size = max(min(fair_share, worker.spec.batch_limit, int(worker.spec.token_limit / (1 + proposals))), 1)
            seconds = worker.costs.typical_s(Load(size, round(size * context), 0, round(size * proposals), steps))
            total_s, rate = total_s + seconds, rate + size / seconds
        return total_s / len(sample), len(sample) / rate
