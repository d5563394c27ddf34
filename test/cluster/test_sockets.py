import os
import pickle
import stat

import pytest

from sglang_nebula.cluster.sockets import Hub, Link
from sglang_nebula.core.messages import Release, Started


@pytest.fixture
def hub():
    hub = Hub()
    yield hub
    hub.close()


def first_report(hub):
    while hub.socket.poll(5000):
        for report in hub.receive():
            return report
    raise TimeoutError


def test_bad_frames_are_dropped_and_counted_and_never_unpickled(hub, tmp_path):
    class Unwanted:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "unpickled"),)

    link = Link(hub.invite("w"))
    for frames in ([b"\xc1"], [b""], [b"\x92\x01\x01"], [pickle.dumps(Unwanted())], [b"two", b"parts"]):
        link.socket.send_multipart(frames)
    link.send(Started(1))
    assert first_report(hub) == ("w", Started(1))
    assert hub.dropped_frames == 5
    assert not list(tmp_path.iterdir())


def test_an_earlier_generation_is_neither_heard_nor_commanded(hub):
    old = Link(hub.invite("w"))
    old.send(Started(1))
    assert first_report(hub) == ("w", Started(1))
    hub.invite("w")
    old.send(Started(2))
    hub.send("w", Release([1]))
    assert hub.socket.poll(5000)
    assert old.socket.poll(5000)
    assert (list(hub.receive()), list(old.receive()), hub.dropped_frames) == ([], [], 1)


def test_the_socket_is_private_and_its_file_is_not_needed_once_connected(hub):
    address = hub.invite("w")
    directory = os.path.dirname(address.endpoint.removeprefix("ipc://"))
    assert stat.S_IMODE(os.stat(directory).st_mode) == 0o700
    link = Link(address)
    link.send(Started(1))
    first_report(hub)
    hub.stop_listening()
    hub.send("w", Release([1]))
    assert link.socket.poll(5000)
    assert list(link.receive()) == [Release([1])]
    assert not os.path.exists(directory)
