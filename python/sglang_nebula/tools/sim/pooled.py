"""The production core under a virtual clock. A message's whole round trip is charged to the reports."""

from dataclasses import dataclass, field
from functools import partial

from sglang_nebula.core.messages import (
    Command,
    Done,
    Drop,
    Input,
    Prepare,
    Ready,
    Report,
    Restore,
    Started,
    Transfer,
    Work,
    Written,
)
from sglang_nebula.tools.sim.clock import Clock
from sglang_nebula.tools.sim.device import Device
from sglang_nebula.tools.sim.host import Host
from sglang_nebula.tools.sim.records import Records
from sglang_nebula.tools.sim.scenario import Scenario


class _Machine:
    def __init__(self, scenario: Scenario) -> None:
        self.scenario = scenario
        self.clock = Clock()
        self.host = Host(scenario)


@dataclass(eq=False)
class _Batch:
    id: int
    num_awaited: int
    jobs: list[tuple[Work, bool]] = field(default_factory=list)  # with whether each ends a turn
    restored_at: float = 0.0
    restored: Transfer = field(default_factory=Transfer)


class _Link:
    """One direction of a worker's link, which carries one transfer at a time."""

    def __init__(self, clock: Clock, bytes_per_s: float, round_trip_s: float) -> None:
        self._clock, self._bytes_per_s, self._round_trip_s = clock, bytes_per_s, round_trip_s
        self.free_at = 0.0

    def carry(self, num_bytes: int) -> Transfer:
        seconds = num_bytes / self._bytes_per_s + (self._round_trip_s if num_bytes else 0.0)
        self.free_at = max(self.free_at, self._clock.now) + seconds
        return Transfer(num_bytes, seconds)


class _Worker:
    """`worker.loop.Worker` without threads. No simulated request is aborted, so no DROP follows an INPUT."""

    def __init__(self, machine: _Machine, worker_id: str, spec: Ready) -> None:
        self._machine, self._clock, self._id = machine, machine.clock, worker_id
        self._token_bytes = spec.profile.token_bytes
        self._device = Device(worker_id, spec, machine.scenario.workload, machine.scenario.core_policy())
        self._round_trip_s = spec.profile.round_trip_s
        self._in = _Link(machine.clock, spec.profile.restore_bytes_per_s, self._round_trip_s)
        self._out = _Link(machine.clock, spec.profile.write_back_bytes_per_s, self._round_trip_s)
        self._prepared = _Batch(0, 0)
        self._free_at = 0.0

    def handle(self, command: Command) -> None:
        batch = self._prepared
        match command:
            case Prepare():
                self._prepared = _Batch(command.batch, len(command.members))
            case Restore():
                moved = self._in.carry(sum(len(span.pages) for span in command.spans) * self._token_bytes)
                batch.restored = batch.restored.plus(moved.num_bytes, moved.seconds)
                batch.restored_at = self._in.free_at
            case Input():
                # It reads each request's length from the core, and so need not keep their tokens.
                requests = self._machine.host.core.requests
                batch.jobs += [(work, work.end == len(requests[work.epoch].tokens)) for work in command.work]
                self._count_off(batch, len(command.work))
            case Drop():
                self._count_off(batch, len(command.epochs))

    def _count_off(self, batch: _Batch, members: int) -> None:
        batch.num_awaited -= members
        if batch.num_awaited == 0:
            otherwise_at = max(self._clock.now, self._free_at)
            kv_wait_s = max(batch.restored_at - otherwise_at, 0.0)
            self._clock.at(otherwise_at + kv_wait_s, partial(self._start, batch, kv_wait_s))

    def _start(self, batch: _Batch, kv_wait_s: float) -> None:
        done = Done(batch.id, *self._device.run(batch.jobs))
        self._free_at = self._clock.now + done.seconds
        self._clock.at(self._free_at, partial(self._finish, batch, done))
        self._report(Started(batch.id, kv_wait_s))

    def _finish(self, batch: _Batch, done: Done) -> None:
        self._report(done)
        tokens = 0
        for (work, _), outcome in zip(batch.jobs, done.outcomes, strict=True):
            if work.write_back.pages:
                tokens += max(work.end + outcome.accepted - work.write_back.start, 0)
        moved = self._out.carry(tokens * self._token_bytes)
        written = Written(batch.id, batch.restored, moved, self._out.free_at - batch.restored_at)
        self._clock.at(self._out.free_at, partial(self._report, written))

    def _report(self, report: Report) -> None:
        if self._round_trip_s:
            self._clock.at(self._clock.now + self._round_trip_s, partial(self._deliver, report))
        else:
            self._deliver(report)

    def _deliver(self, report: Report) -> None:
        self._machine.host.receive(self._id, report, self._clock.now)


def simulate_pooled(scenario: Scenario) -> Records:
    machine = _Machine(scenario)
    host, clock, workers = machine.host, machine.clock, {}
    for worker_id, spec in scenario.pooled_workers().items():
        workers[worker_id] = _Worker(machine, worker_id, spec)
        host.receive(worker_id, spec, 0.0)
    host.start(0.0)
    alarms: set[float] = set()
    clock.at(0.0, lambda: None)
    while clock.advance():
        for worker_id, command in host.commands(clock.now):
            workers[worker_id].handle(command)
        if (time := host.wake_at(clock.now)) is not None and time not in alarms:
            alarms.add(time)
            # Just past it, so that rounding to the clock's tick cannot ring it early.
            clock.at(time + 1e-9, partial(alarms.remove, time))
    return host.close()
