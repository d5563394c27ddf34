"""The workers of one server: their processes, their arenas and the socket that reaches them.

The supervisor decides when a worker is started or killed. This does it.
"""

import logging
import os
import time
from collections.abc import Iterator, Mapping
from dataclasses import replace
from itertools import chain

from sglang_nebula.cluster.sites import Call, Crew, LocalSite
from sglang_nebula.cluster.sockets import Hub
from sglang_nebula.core.messages import Heartbeat, Ready
from sglang_nebula.core.pages import PageLedger
from sglang_nebula.core.pipeline.scheduler import PipelineScheduler
from sglang_nebula.core.request import Request
from sglang_nebula.core.scheduler import Scheduler, Verdict
from sglang_nebula.core.supervisor import Fail, Kill, ResizeError, Start, State, Supervisor
from sglang_nebula.core.timeline import Timeline
from sglang_nebula.kv.arena import create_arena
from sglang_nebula.launch.deployment import Assignment, Deployment
from sglang_nebula.policy.costs import Profile
from sglang_nebula.protocol.stage import Stage
from sglang_nebula.srt.coordinator.resizing import plan_new_worker
from sglang_nebula.worker import lookup

logger = logging.getLogger(__name__)

_RUNNER, _STAGE_RUNNER = "sglang_nebula.srt.runner.main", "sglang_nebula.srt.runner.pipeline"
_TRACED_BATCHES = 8192
_RAY_LOG_DELAY_S = 1.0


