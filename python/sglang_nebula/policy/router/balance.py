"""When a long lease should end: a request moves only if that saves more time than the move takes."""

from sglang_nebula.policy.router.pool import Pool
from sglang_nebula.policy.router.records import LeaseRecord, Member
from sglang_nebula.policy.settings import Policy, round_load
from sglang_nebula.protocol.leases import BLOCK_TOKENS

REVIEW_S = 0.5
# By this part of its share, a worker must be over it and another under. New requests even out anything less.
_IMBALANCE = 0.15


class Balancer:
    def __init__(self, pool: Pool, policy: Policy) -> None:
        self._pool = pool
        self._policy = policy
        self._overloaded: set[Member] = set()

    def review(self) -> list[LeaseRecord]:
        """The leases to revoke. A worker must have been overloaded at the last review too."""
        members = list(self._pool.members.values())
        if len(members) < 2 or self._pool.lease_rounds == 1 or self._pool.set_aside:
            return []
        shares = self._pool.shares(members)
        excess = {each: len(each.leases) - share for each, share in shares.items()}
        receiver = min(members, key=excess.__getitem__)
        before, self._overloaded = self._overloaded, set()
        if -excess[receiver] > _IMBALANCE * shares[receiver]:
            self._overloaded = {each for each in members if excess[each] >= max(1.0, _IMBALANCE * shares[each])}
        moves = []
        for donor in (each for each in members if each in before and each in self._overloaded):
            gains = {lease: self._gain_s(lease, receiver) for lease in donor.leases.values() if not lease.is_revoked}
            best = sorted(gains, key=gains.__getitem__, reverse=True)[: int(excess[donor])]
            moves += [lease for lease in best if gains[lease] > 0]
        return moves

    def _gain_s(self, lease: LeaseRecord, receiver: Member) -> float:
        request, donor, profile = lease.request, lease.member, receiver.spec.profile
        length = len(request.tokens)
        # A reply is expected to go on for about as long as it has run.
        tokens_left = min(request.max_length - length, max(length - request.sampling.prompt_length, BLOCK_TOKENS))
        saved_s = self._cycle_s(donor, len(donor.leases)) - self._cycle_s(receiver, len(receiver.leases) + 1)
        on_host = lease.reservation.num_host_tokens if lease.has_started else 0
        unwritten = max(len(lease.lane.tokens) - len(lease.reservation.blocks) * BLOCK_TOKENS, 0)
        move_s = on_host * profile.token_bytes / profile.restore_bytes_per_s + profile.prefill(unwritten)
        return saved_s * tokens_left / (self._policy.depth + 1) - move_s - receiver.bound.round_s

    def _cycle_s(self, member: Member, num_requests: int) -> float:
        """The time in which each of its requests has a round."""
        size = min(num_requests, member.spec.batch_limit)
        load = round_load(self._pool.stage, size, self._policy.depth)
        return member.spec.profile.compute_s(load) * num_requests / size
