"""ZeroMQ links between the coordinator and its workers. Frames are typed msgpack, never pickles."""

import math
import shutil
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from typing import Generic, TypeVar

import msgspec
import zmq

from sglang_nebula.cluster.curve import Doorman, prove_identity
from sglang_nebula.cluster.ranks import Quorum
from sglang_nebula.core.messages import Command, Done, Heartbeat, Report

MAX_FRAME_BYTES = 1 << 29
_Message = TypeVar("_Message")


class _ToWorker(msgspec.Struct, array_like=True):
    generation: int
    command: Command


class _ToCoordinator(msgspec.Struct, array_like=True):
    generation: int
    report: Report


class Address(msgspec.Struct, frozen=True):
    """What a worker needs to reach the coordinator. A generation is one life of its processes."""

    endpoint: str
    worker_id: str
    generation: int
    ranks: int = 1
    # Over a network. The worker makes its own key, and the coordinator only ever sees the public half.
    hub_key: bytes | None = None
    secret_key: bytes | None = None

    def routing_id(self, rank: int) -> bytes:
        """New for each generation: ZeroMQ ignores a peer with the id of one whose death it has yet to notice."""
        return f"{self.worker_id}/{self.generation}/{rank}".encode()


class _End(Generic[_Message]):
    def __init__(self, socket: zmq.Socket[bytes], message_type: type[_Message], max_frame_bytes: int) -> None:
        # The protocol bounds the queues, by the batches that a worker may have. ZeroMQ's own bound would drop.
        socket.sndhwm = socket.rcvhwm = 0
        socket.linger = 0
        # Past this, ZeroMQ hangs up without reading the frame, and so without our counting it.
        socket.maxmsgsize = 2 * max_frame_bytes
        self.socket = socket
        self.dropped_frames = 0
        self._max_frame_bytes = max_frame_bytes
        self._encoder = msgspec.msgpack.Encoder(enc_hook=list)  # any sequence
        self._decoder = msgspec.msgpack.Decoder(message_type)

    def decode(self, frames: Sequence[bytes]) -> _Message | None:
        """None unless they are one well-formed frame."""
        if len(frames) != 1 or len(frames[0]) > self._max_frame_bytes:
            return None
        try:
            return self._decoder.decode(frames[0])
        except (msgspec.DecodeError, ValueError, RecursionError, MemoryError):
            return None

    def _arrived(self) -> Iterator[list[bytes]]:
        while True:
            try:
                yield self.socket.recv_multipart(zmq.NOBLOCK)
            except zmq.Again:
                return


class Hub(_End[_ToCoordinator]):
    """The coordinator's end. It listens in a new directory, inside `parent`, that only this user can enter.

    With a `host`, it listens on a TCP port there too, for workers whose keys it has been told to admit.
    """

    def __init__(
        self, parent: str | None = None, host: str | None = None, max_frame_bytes: int = MAX_FRAME_BYTES
    ) -> None:
        # A context of its own, since each has one authenticator at most.
        super().__init__(zmq.Context().socket(zmq.ROUTER), _ToCoordinator, max_frame_bytes)
        self._directory = tempfile.mkdtemp(prefix="" if parent else "nebula-", dir=parent)
        self._endpoint = f"ipc://{self._directory}/hub"
        self.socket.bind(self._endpoint)
        self._doorman = Doorman(self.socket) if host else None
        if host:
            self.socket.bind(f"tcp://{host}:*")
        self._network_endpoint = self.socket.getsockopt_string(zmq.LAST_ENDPOINT)
        self._addresses: dict[str, Address] = {}
        self._senders: dict[bytes, tuple[Address, int, Quorum]] = {}

    def invite(self, worker_id: str, ranks: int = 1, *, over_network: bool = False) -> Address:
        """Start a worker's next generation. Frames of earlier ones are dropped from now on."""
        last = self._addresses[worker_id].generation if worker_id in self._addresses else 0
        self._senders = {key: sender for key, sender in self._senders.items() if sender[0].worker_id != worker_id}
        address, quorum = Address(self._endpoint, worker_id, last + 1, ranks), Quorum(ranks)
        if over_network:
            assert self._doorman
            self._doorman.admitted.pop(worker_id, None)
            address = Address(self._network_endpoint, worker_id, last + 1, ranks, self._doorman.public_key)
        self._addresses[worker_id] = address
        self._senders |= {address.routing_id(rank): (address, rank, quorum) for rank in range(ranks)}
        return address

    def admit(self, worker_id: str, public_key: bytes) -> None:
        """Let its latest generation connect over the network. Any thread may call this."""
        assert self._doorman
        self._doorman.admitted[worker_id] = public_key

    def stop_listening(self) -> None:
        """Remove the socket file. Workers stay connected, and not even SIGKILL can leave it behind."""
        shutil.rmtree(self._directory, ignore_errors=True)

    def send(self, worker_id: str, command: Command) -> None:
        address = self._addresses[worker_id]
        frame = self._encoder.encode(_ToWorker(address.generation, command))
        for rank in range(address.ranks):
            self.socket.send_multipart([address.routing_id(rank), frame])

    def send_all(self, commands: Iterable[tuple[str, Command]]) -> None:
        for worker_id, command in commands:
            self.send(worker_id, command)

    def wait(self, seconds: float) -> bool:
        """Until a report arrives. Returns whether one has."""
        return bool(self.socket.poll(math.ceil(seconds * 1e3)))

    def receive(self) -> Iterator[tuple[str, Report]]:
        """The reports that have arrived, without waiting."""
        for sender, *frames in self._arrived():
            known = self._senders.get(sender)
            if known and (message := self.decode(frames)) and message.generation == known[0].generation:
                address, rank, quorum = known
                if report := quorum.add(rank, message.report):
                    yield address.worker_id, report
            else:
                self.dropped_frames += 1

    def close(self) -> None:
        if self._doorman:
            self._doorman.close()
        self.socket.close()
        self.socket.context.term()
        self.stop_listening()


class Link(_End[_ToWorker]):
    """A worker's end, or that of one of its ranks."""

    def __init__(self, address: Address, rank: int = 0) -> None:
        super().__init__(zmq.Context.instance().socket(zmq.DEALER), _ToWorker, MAX_FRAME_BYTES)
        self.ranks = address.ranks
        self._rank = rank
        self._generation = address.generation
        self.socket.routing_id = address.routing_id(rank)
        if address.hub_key and address.secret_key:
            prove_identity(self.socket, address.hub_key, address.secret_key)
            # A new connection would hide the loss of commands, and a lost RESTORE means wrong answers.
            self.socket.reconnect_ivl = -1
        self.socket.connect(address.endpoint)

    def send(self, report: Report) -> None:
        if self._rank and isinstance(report, Done):
            report = Done(report.batch, [], report.seconds)  # the first rank has the same outcomes
        frame = self._encoder.encode(_ToCoordinator(self._generation, report))
        if len(frame) > self._max_frame_bytes:
            raise ValueError(f"a report of {len(frame)} bytes would be dropped, and its batch would never end")
        self.socket.send(frame)

    def send_heartbeat(self) -> None:
        self.send(Heartbeat(self.dropped_frames))
        self.dropped_frames = 0

    def receive(self) -> Iterator[Command]:
        """The commands that have arrived, without waiting."""
        for frames in self._arrived():
            if (message := self.decode(frames)) and message.generation == self._generation:
                yield message.command
            else:
                self.dropped_frames += 1

    def close(self) -> None:
        self.socket.close()
