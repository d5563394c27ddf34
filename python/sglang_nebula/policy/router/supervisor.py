"""Decides which workers should be started and killed, and leaves the doing to its caller.

starting ──READY──> ready ──drain──> draining
   ^   │              │ exit, silence    │ no work left
   │   └──────────────┴──> stopping <────┘
   └─────── waiting <─────────┤ the process is gone
                              └──> failed, if it has never been ready; or forgotten, if it was drained

A worker that has loaded is *updating* before it is ready, for as long as it lacks its peers' adapters or weights.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from enum import StrEnum
from itertools import count
from typing import NamedTuple, Protocol

from sglang_nebula.protocol.stage import Stage
from sglang_nebula.protocol.workers import Heartbeat, Ready


@dataclass(frozen=True, kw_only=True)
class Limits:
    silence_s: float = 10.0  # with no heartbeat from a worker
    batch_s: float = 300.0  # for one batch or copy
    start_s: float = 900.0  # without a sign of progress, until a worker has loaded
    outage_s: float = 300.0  # with no worker of a model, before its requests are refused
    # The wait before a restart doubles, until a worker has stayed up for `stable_s`.
    first_wait_s: float = 0.5
    longest_wait_s: float = 30.0
    stable_s: float = 60.0


class WorkerState(StrEnum):
    STARTING = "starting"
    UPDATING = "updating"
    READY = "ready"
    DRAINING = "draining"
    STOPPING = "stopping"
    WAITING = "waiting"
    FAILED = "failed"


_SERVING = (WorkerState.READY, WorkerState.DRAINING)
_LOADED = (WorkerState.UPDATING, *_SERVING)


@dataclass(slots=True)
class WorkerRecord:
    """A worker id, across the processes that serve under it."""

    stage: Stage
    state: WorkerState = WorkerState.STARTING
    since: float = 0.0
    wanted: bool = True
    spec: Ready | None = None  # of its latest process to have loaded
    generation: int = 0  # of that one
    restarts: int = 0
    wait_s: float = 0.0
    last_failure: str | None = None
    heard_at: float = 0.0
    stalled_s: float = 0.0


class Scheduler(Protocol):
    """Whatever gives the workers their work."""

    def add_worker(self, name: str, generation: int, spec: Ready) -> None: ...
    def has_work(self, name: str) -> bool: ...
    def retire(self, name: str, now: float) -> None: ...
    def fence(self, name: str, now: float) -> None: ...
    def exited(self, name: str) -> None: ...


class Start(NamedTuple):
    worker_id: str


class Kill(NamedTuple):
    """The caller answers with `exited`, once the process is gone."""

    worker_id: str
    reason: str


class ResizeError(ValueError):
    pass


class Supervisor:
    def __init__(self, scheduler: Scheduler, limits: Limits, answering_stages: Iterable[Stage]) -> None:
        self.workers: dict[str, WorkerRecord] = {}
        self.limits = limits
        self.needs_updates: Callable[[Stage], bool] = lambda stage: False  # of a worker that has just loaded
        self._scheduler = scheduler
        self._orders: list[Start | Kill] = []
        self._reviewed_at: float | None = None
        self._clock = 0.0  # the time for which we have been watching
        self._served_at = dict.fromkeys(answering_stages, 0.0)

    def ready(self, stage: Stage) -> list[WorkerRecord]:
        return [each for each in self.workers.values() if each.stage is stage and each.state is WorkerState.READY]

    def is_serving(self, worker_id: str) -> bool:
        return worker_id in self.workers and self.workers[worker_id].state in _SERVING

    def is_loaded(self, worker_id: str) -> bool:
        return worker_id in self.workers and self.workers[worker_id].state in _LOADED

    def is_responsive(self, stage: Stage) -> bool:
        """Whether it has a worker that is not deep into a batch, and so cannot be hanging unnoticed."""
        return any(each.stalled_s < self.limits.silence_s for each in self.ready(stage))

    @property
    def out_of_service(self) -> list[Stage]:
        """The stages whose clients have waited long enough for a worker."""
        overdue = (stage for stage, time in self._served_at.items() if self._clock - time > self.limits.outage_s)
        return [stage for stage in overdue if not self.ready(stage)]

    def add(self, stage: Stage) -> str:
        worker_id = next(name for number in count() if (name := f"{stage}-{number}") not in self.workers)
        self.workers[worker_id] = WorkerRecord(stage, since=self._clock)
        self._orders.append(Start(worker_id))
        return worker_id

    def drain(self, worker_id: str, now: float) -> None:
        """Remove a worker, once it has given its requests back."""
        worker = self.workers[worker_id]
        is_last = all(each is worker for each in self.ready(worker.stage))
        if worker.stage in self._served_at and worker.wanted and is_last:
            raise ResizeError(f"no {worker.stage} but {worker_id} could serve: add another, and wait until it is ready")
        worker.wanted = False
        if worker.state is WorkerState.READY:
            self._enter(worker, WorkerState.DRAINING)
            self._scheduler.retire(worker_id, now)
        elif worker.state in (WorkerState.WAITING, WorkerState.FAILED):
            del self.workers[worker_id]

    def receive(self, worker_id: str, generation: int, report: Ready | Heartbeat) -> bool:
        """Returns whether it is from a worker that serves. The caller has dropped those of earlier generations."""
        if (worker := self.workers.get(worker_id)) is None:
            return False
        if isinstance(report, Ready) and worker.state is WorkerState.STARTING and worker.wanted:
            worker.spec, worker.generation = report, generation
            self._enter(worker, WorkerState.UPDATING)
            if not self.needs_updates(worker.stage):
                self.admit(worker_id)
        worker.heard_at = self._clock
        worker.stalled_s = report.stalled_s if isinstance(report, Heartbeat) else 0.0
        return worker.state in _LOADED

    def progressed(self, worker_id: str) -> None:
        if (worker := self.workers.get(worker_id)) and worker.state is WorkerState.STARTING:
            worker.since = self._clock

    def admit(self, worker_id: str) -> None:
        """One that is updating has caught up."""
        worker = self.workers[worker_id]
        assert worker.spec
        self._enter(worker, WorkerState.READY)
        self._scheduler.add_worker(worker_id, worker.generation, worker.spec)

    def restart(self, worker_id: str, reason: str, now: float) -> None:
        self._fence(worker_id, reason, now)
        self._orders.append(Kill(worker_id, reason))

    def exited(self, worker_id: str, reason: str, now: float) -> None:
        """The worker's process is gone, so it can no longer touch the arena. Call `review` next."""
        worker = self.workers[worker_id]
        if worker.state is not WorkerState.STOPPING:
            self._fence(worker_id, reason, now)
        self._scheduler.exited(worker_id)
        if worker.wanted:
            self._enter(worker, WorkerState.WAITING if worker.spec else WorkerState.FAILED)
        else:
            del self.workers[worker_id]

    def review(self, now: float) -> list[Start | Kill]:
        """Call this several times a second, with all reports that have arrived received."""
        if self._reviewed_at is not None:
            # A longer gap means that this process was stalled, which is not the workers' fault.
            self._clock += min(now - self._reviewed_at, self.limits.silence_s / 4)
        self._reviewed_at = now
        self._served_at |= {stage: self._clock for stage in self._served_at if self.ready(stage)}
        for worker_id, worker in self.workers.items():
            if worker.state is WorkerState.WAITING and self._clock - worker.since >= worker.wait_s:
                worker.restarts += 1
                self._enter(worker, WorkerState.STARTING)
                self._orders.append(Start(worker_id))
            elif reason := next(self._reasons_to_kill(worker_id, worker), None):
                self.restart(worker_id, reason, now)
        orders, self._orders = self._orders, []
        return orders

    def _reasons_to_kill(self, worker_id: str, worker: WorkerRecord) -> Iterator[str]:
        limits = self.limits
        if worker.state in (WorkerState.STARTING, WorkerState.UPDATING) and not worker.wanted:
            yield "is drained"
        if worker.state is WorkerState.STARTING and self._clock - worker.since > limits.start_s:
            yield f"did not load, and made no progress for {limits.start_s:g} s"
        if worker.state is WorkerState.DRAINING and not self._scheduler.has_work(worker_id):
            yield "is drained"
        if worker.state in _LOADED and self._clock - worker.heard_at > limits.silence_s:
            yield f"was silent for {limits.silence_s:g} s"
        if worker.state in _SERVING and worker.stalled_s > limits.batch_s:
            yield f"did not finish a batch within {limits.batch_s:g} s"

    def _fence(self, worker_id: str, reason: str, now: float) -> None:
        worker, limits = self.workers[worker_id], self.limits
        was_stable = worker.state is WorkerState.READY and self._clock - worker.since > limits.stable_s
        worker.wait_s = min(max(0.0 if was_stable else 2 * worker.wait_s, limits.first_wait_s), limits.longest_wait_s)
        worker.last_failure = reason if worker.wanted else worker.last_failure
        if worker.state in _SERVING:
            self._scheduler.fence(worker_id, now)
        self._enter(worker, WorkerState.STOPPING)

    def _enter(self, worker: WorkerRecord, state: WorkerState) -> None:
        worker.state, worker.since = state, self._clock
