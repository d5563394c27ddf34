"""The relay: a process that passes the workers' outputs on to SGLang's detokenizer, and notes what it has passed.

So a failover knows exactly what each client has, and a stream does not depend on the router.
"""

import logging
import os
from collections.abc import Mapping
from typing import NamedTuple

import msgspec
import setproctitle

from sglang_nebula.cluster.processes import Process
from sglang_nebula.cluster.sockets import Connection, Listener
from sglang_nebula.cluster.template import Template
from sglang_nebula.compat.front_end import Detokenizer
from sglang_nebula.compat.outputs import Outputs
from sglang_nebula.policy.labels import Labels
from sglang_nebula.policy.streams import Streams
from sglang_nebula.protocol.leases import Progress
from sglang_nebula.protocol.routes import ROUTER, ToRelay, ToRouter
from sglang_nebula.protocol.stage import Stage
from sglang_nebula.protocol.streams import Fence, Finished, Forget, Label, Output
from sglang_nebula.protocol.workers import Endpoint

logger = logging.getLogger(__name__)

_SLEEP_S = 60.0


class RelayPlan(NamedTuple):
    path: str  # of its socket
    host: str | None  # at which it listens too, for workers on other machines
    detokenizers: Mapping[Stage, str]  # the endpoint for each model's outputs


class RelayHandle(NamedTuple):
    process: Process
    connection: Connection[ToRouter]
    endpoint: Endpoint  # for workers


def start_relay(plan: RelayPlan) -> RelayHandle:
    """As a copy of this process, which must have no thread or socket yet."""
    template, (reader, writer) = Template([]), os.pipe()
    process = template.spawn(f"{__name__}:_run", plan, [writer])
    template.close()
    os.close(writer)
    with open(reader, "rb") as pipe:
        endpoints = pipe.read()
    if not (process and endpoints):
        raise RuntimeError("the relay did not start; its own log is above")
    local, for_workers = msgspec.msgpack.decode(endpoints, type=tuple[Endpoint, Endpoint])
    return RelayHandle(process, Connection(local, ROUTER, ToRouter), for_workers)


def _run(plan: RelayPlan, pipe: int) -> None:
    setproctitle.setproctitle("sglang::nebula_relay")
    listener: Listener[ToRelay] = Listener(ToRelay)
    local = listener.listen_at(plan.path)
    with open(pipe, "wb") as file:
        file.write(msgspec.msgpack.encode((local, listener.listen_on(plan.host) if plan.host else local)))
    relay = Relay(listener, {stage: Detokenizer(endpoint) for stage, endpoint in plan.detokenizers.items()})
    while True:
        listener.wait(_SLEEP_S)
        for peer, message in listener.receive_from():
            relay.receive(peer, message)


class Relay:
    def __init__(self, listener: Listener[ToRelay], detokenizers: Mapping[Stage, Detokenizer]) -> None:
        self._listener, self._detokenizers = listener, detokenizers
        self._streams, self._labels = Streams(), Labels()

    def receive(self, peer: str, message: ToRelay) -> None:
        worker, _, generation = peer.partition("/")
        match message:
            case Fence() if peer == ROUTER:
                self._listener.send_to(ROUTER, self._streams.fence(message))
            case Forget() if peer == ROUTER:
                self._streams.forget(message)
                self._labels.forget(message.requests)
            case _ if not (generation.isdecimal() and self._streams.hears(worker, int(generation))):
                pass
            case Progress():
                self._listener.send_to(ROUTER, message)
            case Label():
                self._labels.add(message)
            case Output():
                try:
                    self._pass_on(message)
                except (ValueError, LookupError, TypeError):
                    logger.exception("Dropped a malformed output of worker %s", worker)

    def _pass_on(self, output: Output) -> None:
        """All rows are read before any is noted, since a malformed batch reaches no client."""
        outputs, finished, endings, running = Outputs(output.body), [], [], []
        for index, request in enumerate(output.requests):
            if outputs.is_last(index):
                finished.append(request)
                endings.append(outputs.tokens(index))
                if request in self._labels:
                    outputs.label(index, self._labels, request)
            else:
                running.append((request, outputs.tokens(index), outputs.resume(index)))
        for row in running:
            self._streams.record(*row)
        wholes = [self._streams.finish(request) + ending for request, ending in zip(finished, endings, strict=True)]
        self._labels.forget(finished)
        if finished:  # first, so that a client that has its reply finds the router up to date
            self._listener.send_to(ROUTER, Finished(finished, wholes))
        self._detokenizers[output.stage].send(outputs.message)
