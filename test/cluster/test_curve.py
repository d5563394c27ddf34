"""The hub's TCP port, for workers on other machines."""

import contextlib
import socket
import threading

import msgspec
import pytest
import zmq
from zmq.utils.monitor import recv_monitor_message

from sglang_nebula.cluster.sockets import Hub, Link
from sglang_nebula.core.messages import Input, Span, Started, Work


@pytest.fixture
def hub():
    hub = Hub(host="127.0.0.1")
    yield hub
    hub.close()


def admitted(hub):
    address, (public_key, secret_key) = hub.invite("w", over_network=True), zmq.curve_keypair()
    hub.admit("w", public_key)
    return msgspec.structs.replace(address, secret_key=secret_key)


def is_heard(hub, address):
    """Waits for the handshake's end, whichever it is."""
    events = hub.socket.get_monitor_socket(zmq.EVENT_HANDSHAKE_SUCCEEDED | zmq.EVENT_DISCONNECTED)
    link = Link(address)
    link.socket.sndtimeo = 0
    with contextlib.suppress(zmq.Again):  # it may have been turned away already
        link.send(Started(1))
    assert events.poll(10_000)
    has_joined = recv_monitor_message(events)["event"] == zmq.EVENT_HANDSHAKE_SUCCEEDED
    hub.socket.disable_monitor()
    events.close()
    assert hub.wait(10 if has_joined else 0.2) == has_joined
    link.close()
    return list(hub.receive()) == [("w", Started(1))]


def test_an_admitted_worker_is_heard_and_so_is_one_on_the_socket_file(hub):
    assert is_heard(hub, admitted(hub))
    local = Link(hub.invite("here"))
    local.send(Started(2))
    assert hub.wait(10)
    assert list(hub.receive()) == [("here", Started(2))]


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
    address, seen = admitted(hub), bytearray()

    def pass_on(source, sink):
        while data := source.recv(1 << 16):
            seen.extend(data)
            sink.sendall(data)

    with socket.create_server(("127.0.0.1", 0)) as tap:
        link = Link(msgspec.structs.replace(address, endpoint=f"tcp://127.0.0.1:{tap.getsockname()[1]}"))
        with tap.accept()[0] as near, socket.create_connection(("127.0.0.1", address.endpoint.split(":")[-1])) as far:
            threads = [threading.Thread(target=pass_on, args=ends) for ends in ((near, far), (far, near))]
            for thread in threads:
                thread.start()
            link.send(Started(1))
            assert hub.wait(10)
            command = Input(1, [Work(1, [], 0, 1, 0, [], Span(1, 0, []), [b"private" * 100])])
            hub.send("w", command)
            assert link.socket.poll(10_000)
            assert list(link.receive()) == [command]
            assert len(seen) > 700
            assert b"private" not in seen
            for end in (near, far):
                end.shutdown(socket.SHUT_RDWR)
            for thread in threads:
                thread.join()
        tap.settimeout(0.5)
        with pytest.raises(TimeoutError):
            tap.accept()
    link.close()
