"""The router's process. It hands out leases and watches over the workers, and takes no part in a round."""

import gc
import logging
import math
import os
import signal
import time
from collections.abc import Callable, Iterator, Mapping
from itertools import count
from multiprocessing.connection import Connection
from typing import Any

import msgspec
import setproctitle
import zmq

from sglang_nebula.cluster.processes import describe_exit, stop
from sglang_nebula.compat import process
from sglang_nebula.compat.front_end import FrontEnd
from sglang_nebula.compat.intake import Intake, queue_limits
from sglang_nebula.compat.server_state import Details, Occupancy, ServerState
from sglang_nebula.launch.deployment import Deployment
from sglang_nebula.policy.router.router import Router
from sglang_nebula.policy.router.sessions import Sessions
from sglang_nebula.policy.router.updates import Updates
from sglang_nebula.protocol.leases import Progress
from sglang_nebula.protocol.rounds import Proposals
from sglang_nebula.protocol.routes import RELAY
from sglang_nebula.protocol.stage import TARGET, Stage
from sglang_nebula.protocol.streams import Fenced, Finished
from sglang_nebula.protocol.workers import Answer
from sglang_nebula.router.admin import Admin
from sglang_nebula.router.clients import Clients
from sglang_nebula.router.fleet import Fleet, local_site
from sglang_nebula.router.metrics import Metrics
from sglang_nebula.router.monitor import Monitor, summarize
from sglang_nebula.router.relay import RelayHandle, RelayPlan, start_relay
from sglang_nebula.router.status import Gauges, Status, describe

logger = logging.getLogger(__name__)

_TICK_S = 0.1  # the longest sleep: timeouts and the workers' exits ring no socket
_PUBLISH_S = 0.5  # between load reports, while the numbers of requests stay the same
_PROBE_S = 0.25  # the longest that a status waits for fresh counters
_FLUSH_WAIT_S = 5.0  # for the last copies of requests that have finished


def run_router(
    server_args: Any,
    port_args: Mapping[Stage, Any],
    environment: dict[str, str],
    directory: str,
    keeper: Connection,
    ready: Connection,
    kind: type[Fleet] = Fleet,
    summary: Callable[[Status, Status, float], str] = summarize,
) -> None:
    """`port_args` has the sockets of each model's HTTP server. `directory` lasts while `keeper` is open.

    `environment` is the launcher's, in which the GPUs are still visible.
    """
    deployment: Deployment = server_args._deployment
    site = local_site(deployment, environment)
    outputs = "tokenizer_ipc_name" if server_args.skip_tokenizer_init else "detokenizer_ipc_name"
    detokenizers = {stage: getattr(each, outputs) for stage, each in port_args.items()}
    host = deployment.ray.host if deployment.ray else None
    relay = start_relay(RelayPlan(f"{directory}/relay", host, detokenizers))
    setproctitle.setproctitle("sglang::nebula_router")
    process.enter(server_args, " router")
    limits = {stage: queue_limits(deployment.running_limit(stage)) for stage in port_args}
    router = Router(deployment.policy, deployment.arena_tokens * deployment.has_arenas, limits, relay.endpoint)
    fleet = kind(deployment, site, router, environment, directory)
    try:
        server = Server(router, fleet, relay)
        ready.send(server.open(server_args, port_args, summary))
        server.run()
    except Exception:
        logger.exception("The router has failed")
        os.kill(os.getppid(), signal.SIGQUIT)  # as SGLang's scheduler tells its launcher
    finally:
        fleet.stop()
        stop(relay.process)
        keeper.close()


