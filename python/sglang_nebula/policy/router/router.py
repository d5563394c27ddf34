"""The router's entry point.

The caller does all I/O, in a loop. It passes on new requests and each message that arrives, sends what `plan`
returns, tells the clients of `take_aborted`, and sleeps no later than `wake_at`.
"""

from collections.abc import Iterator, Mapping

from sglang_nebula.policy.router.admission import QueueLimits
from sglang_nebula.policy.router.answering import Answering
from sglang_nebula.policy.router.balance import REVIEW_S, Balancer
from sglang_nebula.policy.router.drafting import Drafting
from sglang_nebula.policy.router.host_cache import HostCache
from sglang_nebula.policy.router.leases import LeaseTable
from sglang_nebula.policy.router.outbox import RouterOutbox
from sglang_nebula.policy.router.pairing import Pairing
from sglang_nebula.policy.router.pool import Pool
from sglang_nebula.policy.router.records import LeaseRecord, Member, Request, State
from sglang_nebula.policy.router.regrouping import Regrouping
from sglang_nebula.policy.router.role_choice import RoleChoice
from sglang_nebula.policy.router.roles import Roles
from sglang_nebula.policy.router.throttle import Throttle
from sglang_nebula.policy.settings import Policy
from sglang_nebula.protocol.counters import Counters
from sglang_nebula.protocol.leases import Abort, Progress
from sglang_nebula.protocol.rounds import Proposals
from sglang_nebula.protocol.routes import RELAY, Outbox
from sglang_nebula.protocol.stage import DRAFT, TARGET, Stage
from sglang_nebula.protocol.streams import Fence, Fenced, Finished, Forget
from sglang_nebula.protocol.workers import Configure, Endpoint, Flush, Heartbeat, Ready


