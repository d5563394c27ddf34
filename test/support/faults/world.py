"""One run: a whole server, its clients and its faults."""

import random
from collections import Counter

from sglang_nebula.policy.router.supervisor import ResizeError, WorkerState
from sglang_nebula.protocol.counters import Counters
from sglang_nebula.protocol.leases import Abort
from sglang_nebula.protocol.stage import Stage
from support.faults.arena import Arena
from support.faults.network import Clock, Network
from support.faults.relay import Relay
from support.faults.router import RouterProcess
from support.faults.scenario import Scenario

_LOADED_S, _FAULTY_S, _DEADLINE_S, _TICK_S = 0.4, 2.0, 200.0, 0.2
_NUM_CLIENTS = 12
_MOST_DEATHS = 60  # from requests and from large batches
_ROUTER_FREEZE_S, _LONGEST_PAUSE_S = 3.0, 0.12


class World:
    def __init__(self, seed):
        self.rng, self.clock = random.Random(seed), Clock()
        self.scenario = scenario = Scenario(self.rng)
        self.seen = Counter()  # so that a test can tell that the faults bite
        self.network = Network(self.clock, self.rng, scenario.latency_s)
        self.arenas = {stage: Arena(scenario.arena_tokens) for stage in Stage}
        self.clients = [scenario.client(number) for number in range(_NUM_CLIENTS)]
        self.texts = {}  # by lease
        self.by_address = {}  # every worker that there has been
        self.router, self.relay = RouterProcess(self), Relay(self)
        self._submitted = []
        self._busy_until = 0.0
        self._is_done = False

    def run(self):
        rng, router = self.rng, self.router
        for stage, count in self.scenario.num_workers.items():
            for _ in range(count):
                router.supervisor.add(stage)
        spread_s = rng.choice([0.0, 0.3, 1.0])
        for client in self.clients:
            router.post_at(_LOADED_S + rng.random() * spread_s, self._submit, client)
        faults = [self._kill, self._kill, self._freeze, self._hang, self._seem_hung, self._stall, self._retract]
        faults += [self._lose_rounds, self._freeze_router]
        orders = [self._add, self._drain, self._abort, self._pause, self._flush]
        span_s = rng.choice([0.5, _FAULTY_S - _LOADED_S])
        for _ in range(self.scenario.num_faults):
            time, fault = _LOADED_S + rng.random() * span_s, rng.choice(faults + orders)
            (router.post_at if fault in orders else self.clock.at)(time, fault)
        for _ in range(rng.choice([0, 2, 6]) if self.scenario.policy.draft_placement == "auto" else 0):
            router.post_at(rng.random() * _FAULTY_S, self._change_roles)
        self._tick()
        self.clock.run_until(lambda: self._is_done)
        self._check_the_end()

    def keep_busy(self, until):
        """A wake-up that has been missed would only show as a pause, since timers wake every process."""
        is_paused = self.scenario.is_calm and self.clock.now > self._busy_until + _LONGEST_PAUSE_S
        assert not is_paused, "speed: all workers have been idle while a request waited"
        self._busy_until = max(self._busy_until, until)

    def _submit(self, client):
        if all(each.has_ended for each in self._submitted):
            self._busy_until = self.clock.now
        self._submitted.append(client)
        self.router.policy.submit(client.request, self.clock.now)

    def _tick(self):
        assert self.clock.now < _DEADLINE_S, "progress: none after the faults have stopped"
        assert self.seen["deaths"] <= self.scenario.num_faults + _MOST_DEATHS, "progress: workers die without end"
        for worker in self.router.workers.values():
            worker.beat()
        if not self.router.is_frozen:
            self.router.post(self.router.supervise)
        self._is_done = self.clock.now > _FAULTY_S and self._is_quiet()
        self.clock.after(_TICK_S, self._tick)

    def _is_quiet(self):
        router = self.router
        return (
            all(client.has_ended for client in self.clients)
            and not (router.is_frozen or router.policy.has_leases or self.network.num_in_flight)
            and all(
                each.state in (WorkerState.READY, WorkerState.FAILED) for each in router.supervisor.workers.values()
            )
            and all(each.is_healthy and all(loop.is_idle for loop in each.loops) for each in router.workers.values())
        )

    def _check_the_end(self):
        policy = self.router.policy
        assert not any(cache.num_used_tokens for cache in policy.caches.values()), "idle: blocks are in use"
        assert not len(self.relay.streams), "idle: the relay has records"
        for model in policy.models.values():
            assert not any((model.requests, model.admission.queued, model.admission.running)), "idle: requests are left"
        for pool in policy.pools:
            assert not len(pool), "idle: a pool has requests"
            for member in pool.members.values():
                assert not any((member.num_unstarted, member.prefill_backlog, member.has_next_group)), "idle: a backlog"
        for worker in self.router.workers.values():
            for loop in worker.loops:
                loop.assert_empty()
        counters = sum((each.usage.counters for each in self.by_address.values()), policy.counters)
        for name in Counters.__struct_fields__:
            self.seen[name] += getattr(counters, name)
        assert not (self.scenario.is_calm and counters.late_drafts), "speed: a draft is late for no reason"

    # Faults.

    def _victim(self):
        workers = list(self.router.workers.values())
        return self.rng.choice(workers) if workers else None

    def _kill(self):
        if worker := self._victim():
            worker.die()

    def _freeze(self):
        if worker := self._victim():
            worker.frozen_until = max(worker.frozen_until, self.clock.now + self.rng.random() * 2)

    def _hang(self):
        if worker := self._victim():
            worker.hung_at = min(worker.hung_at, self.clock.now)

    def _seem_hung(self):
        if worker := self._victim():
            worker.seems_hung = True

    def _lose_rounds(self):
        if worker := self._victim():
            worker.loses_rounds_until = self.clock.now + self.rng.random() * 0.2

    def _stall(self):
        self.network.stall(self.rng.random() * 1.5)

    def _retract(self):
        if (worker := self._victim()) and worker.target and worker.is_healthy:
            held = [each for each in worker.target.policy.holdings.by_lease.values() if each.has_started]
            if held:
                request = self.rng.choice(held)
                (worker.target.retract if request.lease % 2 else worker.target.preempt)(request)

    def _freeze_router(self):
        if self.router.is_frozen or self.rng.random() < 0.5:
            return
        self.router.frozen_until = self.clock.now + _ROUTER_FREEZE_S
        streams = [
            (worker, request, len(self.clients[request.request].received))
            for worker in self.router.workers.values()
            for request in (worker.target.policy.holdings.by_lease.values() if worker.target else ())
            if request.has_started and self.router.serves(worker) and self.clients[request.request].stream_interval == 1
        ]
        self.clock.at(self.router.frozen_until, self._check_streams, streams, self.clock.now)

    def _check_streams(self, streams, began):
        for worker, request, num_received in streams:
            was_able = worker.is_healthy and worker.frozen_until <= began and not worker.target.policy.is_paused
            if was_able and request.end is None:
                assert len(self.clients[request.request].received) > num_received, "frozen router: a stream waits"
            self.seen["streams under a frozen router"] += len(self.clients[request.request].received) > num_received

    # What an operator or a client asks of the router.

    def _add(self):
        self.router.supervisor.add(self.rng.choice(list(self.scenario.num_workers)))
        self.router.supervise()

    def _drain(self):
        try:
            self.router.supervisor.drain(self.rng.choice(list(self.router.supervisor.workers)), self.clock.now)
        except ResizeError:
            self.seen["refused drains"] += 1

    def _change_roles(self):
        """As the load would, at worse moments."""
        if roles := self.router.policy.roles:
            roles.wanted = self.rng.randint(0, 2)
            self.seen["workers that turn drafter under leases"] += sum(
                bool(each.leases) for each in roles.next_aside(min(roles.wanted, len(roles.workers) // 2))
            )

    def _abort(self):
        if self._submitted:
            self.router.policy.abort(self.rng.choice(self._submitted).request, Abort(), self.clock.now)

    def _pause(self, *, retract=None):
        retract = self.rng.random() < 0.5 if retract is None else retract
        self.router.policy.pause(self.clock.now, retract=retract)
        self.router.post_at(self.clock.now + self.rng.random(), self.router.policy.resume)

    def _flush(self):
        """As for new weights: all requests go back to the queue first."""
        self._pause(retract=True)
        self.router.post_at(self.clock.now + 0.3, self._flush_if_idle)

    def _flush_if_idle(self):
        if not self.router.policy.has_leases:
            self.seen["flushes"] += 1
            self.router.policy.flush()
            # A fenced worker may still be reading.
            if all(map(self.router.serves, self.router.workers.values())):
                for arena in self.arenas.values():
                    arena.wipe()


def run_seed(seed):
    """Returns what happened, by kind."""
    world = World(seed)
    try:
        world.run()
    except Exception as error:
        error.add_note(
            f"at {world.clock.now:.3f} s; replay with: pytest test/policy/test_faults.py --seeds {seed}:{seed + 1}"
        )
        raise
    return +world.seen
