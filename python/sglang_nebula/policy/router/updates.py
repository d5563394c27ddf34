"""Calls that go to all targets, one call at a time: adapters, weights, memory and profiling.

A target that starts later is first told again what its peers have been told. Weights that were sent from another
process's memory cannot be, so it then waits for the next update.
"""

from collections import Counter, deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from itertools import count

from sglang_nebula.policy.router.router import Router
from sglang_nebula.policy.router.supervisor import Supervisor, WorkerState
from sglang_nebula.protocol.routes import Outbox
from sglang_nebula.protocol.stage import TARGET, Stage
from sglang_nebula.protocol.workers import Answer, Call

_PAUSER = "released memory"
_WEIGHTS = "weights"


class Effect(Enum):
    NONE = auto()
    LOADS_ADAPTER = auto()
    UNLOADS_ADAPTER = auto()
    READS_WEIGHTS = auto()  # from disk
    BEGINS_UPDATE = auto()
    RECEIVES_WEIGHTS = auto()  # from another process, between the beginning and the end of an update
    ENDS_UPDATE = auto()
    RELEASES = auto()  # one kind of memory
    RESUMES = auto()


@dataclass(eq=False)
class Order:
    # For each target, given all of their names. It raises ValueError if the call does not suit so many.
    bodies: Callable[[Sequence[str]], Sequence[bytes]]
    on_end: Callable[[Answer], None]
    effect: Effect = Effect.NONE
    subject: str = ""  # the adapter, or the kind of memory
    undo: "Order | None" = None  # if it succeeds on only some


@dataclass
class _Sent:
    order: Order
    number: int
    bodies: dict[str, bytes]
    answers: dict[str, Answer] = field(default_factory=dict)


