"""A scenario in real time: the real policy, processes and sockets, with waits for models and links.

The router and the relay share this process.
"""

import math
import os
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing

import zmq
from msgspec.structs import replace

from sglang_nebula.cluster.hub import Hub
from sglang_nebula.cluster.network import LOOPBACK
from sglang_nebula.cluster.processes import Process, describe_exit, spawn, stop
from sglang_nebula.cluster.sockets import Listener
from sglang_nebula.protocol.routes import Message, ToRelay, ToRouter
from sglang_nebula.protocol.workers import Heartbeat, Probe, Ready
from sglang_nebula.tools.sim.emulated_worker import POLL_S, sleep_if_soon
from sglang_nebula.tools.sim.host import Host
from sglang_nebula.tools.sim.network import DelayLine
from sglang_nebula.tools.sim.records import Records
from sglang_nebula.tools.sim.scenario import Scenario
from sglang_nebula.tools.sim.summary import Summary, summarize

_CHECK_S = 0.2  # between two looks at whether the workers are alive


def emulate(scenario: Scenario) -> tuple[Summary, Records]:
    with ExitStack() as stack:
        records = _Emulation(scenario, stack).run()
    return summarize(scenario, records, "emulated"), records


class _Emulation:
    def __init__(self, scenario: Scenario, stack: ExitStack) -> None:
        over_network = scenario.round_trip_s > 0
        directory = stack.enter_context(tempfile.TemporaryDirectory(prefix="nebula-"))
        self._hub: Hub[ToRouter] = Hub(ToRouter, directory, LOOPBACK if over_network else None)
        stack.enter_context(closing(self._hub))
        self._relay: Listener[ToRelay] = stack.enter_context(closing(Listener(ToRelay)))
        relay = self._relay.listen_on(LOOPBACK) if over_network else self._relay.listen_at(f"{directory}/relay")
        self._host = Host(scenario, relay)
        self._network: DelayLine[tuple[str, Message]] = DelayLine(scenario.round_trip_s / 2)
        self._poller = zmq.Poller()
        for listener in (self._hub, self._relay):
            self._poller.register(listener.socket, zmq.POLLIN)
        self._processes: dict[str, Process] = {}
        self._check_at = 0.0
        devices: dict[object, int] = {}
        for name, spec in scenario.pooled_workers().items():
            address = self._hub.invite(name, over_network=over_network)
            if over_network:
                public_key, secret_key = zmq.curve_keypair()
                self._hub.admit(name, public_key)
                address = replace(address, secret_key=secret_key)
            if (device := spec.devices or name) not in devices:
                devices[device] = os.memfd_create("nebula-device")
                stack.callback(os.close, devices[device])
            # A subclass may be defined where the worker cannot import it. All that it changes is in the `spec`.
            argument = address, Scenario(scenario.profile, scenario.layout, scenario.workload), spec
            function = f"{__package__}.emulated_worker:run"
            self._processes[name] = spawn(function, argument, os.environ, [devices[device]])
            stack.callback(stop, self._processes[name])

    def run(self) -> Records:
        host, hub = self._host, self._hub
        specs: dict[str, Ready] = {}
        silent = set(self._processes)  # a probe would be lost until its worker's heartbeats have connected
        while silent or len(specs) < len(self._processes):
            for name, message in self._listen(math.inf):
                if isinstance(message, Ready):
                    specs[name] = message
                else:
                    silent.discard(name)
        for name in self._processes:
            host.router.add_worker(name, hub.addresses[name].generation, specs[name])

        host.start(time.monotonic())
        while host.clients.unfinished:
            for name, command in host.plan(time.monotonic()):
                hub.send(name, command)
            for name, message in self._listen(host.wake_at):
                host.receive(name, message, time.monotonic())

        silent = set(self._processes)
        for name in self._processes:
            hub.send(name, Probe(1), channel="heartbeat")
        while silent:
            for name, message in self._listen(math.inf):
                if isinstance(message, Heartbeat):
                    host.receive(name, message, time.monotonic())
                    silent -= {name} if message.probe else set()
        return host.close()

    def _listen(self, until: float) -> list[tuple[str, Message]]:
        until = min(until, self._network.wake_at, self._check_at)
        sleep_if_soon(until)
        self._poller.poll(math.ceil(max(until - POLL_S - time.monotonic(), 0.0) * 1e3))
        if (now := time.monotonic()) >= self._check_at:
            self._check_at = now + _CHECK_S
            for name, process in self._processes.items():
                if (code := process.poll()) is not None:
                    raise RuntimeError(f"worker {name} {describe_exit(code)}; its own log is above")
        return self._network.exchange(self._arrived(), now)

    def _arrived(self) -> Iterator[tuple[str, Message]]:
        for address, _, message in self._hub.receive():
            yield address.worker_id, message
        yield from self._relay.receive_from()
