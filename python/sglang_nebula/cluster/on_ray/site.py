"""Starts workers on a Ray cluster, of which this process is a driver. Ray places them, and no round goes through it."""

import contextlib
import logging
import os
import pickle
import select
import signal
import threading
import time
from collections.abc import Mapping, Sequence
from concurrent.futures import FIRST_COMPLETED, CancelledError, Future, wait
from typing import Any

import psutil
import ray

from sglang_nebula.cluster.hub import Hub
from sglang_nebula.cluster.network import ucx_settings
from sglang_nebula.cluster.on_ray.actor import ArenaHandle, Arrival, NebulaWorker
from sglang_nebula.cluster.on_ray.node import start_node
from sglang_nebula.cluster.processes import Process, describe_exit, spawn_for_reply, stop
from sglang_nebula.cluster.sites import Call, RankInfo, WorkerHandle
from sglang_nebula.kv.proxy import Permit

logger = logging.getLogger(__name__)

_PLACEMENT_NOTICE_S = 20.0
_PLACEMENT_RETRIES = 3
_POLL_S = 0.1
_RAY_KILL_S = 5.0
# What SGLang's launcher sets for its own workers, and what users tune. The rest is each node's own affair.
_FORWARDED = ("SGLANG_", "NCCL_", "OMP_", "GOMP_", "CUTE_DSL_", "TRTLLM_", "CUDA_DEVICE_MAX_CONNECTIONS")


class RaySite:
    def __init__(self, address: str | None, environment: Mapping[str, str], directory: str) -> None:
        """Without an `address`, start a cluster of this machine in `environment`, with its files in `directory`."""
        self._forwarded = {name: value for name, value in environment.items() if name.startswith(_FORWARDED)}
        self._head = None
        self._newcomers: list[_RayWorker] = []
        if address is None:
            # Ray's own names for its sockets are too long for any but the shortest TMPDIR.
            sockets = {f"{name}_socket_name": f"{directory}/{name}" for name in ("raylet", "plasma_store")}
            # For each CPU, Ray would start an idle interpreter.
            self._head, address = start_node(environment, temp_dir=directory, num_cpus=0, **sockets)
        handler = signal.getsignal(signal.SIGTERM)
        ray.init(address, logging_level=logging.WARNING)
        signal.signal(signal.SIGTERM, handler)
        self._actor_class = ray.remote(NebulaWorker)

    def start(
        self,
        hub: Hub[Any],
        worker_id: str,
        call: Call,
        devices: tuple[str, ...],
        arenas: Sequence[int],
        resources: Mapping[str, float],
    ) -> WorkerHandle:
        """It has a rank for each arena, all on one node. `devices` count only if `resources` have no GPU."""
        custom = dict(resources)
        cpus, gpus, memory = (custom.pop(name, 0) for name in ("CPU", "GPU", "memory"))
        # Packing leaves whole nodes free for workers of many GPUs. Without GPUs, all would go to one node.
        strategy = "DEFAULT" if gpus else "SPREAD"
        actors = self._actor_class.options(
            num_cpus=cpus, num_gpus=gpus, memory=memory, resources=custom, scheduling_strategy=strategy
        )
        call = call._replace(environment={**self._forwarded, **call.environment})
        # A small worker could take a GPU of the only node that a large one fits on.
        self._newcomers = [each for each in self._newcomers if each.is_being_placed()]
        larger = [each for each in self._newcomers if each.ranks > len(arenas)]
        self._newcomers.append(handle := _RayWorker(actors, hub, worker_id, call, devices, arenas, larger))
        return handle

    def close(self) -> None:
        ray.shutdown()
        if self._head:
            stop(self._head)