class Updates:
    def __init__(self, router: Router, supervisor: Supervisor) -> None:
        self._router, self._supervisor = router, supervisor
        self._queue: deque[Order] = deque()
        self._sent: _Sent | None = None
        self._numbers = count(1)
        # For later targets, by subject.
        self._loaded: dict[str, bytes] = {}
        self._released: dict[str, bytes] = {}
        self._weights_are_in_memory = False
        # Of the targets that are updating: the answers that each owes to those calls, and which lack the weights.
        self._unanswered: Counter[str] = Counter()
        self._stale: set[str] = set()
        self._in_update: dict[str, bool] = {}  # those that have had all of it so far, with whether any weights
        supervisor.needs_updates = self._needs_updates

    def submit(self, order: Order) -> None:
        self._queue.append(order)

    def receive(self, worker: str, answer: Answer, now: float) -> None:
        if self._sent and answer.number == self._sent.number:
            self._sent.answers[worker] = answer
        elif answer.error:
            self._supervisor.restart(worker, f"could not catch up with the other targets: {answer.error}", now)
        elif self._unanswered[worker]:
            self._unanswered[worker] -= 1

    def plan(self, now: float) -> Outbox:
        """Call it before the router plans, and send these after what that returns."""
        if not (self._sent or self._queue or self._loaded or self._released or self._has_newcomers):
            return []
        targets = self._forget_the_dead()
        if self._sent and self._sent.bodies.keys() <= self._sent.answers.keys():
            sent, self._sent = self._sent, None
            self._conclude(sent, now)
            targets = self._forget_the_dead()
        if self._sent:
            return []
        messages = self._catch_up(targets)
        while self._queue and not self._sent and self._may_start(self._queue[0], now):
            messages += self._start(self._queue.popleft(), targets)
        return messages

    @property
    def _has_newcomers(self) -> bool:
        return self._weights_are_in_memory or any(
            each.state is WorkerState.UPDATING for each in self._supervisor.workers.values()
        )

    def _needs_updates(self, stage: Stage) -> bool:
        return stage is TARGET and bool(self._sent or self._loaded or self._released or self._weights_are_in_memory)

    def _forget_the_dead(self) -> list[str]:
        """Returns the targets that are alive. One that restarts is seen here, as that takes many calls of `plan`."""
        workers = self._supervisor.workers
        alive = [name for name in workers if workers[name].stage is TARGET and self._supervisor.is_loaded(name)]
        for by_worker in (self._unanswered, self._in_update, self._sent.bodies if self._sent else {}):
            for name in by_worker.keys() - alive:
                del by_worker[name]
        self._stale.intersection_update(alive)
        return alive

    def _catch_up(self, targets: list[str]) -> Outbox:
        messages: Outbox = []
        for name in (each for each in targets if self._supervisor.workers[each].state is WorkerState.UPDATING):
            if name not in self._unanswered:
                calls = [Call(0, body) for body in (*self._loaded.values(), *self._released.values())]
                messages += [(name, each) for each in calls]
                self._unanswered[name] = len(calls)
                self._stale.update([name] if self._weights_are_in_memory else ())
            if not (self._unanswered[name] or name in self._stale):
                del self._unanswered[name]
                self._supervisor.admit(name)
        return messages

    def _may_start(self, order: Order, now: float) -> bool:
        """Before memory is released, all requests go back to the queue."""
        if order.effect is not Effect.RELEASES:
            return True
        self._router.pause(now, retract=True, by=_PAUSER)
        return not self._router.has_leases

    def _start(self, order: Order, targets: list[str]) -> Outbox:
        is_released = order.subject in self._released
        if order.effect is (Effect.RELEASES if is_released else Effect.RESUMES):
            order.on_end(Answer(0, None))
            return []
        try:
            bodies = dict(zip(targets, order.bodies(targets), strict=True))
        except ValueError as error:
            order.on_end(Answer(0, str(error)))
            return []
        if order.effect in (Effect.READS_WEIGHTS, Effect.RECEIVES_WEIGHTS, Effect.RELEASES):
            self._router.forget_target_kv()
        if order.effect is Effect.RELEASES:
            self._router.flush()
        self._sent = _Sent(order, next(self._numbers), bodies)
        return [(name, Call(self._sent.number, body)) for name, body in bodies.items()]

    def _conclude(self, sent: _Sent, now: float) -> None:
        """A target that is stale anyway cannot fail a call. No two that serve may be left with different weights."""
        order, answers = sent.order, {name: sent.answers[name] for name in sent.bodies}
        done = [name for name, each in answers.items() if not each.error]
        failed = [name for name, each in answers.items() if each.error and name not in self._stale]
        if not done or (failed and order.effect in (Effect.NONE, Effect.LOADS_ADAPTER)):
            if done and order.undo:
                self._queue.appendleft(order.undo)
            order.on_end(answers[(failed or list(answers))[0]] if answers else Answer(0, "no target is running"))
        else:
            for name in failed:
                self._supervisor.restart(name, f"has failed where other targets succeeded: {answers[name].error}", now)
            self._record(order, done, sent.bodies[done[0]])
            order.on_end(answers[done[0]])
        if not self._released and order.effect in (Effect.RELEASES, Effect.RESUMES):
            self._router.resume(by=_PAUSER)

    def _record(self, order: Order, done: list[str], body: bytes) -> None:
        match order.effect:
            case Effect.LOADS_ADAPTER:
                self._loaded[order.subject] = body
            case Effect.UNLOADS_ADAPTER:
                if self._loaded.pop(order.subject, None) is None:  # it is among those that every target starts with
                    self._loaded[f"without {order.subject}"] = body
            case Effect.READS_WEIGHTS:
                self._loaded[_WEIGHTS], self._weights_are_in_memory = body, False
                self._stale.difference_update(done)
            case Effect.BEGINS_UPDATE:
                self._in_update = dict.fromkeys(done, False)
            case Effect.RECEIVES_WEIGHTS:
                self._weights_are_in_memory = True
                self._in_update = {name: True for name in self._in_update if name in done}
            case Effect.ENDS_UPDATE:
                self._stale.difference_update(name for name in done if self._in_update.get(name))
            case Effect.RELEASES:
                self._released[order.subject] = body
            case Effect.RESUMES:
                del self._released[order.subject]
        if order.effect in (Effect.READS_WEIGHTS, Effect.RECEIVES_WEIGHTS):
            self._router.forget_target_kv()
