"""A target's choices that follow the load: how deep each request drafts, when, and which proposals are verified."""

import math
from collections.abc import Collection, Sequence
from functools import partial
from operator import lt

from sglang_nebula.policy.costs import CostModel
from sglang_nebula.policy.evidence import Evidence
from sglang_nebula.policy.settings import Policy
from sglang_nebula.policy.worker.depth import DepthControl
from sglang_nebula.policy.worker.outcomes import hit_chance
from sglang_nebula.policy.worker.plans import LEVELS, Mode, Plan, Plans
from sglang_nebula.policy.worker.selection import Selection
from sglang_nebula.policy.worker.target_request import TargetRequest
from sglang_nebula.policy.worker.throughput import Peer, Throughput
from sglang_nebula.protocol.counters import Counters
from sglang_nebula.protocol.stage import DRAFT, TARGET, Stage
from sglang_nebula.protocol.workers import Ready

# Rates are worked out again after this long, or when the number of running requests changes by this share.
_REVIEW_S, _REVIEW_CHANGE = 0.1, 0.25
# The model of hits counts as this many of them, beside about so many that have been seen.
_HITS_WEIGHT, _HITS_MEMORY = 16, 256
# A head that drafts ahead reads its own hidden states. It is first taken to keep this share of its acceptance.
HEAD_KEEPS = 0.7


class Speculation:
    """A target sees only its own requests, and takes the other targets to be as busy."""

    def __init__(self, policy: Policy, spec: Ready, counters: Counters) -> None:
        self.own = Peer(spec, CostModel(spec.profile))
        self.drafters: dict[str, Peer] = {}
        self.plan = Plan(Mode.PLAIN, 0, 0.0)
        self.throughput = Throughput({DRAFT: [], TARGET: [self.own]})
        self._policy = policy
        self._counters = counters
        self._is_by_request = policy.adaptive or policy.selective
        self._depths = DepthControl(policy, counters)
        self._selection = Selection()
        self._hits = Evidence()  # of drafts made ahead. Its trials are the hits that were predicted.
        self._kept = Evidence()  # of a head's proposals in those. Its trials are as many as would else have passed.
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
        if self.plan.mode is not Mode.AHEAD:  # a poor spell must not rule them out for good
            self._hits.add(_REVIEW_S, _REVIEW_S, _HITS_MEMORY)
            self._kept.add(HEAD_KEEPS * _REVIEW_S, _REVIEW_S, _HITS_MEMORY)
        kept = min(self._kept.chance(HEAD_KEEPS, _HITS_WEIGHT), 1.0) if policy.head else 1.0
        plans = Plans(policy, self.throughput, *self._load, self._hits.chance(1.0, _HITS_WEIGHT), kept)
        self.plan = self._depths.update(self.throughput, plans)

    def chances(self, request: TargetRequest) -> list[float]:
        """That each of its proposals passes, and then that the draft's next token would."""
        count = len(request.proposals) + 1
        known = self._selection.chances(request.confidences[:count])
        return known + [self._depths.acceptance(request)] * (count - len(known))

    def picked(self, request: TargetRequest, num_proposals: int, *, is_hit: bool) -> None:
        """Whether a draft had been made ahead for the outcome of a verification."""
        self._counters.reused_lookaheads += is_hit
        self._counters.rolled_back_lookaheads += not is_hit
        if self.plan.fan_out:
            acceptance = round(self._depths.acceptance(request) * LEVELS) / LEVELS
            self._hits.add(is_hit, hit_chance(acceptance, num_proposals, self.plan.fan_out), _HITS_MEMORY)

    def choose_depth(self, request: TargetRequest) -> int:
        return self._depths.choose(request) if self._policy.adaptive else self._policy.depth

    def drafted(self, requests: Sequence[TargetRequest]) -> None:
        """These requests have just got their proposals from one batch."""
        if self._policy.selective and requests:
            rounds_per_s = partial(self.throughput.rounds_per_s, *self._load)
            self._counters.dropped_proposals += self._selection.trim(requests, rounds_per_s)

    def judged(self, requests: Sequence[TargetRequest], counts: Sequence[int]) -> None:
        """Learn from the verdicts on drafts. `counts` are the numbers of proposals that have passed."""
        policy, lengths = self._policy, [len(each.proposals) for each in requests]
        self._counters.proposed += sum(lengths)
        self._counters.accepted += sum(counts)
        self._counters.rejected += sum(map(lt, counts, lengths))
        if policy.head and any(each.is_drafted_ahead for each in requests):
            requests, counts = self._without_ahead(requests, counts)
            lengths = [len(each.proposals) for each in requests]
        all_successes, all_trials = float(sum(counts)), float(sum(counts) + sum(map(lt, counts, lengths)))
        for request, accepted, proposed in zip(requests, counts, lengths, strict=True) if self._is_by_request else ():
            successes, trials = self._selection.observe(request, accepted) if policy.selective else (0.0, 0.0)
            all_successes, all_trials = all_successes + successes, all_trials + trials
            if policy.adaptive and (trials := trials + min(accepted + 1, proposed)):
                self._depths.observe(request, successes + accepted, trials)
        self._depths.observe_batch(all_successes, all_trials)

    def _without_ahead(
        self, requests: Sequence[TargetRequest], counts: Sequence[int]
    ) -> tuple[list[TargetRequest], list[int]]:
        """A head's drafts made ahead are worse, and so are counted apart. Returns the others."""
        for request, accepted in zip(requests, counts, strict=True):
            if request.is_drafted_ahead:
                trials = min(accepted + 1, len(request.proposals))
                self._kept.add(accepted, trials * self._depths.acceptance(request), _HITS_MEMORY)
        others = [index for index, each in enumerate(requests) if not each.is_drafted_ahead]
        return [requests[each] for each in others], [counts[each] for each in others]
