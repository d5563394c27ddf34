"""What happened in a run, and the clients that drove it."""

import math
from collections import deque
from dataclasses import dataclass, field

from sglang_nebula.protocol.counters import Counters
from sglang_nebula.protocol.workers import Copy, Pass
from sglang_nebula.tools.sim.workload import Job, Workload


@dataclass(slots=True, eq=False)
class Life:
    """One request, as its client sees it."""

    arrived_at: float
    job: Job
    first_token_at: float = 0.0
    ended_at: float = 0.0
    tokens: int = 0
    client: int = 0  # under a load in phases
    longest_wait_s: float = 0.0  # for a token; kept only for the draft model's own requests


@dataclass
class Records:
    lives: list[Life] = field(default_factory=list)
    own_lives: list[Life] = field(default_factory=list)
    passes: list[Pass] = field(default_factory=list)
    copies: list[Copy] = field(default_factory=list)
    restored_bytes: int = 0
    migrations: int = 0
    counters: Counters | None = None  # of a pipeline
    totals: Counters = field(default_factory=Counters)  # of the pools


class Clients:
    """The queue of requests that have been sent, or are due to be."""

    def __init__(self, workload: Workload, records: Records, start: float = 0.0) -> None:
        self._records, self._jobs = records, workload.jobs()
        self._queue = deque(Life(start + time, next(self._jobs)) for time in workload.arrivals())
        self._unsent = workload.requests - len(self._queue)
        self.unfinished = workload.requests

    def advance(self, now: float) -> None:
        """Time has passed."""

    def next_arrival(self) -> float:
        return self._queue[0].arrived_at if self._queue else math.inf

    def due(self, now: float) -> Life | None:
        # Within the virtual clock's resolution.
        return self._queue[0] if self._queue and self._queue[0].arrived_at <= now + 1e-9 else None

    def take(self, now: float) -> Life | None:
        return self.due(now) and self._queue.popleft()

    def finish(self, life: Life, now: float) -> None:
        life.ended_at = now
        self._records.lives.append(life)
        self.unfinished -= 1
        if self._unsent:
            self._unsent -= 1
            self._queue.append(Life(now, next(self._jobs)))


class SwingingClients(Clients):
    """In each phase the first so many send a request when their last one ends. The others finish theirs, and stop."""

    def __init__(self, workload: Workload, records: Records, start: float = 0.0) -> None:
        self._records, self._jobs = records, workload.jobs()
        self._queue = deque()
        self._phases = deque(zip((start + each for each in workload.arrivals()), (*workload.phases, 0), strict=True))
        self._num_clients, self._sending = 0, set[int]()
        self.unfinished = 1  # requests, and one more until the last phase is over

    def advance(self, now: float) -> None:
        while self._phases and self._phases[0][0] <= now + 1e-9:
            start, self._num_clients = self._phases.popleft()
            self.unfinished -= not self._phases
            for client in range(self._num_clients):
                if client not in self._sending:
                    self._send(client, start)

    def next_arrival(self) -> float:
        return self._queue[0].arrived_at if self._queue else self._phases[0][0] if self._phases else math.inf

    def finish(self, life: Life, now: float) -> None:
        self.advance(now)
        life.ended_at = now
        self._records.lives.append(life)
        self._sending.remove(life.client)
        self.unfinished -= 1
        if life.client < self._num_clients:
            self._send(life.client, now)

    def _send(self, client: int, now: float) -> None:
        self._sending.add(client)
        self._queue.append(Life(now, next(self._jobs), client=client))
        self.unfinished += 1


def clients_of(workload: Workload, records: Records, start: float = 0.0) -> Clients:
    return (SwingingClients if workload.phases else Clients)(workload, records, start)
