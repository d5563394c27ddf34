"""Drafting with leases of one round, as in the NebulaSD paper.

No lease outlives its round, so the router carries each verdict to the next drafter, and the proposals to the next
target. A request enters a stage's pool as soon as the other stage starts on it, so that its next worker can restore
its KV meanwhile.
"""

from dataclasses import dataclass
from enum import Enum, auto

from sglang_nebula.policy.router.drafting import Drafting
from sglang_nebula.policy.router.leases import LeaseTable
from sglang_nebula.policy.router.outbox import RouterOutbox
from sglang_nebula.policy.router.pool import Pool
from sglang_nebula.policy.router.records import Lane, LeaseRecord, Request, State
from sglang_nebula.policy.settings import Policy
from sglang_nebula.protocol.leases import DraftLease, Lease
from sglang_nebula.protocol.rounds import Proposals


class _Phase(Enum):
    VERIFYING = auto()
    JUDGED = auto()  # the verdict is in, and waits for a drafter
    ASKED = auto()
    DRAFTED = auto()


@dataclass(slots=True)
class _Round:
    """From the start of a verification until the next proposals have gone to a target."""

    phase: _Phase
    depth: int
    verdict_at: float
    tokens: list[int]
    confidences: list[float]


class Regrouping(Drafting):
    def __init__(self, pool: Pool, leases: LeaseTable, policy: Policy, outbox: RouterOutbox, targets: Pool) -> None:
        super().__init__(pool, leases, policy, outbox)
        self._targets = targets
        self._rounds: dict[Request, _Round] = {}

    def end(self, request: Request) -> None:
        self._rounds.pop(request, None)
        super().end(request)

    def describe(self, request: Request, lease: Lease, ready_in_s: float) -> None:
        lease.max_draft_length = self._max_length(request) if request.draft_lane else 0
        if round_ := self._rounds.get(request):
            lease.proposals_in_s = max(ready_in_s, 0.0)
            if round_.phase is _Phase.DRAFTED:
                self._forward(request)

    def started(self, lease: LeaseRecord, depth: int, ends_at: float, now: float) -> None:
        request, round_ = lease.request, self._rounds.get(lease.request)
        if lease.pool is self.pool:
            if round_ and round_.phase is _Phase.ASKED and request.state is State.POOLED:
                self._targets.add(request, request.lane, ends_at, now)
        elif round_:
            # The target has gone on without proposals that were late.
            self._give_up(request, now)
        elif depth and request.draft_lane and self.pool.members and request.state is State.LEASED:
            self._rounds[request] = _Round(_Phase.VERIFYING, depth, ends_at, [], [])
            self._wait_for_drafter(request, request.draft_lane, now)

    def holds_back(self, request: Request, now: float) -> bool:
        round_, lane = self._rounds.get(request), request.draft_lane
        if not (round_ and lane and round_.phase is _Phase.VERIFYING):
            return False
        if len(request.tokens) >= self._max_length(request):  # the verdict has taken it past the drafters' context
            self._give_up(request, now)
            return False
        round_.phase, round_.verdict_at = _Phase.JUDGED, now
        if lane.lease and not (lane.lease.has_started or lane.lease.is_revoked):
            self._ask(lane.lease, round_)
        else:
            self._wait_for_drafter(request, lane, now)
        return True

    def proposed(self, proposals: Proposals, now: float) -> None:
        for lease_id, tokens, confidences in zip(
            proposals.leases, proposals.tokens, proposals.confidences, strict=True
        ):
            if (lease := self._leases.by_id.get(lease_id)) and lease.lane is lease.request.draft_lane:
                round_ = self._rounds.get(lease.request)
                if round_ and round_.phase is _Phase.ASKED and not lease.is_revoked:
                    round_.tokens, round_.confidences = tokens, confidences
                    self._drafted(lease.request, round_, now)

    def returned(self, lease: LeaseRecord, now: float, *, is_lost: bool = False) -> None:
        request, round_ = lease.request, self._rounds.get(lease.request)
        if lease.lane is not request.draft_lane:
            return
        super().returned(lease, now, is_lost=is_lost)
        if round_ and (round_.phase is _Phase.ASKED or not (request.draft_lane and self.pool.members)):
            self._give_up(request, now)

    def lost_last_drafter(self, now: float) -> None:
        for request in list(self.pool):
            self._give_up(request, now)

    def _wait_for_drafter(self, request: Request, lane: Lane, now: float) -> None:
        round_ = self._rounds.get(request)
        if round_ and round_.phase in (_Phase.VERIFYING, _Phase.JUDGED) and not lane.lease:
            self.pool.add(request, lane, round_.verdict_at, now)

    def _granted(self, lease: LeaseRecord, message: DraftLease, ready_in_s: float) -> None:
        message.ask_in_s = max(ready_in_s, 0.0)
        if (round_ := self._rounds[lease.request]).phase is _Phase.JUDGED:
            self._ask(lease, round_)

    def _reroute(self, request: Request) -> None:
        """Targets never ask for themselves."""

    def _ask(self, lease: LeaseRecord, round_: _Round) -> None:
        start = len(lease.lane.tokens) + self._num_skipped(lease.request)
        self._outbox.asks[lease.member.name].add(
            lease.id, lease.id, 0, start, lease.request.tokens[start:], 0, round_.depth
        )
        round_.phase = _Phase.ASKED

    def _give_up(self, request: Request, now: float) -> None:
        """The request takes a plain step."""
        round_, lane = self._rounds[request], request.draft_lane
        self.pool.discard(request)
        if lane and lane.lease:
            self._leases.revoke(lane.lease)
        if round_.phase is _Phase.VERIFYING:
            del self._rounds[request]
        else:
            self._drafted(request, round_, now)

    def _drafted(self, request: Request, round_: _Round, now: float) -> None:
        round_.phase = _Phase.DRAFTED
        if request.lane.lease:
            self._forward(request)
        elif request.state is State.POOLED:
            self._targets.add(request, request.lane, now, now)

    def _forward(self, request: Request) -> None:
        round_, lease = self._rounds.pop(request), request.lane.lease
        assert lease
        if not lease.is_revoked:  # its worker may have been fenced
            self._outbox.proposals[lease.member.name].add(lease.id, 0, round_.tokens, round_.confidences)
