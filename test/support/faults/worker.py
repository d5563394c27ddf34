"""One generation of a worker: its sockets, its device's queue and its copies. Once fenced it goes on until killed."""

import math

from sglang_nebula.policy.worker.usage import Usage
from sglang_nebula.protocol.rounds import Asks, Proposals
from sglang_nebula.protocol.routes import RELAY, ROUTER, ToWorker
from sglang_nebula.protocol.stage import DRAFT
from sglang_nebula.protocol.workers import Configure
from support.faults.drafter import DrafterLoop
from support.faults.network import Process
from support.faults.target import TargetLoop


class Worker(Process):
    incoming = ToWorker

    def __init__(self, world, name, generation, spec):
        super().__init__(world)
        self.name, self.generation, self.spec = name, generation, spec
        self.address = f"{name}/{generation}"
        self.usage = Usage(name, spec.stage)
        self.room = world.scenario.staging_tokens
        self.is_loaded = False
        self.hung_at = math.inf
        self.seems_hung = False  # and so is fenced while it works on
        self.loses_rounds_until = 0.0  # its asks or its proposals
        self.last_heard_from = math.inf
        self.poisoned_by = None
        self.drafters = {}  # addresses, by name
        self._free_at = {"device": 0.0, "restore": 0.0, "write-back": 0.0}
        policy = world.scenario.policy
        self.target = TargetLoop(self) if spec.stage in policy.answering_stages else None
        self.drafter = DrafterLoop(self) if (spec.drafter or spec).stage is DRAFT else None
        self.loops = [each for each in (self.drafter, self.target) if each]

    def __repr__(self):
        return self.address

    @property
    def is_healthy(self):
        return not (self.is_dead or self.is_frozen or self.seems_hung or self.hung_at < math.inf)

    def announce(self):
        self.is_loaded = True
        self.send(ROUTER, self.spec)

    def beat(self):
        if self.is_loaded and not (self.is_dead or self.is_frozen):
            stalled_s = math.inf if self.seems_hung else max(self.clock.now - self.hung_at, 0.0)
            heartbeat = self.usage.heartbeat(self.clock.now, stalled_s)
            self.world.network.send(self, self.world.router, heartbeat, "heartbeat")

    def post(self, action, *arguments):
        if self.hung_at == math.inf:
            super().post(action, *arguments)

    def die(self):
        if not self.is_dead:
            self.is_dead, self.last_heard_from = True, self.clock.now - self.rng.choice([0, 0.02])
            for arena in self.world.arenas.values():
                arena.drop_copies(self)
            self.world.router.post_at(self.clock.now + 0.1 * self.rng.random(), self.world.router.reap, self)

    def send(self, address, message):
        world = self.world
        if address in (ROUTER, RELAY):
            receiver = world.router if address == ROUTER else world.relay
        elif self.spec.drafter and address in (self.name, self.address):  # within one process
            self.receive(self, message)
            self.wake(self.clock.now)
            return
        elif self.clock.now < self.loses_rounds_until:
            receiver = None
        else:
            receiver = world.by_address.get(self.drafters.get(address) if isinstance(message, Asks) else address)
        if receiver and not self.is_dead:
            world.network.send(self, receiver, message)

    def receive(self, sender, message):
        if isinstance(message, Configure):
            endpoints = {name: (spec.drafter or spec).endpoint for name, spec in message.workers.items()}
            self.drafters = {name: endpoint.address for name, endpoint in endpoints.items() if endpoint}
        if isinstance(message, Proposals) and sender.address not in (ROUTER, self.address, *self.drafters.values()):
            return  # that connection has been closed
        for loop in self.loops:
            loop.receive(sender.address, message, self.clock.now)

    def step(self, now):
        return math.inf if self.hung_at < math.inf else min([loop.step(now) for loop in self.loops])

    def compute(self, spec, load, spans, on_end, *arguments):
        """`spans` has the text and the positions of each member. The batch's KV is in place at once."""
        scenario = self.world.scenario
        for text, start, end in spans:
            stage, position = text.client.poison or (None, 0)
            if stage is spec.stage and start <= position < end:
                self.poisoned_by = text.client
        if self.poisoned_by or len(spans) > scenario.fatal_size:
            self.die()
        seconds = spec.profile.compute_s(load) * self.rng.uniform(0.8, scenario.slowdown)
        self.post_at(ends_at := self._queue("device", seconds), on_end, *arguments, seconds)
        self.world.keep_busy(ends_at)

    def restore(self, stage, pages, on_end):
        arena = self.world.arenas[stage]

        def end():
            if not self.is_dead:
                on_end(arena.end_read(self, pages))

        if not self.is_dead:
            self.world.seen["restores"] += 1
            arena.begin_read(self, pages)
            self.post_at(self._queue("restore", self.world.scenario.copy_s * self.rng.random()), end)

    def write_back(self, stage, pages, kv, holdings):
        arena = self.world.arenas[stage]

        def end():
            if not self.is_dead:
                arena.end_write(pages, kv)
                self.room += len(pages)
                holdings.write_back_ended(self.clock.now)

        if not self.is_dead:
            assert len(pages) <= self.room, "memory: a write-back overflows the staging buffers"
            self.world.seen["writes by fenced workers"] += not self.world.router.serves(self)
            self.room -= len(pages)
            arena.begin_write(self, pages)
            self.post_at(self._queue("write-back", self.world.scenario.copy_s * self.rng.random()), end)

    def _queue(self, stream, seconds):
        self._free_at[stream] = max(self._free_at[stream], self.clock.now) + seconds
        return self._free_at[stream]
