"""The router's side of drafting: it leases requests to drafters, and tells their targets where to ask."""

from collections.abc import Iterable

from msgspec.structs import replace

from sglang_nebula.policy.router.host_cache import PrefixHashes
from sglang_nebula.policy.router.leases import LeaseTable
from sglang_nebula.policy.router.outbox import RouterOutbox
from sglang_nebula.policy.router.pool import Pool
from sglang_nebula.policy.router.records import Lane, LeaseRecord, Member, Request, State
from sglang_nebula.policy.settings import Policy
from sglang_nebula.protocol.leases import DraftLease, DraftRoute, Lease
from sglang_nebula.protocol.rounds import Proposals

# A request that has seen this many drafters die is answered without them.
_MOST_STRIKES = 3


class Drafting:
    """For leases of many rounds. A request has a drafter from its admission to its end, if there is any."""

    def __init__(self, pool: Pool, leases: LeaseTable, policy: Policy, outbox: RouterOutbox) -> None:
        self.pool = pool
        self._leases = leases
        self._policy = policy
        self._outbox = outbox

    def begin(self, request: Request, now: float) -> None:
        """The request has been admitted."""
        is_ours = request.speculate and not self._policy.stock_proposals
        if is_ours and len(request.tokens) + 2 < min(request.max_length, self._max_length(request)):
            tokens, skipped = request.tokens, self._policy.skipped_by_drafter(request.sampling.prompt_length)
            lane = Lane(tokens[: skipped.start] + tokens[skipped.stop :], PrefixHashes(request.namespace))
            request.draft_lane = lane
            self._wait_for_drafter(request, lane, now)

    def end(self, request: Request) -> None:
        lane, request.draft_lane = request.draft_lane, None
        self.pool.discard(request)
        if lane and lane.lease:
            self._leases.revoke(lane.lease)

    def restart(self, request: Request, now: float) -> None:
        """Its target has died, and its drafter may have been told tokens that are now lost."""
        strikes = request.draft_lane.strikes if request.draft_lane else 0
        self.end(request)
        self.begin(request, now)
        if request.draft_lane:
            request.draft_lane.strikes = strikes

    def follow_roles(self, requests: Iterable[Request]) -> None:
        """Workers have changed their roles."""

    def plan(self, now: float, num_requests: int) -> None:
        for member, group in self.pool.plan(now, num_requests):
            self._leases.count_group(group)
            for request, (lane, ready_at) in group:
                self._granted(*self._lease(member, request, lane), ready_at - now)

    def describe(self, request: Request, lease: Lease, ready_in_s: float) -> None:
        """Fill in what a target's new lease says about drafting."""
        if request.draft_lane:
            lease.max_draft_length, lease.route = self._max_length(request), self._route(request)

    def started(self, lease: LeaseRecord, depth: int, ends_at: float, now: float) -> None:
        """Either stage has launched the first round of a lease."""

    def holds_back(self, request: Request, now: float) -> bool:
        """Whether a request that has come back from a target must wait before it goes to the next."""
        return False

    def proposed(self, proposals: Proposals, now: float) -> None:
        """They answer the router's own asks."""

    def returned(self, lease: LeaseRecord, now: float, *, is_lost: bool = False) -> None:
        request, lane = lease.request, lease.lane
        if lane is not request.draft_lane:
            return
        lane.strikes += is_lost
        if lane.strikes >= _MOST_STRIKES:
            request.speculate, request.draft_lane = False, None
        else:
            self._wait_for_drafter(request, lane, now)
        if not (request.draft_lane and self.pool.members) or is_lost:
            self._reroute(request)

    def lost_last_drafter(self, now: float) -> None:
        for request in self.pool:
            self._reroute(request)

    def _lease(self, member: Member, request: Request, lane: Lane) -> tuple[LeaseRecord, DraftLease]:
        skipped = self._num_skipped(request)
        lane.tokens += request.tokens[len(lane.tokens) + skipped :]
        lease = self._leases.open(self.pool, member, request, lane)
        sampling = replace(request.sampling, skipped=skipped, logprobs=None)
        kv, rounds = lease.reservation.describe(), self.pool.lease_rounds
        message = DraftLease(lease.id, request.id, lane.tokens[:], sampling, kv, rounds)
        self._outbox.grants[member.name].draft_leases.append(message)
        return lease, message

    def _wait_for_drafter(self, request: Request, lane: Lane, now: float) -> None:
        self.pool.add(request, lane, now, now)

    def _granted(self, lease: LeaseRecord, message: DraftLease, ready_in_s: float) -> None:
        self._reroute(lease.request)

    def _reroute(self, request: Request) -> None:
        if request.state is State.LEASED and (lease := request.lane.lease) and not lease.is_revoked:
            self._outbox.routes[lease.member.name][lease.id] = self._route(request)

    def _route(self, request: Request) -> DraftRoute | None:
        if not (request.draft_lane and (lease := request.draft_lane.lease)) or lease.is_revoked:
            return None
        skipped, kv = self._num_skipped(request), lease.reservation
        num_kv_tokens = kv.num_host_tokens + kv.num_borrowed_tokens
        return DraftRoute(lease.member.name, lease.id, len(lease.lane.tokens) + skipped, num_kv_tokens + skipped)

    def _num_skipped(self, request: Request) -> int:
        return len(self._policy.skipped_by_drafter(request.sampling.prompt_length))

    def _max_length(self, request: Request) -> int:
        return self._policy.draft_context + self._num_skipped(request) - self._policy.depth
