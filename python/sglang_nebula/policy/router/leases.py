"""The leases that are out, and the host blocks that go with them."""

from itertools import count

from sglang_nebula.policy.router.outbox import RouterOutbox
from sglang_nebula.policy.router.pool import Pool
from sglang_nebula.policy.router.reconstruction import Candidate
from sglang_nebula.policy.router.records import Lane, LeaseRecord, Member, Request
from sglang_nebula.policy.settings import Policy
from sglang_nebula.protocol.counters import Counters
from sglang_nebula.protocol.leases import BLOCK_TOKENS, Abort, Update

# A lease has blocks for this many tokens to come, so that its worker need not wait for the router.
_TOKENS_AHEAD = 512


class LeaseTable:
    def __init__(self, policy: Policy, outbox: RouterOutbox, counters: Counters) -> None:
        self.by_id: dict[int, LeaseRecord] = {}
        self._policy = policy
        self._outbox = outbox
        self._counters = counters
        self._ids, self._groups = count(1), count(1)

    def open(self, pool: Pool, member: Member, request: Request, lane: Lane) -> LeaseRecord:
        match = pool.cache.match(lane.hashes, lane.tokens)
        uncached = request.num_uncached_tokens if lane is request.lane else 0
        lease = LeaseRecord(next(self._ids), request, lane, pool, member, pool.cache.reserve(match), uncached)
        pool.cache.grow(lease.reservation, self._wanted_tokens(lease))
        lane.lease = self.by_id[lease.id] = member.leases[lease.id] = lease
        member.num_unstarted += 1
        member.prefill_backlog += uncached
        member.has_next_group = True
        self._counters.migrations += lane.ran_on not in (None, member.name)
        lane.home, lane.ran_on = member.name, None
        return lease

    def count_group(self, group: list[Candidate]) -> None:
        origins, number = {lane.last_group for _, (lane, _) in group}, next(self._groups)
        self._counters.regrouped_batches += len(origins - {0}) > 1
        for _, (lane, _) in group:
            lane.last_group = number

    def start(self, lease: LeaseRecord) -> None:
        lease.has_started, lease.lane.ran_on = True, lease.member.name
        self._uncount(lease)
        lease.member.has_next_group = False

    def update(self, lease: LeaseRecord, update: Update) -> None:
        lane, cache = lease.lane, lease.pool.cache
        lane.tokens += update.tokens[len(lane.tokens) - update.start :]
        where = lease.reservation, lane.hashes, lane.tokens
        cache.publish(*where, update.num_host_tokens, lease.member.name, update.window_gap)
        if update.has_state:
            cache.publish_state(*where)
        if update.end:
            self.close(lease)
            cache.release(lease.reservation)
        elif not lease.is_revoked:
            self._top_up(lease)

    def revoke(self, lease: LeaseRecord, abort: Abort | None = None) -> None:
        if not lease.is_revoked:
            lease.is_revoked = True
            self._outbox.revokes[lease.member.name][lease.id] = abort

    def close(self, lease: LeaseRecord) -> None:
        """Its blocks are the caller's to release."""
        del self.by_id[lease.id], lease.member.leases[lease.id]
        lease.lane.lease = None
        if not lease.has_started:
            self._uncount(lease)

    def _uncount(self, lease: LeaseRecord) -> None:
        member = lease.member
        member.num_unstarted -= 1
        member.prefill_backlog -= lease.num_uncached_tokens
        member.has_next_group &= member.num_unstarted > 0
        lease.pool.has_changed = True

    def _wanted_tokens(self, lease: LeaseRecord, ahead: int = _TOKENS_AHEAD) -> int:
        if lease.pool.lease_rounds:
            # A drafter is told one verdict for each round, and one more comes before its first.
            ahead = min(ahead, (lease.pool.lease_rounds + 1) * (self._policy.depth + 1))
        return min(len(lease.lane.tokens) + ahead, lease.request.max_length)

    def _top_up(self, lease: LeaseRecord) -> None:
        is_short = len(lease.reservation.blocks) * BLOCK_TOKENS < self._wanted_tokens(lease, _TOKENS_AHEAD // 2)
        if is_short and (added := lease.pool.cache.grow(lease.reservation, self._wanted_tokens(lease))):
            self._outbox.blocks[lease.member.name].setdefault(lease.id, []).extend(added)
