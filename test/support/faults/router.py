"""What the router's process does around `Router` and `Supervisor`."""

from collections import Counter
from http import HTTPStatus

from sglang_nebula.policy.router.records import State
from sglang_nebula.policy.router.router import Router
from sglang_nebula.policy.router.supervisor import Kill, Limits, Start, Supervisor
from sglang_nebula.protocol.leases import Grant
from sglang_nebula.protocol.routes import RELAY, ROUTER, ToRouter
from sglang_nebula.protocol.streams import Fenced
from sglang_nebula.protocol.workers import Heartbeat, Ready
from support.faults.network import Process
from support.faults.texts import Text
from support.faults.worker import Worker

LIMITS = Limits(silence_s=1.0, batch_s=2.0, start_s=1.5, first_wait_s=0.05, longest_wait_s=0.4, stable_s=1.0)


class RouterProcess(Process):
    incoming, address = ToRouter, ROUTER

    def __init__(self, world):
        super().__init__(world)
        scenario = world.scenario
        stages = scenario.policy.answering_stages
        self.policy = Router(scenario.policy, scenario.arena_tokens, dict.fromkeys(stages, scenario.queue_limits))
        self.supervisor = Supervisor(self.policy, LIMITS, stages)
        self.workers = {}  # those that have not been reaped, by name
        self._generations = Counter()
        self._holders = {}  # by lease

    def serves(self, worker):
        return self.workers.get(worker.name) is worker and self.supervisor.is_serving(worker.name)

    def receive(self, sender, message):
        if isinstance(message, Ready | Heartbeat):
            if self.workers.get(sender.name) is sender:
                self.supervisor.receive(sender.name, sender.generation, message)
                if isinstance(message, Heartbeat):
                    self.policy.heard(sender.name, message)
        elif sender.address == RELAY or self.serves(sender):
            if isinstance(message, Fenced):
                self._lose(message)
            self.policy.receive(message, self.clock.now)

    def step(self, now):
        for request in self.policy.take_aborted():
            self._refuse(self.world.clients[request.id], request.abort)
        for address, message in self.policy.plan(now):
            receiver = self.world.relay if address == RELAY else self.workers[address]
            assert address == RELAY or self.serves(receiver), "stale messages: one is sent to a fenced worker"
            for lease in (*message.leases, *message.draft_leases) if isinstance(message, Grant) else ():
                self.world.texts[lease.id], self._holders[lease.id] = self.world.clients[lease.request].text, receiver
            self.world.network.send(self, receiver, message)
        return self.policy.wake_at

    def supervise(self):
        for order in self.supervisor.review(self.clock.now):
            match order:
                case Start(name):
                    self._start(name)
                case Kill(name, reason):
                    self.world.seen[reason] += 1
                    self.clock.after(self.rng.choice([0, 0.1, 1.0]), self.workers[name].die)

    def reap(self, worker):
        self.world.seen["deaths"] += 1
        self.world.seen["deaths with leases"] += any(each.policy.holdings.by_lease for each in worker.loops)
        del self.workers[worker.name]
        self.supervisor.exited(worker.name, "died", self.clock.now)
        self.supervise()

    def _start(self, name):
        self._generations[name] += 1
        generation = self._generations[name]
        spec = self.world.scenario.spec(name, generation)
        worker = self.workers[name] = Worker(self.world, name, generation, spec)
        self.world.by_address[worker.address] = worker
        worker.post_at(self.clock.now + 0.2 * self.rng.random(), worker.announce)

    def _lose(self, fenced):
        """Tokens that no client has seen may come out differently the next time."""
        for lease in fenced.sent:
            client = self.world.texts[lease].client
            record = client.request.lane.lease
            if record and record.id == lease and client.request.state is not State.FINISHED:
                client.lost_workers.append(self._holders[lease])
                if self.world.scenario.has_near_ties:
                    client.text = Text(client, client.prompt + client.received, len(client.lost_workers))

    def _refuse(self, client, abort):
        client.end(abort)
        self.world.seen[f"refusals with {abort.status and int(abort.status)}"] += 1
        if abort.status == HTTPStatus.INTERNAL_SERVER_ERROR:
            assert len(client.lost_workers) >= 3, "blame: a request is failed before three deaths"
            assert client.lost_workers[-1].poisoned_by in (None, client), "blame: failed by another's crash"
