"""The router's socket. Each rank of a worker connects to it twice: for its work, and for its heartbeats."""

import shutil
import tempfile
from collections.abc import Iterator
from typing import Any, Literal, TypeVar, get_args

from msgspec import Struct

from sglang_nebula.cluster.sockets import MAX_FRAME_BYTES, Connection, Listener
from sglang_nebula.protocol.workers import Endpoint

M = TypeVar("M")
Channel = Literal["work", "heartbeat", "loading"]


class Address(Struct, frozen=True):
    """What a worker needs to reach the router. A generation is one life of its processes."""

    endpoint: str
    worker_id: str
    generation: int
    ranks: int = 1
    # Over a network. The worker makes its own key, and the router only ever sees the public half.
    hub_key: bytes | None = None
    secret_key: bytes | None = None

    @property
    def name(self) -> str:
        return f"{self.worker_id}/{self.generation}"

    def routing_id(self, rank: int, channel: Channel) -> str:
        return f"{self.name}/{rank}/{channel}"

    def connect(self, incoming: Any, rank: int = 0, channel: Channel = "work") -> Connection[Any]:
        endpoint = Endpoint(self.endpoint, self.hub_key, self.secret_key)
        return Connection(endpoint, self.routing_id(rank, channel), incoming)


class Hub(Listener[M]):
    """It listens in a new directory, inside `parent`, that only this user can enter.

    With a `host`, it listens on a TCP port there too, for workers whose keys it has been told to admit.
    """

    def __init__(
        self, incoming: Any, parent: str | None = None, host: str | None = None, max_frame_bytes: int = MAX_FRAME_BYTES
    ) -> None:
        super().__init__(incoming, max_frame_bytes)
        self._directory = tempfile.mkdtemp(prefix="" if parent else "nebula-", dir=parent)
        self._local = self.listen_at(f"{self._directory}/hub")
        self._network = self.listen_on(host, shares_key=False) if host else None
        self.addresses: dict[str, Address] = {}
        self._senders: dict[str, tuple[Address, int]] = {}

    def invite(self, worker_id: str, ranks: int = 1, *, over_network: bool = False) -> Address:
        """Start a worker's next generation. Frames of earlier ones are dropped from now on."""
        last = self.addresses[worker_id].generation if worker_id in self.addresses else 0
        endpoint = self._local
        if over_network:
            assert self.authenticator
            assert self._network
            self.authenticator.admitted.pop(worker_id, None)
            endpoint = self._network
        address = self.addresses[worker_id] = Address(endpoint.address, worker_id, last + 1, ranks, endpoint.server_key)
        self._senders = {key: sender for key, sender in self._senders.items() if sender[0].worker_id != worker_id}
        for rank in range(ranks):
            self._senders |= {address.routing_id(rank, channel): (address, rank) for channel in get_args(Channel)}
        return address

    def admit(self, worker_id: str, public_key: bytes) -> None:
        """Let its latest generation connect over the network. Any thread may call this."""
        assert self.authenticator
        self.authenticator.admitted[worker_id] = public_key

    def stop_listening(self) -> None:
        """Remove the socket files. Workers stay connected, and not even SIGKILL can leave them behind."""
        shutil.rmtree(self._directory, ignore_errors=True)

    def send(self, worker_id: str, message: object, rank: int = 0, channel: Channel = "work") -> None:
        self.send_to(self.addresses[worker_id].routing_id(rank, channel), message)

    def receive(self) -> Iterator[tuple[Address, int, M]]:
        """The messages that have arrived, each with its sender and rank, without waiting."""
        for peer, message in self.receive_from():
            if sender := self._senders.get(peer):
                yield *sender, message
            else:
                self.dropped_frames += 1

    def close(self) -> None:
        super().close()
        self.stop_listening()