class Fleet:
    def __init__(self, deployment: Deployment, environment: Mapping[str, str], directory: str) -> None:
        """Start all workers at once. Their socket, and the files of a Ray that this starts, go in `directory`."""
        self._is_pipeline = deployment.policy.stages > 1
        runner = _STAGE_RUNNER if self._is_pipeline else _RUNNER
        forked = [] if deployment.gpus or deployment.ray else [runner, "sglang.srt.models.registry"]
        self._here = LocalSite(environment, forked, [worker.devices for worker in deployment.workers])
        self._ray = None
        if deployment.ray:
            from sglang_nebula.cluster.on_ray.site import RaySite

            self._ray = RaySite(deployment.ray.address, environment, directory)
        self.deployment = deployment
        kind = PipelineScheduler if self._is_pipeline else Scheduler
        self.core: Scheduler | PipelineScheduler = kind(deployment.policy, PageLedger(deployment.arena_tokens))
        self.supervisor = Supervisor(self.core, deployment.limits)
        self.timeline = Timeline(_TRACED_BATCHES)
        self.hub = Hub(directory, deployment.ray.host if deployment.ray else None)
        self.plans = {self.supervisor.add(worker.stage): worker for worker in deployment.workers}
        self.crews: dict[str, Crew] = {}
        # A later worker on the same devices starts from these. Where Ray will put one is not known beforehand.
        self._costs: dict[tuple[Stage, tuple[str, ...]], Profile] = {}
        self._arenas = {
            stage: [
                create_arena(f"{stage}-{rank}", deployment.arena_pages(stage), plan.token_bytes)
                for rank in range(0 if self._is_pipeline else plan.ranks)
            ]
            for stage, plan in deployment.stages.items()
        }
        self.supervise()
        self._here.end_turns()

    def is_loaded(self) -> bool:
        """For the server's start, when a worker's failure is the launch's."""
        for worker_id, post in self.supervisor.posts.items():
            if post.last_failure and not post.spec:
                time.sleep(_RAY_LOG_DELAY_S if self._ray else 0)
                raise RuntimeError(f"worker {worker_id} {post.last_failure}; its own log is above")
        return all(post.spec for post in self.supervisor.posts.values())

    def add(self, stage: Stage, gpu: int | None) -> str:
        if self._is_pipeline:
            raise ResizeError("adding a worker is not supported with --spec-mode spexis")
        posts = self.supervisor.posts
        placed = [self.plans[name] for name, post in posts.items() if post.state is not State.FAILED]
        loading = [post.stage for post in posts.values() if post.state in (State.STARTING, State.WAITING)]
        plan = plan_new_worker(self.deployment, stage, gpu, placed, loading)
        worker_id = self.supervisor.add(stage)
        self.plans[worker_id] = plan
        return worker_id

    def receive(self) -> Iterator[list[Verdict]]:
        """Pass each report that has arrived to the core, and yield what came of it."""
        for worker_id, report in self.hub.receive():
            now = time.monotonic()
            if isinstance(report, Heartbeat):
                self.hub.dropped_frames += report.dropped_frames
            elif worker := self.core.workers.get(worker_id):
                self.timeline.observe(worker, report, now)
            elif isinstance(report, Ready):
                logger.info("Worker %s is ready", worker_id)
                self._costs[report.stage, report.devices] = report.profile
            yield self.supervisor.receive(worker_id, report, now)

    def supervise(self) -> list[Request]:
        """Reap, kill and start workers. Returns the requests that have crashed too many, for the caller to end."""
        for worker_id, crew in list(self.crews.items()):
            if fate := crew.fate():
                del self.crews[worker_id]
                if self.supervisor.posts[worker_id].state is not State.STOPPING:
                    logger.error("Worker %s %s", worker_id, fate)
                self.supervisor.exited(worker_id, fate, time.monotonic())
        culprits, orders = [], self.supervisor.review(time.monotonic())
        starting = [order.worker_id for order in orders if isinstance(order, Start)]
        # The largest are the hardest to place.
        for worker_id in sorted(starting, key=lambda each: -self.deployment.stages[self.plans[each].stage].ranks):
            self._start(worker_id)
        for order in orders:
            match order:
                case Kill(worker_id, reason) if worker_id in self.crews:
                    logger.warning("Worker %s %s: stopping it", worker_id, reason)
                    self.crews[worker_id].kill()
                case Fail(request):
                    culprits.append(request)
        return culprits

    def stop(self) -> None:
        for crew in self.crews.values():
            crew.kill()
        for crew in self.crews.values():
            crew.wait()
        self._here.close()
        if self._ray:
            self._ray.close()
        for descriptor in chain.from_iterable(self._arenas.values()):
            os.close(descriptor)
        self.hub.close()

    def _start(self, worker_id: str) -> None:
        try:
            self.crews[worker_id] = self._new_crew(worker_id)
        except OSError as error:
            logger.error("Worker %s could not be started: %s", worker_id, error)
            self.supervisor.exited(worker_id, f"could not be started: {error}", time.monotonic())

    def _new_crew(self, worker_id: str) -> Crew:
        deployment, worker = self.deployment, self.plans[worker_id]
        plan, arenas = deployment.stages[worker.stage], self._arenas[worker.stage]
        if not plan.server_args:
            sizes = plan.batch_limit or plan.max_batch, plan.pool_tokens, deployment.max_running_requests
            spec = Ready(worker.stage, *sizes, lookup.PAGE_SIZE, lookup.COSTS)
            call = Call(f"{lookup.__name__}:run", (spec, deployment.policy.selective), worker.environment)
            return self._here.start(self.hub, worker_id, call, (), [])
        costs = self._costs.get((worker.stage, worker.devices), plan.costs)
        # The draft port's flags hold the API keys, which should not cross a network.
        assignment = Assignment(replace(deployment, draft_service=None), worker, costs)
        if self._is_pipeline:
            call = Call(f"{_STAGE_RUNNER}:run_stage", assignment, worker.environment)
            return self._here.start(self.hub, worker_id, call, worker.devices, [], plan.ranks)
        call = Call(f"{_RUNNER}:run_worker", assignment, worker.environment)
        if self._ray and deployment.ray:
            resources = deployment.ray.resources[worker.stage]
            return self._ray.start(self.hub, worker_id, call, worker.devices, arenas, resources)
        return self._here.start(self.hub, worker_id, call, worker.devices, arenas)