class _RayWorker:
    """A thread follows it from placement to death, because any of Ray's calls may block."""

    def __init__(
        self,
        actors: Any,
        hub: Hub[Any],
        worker_id: str,
        call: Call,
        devices: tuple[str, ...],
        arenas: Sequence[int],
        placed_first: Sequence["_RayWorker"],
    ) -> None:
        self.ranks = len(arenas)
        self.pids: list[int] = []
        self.info: RankInfo | None = None
        self._hub, self._call, self._devices, self._arenas = hub, call, devices, arenas
        self._address = hub.invite(worker_id, len(arenas), over_network=True)
        host, port = self._address.endpoint.removeprefix("tcp://").split(":")
        self._host, self._port = host, int(port)
        self._actor: Any = None
        self._proxy: Process | None = None
        self._killed: Future[str] = Future()  # with the reason
        self._fate: Future[str] = Future()
        self._overdue_at = time.monotonic() + _PLACEMENT_NOTICE_S
        self._thread = threading.Thread(target=self._live, args=(actors, placed_first), name=worker_id, daemon=True)
        self._thread.start()

    def is_being_placed(self) -> bool:
        """Not if it has waited so long that there is probably no room for it."""
        return self.info is None and not self._fate.done() and time.monotonic() < self._overdue_at

    def fate(self) -> str | None:
        if self._proxy and (code := self._proxy.poll()) is not None:
            self.kill(f"lost its proxy, which {describe_exit(code)}")
        return self._fate.result() if self._fate.done() else None

    def kill(self, reason: str = "was killed") -> None:
        if not self._killed.done():
            self._killed.set_result(reason)

    def wait(self) -> str:
        fate = self._fate.result()
        self._thread.join(_RAY_KILL_S)  # Ray must not be shut down under its last call
        return fate

    def _live(self, actors: Any, placed_first: Sequence["_RayWorker"]) -> None:
        with contextlib.ExitStack() as fences:
            try:
                while any(each.is_being_placed() for each in placed_first):
                    self._nap()
                self._start(self._place(actors), fences)
                fate = self._result(self._actor.wait.remote())
            except CancelledError:
                fate = self._killed.result()
            except ray.exceptions.RayActorError as error:
                logger.warning("Ray says of worker %s: %s", self._address.worker_id, error)
                fate = "was lost with its Ray actor or node"
            except Exception as error:
                fate = f"could not be started: {getattr(error, 'cause', error)}"
            self._proxy = None  # its death is no longer news
        self._fate.set_result(fate)
        if self._actor and ray.is_initialized():
            ray.kill(self._actor)

    def _place(self, actors: Any) -> Arrival:
        """Ray sends actors to a dead node until it has missed that node, which takes it several seconds."""
        for _ in range(_PLACEMENT_RETRIES):
            try:
                return self._arrive(actors)
            except ray.exceptions.RayActorError as error:
                logger.warning("Worker %s is placed again, as Ray says: %s", self._address.worker_id, error)
                ray.kill(self._actor)
        return self._arrive(actors)

    def _arrive(self, actors: Any) -> Arrival:
        self._actor = actors.remote()
        arriving = self._actor.arrive.remote(self._host, self._port, list(map(ArenaHandle.of, self._arenas)))
        try:
            arrival: Arrival = self._result(arriving, _PLACEMENT_NOTICE_S)
        except TimeoutError:
            name = self._address.worker_id
            logger.warning("Worker %s is waiting for a Ray node with the resources that it needs", name)
            arrival = self._result(arriving)
        return arrival

    def _start(self, arrival: Arrival, fences: contextlib.ExitStack) -> None:
        """Closing `fences` cuts the worker off from the arenas, with no help from Ray or from another machine."""
        address = self._address
        self._hub.admit(address.worker_id, arrival.public_key)
        permits = [None] * address.ranks if arrival.maps_arenas else self._open_proxy(fences)
        names = [f"cuda:{gpu}" for gpu in arrival.gpus] or self._devices
        devices = tuple(f"{arrival.node_id[:8]}/{name}" for name in names)
        infos = [RankInfo(address, rank, devices, arrival.node, permit) for rank, permit in enumerate(permits)]
        self.info = infos[0]
        self.pids = self._result(self._actor.start.remote(self._call, infos))
        for pid in self.pids if arrival.maps_arenas else ():
            with contextlib.suppress(psutil.NoSuchProcess):
                fences.callback(_end_process, psutil.Process(pid))

    def _open_proxy(self, fences: contextlib.ExitStack) -> list[Permit]:
        environment, name = os.environ | ucx_settings(self._host), self._address.worker_id
        with spawn_for_reply("sglang_nebula.kv.proxy:run_proxy", name, environment, self._arenas) as (proxy, reply):
            self._proxy = proxy
            fences.callback(stop, proxy)
            while not select.select([reply], [], [], 0)[0]:
                self._nap()
            if not (permits := reply.read()):
                raise OSError("its proxy failed")
        return list(pickle.loads(permits))

    def _nap(self) -> None:
        if wait([self._killed], _POLL_S).done:
            raise CancelledError

    def _result(self, reference: Any, timeout_s: float | None = None) -> Any:
        answer = reference.future()
        wait([answer, self._killed], timeout_s, FIRST_COMPLETED)
        if self._killed.done():
            raise CancelledError
        return answer.result(0)


def _end_process(process: psutil.Process) -> None:
    """For one that is not our child, and whose parent may never reap it. Its threads can outlast the first."""
    with contextlib.suppress(psutil.NoSuchProcess):
        process.kill()
        while process.is_running() and not (process.status() == psutil.STATUS_ZOMBIE and process.num_threads() == 1):
            time.sleep(_POLL_S / 10)
