"""A stage's shared pool: the requests that wait for a lease, and the workers that take them."""

import math
from collections import OrderedDict
from collections.abc import Iterator
from itertools import chain, islice

from sglang_nebula.policy.delay_bound import DelayBound
from sglang_nebula.policy.router.host_cache import HostCache
from sglang_nebula.policy.router.reconstruction import Candidate, restore_s, select
from sglang_nebula.policy.router.records import Lane, Member, Request
from sglang_nebula.policy.settings import Policy, round_load
from sglang_nebula.protocol.stage import Stage
from sglang_nebula.protocol.workers import Ready

# Candidates looked at for each place in a group, so that planning costs no more as the pool grows.
_WINDOW = 4
# A worker with this many chunks of prompts to compute gets no more while another has fewer.
_BACKLOG_CHUNKS = 2


class Pool:
    def __init__(self, stage: Stage, cache: HostCache, policy: Policy, lease_rounds: int | None) -> None:
        self.stage = stage
        self.cache = cache
        self.lease_rounds = lease_rounds
        self.members: dict[str, Member] = {}  # those that take new leases
        self.set_aside: Member | None = None  # for a request that is suspected of crashing workers
        self.batch_cap: int | None = None
        self.has_changed = False
        self.wake_at = math.inf
        self._policy = policy
        self._restore_s: dict[str, float] = {}  # that each member's latest group was predicted to take
        # Each with its lane, and when its input was ready or is predicted to be.
        self._ready: OrderedDict[Request, tuple[Lane, float]] = OrderedDict()
        self._pending: OrderedDict[Request, tuple[Lane, float]] = OrderedDict()

    def __len__(self) -> int:
        return len(self._ready) + len(self._pending)

    def __iter__(self) -> Iterator[Request]:
        return chain(self._ready, self._pending)

    def join(self, name: str, generation: int, spec: Ready) -> Member:
        size = spec.batch_limit
        speed = size / max(spec.profile.compute_s(round_load(self.stage, size, self._policy.depth)), 1e-9)
        bound = DelayBound(self._policy, self.stage, spec.profile)
        self.members[name] = Member(name, generation, spec, bound, speed)
        self.has_changed = True
        return self.members[name]

    def add(self, request: Request, lane: Lane, ready_at: float, now: float) -> None:
        """A request that is already waiting keeps its age."""
        if ready_at > now:
            self._pending[request] = lane, ready_at
        elif request not in self._ready:
            self._pending.pop(request, None)
            self._ready[request] = lane, ready_at
        self.has_changed = True

    def discard(self, request: Request) -> None:
        if self._ready.pop(request, None) is None:
            self._pending.pop(request, None)

    def prefill_room(self) -> int:
        """Uncached tokens that the workers could use soon. Further requests are better off in the queue."""
        most = _BACKLOG_CHUNKS * self._policy.prefill_chunk
        room = sum(max(most - member.prefill_backlog, 0) for member in self.members.values())
        return room - sum(request.num_uncached_tokens for request in self._ready)

    def shares(self, members: list[Member], num_waiting: int = 0) -> dict[Member, float]:
        """The leases that each would have, if all had them in proportion to their speeds."""
        level = (num_waiting + sum(len(each.leases) for each in members)) / sum(each.speed for each in members)
        return {each: level * each.speed for each in members}

    def plan(self, now: float, num_requests: int) -> Iterator[tuple[Member, list[Candidate]]]:
        """Groups of requests, which the caller leases before it takes the next. `num_requests` are running in all."""
        if not self.has_changed and now < self.wake_at:
            return
        self.has_changed, self.wake_at, size = False, math.inf, math.inf
        while 0 < len(self) < size:
            size = len(self)
            # First workers leave requests to the peers that hold their KV, and then they take the rest.
            for leaves_to_peers in (False,) if self._policy.restore_full else (True, False):
                places = self._places_in_batch(now, num_requests) if self.lease_rounds == 1 else self._places_in_share()
                peers = {member.name: self._free_at(member) for member in places} if leaves_to_peers else {}
                for member, limit in places.items():
                    peers.pop(member.name, None)
                    if group := select(member, self._window(_WINDOW * limit), limit, peers, self._policy, now):
                        for request, _ in group:
                            self.discard(request)
                        member.granted_at = now
                        if self.lease_rounds == 1:
                            self._restore_s[member.name] = restore_s(member, group, self._policy)
                        yield member, group
                    if not self:
                        return

    def _free_at(self, member: Member) -> float:
        """Beside a lease of many rounds, the wait for one batch does not count."""
        return member.free_at if self.lease_rounds == 1 else 0.0

    def _window(self, size: int) -> Iterator[Candidate]:
        """Those that are ready by age, then the others by when they will be."""
        yield from islice(self._ready.items(), size)
        yield from sorted(islice(self._pending.items(), size), key=lambda each: each[1][1])

    def _places_in_share(self) -> dict[Member, int]:
        """For leases of many rounds: each worker fills up to its share, the emptiest first."""
        members = [each for each in self.members.values() if each is not self.set_aside]
        most = _BACKLOG_CHUNKS * self._policy.prefill_chunk
        members = [each for each in members if each.prefill_backlog < most] or members
        if not members:
            return {}
        members.sort(key=lambda each: (len(each.leases), each.granted_at))
        places = {each: math.ceil(share) - len(each.leases) for each, share in self.shares(members, len(self)).items()}
        return {each: count for each, count in places.items() if count > 0}

    def _places_in_batch(self, now: float, num_requests: int) -> dict[Member, int]:
        """For leases of one round: a worker that has started its last group takes the next, the soonest free first."""
        places = {}
        for member in self.members.values():
            if member.has_next_group or member is self.set_aside:
                continue
            # Under light load, one large batch would leave the other workers idle.
            limit = min(member.spec.batch_limit, -(-num_requests // len(self.members)), self.batch_cap or num_requests)
            # A group formed early would miss the requests that are still to come, unless it is full already.
            lead_s = self._policy.lead * member.bound.round_s + self._restore_s.get(member.name, 0.0)
            plan_by = member.free_at - lead_s - 2 * member.spec.profile.round_trip_s
            if now < plan_by and len(self) < member.spec.batch_limit:
                self.wake_at = min(self.wake_at, plan_by)
            elif limit > member.num_unstarted:
                places[member] = limit - member.num_unstarted
        return {
            each: places[each] for each in sorted(places, key=lambda each: (max(each.free_at, now), each.granted_at))
        }
