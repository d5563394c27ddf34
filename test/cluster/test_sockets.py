import os
import pickle
import stat

import msgspec
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from sglang_nebula.cluster.sockets import Hub, Link
from sglang_nebula.core.messages import (
    Command,
    Done,
    Heartbeat,
    Input,
    Member,
    Outcome,
    Prepare,
    Release,
    Report,
    Span,
    Started,
    Work,
)
from sglang_nebula.protocol.sampling import Logprobs, Sampling
from sglang_nebula.protocol.stage import Stage
from support.frontend import ready


@pytest.fixture
def hub():
    hub = Hub(max_frame_bytes=1000)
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
    link.send(Done(1, [Outcome(1, [0] * 1000)], 0.0))  # well-formed, but too large
    link.send(Started(1))
    assert first_report(hub) == ("w", Started(1))
    assert hub.dropped_frames == 6
    assert not list(tmp_path.iterdir())


def test_an_earlier_generation_is_neither_heard_nor_commanded(hub):
    old = Link(hub.invite("w"))
    old.send(Started(1))
    assert first_report(hub) == ("w", Started(1))
    new = Link(hub.invite("w"))
    old.send(Started(2))
    assert hub.socket.poll(5000)
    assert (list(hub.receive()), hub.dropped_frames) == ([], 1)
    new.send(Started(3))
    assert first_report(hub) == ("w", Started(3))
    hub.send("w", Release([1]))
    assert new.socket.poll(5000)
    assert (list(new.receive()), list(old.receive())) == ([Release([1])], [])


def test_a_worker_drops_bad_frames_too_and_reports_their_number(hub):
    link = Link(hub.invite("w"))
    link.send(Started(1))
    first_report(hub)
    hub.socket.send_multipart([link.socket.routing_id, b"\xc1"])
    assert link.socket.poll(5000)
    assert list(link.receive()) == []
    for expected in (1, 0):
        link.send_heartbeat()
        assert first_report(hub) == ("w", Heartbeat(expected))


@pytest.fixture(scope="module")
def ends():
    hub = Hub()
    link = Link(hub.invite("w"))
    yield hub, link
    link.close()
    hub.close()


VALID = [
    msgspec.msgpack.encode([1, message])
    for message in (
        ready(Stage.TARGET),
        Done(3, [Outcome(1, [5, 6], 1, prompt_logprobs={2: Logprobs(-1.0, [-1.0], [5], [])})], 0.1),
        Prepare(3, [Member(1, 9, Sampling(temperature=1.0, logit_bias=((4, 2.0),)))]),
        Input(3, [Work(1, [5], 0, 1, 0, [6], Span(1, 0, [7, 8]), [b"mask"])]),
    )
]


@st.composite
def damaged(draw):
    """Arbitrary bytes seldom get past the envelope, so these start from real frames."""
    frame = draw(st.sampled_from(VALID))
    start = draw(st.integers(0, len(frame)))
    return frame[:start] + draw(st.binary(max_size=6)) + frame[start + draw(st.integers(0, 6)) :]


@settings(max_examples=2000, deadline=None)
@given(st.binary() | damaged())
@example(b"\x93\x01\x92\xa9Heartbeat\x00" + b"\x91" * 100_000)  # nested past the stack
@example(b"\x92\x01\x94\xa4Done\x01\xdd\xff\xff\xff\xff")  # four billion outcomes, it says
@example(b"\x92\x01\x92\xa2\xff\xfe\x00")  # a tag that is not UTF-8
def test_any_bytes_decode_to_a_typed_message_or_to_nothing(ends, frame):
    for end, field, kind in zip(ends, ("report", "command"), (Report, Command), strict=True):
        message = end.decode([frame])
        assert message is None or isinstance(getattr(message, field), kind)


def test_the_frames_that_are_damaged_above_do_decode_when_whole(ends):
    decoded = [[end.decode([frame]) is not None for frame in VALID] for end in ends]
    assert decoded == [[True, True, False, False], [False, False, True, True]]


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
