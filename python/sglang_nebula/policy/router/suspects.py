"""Finds the request that crashes workers, if there is one.

A request that has seen two workers die without gaining a token is a *suspect*. Its next lease is a *trial*: a few
rounds on a worker that holds nothing else. So one more death is its own doing.
"""

from sglang_nebula.policy.router.leases import LeaseTable
from sglang_nebula.policy.router.pool import Pool
from sglang_nebula.policy.router.records import LeaseRecord, Member, Request

# A reply that is not streamed goes back further than a short trial reaches, so each trial is longer than the last.
_FIRST_TRIAL_ROUNDS, _TRIAL_GROWTH = 8, 8
_MOST_TRIAL_ROUNDS = 1 << 30
# One death may be anyone's fault, or no one's, and a trial for each request would only slow the failover.
_SUSPECT_STRIKES = 2


def trial_rounds(request: Request) -> int:
    return min(_FIRST_TRIAL_ROUNDS * int(_TRIAL_GROWTH**request.passed_trials), _MOST_TRIAL_ROUNDS)


class Suspects:
    def __init__(self, pool: Pool, leases: LeaseTable) -> None:
        self.trial: LeaseRecord | None = None
        self._pool = pool
        self._leases = leases
        self._waiting: dict[Request, None] = {}

    def strike(self, lease: LeaseRecord) -> bool:
        """Its worker has died, and the request is back at its last sent token. Returns whether it must fail."""
        request = lease.request
        has_advanced = len(request.tokens) > request.length_at_failure
        request.lane.strikes = 1 if has_advanced else request.lane.strikes + 1
        request.length_at_failure = max(request.length_at_failure, len(request.tokens))
        was_on_trial = lease is self.trial
        self.trial = None if was_on_trial else self.trial
        return was_on_trial

    def returned(self, lease: LeaseRecord) -> None:
        if lease is self.trial:
            self.trial, lease.lane.strikes = None, 0
            lease.request.passed_trials += 1

    def detain(self, request: Request) -> bool:
        """Whether it waits for a trial, and so must stay out of the pool."""
        if is_suspect := request.lane.strikes >= _SUSPECT_STRIKES:
            self._waiting[request] = None
        return is_suspect

    def discard(self, request: Request) -> None:
        self._waiting.pop(request, None)

    def next_trial(self) -> tuple[Member, Request] | None:
        """Empties a worker for the next suspect, and returns both once that is done."""
        pool = self._pool
        if self.trial or not (self._waiting or pool.set_aside):
            return None
        if not (self._waiting and pool.members):
            pool.set_aside, pool.has_changed = None, True
            return None
        if not (member := pool.set_aside) or pool.members.get(member.name) is not member:
            member = pool.set_aside = min(pool.members.values(), key=lambda each: len(each.leases))
            for lease in member.leases.values():
                self._leases.revoke(lease)
        # A drafter has leases in two pools.
        if member.leases or any(lease.member.name == member.name for lease in self._leases.by_id.values()):
            return None
        request = next(iter(self._waiting))
        del self._waiting[request]
        return member, request
