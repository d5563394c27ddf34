"""The workers of one server: their processes, their arenas, the socket that reaches them, and what they report.

The supervisor decides when a worker is started or killed. This does it.
"""

import logging
import os
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from itertools import chain

from sglang_nebula.cluster.hub import Address, Hub
from sglang_nebula.cluster.ranks import Quorum
from sglang_nebula.cluster.remote_metrics import MetricsWriter
from sglang_nebula.cluster.sites import Call, LocalSite, WorkerHandle
from sglang_nebula.kv.arena import create_arena
from sglang_nebula.launch.deployment import Assignment, Deployment
from sglang_nebula.policy.costs import Profile
from sglang_nebula.policy.router.supervisor import Kill, Scheduler, Start, Supervisor, WorkerState
from sglang_nebula.protocol.routes import ToRouter
from sglang_nebula.protocol.stage import Stage
from sglang_nebula.protocol.workers import Heartbeat, Loading, Probe, Ready
from sglang_nebula.router.reports import Reports
from sglang_nebula.router.resizing import plan_new_worker

logger = logging.getLogger(__name__)

_RAY_LOG_DELAY_S = 1.0


class Fleet:
    def __init__(
        self,
        deployment: Deployment,
        site: LocalSite,
        scheduler: Scheduler,
        environment: Mapping[str, str],
        directory: str,
    ) -> None:
        """Start all workers at once. Their socket, and the files of a Ray that this starts, go in `directory`."""
        self.deployment = deployment
        self.supervisor = Supervisor(scheduler, deployment.limits, deployment.policy.answering_stages)
        self.reports = Reports()
        self.on_heartbeat: Callable[[str, Heartbeat], None] = lambda worker_id, heartbeat: None
        self._metrics = MetricsWriter()
        self._here = site
        self._ray = None
        if deployment.ray:
            from sglang_nebula.cluster.on_ray.site import RaySite

            self._ray = RaySite(deployment.ray.address, environment, directory)
        self.hub: Hub[ToRouter | Loading] = Hub(ToRouter | Loading, directory, deployment.host)
        self.plans = {self.supervisor.add(worker.stage): worker for worker in deployment.workers}
        self.handles: dict[str, WorkerHandle] = {}
        self._quorums: dict[str, Quorum] = {}
        # A later worker on the same devices starts from these. Where Ray will put one is not known beforehand.
        self._costs: dict[tuple[Stage, tuple[str, ...]], Profile] = {}
        self._arenas = {
            stage: [
                create_arena(f"{stage}-{rank}", deployment.arena_pages(stage), plan.token_bytes)
                for rank in range((plan.num_arenas or plan.ranks) if plan.spare_pages else 0)
            ]
            for stage, plan in deployment.stages.items()
        }
        self.supervise()
        self._here.end_turns()

    def is_loaded(self) -> bool:
        """For the server's start, when a worker's failure is the launch's."""
        for worker_id, worker in self.supervisor.workers.items():
            if worker.last_failure and not worker.spec:
                time.sleep(_RAY_LOG_DELAY_S if self._ray else 0)
                raise RuntimeError(f"worker {worker_id} {worker.last_failure}; its own log is above")
        return all(worker.spec for worker in self.supervisor.workers.values())

    def add(self, stage: Stage, gpu: int | None) -> str:
        workers = self.supervisor.workers
        placed = [self.plans[name] for name, each in workers.items() if each.state is not WorkerState.FAILED]
        loading = [each.stage for each in workers.values() if each.state in (WorkerState.STARTING, WorkerState.WAITING)]
        plan = plan_new_worker(self.deployment, stage, gpu, placed, loading)
        worker_id = self.supervisor.add(stage)
        self.plans[worker_id] = plan
        return worker_id

    def receive(self) -> Iterator[tuple[str, ToRouter]]:
        """The messages that have arrived from loaded workers, other than those about the workers themselves."""
        for address, rank, message in self.hub.receive():
            if isinstance(message, Ready | Heartbeat):
                self._take_report(address, rank, message)
            elif isinstance(message, Loading):
                self.supervisor.progressed(address.worker_id)
            elif self.supervisor.is_loaded(address.worker_id):
                yield address.worker_id, message
            else:
                self.hub.dropped_frames += 1

    def probe(self) -> None:
        """Ask for fresh counters. `reports.is_fresh` says when they are in."""
        serving = filter(self.supervisor.is_serving, self.supervisor.workers)
        for worker_id, number in self.reports.begin_probe(serving):
            self.hub.send(worker_id, Probe(number), channel="heartbeat")

    def supervise(self) -> None:
        """Reap, kill and start workers."""
        for worker_id, handle in list(self.handles.items()):
            if fate := handle.fate():
                del self.handles[worker_id]
                if self.supervisor.workers[worker_id].state is not WorkerState.STOPPING:
                    logger.error("Worker %s %s", worker_id, fate)
                self.supervisor.exited(worker_id, fate, time.monotonic())
                self.reports.exited(worker_id)
        orders = self.supervisor.review(time.monotonic())
        starting = [order.worker_id for order in orders if isinstance(order, Start)]
        # The largest are the hardest to place.
        for worker_id in sorted(starting, key=lambda each: -self.deployment.stages[self.plans[each].stage].ranks):
            self._start(worker_id)
        for order in orders:
            if isinstance(order, Kill) and order.worker_id in self.handles:
                logger.warning("Worker %s %s: stopping it", *order)
                self.handles[order.worker_id].kill()

    def stop(self) -> None:
        for handle in self.handles.values():
            handle.kill()
        for handle in self.handles.values():
            handle.wait()
        self._here.close()
        if self._ray:
            self._ray.close()
        for descriptor in chain.from_iterable(self._arenas.values()):
            os.close(descriptor)
        self.hub.close()

    def _take_report(self, address: Address, rank: int, report: Ready | Heartbeat) -> None:
        worker_id = address.worker_id
        if isinstance(report, Heartbeat):
            self._metrics.add(report.rises)
        if isinstance(report, Heartbeat) and rank == 0 and worker_id in self.handles:
            self.reports.add(worker_id, report, time.monotonic())
            self.on_heartbeat(worker_id, report)
        whole = self._quorums[worker_id].add(rank, report)
        if whole and self.supervisor.receive(worker_id, address.generation, whole) and isinstance(whole, Ready):
            logger.info("Worker %s is %s", worker_id, self.supervisor.workers[worker_id].state)
            for spec in filter(None, (whole, whole.drafter)):
                self._costs[spec.stage, spec.devices] = spec.profile

    def _start(self, worker_id: str) -> None:
        try:
            self._quorums[worker_id] = Quorum(self.deployment.stages[self.plans[worker_id].stage].ranks)
            self.handles[worker_id] = self._spawn(worker_id)
        except OSError as error:
            logger.error("Worker %s could not be started: %s", worker_id, error)
            self.supervisor.exited(worker_id, f"could not be started: {error}", time.monotonic())

    def _assign(self, worker_id: str) -> Assignment:
        deployment, worker = self.deployment, self.plans[worker_id]
        models = deployment.models_of(worker.stage)
        costs = [self._costs.get((stage, worker.devices), deployment.stages[stage].costs) for stage in models]
        # The flags of further HTTP servers hold the API keys, which should not cross a network.
        return Assignment(replace(deployment, services={}), worker, *costs)

    def _spawn(self, worker_id: str) -> WorkerHandle:
        deployment, worker = self.deployment, self.plans[worker_id]
        plan, models = deployment.stages[worker.stage], deployment.models_of(worker.stage)
        call = Call(plan.function, self._assign(worker_id), worker.environment)
        # Ranks that keep the same rows share an arena, as do the copies of a draft model that is not split.
        by_model = [self._arenas[stage] for stage in models]
        arenas = [[own[rank % len(own)] for own in by_model if own] for rank in range(plan.ranks)]
        if self._ray and deployment.ray and (resources := deployment.ray.resources.get(worker.stage)) is not None:
            return self._ray.start(self.hub, worker_id, call, worker.devices, [own[0] for own in arenas], resources)
        return self._here.start(self.hub, worker_id, call, worker.devices, arenas)


def local_site(deployment: Deployment, environment: Mapping[str, str]) -> LocalSite:
    """Call this first: workers on a CPU start from a copy of this process as it is now."""
    modules = [plan.function.partition(":")[0] for plan in deployment.stages.values()]
    forked = [] if deployment.gpus or deployment.ray else [*modules, "sglang.srt.models.registry"]
    return LocalSite(environment, forked, [worker.devices for worker in deployment.workers])
