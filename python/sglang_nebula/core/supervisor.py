"""Decides which workers should be started and killed. Like the scheduler, it leaves the doing to its caller.

starting ──READY──> ready ──drain──> draining
   ^   │              │ exit, silence    │ last WRITTEN
   │   └──────────────┴──> stopping <────┘
   └─────── waiting <─────────┤ the process is gone
                              └──> failed, if it has never been ready; or forgotten, if it was drained
"""

from collections.abc import Iterator
from dataclasses import dataclass
from enum import StrEnum
from itertools import count
from typing import NamedTuple

from sglang_nebula.core.messages import Heartbeat, Ready, Report
from sglang_nebula.core.pipeline.scheduler import PipelineScheduler
from sglang_nebula.core.request import Request
from sglang_nebula.core.scheduler import Scheduler, Verdict
from sglang_nebula.protocol.stage import Stage


@dataclass(frozen=True, kw_only=True)
class Limits:
    silence_s: float = 10.0  # with no message from a worker
    batch_s: float = 300.0  # from a batch's last input to its WRITTEN
    start_s: float = 900.0  # from a worker's start to its READY
    outage_s: float = 300.0  # with no worker of a model, before its requests are refused
    # The wait before a restart doubles, until a worker has stayed up for `stable_s`.
    first_wait_s: float = 0.5
    longest_wait_s: float = 30.0
    stable_s: float = 60.0


class State(StrEnum):
    STARTING = "starting"
    READY = "ready"
    DRAINING = "draining"
    STOPPING = "stopping"
    WAITING = "waiting"
    FAILED = "failed"


@dataclass(slots=True)
class Post:
    """A worker id, across the processes that serve under it."""

    stage: Stage
    state: State = State.STARTING
    since: float = 0.0
    wanted: bool = True
    spec: Ready | None = None  # of its latest process to have loaded
    restarts: int = 0
    wait_s: float = 0.0
    last_failure: str | None = None
    heard_at: float = 0.0
    owed_batch: int | None = None
    owed_since: float = 0.0


class Start(NamedTuple):
    worker_id: str


class Kill(NamedTuple):
    """The caller answers with `exited`, once the process is gone."""

    worker_id: str
    reason: str


class Fail(NamedTuple):
    """This request crashes the workers that must answer it. The caller ends it."""

    request: Request


Order = Start | Kill | Fail


class ResizeError(ValueError):
    pass


