"""The choices that follow the load: who runs, how deep and when each drafts, and which proposals are verified."""

import math
from collections.abc import Mapping, Sequence
from functools import partial

from sglang_nebula.core.admission import WorkingSet
from sglang_nebula.protocol.counters import Counters
from sglang_nebula.policy.worker.depth import DepthControl
from sglang_nebula.core.outbox import Outbox
from sglang_nebula.policy.worker.overlap import OverlapControl
from sglang_nebula.core.request import Request
from sglang_nebula.core.residency import WorkerView
from sglang_nebula.policy.worker.selection import Selection
from sglang_nebula.core.sharing import Deadlines
from sglang_nebula.policy.worker.throughput import Throughput
from sglang_nebula.policy.settings import Policy, round_load
from sglang_nebula.protocol.stage import DRAFT, TARGET, Stage

# Rates are worked out again after this long, or when the number of running requests changes by this share.
_REVIEW_S, _REVIEW_CHANGE = 0.1, 0.1
# A draft is late after a whole cycle of all requests, and this many draft batches more.
_GRACE = 2


class Governor:
    def __init__(self, policy: Policy, outbox: Outbox, counters: Counters) -> None:
        self.working_set = WorkingSet(policy)
        self.overlap = OverlapControl(policy)
        self.deadlines = Deadlines(outbox, counters)
        self._policy = policy
        self._counters = counters
        self._depths = DepthControl(policy, counters)
        self._selection = Selection()
        self._throughput = Throughput({DRAFT: [], TARGET: []})
        self._review_at, self._reviewed_size = -math.inf, 0
        self._target_room = self._draft_room = math.inf

    def set_pools(self, pools: Mapping[Stage, Sequence[WorkerView]]) -> None:
        self._throughput, self._review_at = Throughput(pools), -math.inf

    def choose_depths(self, requests: Sequence[Request], now: float) -> None:
        if self._policy.adaptive:
            self._review(now)
        is_paused = now < self.deadlines.paused_until
        for request in requests:
            if is_paused or not request.speculate:
                request.depth = 0
            elif self._policy.adaptive:
                request.depth = self._adaptive_depth(request)
                self.working_set.recount(request)
            else:
                request.depth = self._policy.depth

    def choose_overlaps(self, requests: Sequence[Request], now: float) -> None:
        """A target has started on these requests, and their depths are chosen."""
        self._review(now)
        # While the draft model has requests of its own, no time of a drafter is spare.
        for request in requests if self.overlap.is_on and not self.working_set.num_own else ():
            length = len(request.tokens) + len(request.proposals) + 1
            request.overlaps = request.prefilled and request.depth_at(length, self._policy) > 0

    def drafted(self, requests: Sequence[Request]) -> None:
        """These requests have just got their proposals from one batch."""
        if self._policy.selective and requests:
            rounds_per_s = partial(self._throughput.rounds_per_s, *self._load())
            self._counters.dropped_proposals += self._selection.trim(requests, rounds_per_s)

    def judged(self, request: Request, accepted: int) -> None:
        """Learn from a verdict, before it is committed."""
        counters = self._counters
        if request.author is DRAFT:
            counters.own_tokens += 1
            return
        counters.rounds += request.prefilled
        counters.proposed += len(request.proposals)
        counters.accepted += accepted
        if not request.proposals:
            counters.plain_steps += request.prefilled
        if self._policy.overlap != "off":
            self.overlap.judged(len(request.proposals), accepted, request.lookahead is not None)
        successes, trials = self._selection.observe(request, accepted) if self._policy.selective else (0.0, 0.0)
        if self._policy.adaptive and (trials := trials + min(accepted + 1, len(request.proposals))):
            self._depths.observe(request, successes + accepted, trials)

    def balance(self, now: float) -> list[Request]:
        """Returns the requests that have been parked or resumed."""
        self._review(now)
        if self._policy.restore_full:
            return []
        return self.working_set.balance(self._target_room, math.inf if self._policy.adaptive else self._draft_room)

    def _adaptive_depth(self, request: Request) -> int:
        """A request for which the drafters have no room takes plain steps, and need not be parked."""
        others = self.working_set.draft_tokens - request.draft_demand
        return self._depths.choose(request) if others + len(request.lanes[DRAFT].tokens) <= self._draft_room else 0

    def _load(self) -> tuple[int, float]:
        """The requests that are running, and their mean context."""
        size = max(self.working_set.size, 1)
        return size, self.working_set.target_tokens / size

    def _review(self, now: float) -> None:
        requests, context = self._load()
        if now < self._review_at and abs(requests - self._reviewed_size) <= _REVIEW_CHANGE * self._reviewed_size:
            return
        self._review_at, self._reviewed_size = now + _REVIEW_S, requests
        has_drafters = bool(self._throughput.pools[DRAFT])
        if self._policy.adaptive:
            depth = self._depths.update(self._throughput, requests, context)
        else:
            depth = self._policy.depth if has_drafters else 0
        if rounds_per_s := self._throughput.rounds_per_s(requests, context, depth, depth):
            # What does not fit on the devices crosses a link once in each cycle of all requests.
            cycle_s = requests / rounds_per_s
            if not self._policy.restore_full:
                self._target_room, self._draft_room = (self._throughput.room(each, cycle_s) for each in (TARGET, DRAFT))
            if has_drafters and self._policy.draft_priority is not None:
                size = min(requests, self._throughput.pools[DRAFT][0].spec.batch_limit)
                load = round_load(DRAFT, size, self._policy.depth, round(size * context))
                self.deadlines.patience_s = cycle_s + _GRACE * self._throughput.draft_s(load)
        if self._policy.overlap != "off":
            self.overlap.update(self._throughput, requests, context, depth)
        if not has_drafters:
            self._draft_room = math.inf  # no request may wait for room there
