"""Drafting where targets hold drafters: a request is leased to the drafter that feeds its target."""

from collections.abc import Iterable

from sglang_nebula.policy.router.drafting import Drafting
from sglang_nebula.policy.router.leases import LeaseTable
from sglang_nebula.policy.router.outbox import RouterOutbox
from sglang_nebula.policy.router.pool import Pool
from sglang_nebula.policy.router.records import Lane, Request
from sglang_nebula.policy.router.roles import Roles
from sglang_nebula.policy.settings import Policy
from sglang_nebula.protocol.leases import Lease


class Pairing(Drafting):
    def __init__(self, pool: Pool, leases: LeaseTable, policy: Policy, outbox: RouterOutbox, roles: Roles) -> None:
        super().__init__(pool, leases, policy, outbox)
        self._roles = roles

    def describe(self, request: Request, lease: Lease, ready_in_s: float) -> None:
        self._follow(request)
        super().describe(request, lease, ready_in_s)

    def follow_roles(self, requests: Iterable[Request]) -> None:
        for request in requests:
            if self._follow(request):
                self._reroute(request)

    def _wait_for_drafter(self, request: Request, lane: Lane, now: float) -> None:
        self.follow_roles([request])

    def _follow(self, request: Request) -> bool:
        """Returns whether its route has changed. A lease on another drafter must come back before the next begins."""
        if not (lane := request.draft_lane):
            return False
        target, drafter = request.lane.lease, None
        if target and not target.is_revoked:
            drafter = self.pool.members.get(self._roles.feeds.get(target.member.name, ""))
        if lane.lease and lane.lease.member is not drafter:
            self._leases.revoke(lane.lease)
            return True
        if drafter and not lane.lease:
            self._lease(drafter, request, lane)
            return True
        return False
