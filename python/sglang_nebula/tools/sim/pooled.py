"""The real router and the workers' real policies, under a virtual clock."""

import math
from collections import defaultdict
from functools import partial
from typing import Any

from sglang_nebula.protocol.routes import RELAY, ROUTER, Message, Outbox
from sglang_nebula.protocol.workers import Ready
from sglang_nebula.tools.sim.clock import Clock
from sglang_nebula.tools.sim.device import Device
from sglang_nebula.tools.sim.host import Host
from sglang_nebula.tools.sim.modelled_worker import ModelledWorker
from sglang_nebula.tools.sim.records import Records
from sglang_nebula.tools.sim.scenario import Scenario
from sglang_nebula.worker.heartbeat import HEARTBEAT_S

# An alarm rings this much late, so that rounding to the clock's tick cannot ring it early.
_TICK_S = 1e-9
# Heartbeats this far from any request tell the router nothing, and would be most of the work at a low rate.
_QUIET_S = 10.0


class PooledServer:
    def __init__(self, scenario: Scenario) -> None:
        self.clock, self.host = Clock(), Host(scenario)
        self.workers: dict[str, ModelledWorker] = {}
        self._scenario = scenario
        self._delay_s = scenario.round_trip_s / 2
        self._mail: defaultdict[str, list[tuple[str, Any]]] = defaultdict(list)  # of those whose turn it is
        self._alarms: dict[str, float] = {}
        self.devices: defaultdict[object, Device] = defaultdict(Device)
        for name, spec in scenario.pooled_workers().items():
            self.add_worker(name, spec)

    def add_worker(self, name: str, spec: Ready) -> None:
        self.workers[name] = ModelledWorker(name, self._scenario, spec, self.devices[spec.devices or name])
        self.host.router.add_worker(name, 1, spec)
        self._set_alarm(ROUTER, self.clock.now)

    def run(self) -> Records:
        host, clock = self.host, self.clock
        host.start(0.0)
        if self._scenario.policy().draft_placement == "auto":
            self._beat()
        while host.clients.unfinished and clock.advance():
            while self._mail:
                self._take_turns(clock.now)
        host.check_finished()
        self._beat()
        return host.close()

    def _beat(self) -> None:
        now = self.clock.now
        for name, worker in self.workers.items():
            self.host.receive(name, worker.heartbeat(now), now)
        self._mail.setdefault(ROUTER, [])
        quiet_until = self.host.clients.next_arrival() - _QUIET_S if self.host.is_idle_for(_QUIET_S, now) else now
        self.clock.at(max(quiet_until if quiet_until < math.inf else now, now + HEARTBEAT_S), self._beat)

    def _take_turns(self, now: float) -> None:
        """The router plans once it has heard all that the workers have to say at this instant."""
        for name in [name for name in self._mail if name != ROUTER]:
            worker = self.workers[name]
            self._send(name, worker.step(self._mail.pop(name), now))
            self._set_alarm(name, worker.wake_at)
        if ROUTER in self._mail:
            for sender, message in self._mail.pop(ROUTER):
                self.host.receive(sender, message, now)
            self._send(ROUTER, self.host.plan(now))
            self._set_alarm(ROUTER, self.host.wake_at)

    def _send(self, sender: str, messages: Outbox) -> None:
        """Any message pays the network's delay, and one from a worker to another the sockets' too."""
        for address, message in messages:
            is_in_round = sender in self.workers and address in self.workers
            if delay_s := self._delay_s + self._scenario.host_costs.message_s * is_in_round:
                self.clock.at(self.clock.now + delay_s, partial(self._deliver, sender, address, message))
            else:
                self._deliver(sender, address, message)

    def _deliver(self, sender: str, address: str, message: Message) -> None:
        self._mail[ROUTER if address == RELAY else address].append((sender, message))

    def _set_alarm(self, name: str, time: float) -> None:
        if time != self._alarms.get(name, math.inf):
            self._alarms[name] = time
            if time < math.inf:
                self.clock.at(max(time, self.clock.now) + _TICK_S, partial(self._ring, name, time))

    def _ring(self, name: str, time: float) -> None:
        if self._alarms.get(name) == time:
            del self._alarms[name]
            self._mail.setdefault(name, [])


def simulate_pooled(scenario: Scenario) -> Records:
    return PooledServer(scenario).run()
