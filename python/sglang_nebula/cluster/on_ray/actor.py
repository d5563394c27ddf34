"""The Ray actor that holds a worker's resources and is the parent of its ranks, which die with it."""

import os
import time
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import msgspec
import ray
import zmq

from sglang_nebula.cluster.network import own_address_towards, ucx_settings
from sglang_nebula.cluster.remote_metrics import FOLDER_VARIABLE
from sglang_nebula.cluster.sites import Call, LocalWorker, RankInfo

_POLL_S = 0.05


class ArenaHandle(NamedTuple):
    """Lets a process of the same user, machine and container open an arena."""

    process_table: str
    path: str
    inode: int

    @classmethod
    def of(cls, descriptor: int) -> "ArenaHandle":
        return cls(_process_table(), f"/proc/{os.getpid()}/fd/{descriptor}", os.fstat(descriptor).st_ino)

    def open(self) -> int | None:
        try:
            is_ours = self.process_table == _process_table() and os.stat(self.path).st_ino == self.inode
            return os.open(self.path, os.O_RDWR) if is_ours else None
        except OSError:
            return None


def _process_table() -> str:
    """Where this is equal, a process id means the same."""
    return Path("/proc/sys/kernel/random/boot_id").read_text() + os.readlink("/proc/self/ns/pid")


class Arrival(NamedTuple):
    node_id: str
    node: str
    gpus: list[str]
    public_key: bytes
    maps_arenas: bool


class NebulaWorker:
    """Its methods are called once each, in order."""

    def arrive(self, host: str, port: int, arenas: Sequence[ArenaHandle]) -> Arrival:
        self._own_address = own_address_towards(host, port)
        self._arenas = [descriptor for each in arenas if (descriptor := each.open()) is not None]
        self._gpus = list(map(str, ray.get_gpu_ids()))
        # Made here, since Ray's own calls are not encrypted.
        public_key, self._secret_key = zmq.curve_keypair()
        node_id, maps_arenas = ray.get_runtime_context().get_node_id(), len(self._arenas) == len(arenas)
        return Arrival(node_id, ray.util.get_node_ip_address(), self._gpus, public_key, maps_arenas)

    def start(self, call: Call, infos: Sequence[RankInfo]) -> list[int]:
        """Returns the ranks' process ids."""
        address = msgspec.structs.replace(infos[0].address, secret_key=self._secret_key)
        settings = {**call.environment, "CUDA_VISIBLE_DEVICES": ",".join(self._gpus)}
        settings |= ucx_settings(self._own_address)
        self._worker = LocalWorker(
            call._replace(environment=settings),
            [info._replace(address=address) for info in infos],
            [[] if info.permit else [self._arenas[info.rank]] for info in infos],
            # Its metrics go by heartbeat. A Ray that the server has started knows the folder, and would count twice.
            {name: value for name, value in os.environ.items() if name.upper() != FOLDER_VARIABLE},
        )
        return self._worker.pids

    def wait(self) -> str:
        while (fate := self._worker.fate()) is None:
            time.sleep(_POLL_S)
        return fate
