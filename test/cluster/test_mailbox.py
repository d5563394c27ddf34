"""A worker's sockets over a network: to the router, to the relay, and between a target and a drafter."""

import contextlib
import time
from functools import partial

import pytest
import zmq
from msgspec.structs import replace

from sglang_nebula.cluster.hub import Hub
from sglang_nebula.cluster.sockets import Connection, Listener
from sglang_nebula.policy.worker.usage import Usage
from sglang_nebula.protocol.leases import Progress
from sglang_nebula.protocol.rounds import Asks, Proposals
from sglang_nebula.protocol.routes import RELAY, ROUTER, ToRelay, ToRouter
from sglang_nebula.protocol.stage import DRAFT, TARGET
from sglang_nebula.protocol.workers import Configure
from sglang_nebula.worker import mailbox as mailbox_module
from sglang_nebula.worker.mailbox import Mailbox
from sglang_nebula.worker.ranks import OneRank
from support.peers import Tap, is_let_in
from support.server import wait_for
from support.specs import ready


class Server:
    """A target and a drafter, each of whose links to the other processes can be cut."""

    def __init__(self, stack):
        self.hub = stack.enter_context(contextlib.closing(Hub(ToRouter, host="127.0.0.1")))
        self.relay = stack.enter_context(contextlib.closing(Listener(ToRelay)))
        self.endpoints, self.taps, self._stack = {RELAY: self.relay.listen_on("127.0.0.1")}, {}, stack
        self.drafter, spec = self._start(DRAFT)
        self.endpoints[DRAFT] = spec.endpoint
        self.usage = Usage(TARGET, TARGET)
        self.target, _ = self._start(TARGET, self.usage)
        tapped = {name: replace(each, address=self._tap(name, each.address)) for name, each in self.endpoints.items()}
        self.hub.send(TARGET, Configure({DRAFT: replace(spec, endpoint=tapped[DRAFT])}, tapped[RELAY], False, None))
        mail(self.target)

    def has_round_trip(self):
        self.target.send(DRAFT, Asks())
        for sender, _ in self.drafter.receive(time.monotonic() + 0.2)[1]:
            self.drafter.send(sender, Proposals())
        return (DRAFT, Proposals()) in self.target.receive(time.monotonic() + 0.2)[1]

    def _start(self, stage, usage=None):
        address, (public_key, secret_key) = self.hub.invite(stage, over_network=True), zmq.curve_keypair()
        self.hub.admit(stage, public_key)
        address = replace(address, endpoint=self._tap(ROUTER, address.endpoint), secret_key=secret_key)
        mailbox = Mailbox(address, ready(stage), usage or Usage(stage, stage), OneRank())
        [(_, _, spec)] = wait_for(lambda: list(self.hub.receive()), 10)
        return mailbox, spec

    def _tap(self, name, address):
        self.taps[name] = self._stack.enter_context(Tap(address))
        return self.taps[name].address


def mail(mailbox):
    return wait_for(lambda: mailbox.receive(time.monotonic() + 0.1)[1], 10)


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setattr(mailbox_module, "start_heartbeats", lambda *_: None)  # their thread would never end
    with contextlib.ExitStack() as stack:
        server = Server(stack)
        stack.callback(server.drafter._targets.close)
        yield server


def test_asks_proposals_and_progress_reach_their_processes(server):
    wait_for(server.has_round_trip, 10)
    server.target.send(RELAY, Progress([], []))
    assert server.relay.wait(10)
    assert list(server.relay.receive_from()) == [("target/1", Progress([], []))]


@pytest.mark.parametrize("name", [DRAFT, RELAY])
@pytest.mark.parametrize(
    "keys",
    [{}, {"client_secret": None}, {"client_secret": zmq.curve_keypair()[1]}, {"server_key": zmq.curve_keypair()[0]}],
    ids=["the key", "no key", "another key", "another server's key"],
)
def test_a_drafter_and_the_relay_let_in_only_a_peer_with_the_key(server, name, keys):
    wait_for(server.has_round_trip, 10)  # so that the target's own handshakes are over
    server.target.send(RELAY, Progress([], []))
    wait_for(lambda: list(server.relay.receive_from()), 10)
    listener = server.relay if name == RELAY else server.drafter._targets
    list(listener.receive_from())
    connect = partial(Connection, replace(server.endpoints[name], **keys), "peer", None)
    assert is_let_in(listener, connect, Progress([], [])) == (not keys)


@pytest.mark.parametrize("name", [ROUTER, RELAY])
def test_a_broken_connection_to_the_centre_ends_a_worker(server, name):
    wait_for(lambda: server.taps[name].seen, 10)
    server.taps[name].cut()
    with pytest.raises(ConnectionError, match=server.taps[name].address):
        mail(server.target)


def test_a_broken_connection_to_a_drafter_is_made_again(server):
    wait_for(server.has_round_trip, 10)
    server.taps[DRAFT].cut()
    wait_for(lambda: server.target.receive(0.0) and server.taps[DRAFT].num_connections == 2, 10)
    wait_for(server.has_round_trip, 10)


def test_a_worker_reports_the_frames_that_it_has_dropped(server):
    server.hub.send(TARGET, Progress([], []))
    wait_for(lambda: server.target.receive(time.monotonic() + 0.1) and server.usage.counters.dropped_messages, 10)
    assert server.usage.heartbeat(0.0).counters.dropped_messages == 1
