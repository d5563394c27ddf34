"""ZeroMQ links between the coordinator and its workers. Frames are typed msgpack, never pickles."""

import math
import shutil
import tempfile
from collections.abc import Iterable, Iterator

import msgspec
import zmq

from sglang_nebula.core.messages import Command, Report


class _ToWorker(msgspec.Struct, array_like=True):
    generation: int
    command: Command


class _ToCoordinator(msgspec.Struct, array_like=True):
    generation: int
    report: Report


class Address(msgspec.Struct, frozen=True):
    """What a worker needs to reach the coordinator. A generation is one process's life under a worker id."""

    endpoint: str
    worker_id: str
    generation: int


def _open_socket(kind: int) -> zmq.Socket[bytes]:
    socket: zmq.Socket[bytes] = zmq.Context.instance().socket(kind)
    # The protocol bounds the queues, by the batches that a worker may have. ZeroMQ's own bound would drop.
    socket.sndhwm = socket.rcvhwm = 0
    socket.linger = 0
    return socket


def _pending_frames(socket: zmq.Socket[bytes]) -> Iterator[list[bytes]]:
    while True:
        try:
            yield socket.recv_multipart(zmq.NOBLOCK)
        except zmq.Again:
            return


class Hub:
    """The coordinator's end. It listens in a directory that only this user can enter."""

    def __init__(self) -> None:
        self._directory = tempfile.mkdtemp(prefix="nebula-")
        self._endpoint = f"ipc://{self._directory}/hub"
        self.socket = _open_socket(zmq.ROUTER)
        self.socket.bind(self._endpoint)
        self.dropped_frames = 0
        self._generations: dict[str, int] = {}
        self._encoder = msgspec.msgpack.Encoder(enc_hook=list)  # pages may be a range
        self._decoder = msgspec.msgpack.Decoder(_ToCoordinator)

    def invite(self, worker_id: str) -> Address:
        """Start a worker's next generation. Frames of earlier ones are dropped from now on."""
        self._generations[worker_id] = self._generations.get(worker_id, 0) + 1
        return Address(self._endpoint, worker_id, self._generations[worker_id])

    def stop_listening(self) -> None:
        """Remove the socket file. Workers stay connected, and not even SIGKILL can leave it behind."""
        shutil.rmtree(self._directory, ignore_errors=True)

    def send(self, worker_id: str, command: Command) -> None:
        frame = self._encoder.encode(_ToWorker(self._generations[worker_id], command))
        self.socket.send_multipart([worker_id.encode(), frame])

    def send_all(self, commands: Iterable[tuple[str, Command]]) -> None:
        for worker_id, command in commands:
            self.send(worker_id, command)

    def wait(self, seconds: float) -> bool:
        """Until a report arrives. Returns whether one has."""
        return bool(self.socket.poll(math.ceil(seconds * 1e3)))

    def receive(self) -> Iterator[tuple[str, Report]]:
        """The reports that have arrived, without waiting."""
        for sender, *frames in _pending_frames(self.socket):
            try:
                (frame,) = frames
                worker_id, message = sender.decode(), self._decoder.decode(frame)
            except (ValueError, msgspec.DecodeError):
                self.dropped_frames += 1
                continue
            if message.generation == self._generations.get(worker_id):
                yield worker_id, message.report
            else:
                self.dropped_frames += 1

    def close(self) -> None:
        self.socket.close()
        self.stop_listening()


class Link:
    """A worker's end."""

    def __init__(self, address: Address) -> None:
        self._generation = address.generation
        self.socket = _open_socket(zmq.DEALER)
        self.socket.routing_id = address.worker_id.encode()
        self.socket.connect(address.endpoint)
        self._encoder = msgspec.msgpack.Encoder()
        self._decoder = msgspec.msgpack.Decoder(_ToWorker)

    def send(self, report: Report) -> None:
        self.socket.send(self._encoder.encode(_ToCoordinator(self._generation, report)))

    def receive(self) -> Iterator[Command]:
        """The commands that have arrived, without waiting."""
        for (frame,) in _pending_frames(self.socket):
            message = self._decoder.decode(frame)
            if message.generation == self._generation:
                yield message.command

    def close(self) -> None:
        self.socket.close()
