"""ZeroMQ sockets whose frames are typed msgpack, never pickles."""

import math
from collections.abc import Iterator, Sequence
from typing import Any, Generic, TypeVar

import msgspec
import zmq

from sglang_nebula.cluster.curve import Authenticator, prove_identity
from sglang_nebula.protocol.tokens import decode_tokens, encode_tokens
from sglang_nebula.protocol.workers import Endpoint

MAX_FRAME_BYTES = 1 << 29
# As plain integers, since combining pyzmq's own flags costs more than a send.
_NOBLOCK, _MORE, _EVENTS = int(zmq.NOBLOCK), int(zmq.SNDMORE), int(zmq.EVENTS)
_POLLIN, _POLLOUT = int(zmq.POLLIN), int(zmq.POLLOUT)

M = TypeVar("M")


class Socket(Generic[M]):
    def __init__(self, socket: zmq.Socket[bytes], incoming: Any, max_frame_bytes: int = MAX_FRAME_BYTES) -> None:
        """`incoming` is the type of the messages that it takes."""
        # Leases bound the queues. ZeroMQ's own bound would drop messages.
        socket.sndhwm = socket.rcvhwm = 0
        socket.linger = 0
        # Past this, ZeroMQ hangs up without reading the frame, and so without our counting it.
        socket.maxmsgsize = 2 * max_frame_bytes
        self.socket = socket
        self.dropped_frames = 0
        self._max_frame_bytes = max_frame_bytes
        self._encoder = msgspec.msgpack.Encoder(enc_hook=encode_tokens)
        self._decoder: msgspec.msgpack.Decoder[M] = msgspec.msgpack.Decoder(incoming, dec_hook=decode_tokens)

    def encode(self, message: object) -> bytes:
        frame = self._encoder.encode(message)
        if len(frame) > self._max_frame_bytes:
            raise ValueError(f"a message of {len(frame)} bytes would be dropped by its receiver")
        return frame

    def decode(self, frames: Sequence[bytes]) -> M | None:
        """None unless they are one well-formed frame, and then they are counted."""
        try:
            if len(frames) == 1 and len(frames[0]) <= self._max_frame_bytes:
                return self._decoder.decode(frames[0])
        except (msgspec.DecodeError, ValueError, RecursionError, MemoryError):
            pass
        self.dropped_frames += 1
        return None

    def wait(self, seconds: float) -> bool:
        """Until a message arrives. Returns whether one has."""
        return bool(self.socket.poll(math.ceil(seconds * 1e3)))

    def close(self) -> None:
        self.socket.close()

    def _arrived(self) -> Iterator[list[bytes]]:
        socket = self.socket
        while socket.getsockopt(_EVENTS) & _POLLIN:  # type: ignore[operator]
            frames = [socket.recv(_NOBLOCK, copy=False)]
            while frames[-1].more:
                frames.append(socket.recv(_NOBLOCK, copy=False))
            yield [frame.bytes for frame in frames]


class Listener(Socket[M]):
    """Many peers connect to it, each under a name."""

    def __init__(self, incoming: Any, max_frame_bytes: int = MAX_FRAME_BYTES) -> None:
        # A context of its own, since each has one authenticator at most.
        super().__init__(zmq.Context().socket(zmq.ROUTER), incoming, max_frame_bytes)
        self.authenticator: Authenticator | None = None

    def listen_at(self, path: str) -> Endpoint:
        """In a directory that only this user can enter. Call this before `listen_on`, or it would need keys too."""
        self.socket.bind(f"ipc://{path}")
        return Endpoint(f"ipc://{path}")

    def listen_on(self, host: str, *, shares_key: bool = True) -> Endpoint:
        """On a TCP port. Unless all clients share a key, each must have its own admitted by the `authenticator`."""
        self.authenticator, secret = Authenticator(self.socket), None
        if shares_key:
            self.authenticator.admitted[""], secret = zmq.curve_keypair()
        self.socket.bind(f"tcp://{host}:*")
        return Endpoint(self.socket.getsockopt_string(zmq.LAST_ENDPOINT), self.authenticator.public_key, secret)

    def send_to(self, peer: str, message: object) -> None:
        """It is dropped if that peer is not connected."""
        frame = self.encode(message)
        self.socket.send(peer.encode(), _MORE)
        self.socket.send(frame)

    def receive_from(self) -> Iterator[tuple[str, M]]:
        """The messages that have arrived, without waiting."""
        for peer, *frames in self._arrived():
            if (message := self.decode(frames)) is not None:
                yield peer.decode(errors="replace"), message

    def close(self) -> None:
        if self.authenticator:
            self.authenticator.close()
        self.socket.close()
        self.socket.context.term()


class Connection(Socket[M]):
    def __init__(self, endpoint: Endpoint, name: str, incoming: Any) -> None:
        """ZeroMQ ignores a peer with the name of one whose death it has yet to notice, so use each name once."""
        super().__init__(zmq.Context.instance().socket(zmq.DEALER), incoming)
        self.endpoint = endpoint
        self.socket.routing_id = name.encode()
        if endpoint.server_key and endpoint.client_secret:
            prove_identity(self.socket, endpoint.server_key, endpoint.client_secret)
            # A new connection would hide the loss of messages.
            self.socket.reconnect_ivl = -1
        self.socket.connect(endpoint.address)

    @property
    def is_broken(self) -> bool:
        return not self.socket.getsockopt(_EVENTS) & _POLLOUT  # type: ignore[operator]

    def send(self, message: object) -> None:
        """It never waits. On a broken connection the message is lost."""
        try:
            self.socket.send(self.encode(message), _NOBLOCK)
        except zmq.Again:
            self.dropped_frames += 1

    def receive(self) -> Iterator[M]:
        """The messages that have arrived, without waiting."""
        for frames in self._arrived():
            if (message := self.decode(frames)) is not None:
                yield message