class Router:
    def __init__(
        self, policy: Policy, arena_tokens: int, limits: Mapping[Stage, QueueLimits], relay: Endpoint | None = None
    ) -> None:
        """`limits` has a queue for each stage whose model has clients."""
        self.counters = Counters()
        self.caches = {DRAFT: HostCache(arena_tokens * policy.drafts_use_arena), TARGET: HostCache(arena_tokens)}
        self._pausers: set[str] = set()
        self._relay = relay
        self._weight_version: str | None = None
        self._outbox = outbox = RouterOutbox()
        self._leases = leases = LeaseTable(policy, outbox, self.counters)

        drafts = Pool(DRAFT, self.caches[DRAFT], policy, policy.lease_rounds)
        pools = {
            stage: Pool(stage, self.caches[stage], policy, policy.lease_rounds if stage is TARGET else None)
            for stage in limits
        }
        self.roles: Roles | None = None
        if policy.regroups_every_round:
            self._drafting: Drafting = Regrouping(drafts, leases, policy, outbox, pools[TARGET])
        elif policy.draft_placement == "pool":
            self._drafting = Drafting(drafts, leases, policy, outbox)
        else:
            self.roles = Roles(pools[TARGET], drafts, leases)
            self._drafting = Pairing(drafts, leases, policy, outbox, self.roles)
        self.models = {
            stage: Answering(pool, limits[stage], leases, self._drafting, policy, outbox)
            for stage, pool in pools.items()
        }
        self._choice: RoleChoice | None = None
        if self.roles and policy.draft_placement == "auto":
            self._choice = RoleChoice(policy, self.roles, self.models[TARGET].admission)
        self.pools = [drafts, *pools.values()]
        self._balancers = [Balancer(pool, policy) for pool in (pools.values() if self.roles else self.pools)]
        self._throttles = {stage: Throttle() for stage in Stage}
        self._workers: dict[str, list[tuple[Pool, Member]]] = {}
        self._fenced: dict[str, list[LeaseRecord]] = {}  # whose blocks their workers may still write
        self._trying: Member | None = None  # the drafter that is set aside for a suspect among its own requests
        self._is_reconfigured = False
        self._review_at = 0.0

    @property
    def is_paused(self) -> bool:
        return bool(self._pausers)

    @property
    def has_leases(self) -> bool:
        return bool(self._leases.by_id)

    @property
    def wake_at(self) -> float:
        """When `plan` will have work, even if nothing has happened by then."""
        return min(*(pool.wake_at for pool in self.pools), self._review_at if self.has_leases else float("inf"))

    def submit(self, request: Request, now: float) -> None:
        self.models[request.stage].submit(request, now, admits=not self.is_paused)

    def abort(self, request: Request, abort: Abort, now: float) -> None:
        if request.state is not State.FINISHED:
            self.models[request.stage].abort(request, abort, now)

    def take_aborted(self) -> Iterator[Request]:
        """The requests that have ended here and not on a worker, each with its `abort`."""
        for model in self.models.values():
            if model.aborted:
                aborted, model.aborted = model.aborted, []
                self._outbox.first.append((RELAY, Forget([request.id for request in aborted])))
                yield from aborted

    def pause(self, now: float, *, retract: bool, by: str = "a client") -> None:
        """Until all who have paused it resume."""
        self._pausers.add(by)
        self._is_reconfigured = True
        for model in self.models.values() if retract else ():
            for request in list(model.admission.running):
                model.retract(request, now)

    def resume(self, by: str = "a client") -> None:
        self._pausers.discard(by)
        self._is_reconfigured = True

    def forget_target_kv(self) -> None:
        """The weights are changing. Requests that hold KV keep it until they move, but no other gets it."""
        self.caches[TARGET].clear()
        self.models[TARGET].num_weight_updates += 1

    def relabel(self, weight_version: str) -> None:
        self._weight_version, self._is_reconfigured = weight_version, True

    def flush(self) -> None:
        """Drop all cached KV. No lease may be out."""
        for cache in self.caches.values():
            cache.clear()
        self._outbox.first += [(name, Flush()) for name in self._workers]

    def receive(self, message: Progress | Proposals | Finished | Fenced, now: float) -> None:
        match message:
            case Progress():
                self._progressed(message, now)
            case Proposals():
                self._drafting.proposed(message, now)
            case Finished():
                if self._choice:
                    self._choice.traffic.finished(len(message.requests))
                for model in self.models.values():
                    for request in filter(None, map(model.requests.get, message.requests)):
                        model.finish(request, now)
            case Fenced():
                self._recover(message, now)

    def plan(self, now: float) -> Outbox:
        if self._is_reconfigured:
            self._configure()
        if now >= self._review_at:
            self._review_at = now + REVIEW_S
            for balancer in () if self.is_paused else self._balancers:
                for lease in balancer.review():
                    self._leases.revoke(lease)
        for model in () if self.is_paused else self.models.values():
            model.admit(now)
        if self._choice and not self.is_paused:
            self._choice.review(now)
        self._follow_roles()
        # Drafters first, so that a target's lease can name one.
        self._drafting.plan(now, len(self.models[TARGET].admission.running))
        for model in self.models.values():
            model.plan(now)
        if DRAFT in self.models:
            self._stop_drafting_for_trial(self.models[DRAFT].pool, now)
        if self._follow_roles():  # a target has been emptied for a trial, or is free again
            self.models[TARGET].plan(now)
        return self._outbox.take()

    # What the supervisor calls.

    def add_worker(self, name: str, generation: int, spec: Ready) -> None:
        places = [(pool, spec) for pool in self.pools if pool.stage is spec.stage]
        places += [(self._drafting.pool, spec.drafter)] if spec.drafter else []
        self._workers[name] = [(pool, pool.join(name, generation, each)) for pool, each in places]
        if self._choice:
            self._choice.traffic.joined(name)
        self._is_reconfigured = True

    def has_work(self, name: str) -> bool:
        return any(member.leases for _, member in self._workers[name])

    def heard(self, name: str, heartbeat: Heartbeat) -> None:
        if name not in self._workers:
            return
        for stage, spec in {pool.stage: member.spec for pool, member in self._workers[name]}.items():
            self._is_reconfigured |= self._throttles[stage].survived(len(heartbeat.passes), spec.batch_limit)
        if self._choice:
            self._choice.traffic.observe(name, heartbeat.counters)

    def retire(self, name: str, now: float) -> None:
        """Take back a worker's leases, and give it no more."""
        for pool, member in self._workers[name]:
            self._withdraw(pool, member, now)
        if self.roles:
            self.roles.aside.pop(name, None)
        self._is_reconfigured = True

    def fence(self, name: str, now: float) -> None:
        """Go on without a worker, whatever it is doing."""
        self.retire(name, now)
        self._fenced[name] = []
        for pool, member in self._workers.pop(name):
            leases = list(member.leases.values())
            self._fenced[name] += leases
            if len(leases) > 1 and any(lease.lane.strikes for lease in leases):
                self._throttles[pool.stage].died_again(min(len(leases), member.spec.batch_limit))
            if pool is self._drafting.pool:
                for lease in leases:
                    self._leases.close(lease)
                    self._drafting.returned(lease, now, is_lost=True)
            else:
                requests = {lease.id: lease.request.id for lease in leases}
                self._outbox.first.append((RELAY, Fence(name, member.generation, requests)))
        self._outbox.forget(name)

    def exited(self, name: str) -> None:
        """A fenced worker's process is gone, so its blocks are safe to use again."""
        for lease in self._fenced.pop(name, ()):
            lease.pool.cache.release(lease.reservation)

    def _withdraw(self, pool: Pool, member: Member, now: float) -> None:
        if pool.members.pop(member.name, None) and pool is self._drafting.pool and not pool.members:
            self._drafting.lost_last_drafter(now)
        for lease in member.leases.values():
            self._leases.revoke(lease)
        pool.has_changed = True

    def _stop_drafting_for_trial(self, own: Pool, now: float) -> None:
        """Otherwise a draft that crashes the worker would be blamed on the suspect."""
        before, self._trying = self._trying, own.set_aside
        if before is self._trying:
            return
        if before and own.members.get(before.name) is before:
            drafts, member = self._workers[before.name][0]
            drafts.members[member.name], drafts.has_changed = member, True
        if self._trying and own.members.get(self._trying.name) is self._trying:
            self._withdraw(*self._workers[self._trying.name][0], now)

    def _follow_roles(self) -> bool:
        if are_stale := bool(self.roles and self.roles.are_stale):
            self._configure()
        return are_stale

    def _configure(self) -> None:
        self._is_reconfigured = False
        if self.roles:
            self.roles.assign()
            self._drafting.follow_roles(self.models[TARGET].admission.running)
        ready = {name: member.spec for pool in self.pools for name, member in pool.members.items()}
        for pool in self.pools:
            pool.batch_cap = self._throttles[pool.stage].limit
        for name, places in self._workers.items():
            workers = self.roles.team(places[0][1]) if self.roles else ready
            cap = min(filter(None, (pool.batch_cap for pool, _ in places)), default=None)
            self._outbox.first.append(
                (name, Configure(workers, self._relay, self.is_paused, cap, self._weight_version))
            )

    def _progressed(self, progress: Progress, now: float) -> None:
        leases = self._leases
        for started in progress.started:
            for lease_id, depth in zip(started.leases, started.depths, strict=True):
                if (lease := leases.by_id.get(lease_id)) and not lease.has_started:
                    leases.start(lease)
                    lease.member.free_at = now + started.seconds
                    self._drafting.started(lease, depth, now + started.seconds, now)
        for update in progress.updates:
            if not (lease := leases.by_id.get(update.lease)):
                continue
            leases.update(lease, update)
            if lease.pool is not self._drafting.pool:
                self.models[lease.pool.stage].updated(lease, update, now)
            elif update.end:
                self._drafting.returned(lease, now)

    def _recover(self, fenced: Fenced, now: float) -> None:
        for lease_id, sent in fenced.sent.items():
            if lease := self._leases.by_id.get(lease_id):
                self.models[lease.pool.stage].recover(lease, sent, now)
