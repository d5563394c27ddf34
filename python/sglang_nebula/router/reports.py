"""What the workers' heartbeats add up to."""

from collections.abc import Iterable

from sglang_nebula.policy.timeline import Timeline
from sglang_nebula.protocol.counters import Counters
from sglang_nebula.protocol.workers import Copy, Heartbeat, Pass

_TRACED_BATCHES = 8192


class Reports:
    def __init__(self) -> None:
        self.timeline = Timeline(_TRACED_BATCHES)
        self.latest: dict[str, Heartbeat] = {}
        self._of_exited = Counters()
        self._number = 0
        self._asked: dict[str, int] = {}  # the probe that each has yet to answer

    @property
    def counters(self) -> Counters:
        return sum((each.counters for each in self.latest.values()), self._of_exited)

    @property
    def is_fresh(self) -> bool:
        return self._number not in self._asked.values()

    def begin_probe(self, workers: Iterable[str]) -> list[tuple[str, int]]:
        """A worker that has yet to answer an earlier probe may be frozen, and is not waited for again."""
        self._number += 1
        probes = [(worker, self._number) for worker in workers if worker not in self._asked]
        self._asked.update(probes)
        return probes

    def add(self, worker: str, heartbeat: Heartbeat, now: float) -> None:
        self.latest[worker] = heartbeat
        # A probe is lost if it comes before the worker's socket has connected, so one that is overdue ends too.
        if heartbeat.probe >= self._asked.get(worker, 0) or self._asked[worker] < self._number:
            self._asked.pop(worker, None)
        shift = now - heartbeat.now
        for name, stage, start, end, size, rounds, kv_wait_s in heartbeat.passes:
            self.timeline.add(Pass(name, stage, start + shift, end + shift, size, rounds, kv_wait_s))
        self.timeline.copies += (
            Copy(name, kind, start + shift, end + shift) for name, kind, start, end in heartbeat.copies
        )

    def exited(self, worker: str) -> None:
        self._asked.pop(worker, None)
        if heartbeat := self.latest.pop(worker, None):
            self._of_exited += heartbeat.counters
