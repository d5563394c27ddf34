"""When a long lease should end: a request moves only if that saves more time than the move takes."""

from sglang_nebula.policy.router.pool import Pool
from sglang_nebula.policy.router.records import LeaseRecord, Member, Request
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
            moves += self._worth_moving(donor, receiver, int(excess[donor]))
        return moves

    def _worth_moving(self, donor: Member, receiver: Member, most: int) -> list[LeaseRecord]:
        saved_s = self._cycle_s(donor, len(donor.leases)) - self._cycle_s(receiver, len(receiver.leases) + 1)
        estimates = [
            (saved_s * self._rounds_left(lease.request) - receiver.bound.round_s, move_s(lease, receiver), lease)
            for lease in donor.leases.values()
            if not lease.is_revoked
        ]
        estimates.sort(key=lambda each: each[1] - each[0])
        moves, delay_s = [], 0.0
        for gain_s, own_s, lease in estimates[:most]:
            # The moves share the links, so each waits for those before it.
            if gain_s <= (delay_s := delay_s + own_s):
                break
            moves.append(lease)
        return moves

    def _rounds_left(self, request: Request) -> float:
        """A reply is expected to go on for about as long as it has run."""
        length = len(request.tokens)
        tokens_left = min(request.max_length - length, max(length - request.sampling.prompt_length, BLOCK_TOKENS))
        return tokens_left / (self._policy.depth + 1)

    def _cycle_s(self, member: Member, num_requests: int) -> float:
        """The time in which each of its requests has a round."""
        size = min(num_requests, member.spec.batch_limit)
        load = round_load(self._pool.stage, size, self._policy.depth)
        return member.spec.profile.compute_s(load) * num_requests / size


def move_s(lease: LeaseRecord, receiver: Member) -> float:
    """To write back what the host lacks, restore all that it has room for, and compute the rest again."""
    if not lease.has_started:
        return 0.0
    source, sink, length = lease.member.spec.profile, receiver.spec.profile, len(lease.lane.tokens)
    fitting = min(length, len(lease.reservation.blocks) * BLOCK_TOKENS)
    write_back_s = (fitting - lease.reservation.num_host_tokens) * source.token_bytes / source.write_back_bytes_per_s
    return write_back_s + fitting * sink.token_bytes / sink.restore_bytes_per_s + sink.prefill(length - fitting)
