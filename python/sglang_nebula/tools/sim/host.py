"""Stands where SGLang's Scheduler does in a server: admits requests, ends them, and keeps the records.

Host memory is unlimited, and no two requests share a prefix.
"""

from array import array
from itertools import count

from sglang_nebula.core.messages import Report
from sglang_nebula.core.outbox import Commands
from sglang_nebula.core.pages import VALID, PageLedger
from sglang_nebula.core.request import Request
from sglang_nebula.core.scheduler import Scheduler
from sglang_nebula.policy.timeline import Timeline
from sglang_nebula.policy.settings import MAX_RUNNING_REQUESTS
from sglang_nebula.protocol.stage import DRAFT, Stage
from sglang_nebula.tools.sim.background import Background
from sglang_nebula.tools.sim.records import Clients, Life, Records
from sglang_nebula.tools.sim.scenario import UNLIMITED, Scenario


class Host:
    def __init__(self, scenario: Scenario) -> None:
        workload = scenario.workload
        self._scenario = scenario
        self._length = workload.prompt_tokens + workload.new_tokens
        self.records = Records()
        last_page = self._pages(workload.requests - 1)[-1]
        num_own = MAX_RUNNING_REQUESTS if workload.draft_load else 0
        own_pages = range(last_page + 1, last_page + 1 + num_own * self._length)
        self.core = Scheduler(scenario.core_policy(), PageLedger(own_pages.stop - 1))
        self._background = Background(scenario, self.core.pages, own_pages, self.records.own_lives)
        for stage in Stage if scenario.ideal else ():
            self.core.pages.mark(stage, self._pages(0), VALID)
        self._lives: dict[int, Life] = {}
        self._epochs, self._own_epochs = count(), count(workload.requests)
        self._timeline = Timeline()

    def start(self, now: float) -> None:
        self.clients = Clients(self._scenario.workload, self.records, now)
        self._background.start(now)

    def receive(self, worker_id: str, report: Report, now: float) -> None:
        if worker := self.core.workers.get(worker_id):
            self._timeline.observe(worker, report, now)
        for verdict in self.core.receive(worker_id, report, now):
            request = verdict.request
            if request.author is DRAFT:
                if verdict.outcome.tokens and self._background.answered(request, now):
                    self.core.remove(request.epoch)
                continue
            if verdict.ends_prefill:
                self._lives[request.epoch].first_token_at = now
            if len(request.tokens) >= request.max_length:
                self._finish(request, now)

    def commands(self, now: float) -> Commands:
        limit = self._scenario.layout.max_running or UNLIMITED
        core = self.core
        while len(self._lives) < limit and core.wants_prefill and not core.num_parked:
            if (life := self.clients.take(now)) is None:
                break
            self._admit(life, now)
        if self._background.next_burst_at is not None:
            for request in self._background.arrivals(self._own_epochs, now):
                core.admit(request, now)
        return core.plan(now)

    def wake_at(self, now: float) -> float | None:
        """When to call `commands` again, even if no report has come."""
        times = (self.core.wake_at, self.clients.next_arrival(), self._background.next_burst_at)
        return min((time for time in times if time is not None and time > now), default=None)

    def close(self) -> Records:
        if self.clients.unfinished:
            raise RuntimeError(f"the scheduler stalled with {self.clients.unfinished} requests unfinished")
        self.records.passes, self.records.copies = list(self._timeline.passes), list(self._timeline.copies)
        self.records.restored_bytes = self.core.counters.restored_bytes
        self.records.migrations = self.core.counters.migrations
        return self.records

    def _pages(self, epoch: int) -> range:
        """If KV moves for nothing, the host always has it, and one set of pages can stand for every request's."""
        first = 1 if self._scenario.ideal else 1 + epoch * self._length
        return range(first, first + self._length)

    def _admit(self, life: Life, now: float) -> None:
        epoch, prompt_tokens = next(self._epochs), self._scenario.workload.prompt_tokens
        # A byte a token, as a large run spends much of its time waiting for memory.
        request = Request(epoch, array("B", bytes(prompt_tokens)), self._pages(epoch), self._length)
        self._lives[epoch] = life
        if self._scenario.ideal:
            request.commit([0], self.core.policy)
            life.first_token_at = now
        self.core.admit(request, now)

    def _finish(self, request: Request, now: float) -> None:
        self.core.remove(request.epoch)
        life = self._lives.pop(request.epoch)
        life.tokens = len(request.tokens) - self._scenario.workload.prompt_tokens
        self.clients.finish(life, now)
        if not self.clients.unfinished:
            self._background.stop(now)
