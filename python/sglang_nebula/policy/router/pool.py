"""A stage's shared pool: the requests that wait for a lease, and the workers that take them."""

import math
from collections import OrderedDict
from collections.abc import Iterator
from itertools import chain, islice

from sglang_nebula.policy.delay_bound import DelayBound
from sglang_nebula.policy.router.host_cache import HostCache
from sglang_nebula.policy.router.reconstruction import Candidate, Group, Peers, select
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
        self._groups: dict[str, Group] = {}  # each member's latest
        # Each with its lane, and when its input was ready or is predicted to be.
        self._ready: OrderedDict[Request, tuple[Lane, float]] = OrderedDict()
        self._pending: OrderedDict[Request, tuple[Lane, float]] = OrderedDict()

    def __len__(self) -> int:
        return len(self._ready) + len(self._pending)

    def __iter__(self) -> Iterator[Request]:
        return chain(self._ready, self._pending)

    def join(self, name: str, generation: int, spec: Ready) -> Member:
        self.cache.needs, self.cache.page_size = spec.needs, spec.page_size
        size = spec.batch_limit
        speed = size / max(spec.profile.compute_s(round_load(self.stage, size, self._policy.depth)), 1e-9)
        bound = DelayBound(self._policy, self.stage, spec.profile)
        self.members[name] = Member(name, generation, spec, bound, speed)
        self.has_changed = True
        return self.members[name]

    def add(self, request: Request, lane: Lane, ready_at: float, now: float) -> None:
        """A request that is already waiting keeps its age."""
        if self._policy.restore_full:
            lane.home = None
        if ready_at > now:
            self._pending[request] = lane, ready_at
        elif request not in self._ready:
            self._pending.pop(request, None)
            self._ready[request] = lane, ready_at
        self.has_changed = True

    def discard(self, request: Request) -> None:
        if self._ready.pop(request, None) is None:
            self._pending.pop(request, None)

    def holder_of(self, adapter: str | None) -> str | None:
        """The least busy of the workers that have it on their devices."""
        holders = (each for each in self.members.values() if adapter in each.adapters) if adapter else ()
        holder = min(holders, key=lambda each: len(each.leases), default=None)
        return holder.name if holder else None

    def note_adapter(self, member: Member, adapter: str) -> None:
        """A worker loads it in place of the one that it has not used for longest."""
        member.adapters.pop(adapter, None)
        member.adapters[adapter] = None
        if len(member.adapters) > self._policy.adapter_slots:
            del member.adapters[next(iter(member.adapters))]

    def prefill_room(self) -> int:
        """Uncached tokens that the workers could use soon. Further requests are better off in the queue."""
        most = _BACKLOG_CHUNKS * self._policy.prefill_chunk
        room = sum(max(most - member.prefill_backlog, 0) for member in self.members.values())
        return room - sum(request.num_uncached_tokens for request in self._ready)

    def served_in(self, seconds: float) -> int:
        """The requests that can each have a round in that time. It is at least a batch for each worker."""
        return sum(max(int(each.speed * seconds), each.spec.batch_limit) for each in self.members.values())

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
            for leaves_to_peers in (True, False):
                places = self._places_in_batch(now, num_requests) if self.lease_rounds == 1 else self._places_in_share()
                peers = {member.name: self._free_at(member) for member in places} if leaves_to_peers else {}
                for member, limit in places.items():
                    peers.pop(member.name, None)
                    if chosen := self._select(member, limit, peers, now):
                        yield member, chosen
                    if not self:
                        return

    def _select(self, member: Member, limit: int, peers: Peers, now: float) -> list[Candidate]:
        group = Group(self._policy.prefill_chunk)
        if self.lease_rounds == 1:
            if self._is_too_early(member, now):  # since the workers before it have taken theirs
                return []
            group = self._groups.get(member.name, group) if member.has_next_group else group
        if chosen := select(member, group, self._window(_WINDOW * limit), limit, peers, self._policy, now):
            member.granted_at, self._groups[member.name] = now, group
            for request, _ in chosen:
                self.discard(request)
        return chosen

    def _is_too_early(self, member: Member, now: float) -> bool:
        """A group formed early would take requests from workers that are free sooner, unless it is full already."""
        if member.has_next_group or len(self) >= member.spec.batch_limit:
            return False
        # It is taken to need as much restored as the last.
        restore_s = last.restore_s if (last := self._groups.get(member.name)) else 0.0
        lead_s = self._policy.lead * member.bound.round_s + restore_s + 2 * member.spec.profile.round_trip_s
        if is_early := now < member.free_at - lead_s:
            self.wake_at = min(self.wake_at, member.free_at - lead_s)
        return is_early

    def _free_at(self, member: Member) -> float:
        """When it could start. That matters little to a lease of many rounds, which takes any worker as free."""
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
        """For leases of one round: each worker fills its next batch, the soonest free first."""
        # Under light load, one large batch would leave the other workers idle.
        most = min(-(-num_requests // max(len(self.members), 1)), self.batch_cap or num_requests)
        places = {
            member: count
            for member in self.members.values()
            if (count := min(member.spec.batch_limit, most) - member.num_unstarted) > 0
            and member is not self.set_aside
            and not self._is_too_early(member, now)
        }
        return {
            each: places[each] for each in sorted(places, key=lambda each: (max(each.free_at, now), each.granted_at))
        }
