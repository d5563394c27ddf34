"""Who drafts for whom, where each target's process holds a drafter too.

A *team* is a drafter with the targets that it feeds. A worker is a team by itself until some are *set aside* to draft,
and those share the others out. Targets drift apart, so each needs a draft batch of its own: a drafter keeps up best
with the fewest of them.
"""

from collections import Counter

from msgspec.structs import replace

from sglang_nebula.policy.router.leases import LeaseTable
from sglang_nebula.policy.router.pool import Pool
from sglang_nebula.policy.router.records import Member
from sglang_nebula.protocol.workers import Ready


class Roles:
    def __init__(self, targets: Pool, drafts: Pool, leases: LeaseTable) -> None:
        self.feeds: dict[str, str] = {}  # by target, its drafter
        self.aside: dict[str, Member] = {}  # each with its place among the targets, to which it may return
        self.wanted = 0  # set aside, of which there are never more than half of the workers
        self._targets = targets
        self._drafts = drafts
        self._leases = leases
        self._assigned: tuple[int, Member | None] = 0, None

    @property
    def are_stale(self) -> bool:
        """Whether `assign` has work, even though no worker has come or gone."""
        return self._assigned != (self.wanted, self._targets.set_aside)

    @property
    def workers(self) -> list[Member]:
        """Those that can take either role. One that has been emptied for a suspect's trial takes neither."""
        members = [*self._targets.members.values(), *self.aside.values()]
        return [each for each in members if each.spec.drafter and each is not self._targets.set_aside]

    def next_aside(self, count: int) -> list[Member]:
        """Those that would turn drafter to make it `count`: the ones with the least to move."""
        verifying = [each for each in self.workers if each.name not in self.aside]
        verifying.sort(key=lambda each: sum(len(lease.lane.tokens) for lease in each.leases.values()))
        return verifying[: max(count - len(self.aside), 0)]

    def assign(self) -> None:
        targets, count = self._targets, min(self.wanted, len(self.workers) // 2)
        self._assigned = self.wanted, targets.set_aside
        for member in self.next_aside(count):
            self.aside[member.name] = targets.members.pop(member.name)
            for lease in member.leases.values():
                self._leases.revoke(lease)
        while len(self.aside) > count:
            name, member = self.aside.popitem()
            targets.members[name], targets.has_changed = member, True
        self.feeds = self._share_out()

    def team(self, member: Member) -> dict[str, Ready]:
        """All that bears on a worker's rates, each in the role that it has."""
        drafter = self.feeds.get(member.name, member.name)
        if drafter == member.name:
            return {member.name: member.spec}
        fed = [self._targets.members[name] for name, each in self.feeds.items() if each == drafter]
        team = {each.name: replace(each.spec, drafter=None) for each in fed}
        return team | {drafter: self._drafts.members[drafter].spec}

    def _share_out(self) -> dict[str, str]:
        """Evenly, and so that few targets change their drafter."""
        targets = [name for name, each in self._targets.members.items() if each is not self._targets.set_aside]
        drafters = [name for name in self._drafts.members if name not in self._targets.members]
        if not drafters:
            return {name: name for name in targets if name in self._drafts.members}
        feeds: dict[str, str] = {}
        sizes = Counter(dict.fromkeys(drafters, 0))
        for name in targets:
            if (drafter := self.feeds.get(name)) in drafters and sizes[drafter] < len(targets) // len(drafters):
                feeds[name] = drafter
                sizes[drafter] += 1
        for name in targets:
            if name not in feeds:
                feeds[name] = min(drafters, key=lambda each: (sizes[each], each != self.feeds.get(name)))
                sizes[feeds[name]] += 1
        return feeds