class Server:
    def __init__(self, router: Router, fleet: Fleet, relay: RelayHandle) -> None:
        self.router, self.supervisor = router, fleet.supervisor
        self.updates, self.target_ranks = Updates(router, fleet.supervisor), fleet.deployment.stages[TARGET].ranks
        self.numbers: Iterator[int] = count(1)
        self._fleet, self._relay = fleet, relay
        fleet.on_heartbeat = router.heard
        self.call = Admin(fleet, self._fresh_status).answer
        self._clients: dict[Stage, Clients] = {}
        self._workers = zmq.Poller()
        for socket in (fleet.hub.socket, relay.connection.socket):
            self._workers.register(socket, zmq.POLLIN)
        self._flushes: list[tuple[float, Callable[[bool], None]]] = []  # each with its deadline
        self._published = (0, 0), -math.inf
        self._tick_at, self._is_stopping = 0.0, False

    def open(
        self, server_args: Any, port_args: Mapping[Stage, Any], summary: Callable[[Status, Status, float], str]
    ) -> dict[str, Any]:
        """Wait for all workers to load, and connect to the HTTP servers. Returns the greeting for the launcher."""
        self._work_until(self._fleet.is_loaded, math.inf)
        deployment = self._fleet.deployment
        specs = {each.stage: each.spec for each in self.supervisor.workers.values() if each.spec}
        details = {stage: msgspec.json.decode(specs[stage].details, type=Details) for stage in port_args}
        for stage, sockets in port_args.items():
            max_length = deployment.stages[stage].length_within(specs[stage].num_slots)
            intake = Intake(stage, max_length, details[stage].stop_tokens, self.router.caches[stage])
            front_end = FrontEnd(sockets, has_detokenizer=not server_args.skip_tokenizer_init)
            self._clients[stage] = Clients(stage, front_end, intake, Sessions(details[stage].first_token), self)
        sizes = deployment.arena_tokens, deployment.max_running_requests
        self._state = ServerState(server_args, port_args[TARGET], details[TARGET], *sizes)
        labels = self._state.metric_labels
        self._monitor = Monitor(self._status, summary, Metrics(labels) if labels else None, time.monotonic())
        self._publish(time.monotonic())
        return self._state.greeting(self._clients[TARGET].intake.max_input_length)

    def run(self) -> None:
        poller, readers = zmq.Poller(), {}
        for socket, _ in self._workers.sockets:
            poller.register(socket, zmq.POLLIN)
        for clients in self._clients.values():
            for socket in clients.front_end.sockets:
                poller.register(socket, zmq.POLLIN)
                readers[socket] = clients
        gc.freeze()
        while not self._is_stopping:
            ready = poller.poll(self._sleep_ms(math.inf))
            self._read_workers()
            for socket, _ in ready:
                if reader := readers.get(socket):
                    reader.front_end.read(socket, reader)
            self._plan()

    def flush_when_idle(self, timeout_s: float, confirm: Callable[[bool], None]) -> None:
        self._flushes.append((time.monotonic() + timeout_s, confirm))

    def describe(self) -> dict[str, Any]:
        status = self._fresh_status()
        return self._state.describe(self._fleet.reports.counters) | {"nebula": status}

    def shut_down(self) -> None:
        self._is_stopping = True

    def _sleep_ms(self, until: float) -> int:
        return math.ceil(max(min(self.router.wake_at, self._tick_at, until) - time.monotonic(), 0.0) * 1e3)

    def _work_until(self, is_done: Callable[[], bool], seconds: float) -> None:
        """Go on with the workers, but take nothing new from clients."""
        deadline = time.monotonic() + seconds
        while not is_done() and time.monotonic() < deadline:
            self._plan()
            self._workers.poll(self._sleep_ms(deadline))
            self._read_workers()

    def _read_workers(self) -> None:
        for sender, message in [*self._fleet.receive(), *((RELAY, each) for each in self._relay.connection.receive())]:
            if isinstance(message, Finished) and (clients := self._clients.get(TARGET)):
                for request, output in zip(message.requests, message.outputs, strict=True):
                    clients.finished(request, output)
            if isinstance(message, Progress | Proposals | Finished | Fenced):
                self.router.receive(message, time.monotonic())
            elif isinstance(message, Answer) and self.supervisor.is_loaded(sender):
                self.updates.receive(sender, message, time.monotonic())

    def _plan(self) -> None:
        self._refuse_aborted()
        if (now := time.monotonic()) >= self._tick_at:
            self._tick_at = now + _TICK_S
            self._tick(now)
            self._refuse_aborted()
        if self._flushes:
            self._try_flush(now)
        calls = self.updates.plan(now)
        for address, message in self.router.plan(now) + calls:
            if address == RELAY:
                self._relay.connection.send(message)
                continue
            self._fleet.hub.send(address, message)

    def _try_flush(self, now: float) -> None:
        """A client that has all of its replies expects success, so their last copies get some time to end."""
        router, waiting = self.router, []
        is_busy = any(each.admission.running if router.is_paused else each.requests for each in router.models.values())
        if is_idle := not (is_busy or router.has_leases):
            router.flush()
        for deadline, confirm in self._flushes:
            if is_idle or now >= deadline + (0 if is_busy else _FLUSH_WAIT_S):
                confirm(is_idle)
            else:
                waiting.append((deadline, confirm))
        self._flushes = waiting

    def _refuse_aborted(self) -> None:
        for request in self.router.take_aborted():
            self._clients[request.stage].refuse(request)

    def _tick(self, now: float) -> None:
        if (code := self._relay.process.poll()) is not None:
            raise RuntimeError(f"the relay {describe_exit(code)}")
        self._fleet.supervise()
        for clients in self._clients.values():
            clients.tick(now)
        if self._clients:
            self._monitor.tick(now)
            self._publish(now)

    def _publish(self, now: float) -> None:
        queues = [model.admission for model in self.router.models.values()]
        counts = sum(len(each.running) for each in queues), sum(len(each.queued) for each in queues)
        if counts == self._published[0] and now < self._published[1] + _PUBLISH_S:
            return
        self._published = counts, now
        latest, (used, evictable) = self._fleet.reports.latest, self._kv_tokens(TARGET)
        occupancy = Occupancy(
            queues=queues,
            num_used_tokens=used,
            num_evictable_tokens=evictable,
            is_paused=self.router.is_paused,
            schedulers=[each.scheduler for each in latest.values() if each.scheduler],
            counters=self._fleet.reports.counters,
        )
        self._state.publish(occupancy, now)

    def _kv_tokens(self, stage: Stage) -> tuple[int, int]:
        """Those in use and those that are evictable, in an arena. A pipeline has none, and its KV pool stands in."""
        if self._fleet.deployment.has_arenas:
            return self.router.caches[stage].num_used_tokens, self.router.caches[stage].num_evictable_tokens
        reports = self._fleet.reports.latest.values()
        return sum(each.num_used_slots for each in reports), sum(each.num_cached_slots for each in reports)

    def _fresh_status(self) -> Status:
        self._fleet.probe()
        self._work_until(lambda: self._fleet.reports.is_fresh, _PROBE_S)
        return self._status()

    def _status(self) -> Status:
        router = self.router
        depths = dict.fromkeys(Stage, 0)
        for pool in router.pools:
            depths[pool.stage] += len(pool)
        gauges = Gauges(
            active=sum(len(model.admission.running) for model in router.models.values()),
            # With those that are on their way back to the queue.
            queued=sum(len(model.requests) - len(model.admission.running) for model in router.models.values()),
            host_tokens_in_use=max(self._kv_tokens(stage)[0] for stage in Stage),
            pool_depths=depths,
            counters=router.counters,
        )
        return describe(self._fleet, gauges)
