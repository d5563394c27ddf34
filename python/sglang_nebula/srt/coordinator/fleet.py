"""The workers of one server: their processes, their arenas and the socket that reaches them.

The supervisor decides when a worker is started or killed. This does it.
"""

import logging
import os
import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from itertools import chain

from sglang_nebula.cluster.processes import Process, describe_exit, spawn, stop
from sglang_nebula.cluster.ranks import Gang
from sglang_nebula.cluster.sockets import Hub
from sglang_nebula.cluster.template import Template
from sglang_nebula.cluster.turns import Turns
from sglang_nebula.core.messages import Heartbeat, Ready, Stage
from sglang_nebula.core.pages import PageLedger
from sglang_nebula.core.request import Request
from sglang_nebula.core.scheduler import Scheduler, Verdict
from sglang_nebula.core.supervisor import Fail, Kill, Start, State, Supervisor
from sglang_nebula.core.timeline import Timeline
from sglang_nebula.kv.arena import create_arena
from sglang_nebula.srt import rendezvous
from sglang_nebula.srt.coordinator.resizing import plan_new_worker
from sglang_nebula.srt.deployment import Assignment, Deployment, WorkerPlan
from sglang_nebula.worker import lookup

logger = logging.getLogger(__name__)

_RUNNER = "sglang_nebula.srt.runner.main"
_TRACED_BATCHES = 8192


class Fleet:
    def __init__(self, deployment: Deployment, environment: Mapping[str, str], directory: str) -> None:
        """Start all workers at once. Their socket goes in `directory`."""
        self._template = None if deployment.gpus else Template([_RUNNER, "sglang.srt.models.registry"])
        self.deployment = deployment
        self.core = Scheduler(deployment.policy, PageLedger(deployment.arena_tokens))
        self.supervisor = Supervisor(self.core, deployment.limits)
        self.timeline = Timeline(_TRACED_BATCHES)
        self.hub = Hub(directory)
        self.plans = {self.supervisor.add(worker.stage): worker for worker in deployment.workers}
        self.processes: dict[str, Gang] = {}
        self._environment = environment
        # A worker that joins a running server must not measure its own: that writes to the arena.
        self._costs = {stage: plan.costs for stage, plan in deployment.stages.items()}
        self._arenas = {
            stage: [
                create_arena(f"{stage}-{rank}", deployment.arena_tokens, plan.token_bytes) for rank in range(plan.ranks)
            ]
            for stage, plan in deployment.stages.items()
        }
        self._turns = {name: Turns() for name in set(map(self._turn_of, deployment.workers))}
        self.supervise()
        while self._turns:
            self._turns.popitem()[1].close()

    def is_loaded(self) -> bool:
        """For the server's start, when a worker's failure is the launch's."""
        for worker_id, post in self.supervisor.posts.items():
            if post.last_failure and not post.spec:
                raise RuntimeError(f"worker {worker_id} {post.last_failure}; its own log is above")
        return all(post.spec for post in self.supervisor.posts.values())

    def add(self, stage: Stage, gpu: int | None) -> str:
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
                self._costs[report.stage] = report.profile
            yield self.supervisor.receive(worker_id, report, now)

    def supervise(self) -> list[Request]:
        """Reap, kill and start workers. Returns the requests that have crashed too many, for the caller to end."""
        for worker_id, process in list(self.processes.items()):
            if (code := process.poll()) is not None:
                del self.processes[worker_id]
                if self.supervisor.posts[worker_id].state is not State.STOPPING:
                    logger.error("Worker %s %s", worker_id, describe_exit(code))
                self.supervisor.exited(worker_id, describe_exit(code), time.monotonic())
        culprits = []
        for order in self.supervisor.review(time.monotonic()):
            match order:
                case Start(worker_id):
                    self._start(worker_id)
                case Kill(worker_id, reason) if worker_id in self.processes:
                    logger.warning("Worker %s %s: stopping it", worker_id, reason)
                    self.processes[worker_id].kill()
                case Fail(request):
                    culprits.append(request)
        return culprits

    def stop(self) -> None:
        for process in self.processes.values():
            process.kill()
        for process in self.processes.values():
            process.wait()
        if self._template:
            self._template.close()
        for descriptor in chain.from_iterable(self._arenas.values()):
            os.close(descriptor)
        self.hub.close()

    def _start(self, worker_id: str) -> None:
        worker = self.plans[worker_id]
        members: list[Process] = []
        try:
            with ExitStack() as stack:
                for function, argument, descriptors in self._calls(worker_id, stack):
                    forked = self._template and self._template.spawn(function, argument, descriptors)
                    variables = {**self._environment, **worker.environment}
                    members.append(forked or spawn(function, argument, variables, descriptors))
            self.processes[worker_id] = Gang(members)
        except OSError as error:
            for member in members:
                stop(member)
            logger.error("Worker %s could not be started: %s", worker_id, error)
            self.supervisor.exited(worker_id, f"could not be started: {error}", time.monotonic())

    def _calls(self, worker_id: str, stack: ExitStack) -> Iterator[tuple[str, object, list[int]]]:
        """What each rank runs, with its argument and descriptors. `stack` closes our copies of those."""
        deployment, worker, own = self.deployment, self.plans[worker_id], self.supervisor.posts[worker_id].spec
        plan = deployment.stages[worker.stage]
        address = self.hub.invite(worker_id, plan.ranks)
        if not plan.server_args:
            sizes = plan.batch_limit or plan.max_batch, plan.pool_tokens, deployment.max_running_requests
            spec = Ready(worker.stage, *sizes, lookup.PAGE_SIZE, lookup.COSTS)
            yield f"{lookup.__name__}:run", (address, spec, deployment.policy.selective), []
            return
        costs = own.profile if own else self._costs[worker.stage]
        stack.callback(os.close, place := rendezvous.new_place())
        for rank, arena in enumerate(self._arenas[worker.stage]):
            descriptors = [arena, place]
            if self._turns and not rank:
                descriptors.append(self._turns[self._turn_of(worker)].join())
                stack.callback(os.close, descriptors[-1])
            yield f"{_RUNNER}:run_worker", Assignment(deployment, worker, address, rank, costs), descriptors

    def _turn_of(self, worker: WorkerPlan) -> str:
        """One name for a worker and those that share a device with it."""
        sharers = [each for each in self.deployment.workers if not set(each.devices).isdisjoint(worker.devices)]
        return min((name for each in sharers for name in each.devices), default="")
