"""Finds the request that crashes workers, if there is one.

A request that has seen two workers die without gaining a token is a *suspect*. Its next lease is a *trial*: a few
rounds on a worker that holds nothing else. So one more death is its own doing.
"""

from collections import deque

from sglang_nebula.policy.router.leases import LeaseTable
from sglang_nebula.policy.router.pool import Pool
from sglang_nebula.policy.router.records import LeaseRecord, Member, Request, State

TRIAL_ROUNDS = 8
# One death may be anyone's fault, or no one's, and a trial for each request would only slow the failover.
_SUSPECT_STRIKES = 2


class Suspects:
    def __init__(self, pool: Pool, leases: LeaseTable) -> None:
        self.trial: LeaseRecord | None = None
        self._pool = pool
        self._leases = leases
        self._waiting: deque[Request] = deque()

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

    def detain(self, request: Request) -> bool:
        """Whether it waits for a trial, and so must stay out of the pool."""
        if is_suspect := request.lane.strikes >= _SUSPECT_STRIKES:
            self._waiting.append(request)
        return is_suspect

    def next_trial(self) -> tuple[Member, Request] | None:
        """Empties a worker for the next suspect, and returns both once that is done."""
        pool = self._pool
        while self._waiting and self._waiting[0].state is not State.POOLED:
            self._waiting.popleft()
        if self.trial or not (self._waiting or pool.set_aside):
            return None
        if not (self._waiting and pool.members):
            pool.set_aside, pool.has_changed = None, True
            return None
        if not (member := pool.set_aside) or pool.members.get(member.name) is not member:
            member = pool.set_aside = min(pool.members.values(), key=lambda each: len(each.leases))
            for lease in member.leases.values():
                self._leases.revoke(lease)
        return None if member.leases else (member, self._waiting.popleft())
