"""A worker's sockets: to the router, to the relay, and between targets and drafters. Only its first rank has them."""

import math
import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import count
from typing import Any, cast

import zmq
from msgspec.structs import replace

from sglang_nebula.cluster.hub import Address
from sglang_nebula.cluster.network import own_address_towards
from sglang_nebula.cluster.sockets import Connection, Listener
from sglang_nebula.policy.worker.usage import Usage
from sglang_nebula.protocol.rounds import Asks, Proposals
from sglang_nebula.protocol.routes import RELAY, ROUTER, Message, Outbox, ToWorker
from sglang_nebula.protocol.stage import DRAFT, TARGET
from sglang_nebula.protocol.workers import Configure, Endpoint, Heartbeat, Ready
from sglang_nebula.worker.heartbeat import HEARTBEAT_S, start_heartbeats
from sglang_nebula.worker.ranks import Ranks

Mail = list[tuple[str, ToWorker]]  # with the senders' addresses


class Mailbox:
    def __init__(
        self,
        address: Address,
        spec: Ready,
        usage: Usage,
        ranks: Ranks,
        host: str | None = None,
        draft_usage: Usage | None = None,
    ) -> None:
        """Tell the router that the worker is ready. With a `host`, a drafter on its machine is reached by TCP.

        `draft_usage` is that of `spec.drafter`.
        """
        self.local: Mail = []  # between a target and the drafter inside it. Each rank has its own.
        self.doorbell = os.eventfd(0, os.EFD_NONBLOCK)  # for other threads to end a wait
        self.copying_since: list[Callable[[], float]] = []  # for each of the worker's KV pools
        self._address, self._stage, self._usage, self._ranks = address, spec.stage, usage, ranks
        self._draft_usage, self.gather = draft_usage, ranks.gather
        self._router: Connection[ToWorker] = address.connect(ToWorker, ranks.index)
        self._relay: Connection[Any] | None = None
        self._drafters: dict[str, Connection[Proposals]] = {}
        self._attempts = count()  # to connect to a drafter, each under a name of its own
        self._targets: Listener[Asks] | None = None
        self._poller = zmq.Poller()
        for source in (self._router.socket, self.doorbell):
            self._poller.register(source, zmq.POLLIN)
        if spec.stage is DRAFT and ranks.index == 0:
            spec = self._listen(spec, host)
        elif spec.drafter and ranks.index == 0:
            spec = replace(spec, drafter=self._listen(spec.drafter, host))
        self._turned_at = self._checked_at = time.monotonic()
        self._router.send(spec)
        start_heartbeats(address, ranks.index, self._heartbeat)

    def receive(self, until: float, is_done: Callable[[], bool] | None = None) -> tuple[float, Mail]:
        """The time and the mail, the same on every rank. It waits for mail until `until`, or until `is_done`."""
        now, mail = self._ranks.share(self.read(until, is_done))
        return now, self.take_local() + mail if self.local else mail

    def read(self, until: float, is_done: Callable[[], bool] | None = None) -> tuple[float, Mail]:
        """As `receive`, but only the first rank waits and has mail."""
        mail: Mail = []
        if self._ranks.index == 0:
            for source in self._wait(0.0 if self.local else until, is_done):
                mail += self._read(source)
        self._turned_at = now = time.monotonic()
        if now - self._checked_at > HEARTBEAT_S:
            self._check(now)
        return now, mail

    def wake_for(self, socket: zmq.Socket[bytes]) -> None:
        """A message on it ends a wait too. The caller reads it."""
        self._poller.register(socket, zmq.POLLIN)

    @contextmanager
    def excused(self) -> Iterator[None]:
        """For work that may rightly take longer than any batch, such as loading weights."""
        self._turned_at = math.inf
        yield
        self._turned_at = time.monotonic()

    def take_local(self) -> Mail:
        mail, self.local = self.local, []
        return mail

    def send(self, address: str, message: Message) -> None:
        if address == self._address.worker_id:
            self.local.append((address, cast(ToWorker, message)))
        elif self._ranks.index:
            return
        elif address == ROUTER:
            self._router.send(message)
        elif address == RELAY:
            assert self._relay
            self._relay.send(message)
        elif drafter := self._drafters.get(address):
            drafter.send(message)
        elif self._targets:
            self._targets.send_to(address, message)

    def send_all(self, messages: Outbox) -> None:
        for address, message in messages:
            self.send(address, message)

    def _listen(self, spec: Ready, host: str | None) -> Ready:
        listener: Listener[Asks] = Listener(Asks)
        self._targets = listener
        self._poller.register(listener.socket, zmq.POLLIN)
        scheme, place = self._address.endpoint.split("://")
        if scheme == "tcp":
            router_host, port = place.split(":")
            host = own_address_towards(router_host, int(port))
        path = f"{os.path.dirname(place)}/{self._address.worker_id}.{self._address.generation}"
        return replace(spec, endpoint=listener.listen_on(host) if host else listener.listen_at(path))

    def _wait(self, until: float, is_done: Callable[[], bool] | None) -> list[Any]:
        if is_done is None:
            seconds = min(max(until - time.monotonic(), 0.0), HEARTBEAT_S)
            return [source for source, _ in self._poller.poll(math.ceil(seconds * 1e3))]
        # A device's event rings no socket, and a sleep would be a good part of a pass.
        while not (ready := self._poller.poll(0)) and not is_done() and time.monotonic() < until:
            os.sched_yield()
        return [source for source, _ in ready]

    def _read(self, source: Any) -> Mail:
        if source is self._router.socket:
            mail: Mail = [(ROUTER, message) for message in self._router.receive()]
            for _, message in mail:
                if isinstance(message, Configure):
                    self._connect(message)
            return mail
        if self._targets and source is self._targets.socket:
            return list(self._targets.receive_from())
        if isinstance(source, int):
            os.eventfd_read(self.doorbell)
        return [
            (name, each) for name, peer in self._drafters.items() if peer.socket is source for each in peer.receive()
        ]

    def _connect(self, configure: Configure) -> None:
        if configure.relay and not self._relay:
            self._relay = Connection(configure.relay, self._address.name, None)
        endpoints = {
            worker: (spec.drafter or spec).endpoint
            for worker, spec in configure.workers.items()
            if self._stage is TARGET and worker != self._address.worker_id
        }
        for worker, connection in list(self._drafters.items()):
            if endpoints.get(worker) != connection.endpoint:
                self._drop_drafter(worker)
        for worker, endpoint in endpoints.items():
            if endpoint and worker not in self._drafters:
                self._reach_drafter(worker, endpoint)

    def _reach_drafter(self, worker: str, endpoint: Endpoint) -> None:
        self._drafters[worker] = Connection(endpoint, f"{self._address.name}/{next(self._attempts)}", Proposals)
        self._poller.register(self._drafters[worker].socket, zmq.POLLIN)

    def _drop_drafter(self, worker: str) -> None:
        self._poller.unregister(self._drafters[worker].socket)
        self._drafters.pop(worker).close()

    def _check(self, now: float) -> None:
        """Heartbeats alone would not show that another of its connections has broken."""
        self._checked_at = now
        for socket in filter(None, (self._router, self._relay, self._targets, *self._drafters.values())):
            self._usage.counters.dropped_messages += socket.dropped_frames
            socket.dropped_frames = 0
            if isinstance(socket, Connection) and socket in (self._router, self._relay) and socket.is_broken:
                raise ConnectionError(f"the connection to {socket.endpoint.address} has broken")
        # A lost ask or draft costs only speed.
        for worker, connection in list(self._drafters.items()):
            if connection.is_broken:
                self._drop_drafter(worker)
                self._reach_drafter(worker, connection.endpoint)

    def _heartbeat(self, now: float, probe: int) -> Heartbeat:
        stalled_s = max(now - min([self._turned_at + HEARTBEAT_S, *(since() for since in self.copying_since)]), 0.0)
        heartbeat = self._usage.heartbeat(now, stalled_s, probe)
        if self._draft_usage:
            drafter = self._draft_usage.heartbeat(now)
            heartbeat.counters += drafter.counters
            heartbeat.passes += drafter.passes
            heartbeat.copies += drafter.copies
            heartbeat.num_draft_slots = drafter.num_used_slots
        return Heartbeat(stalled_s, rises=heartbeat.rises) if self._ranks.index else heartbeat
