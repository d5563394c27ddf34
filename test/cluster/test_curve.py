"""The hub's TCP port, for workers on other machines."""

import time

import msgspec
import pytest
import zmq

from sglang_nebula.cluster.hub import Hub
from sglang_nebula.protocol.leases import Abort, Revoke
from sglang_nebula.protocol.routes import ToRouter, ToWorker
from sglang_nebula.protocol.streams import Finished
from support.peers import Tap, is_let_in
from support.server import wait_for


@pytest.fixture
def hub():
    hub = Hub(ToRouter, host="127.0.0.1")
    yield hub
    hub.close()


def admitted(hub):
    address, (public_key, secret_key) = hub.invite("w", over_network=True), zmq.curve_keypair()
    hub.admit("w", public_key)
    return msgspec.structs.replace(address, secret_key=secret_key)


def is_heard(hub, address):
    is_let_in(hub, lambda: address.connect(ToWorker), Finished([1]))
    return [(sender.worker_id, message) for sender, _, message in hub.receive()] == [("w", Finished([1]))]


def test_an_admitted_worker_is_heard_and_so_is_one_on_the_socket_file(hub):
    assert is_heard(hub, admitted(hub))
    address = hub.invite("here")
    local = address.connect(ToWorker)
    local.send(Finished([2]))
    assert hub.wait(10)
    assert list(hub.receive()) == [(address, 0, Finished([2]))]


@pytest.mark.parametrize(
    "keys",
    [{"secret_key": None}, {"secret_key": zmq.curve_keypair()[1]}, {"hub_key": zmq.curve_keypair()[0]}],
    ids=["no key", "another key", "another hub's key"],
)
def test_a_peer_without_the_key_is_refused(hub, keys):
    assert not is_heard(hub, msgspec.structs.replace(admitted(hub), **keys))


def test_a_key_ends_with_its_generation(hub):
    old_key = admitted(hub).secret_key
    assert not is_heard(hub, msgspec.structs.replace(hub.invite("w", over_network=True), secret_key=old_key))


def test_frames_are_encrypted_and_a_broken_connection_stays_broken(hub):
    address = admitted(hub)
    with Tap(address.endpoint) as tap:
        link = msgspec.structs.replace(address, endpoint=tap.address).connect(ToWorker)
        link.send(Finished([1]))
        assert hub.wait(10)
        message = Revoke({1: Abort("private" * 100)})
        hub.send("w", message)
        assert link.wait(10)
        assert (list(link.receive()), link.is_broken) == ([message], False)
        assert len(tap.seen) > 700
        assert b"private" not in tap.seen
        tap.cut()
        wait_for(lambda: link.is_broken, 10)
        time.sleep(0.5)
        link.send(Finished([2]))
        assert (tap.num_connections, link.is_broken, link.dropped_frames) == (1, True, 1)
    link.close()
