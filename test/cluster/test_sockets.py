import os
import pickle
import stat
from typing import get_args

import msgspec
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from sglang_nebula.cluster.hub import Channel, Hub
from sglang_nebula.protocol.leases import DraftLease, End, Grant, HostKv, Lease, Progress, Resume, Revoke, Update
from sglang_nebula.protocol.rounds import Asks
from sglang_nebula.protocol.routes import ToRouter, ToWorker
from sglang_nebula.protocol.sampling import Sampling
from sglang_nebula.protocol.stage import Stage
from sglang_nebula.protocol.streams import Finished
from sglang_nebula.protocol.tokens import pack
from support.specs import ready


@pytest.fixture
def hub():
    hub = Hub(ToRouter, max_frame_bytes=1000)
    yield hub
    hub.close()


def first_report(hub):
    while hub.socket.poll(5000):
        for address, _, report in hub.receive():
            return address.worker_id, report
    raise TimeoutError


def test_bad_frames_are_dropped_and_counted_and_never_unpickled(hub, tmp_path):
    class Unwanted:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "unpickled"),)

    link = hub.invite("w").connect(ToWorker)
    for frames in ([b"\xc1"], [b""], [b"\x92\x01\x01"], [pickle.dumps(Unwanted())], [b"two", b"parts"]):
        link.socket.send_multipart(frames)
    link.send(Finished([0] * 1000))  # well-formed, but too large
    link.send(Finished([1]))
    assert first_report(hub) == ("w", Finished([1]))
    assert hub.dropped_frames == 6
    assert not list(tmp_path.iterdir())


def test_an_earlier_generation_is_neither_heard_nor_commanded(hub):
    old = hub.invite("w").connect(ToWorker)
    old.send(Finished([1]))
    assert first_report(hub) == ("w", Finished([1]))
    new = hub.invite("w").connect(ToWorker)
    old.send(Finished([2]))
    assert hub.socket.poll(5000)
    assert (list(hub.receive()), hub.dropped_frames) == ([], 1)
    new.send(Finished([3]))
    assert first_report(hub) == ("w", Finished([3]))
    hub.send("w", Revoke({1: None}))
    assert new.socket.poll(5000)
    assert (list(new.receive()), list(old.receive())) == ([Revoke({1: None})], [])


def test_a_worker_drops_bad_frames_too_and_counts_them(hub):
    link = hub.invite("w").connect(ToWorker)
    link.send(Finished([1]))
    first_report(hub)
    hub.socket.send_multipart([link.socket.routing_id, b"\xc1"])
    assert link.socket.poll(5000)
    assert list(link.receive()) == []
    assert link.dropped_frames == 1


def test_a_message_that_its_receiver_would_drop_for_its_size_is_refused_by_its_sender(hub):
    hub.invite("w")
    with pytest.raises(ValueError, match="would be dropped"):
        hub.send("w", Revoke(dict.fromkeys(range(1000))))


def test_each_rank_and_channel_is_told_apart(hub):
    address = hub.invite("w", ranks=2)
    links = {
        (rank, channel): address.connect(ToWorker, rank, channel) for rank in (0, 1) for channel in get_args(Channel)
    }
    for (rank, _), link in links.items():
        link.send(Finished([rank]))
        assert hub.wait(5)
        assert list(hub.receive()) == [(address, rank, Finished([rank]))]
    hub.send("w", Revoke({}), rank=1, channel="heartbeat")
    assert links[1, "heartbeat"].wait(5)
    assert [key for key, link in links.items() if list(link.receive())] == [(1, "heartbeat")]


@pytest.fixture(scope="module")
def ends():
    hub = Hub(ToRouter)
    link = hub.invite("w").connect(ToWorker)
    yield hub, link
    link.close()
    hub.close()


SAMPLING, KV = Sampling(temperature=1.0, logit_bias=((4, 2.0),)), HostKv([3], 1)
VALID = [
    ready(Stage.TARGET),
    Progress([], [Update(1, 4, pack([5, 6]), 5, End.REVOKED, Resume(2, logprobs=b"table"))]),
    Grant(
        [Lease(1, 2, pack([7, 8]), 9, SAMPLING, KV, None, b"body", "")], [DraftLease(2, 2, pack([7]), SAMPLING, KV, 1)]
    ),
    Asks([1], [2], [3], [4], [2], [1], [4], pack([5, 6])),
]
FRAMES = [msgspec.msgpack.encode(message, enc_hook=lambda tokens: tokens.tobytes()) for message in VALID]


@st.composite
def damaged(draw):
    """Arbitrary bytes seldom get past the envelope, so these start from real frames."""
    frame = draw(st.sampled_from(FRAMES))
    start = draw(st.integers(0, len(frame)))
    return frame[:start] + draw(st.binary(max_size=6)) + frame[start + draw(st.integers(0, 6)) :]


@settings(max_examples=2000)
@given(st.binary() | damaged())
@example(b"\x93\xa8Finished\x90" + b"\x91" * 100_000)  # nested past the stack
@example(b"\x92\xa8Finished\xdd\xff\xff\xff\xff")  # four billion requests, it says
@example(b"\x92\xa2\xff\xfe\x00")  # a tag that is not UTF-8
@example(b"\x99\xa4Asks" + b"\x90" * 7 + b"\xc4\x03abc")  # a part of a token
@example(b"\x99\xa4Asks" + b"\x90" * 7 + b"\x91\x01")  # tokens that are not packed
def test_any_bytes_decode_to_a_typed_message_or_to_nothing(ends, frame):
    for end, kind in zip(ends, (ToRouter, ToWorker), strict=True):
        message = end.decode([frame])
        assert message is None or isinstance(message, kind)


def test_the_frames_that_are_damaged_above_do_decode_when_whole(ends):
    decoded = [[end.decode([frame]) for frame in FRAMES] for end in ends]
    assert decoded == [[*VALID[:2], None, None], [None, None, *VALID[2:]]]


def test_the_socket_is_private_and_its_file_is_not_needed_once_connected(hub):
    address = hub.invite("w")
    directory = os.path.dirname(address.endpoint.removeprefix("ipc://"))
    assert stat.S_IMODE(os.stat(directory).st_mode) == 0o700
    link = address.connect(ToWorker)
    link.send(Finished([1]))
    first_report(hub)
    hub.stop_listening()
    hub.send("w", Revoke({1: None}))
    assert link.socket.poll(5000)
    assert list(link.receive()) == [Revoke({1: None})]
    assert not os.path.exists(directory)