class Supervisor:
    def __init__(self, scheduler: Scheduler | PipelineScheduler, limits: Limits) -> None:
        self.posts: dict[str, Post] = {}
        self.limits = limits
        self._scheduler = scheduler
        self._orders: list[Order] = []
        self._reviewed_at: float | None = None
        self._clock = 0.0  # the time for which we have been watching
        self._served_at = dict.fromkeys(scheduler.policy.authors, 0.0)

    def ready(self, stage: Stage) -> list[Post]:
        return [post for post in self.posts.values() if post.stage is stage and post.state is State.READY]

    def is_responsive(self, stage: Stage) -> bool:
        """Whether it has a worker that is not deep into a batch, and so cannot be hanging unnoticed."""
        return any(self._clock - post.owed_since < self.limits.silence_s for post in self.ready(stage))

    @property
    def out_of_service(self) -> list[Stage]:
        """The authors for which requests have waited long enough."""
        overdue = (stage for stage, time in self._served_at.items() if self._clock - time > self.limits.outage_s)
        return [stage for stage in overdue if not self.ready(stage)]

    def add(self, stage: Stage) -> str:
        worker_id = next(name for number in count() if (name := f"{stage}-{number}") not in self.posts)
        self.posts[worker_id] = Post(stage, since=self._clock)
        self._orders.append(Start(worker_id))
        return worker_id

    def drain(self, worker_id: str, now: float) -> None:
        """Remove a worker, once it has finished its batches and written their KV back."""
        post = self.posts[worker_id]
        if post.stage in self._served_at and post.wanted and all(each is post for each in self.ready(post.stage)):
            raise ResizeError(f"no {post.stage} but {worker_id} could serve: add another, and wait until it is ready")
        post.wanted = False
        if post.state is State.READY:
            self._enter(post, State.DRAINING)
            self._scheduler.retire(worker_id, now)
        elif post.state in (State.WAITING, State.FAILED):
            del self.posts[worker_id]

    def receive(self, worker_id: str, report: Report, now: float) -> list[Verdict]:
        """In place of the scheduler's. The caller has dropped the reports of earlier generations."""
        post, is_ready = self.posts.get(worker_id), isinstance(report, Ready)
        if post is None or (is_ready and not (post.state is State.STARTING and post.wanted)):
            self._scheduler.counters.stale_reports += 1
            return []
        post.heard_at = self._clock
        if isinstance(report, Ready):
            post.spec = report
            self._enter(post, State.READY)
        return [] if isinstance(report, Heartbeat) else self._scheduler.receive(worker_id, report, now)

    def exited(self, worker_id: str, reason: str, now: float) -> None:
        """The worker's process is gone, so it can no longer touch the arena. Call `review` next."""
        post = self.posts[worker_id]
        if post.state is not State.STOPPING:
            self._fence(worker_id, reason, now)
        self._scheduler.bury(worker_id)
        if post.wanted:
            self._enter(post, State.WAITING if post.spec else State.FAILED)
        else:
            del self.posts[worker_id]

    def review(self, now: float) -> list[Order]:
        """Call this several times a second, with all reports that have arrived received."""
        if self._reviewed_at is not None:
            # A longer gap means that this process was stalled, which is not the workers' fault.
            self._clock += min(now - self._reviewed_at, self.limits.silence_s / 4, self.limits.batch_s / 4)
        self._reviewed_at = now
        self._served_at |= {stage: self._clock for stage in self._served_at if self.ready(stage)}
        for worker_id, post in self.posts.items():
            if post.state is State.WAITING and self._clock - post.since >= post.wait_s:
                post.restarts += 1
                self._enter(post, State.STARTING)
                self._orders.append(Start(worker_id))
            elif reason := next(self._reasons_to_kill(worker_id, post), None):
                self._kill(worker_id, reason, now)
        orders, self._orders = self._orders, []
        return orders

    def _reasons_to_kill(self, worker_id: str, post: Post) -> Iterator[str]:
        limits = self.limits
        if post.state is State.STARTING and not post.wanted:
            yield "is drained"
        if post.state is State.STARTING and self._clock - post.since > limits.start_s:
            yield f"did not load within {limits.start_s:g} s"
        if (worker := self._scheduler.workers.get(worker_id)) is None:
            return
        oldest = worker.batches[next(iter(worker.batches))] if worker.batches else None
        if oldest is None and post.state is State.DRAINING:
            yield "is drained"
        if self._clock - post.heard_at > limits.silence_s:
            yield f"was silent for {limits.silence_s:g} s"
        owed = oldest.id if oldest and oldest.has_input else None
        if owed is None or owed != post.owed_batch:
            post.owed_batch, post.owed_since = owed, self._clock
        if self._clock - post.owed_since > limits.batch_s:
            yield f"did not finish a batch within {limits.batch_s:g} s"

    def _kill(self, worker_id: str, reason: str, now: float) -> None:
        self._fence(worker_id, reason, now)
        self._orders.append(Kill(worker_id, reason))

    def _fence(self, worker_id: str, reason: str, now: float) -> None:
        post, limits = self.posts[worker_id], self.limits
        was_stable = post.state is State.READY and self._clock - post.since > limits.stable_s
        post.wait_s = min(max(0.0 if was_stable else 2 * post.wait_s, limits.first_wait_s), limits.longest_wait_s)
        post.last_failure = reason if post.wanted else post.last_failure
        self._enter(post, State.STOPPING)
        if worker_id in self._scheduler.workers:
            self._orders += map(Fail, self._scheduler.fence(worker_id, now))

    def _enter(self, post: Post, state: State) -> None:
        post.state, post.since = state, self._clock
