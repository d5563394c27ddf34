"""A target's choices that follow the load: how deep each request drafts, when, and which proposals are verified."""

import math
from collections.abc import Collection, Sequence
from functools import partial

from sglang_nebula.policy.costs import CostModel
from sglang_nebula.policy.settings import Policy
from sglang_nebula.policy.worker.depth import DepthControl
from sglang_nebula.policy.worker.overlap import OverlapControl
from sglang_nebula.policy.worker.selection import Selection
from sglang_nebula.policy.worker.target_request import TargetRequest
from sglang_nebula.policy.worker.throughput import Peer, Throughput
from sglang_nebula.protocol.counters import Counters
from sglang_nebula.protocol.stage import DRAFT, TARGET, Stage
from sglang_nebula.protocol.workers import Ready

# Rates are worked out again after this long, or when the number of running requests changes by this share.
_REVIEW_S, _REVIEW_CHANGE = 0.1, 0.25


class Speculation:
    """A target sees only its own requests, and takes the other targets to be as busy."""

    def __init__(self, policy: Policy, spec: Ready, counters: Counters) -> None:
        self.own = Peer(spec, CostModel(spec.profile))
        self.drafters: dict[str, Peer] = {}
        self.overlap = OverlapControl(policy)
        self.throughput = Throughput({DRAFT: [], TARGET: [self.own]})
        self._policy = policy
        self._counters = counters
        self._depths = DepthControl(policy, counters)
        self._selection = Selection()
        self._review_at, self._reviewed_size = -math.inf, 0
        self._load = 1, 0.0  # the requests of all targets, and their mean context

    def set_workers(self, workers: dict[str, Ready]) -> None:
        known, drafting = self.drafters, {name: spec.drafter or spec for name, spec in workers.items()}
        self.drafters = {
            name: known[name] if name in known and known[name].spec == spec else Peer(spec, CostModel(spec.profile))
            for name, spec in drafting.items()
            if spec.stage is DRAFT
        }
        targets = [Peer(spec, self.own.costs) for spec in workers.values() if spec.stage is TARGET]
        pools: dict[Stage, list[Peer]] = {DRAFT: list(self.drafters.values()), TARGET: targets or [self.own]}
        self.throughput, self._review_at = Throughput(pools), -math.inf

    def review(self, requests: Collection[TargetRequest], now: float) -> None:
        policy, size = self._policy, len(requests)
        if now < self._review_at and abs(size - self._reviewed_size) <= _REVIEW_CHANGE * self._reviewed_size:
            return
        self._review_at, self._reviewed_size = now + _REVIEW_S, size
        context = sum(len(each.tokens) for each in requests) / max(size, 1)
        self._load = max(size, 1) * len(self.throughput.pools[TARGET]), context
        depth = self._depths.update(self.throughput, *self._load) if policy.adaptive else policy.depth
        if policy.overlap != "off" and not policy.regroups_every_round:
            self.overlap.update(self.throughput, *self._load, depth if self.drafters else 0)

    def choose_depth(self, request: TargetRequest) -> int:
        return self._depths.choose(request) if self._policy.adaptive else self._policy.depth

    def drafted(self, requests: Sequence[TargetRequest]) -> None:
        """These requests have just got their proposals from one batch."""
        if self._policy.selective and requests:
            rounds_per_s = partial(self.throughput.rounds_per_s, *self._load)
            self._counters.dropped_proposals += self._selection.trim(requests, rounds_per_s)

    def judged(self, request: TargetRequest, accepted: int) -> None:
        """Learn from a verdict on a draft."""
        policy, proposed = self._policy, len(request.proposals)
        self._counters.proposed += proposed
        self._counters.accepted += accepted
        if policy.overlap != "off" and not self.throughput.stages_share:
            self.overlap.judged(proposed, accepted, request.ask is not None)
        successes, trials = self._selection.observe(request, accepted) if policy.selective else (0.0, 0.0)
        if policy.adaptive and (trials := trials + min(accepted + 1, proposed)):
            self._depths.observe(request, successes + accepted, trials)
