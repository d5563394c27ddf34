"""The steady rate of both pools, in closed form. Depth, selection and admission all choose by it."""

import math
from collections.abc import Mapping, Sequence

from sglang_nebula.core.residency import WorkerView
from sglang_nebula.policy.costs import Load
from sglang_nebula.protocol.stage import DRAFT, TARGET, Stage

# Enough of a large pool to stand for it, so that a choice does not cost more as workers are added.
_SAMPLE = 4


def _at_once(workers: Sequence[WorkerView]) -> int:
    """How many of them can compute at the same time."""
    running: set[WorkerView] = set()
    for worker in workers:
        if running.isdisjoint(worker.neighbours):
            running.add(worker)
    return max(len(running), 1)


class Throughput:
    def __init__(self, pools: Mapping[Stage, Sequence[WorkerView]]) -> None:
        self.pools = pools
        self.stages_share = any(each.stage is TARGET for worker in pools[DRAFT] for each in worker.neighbours)
        self._samples = {stage: pool[:_SAMPLE] for stage, pool in pools.items()}
        self._at_once = {stage: _at_once(pool) for stage, pool in pools.items()}
        self._all_at_once = _at_once([*pools[DRAFT], *pools[TARGET]])
        self._slots = {stage: sum(each.spec.num_slots for each in pool) for stage, pool in pools.items()}

    def rounds_per_s(
        self, requests: int, context: float, drafted: int, verified: float, overlapped: bool = False
    ) -> float:
        """For `requests` of `context` tokens, with `drafted` proposals a round and `verified` of them judged.

        The rate is that of the tightest bound: a request's trip through both stages (at once if `overlapped`), the
        devices of either stage, or all devices together, which differs when the stages share them.
        """
        target_s, target_share_s = self._stage_s(TARGET, requests, context, 1, verified)
        draft_s, draft_share_s = self._stage_s(DRAFT, requests, context, drafted, 0) if drafted else (0.0, 0.0)
        return 1 / max(
            (max(target_s, draft_s) if overlapped else target_s + draft_s) / requests,
            target_share_s / self._at_once[TARGET],
            draft_share_s / self._at_once[DRAFT],
            (target_share_s + draft_share_s) / self._all_at_once,
        )

    def drafters_keep_up(self, requests: int, context: float, depth: int) -> bool:
        """Whether they have time to spare: a drafter for each request, or a draft that fits beside each verification.

        Targets drift apart, so each needs a draft batch of its own, and any may be verifying half of its share.
        """
        feeds = -(-min(requests, len(self.pools[TARGET])) // len(self.pools[DRAFT]))
        draft_s, _ = self._stage_s(DRAFT, -(-requests // feeds), context, depth + (feeds > 1), 0)
        target_s, _ = self._stage_s(TARGET, -(-requests // 2), context, 1, depth)
        return requests <= len(self.pools[DRAFT]) or feeds * draft_s <= target_s

    def room(self, stage: Stage, link_s: float) -> float:
        """The tokens that a stage's devices hold, and those that its links restore in `link_s`."""
        sample = self._samples[stage]
        if not all(each.spec.profile.token_bytes for each in sample):
            return math.inf
        tokens_per_s = sum(1 / each.costs.restore_s(1) for each in sample) / max(len(sample), 1)
        return self._slots[stage] + len(self.pools[stage]) * tokens_per_s * link_s

    def draft_s(self, load: Load) -> float:
        return self.pools[DRAFT][0].costs.typical_s(load)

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
