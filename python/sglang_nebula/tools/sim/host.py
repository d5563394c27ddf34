"""The centre of a modelled server: the real `Router`, with the clients and the relay around it."""

from itertools import count

from sglang_nebula.policy.router.admission import QueueLimits
from sglang_nebula.policy.router.records import Request
from sglang_nebula.policy.router.router import Router
from sglang_nebula.protocol.counters import Counters
from sglang_nebula.protocol.leases import Progress
from sglang_nebula.protocol.rounds import Proposals
from sglang_nebula.protocol.routes import Message, Outbox
from sglang_nebula.protocol.sampling import Sampling
from sglang_nebula.protocol.stage import DRAFT, TARGET, Stage
from sglang_nebula.protocol.streams import Finished, Output
from sglang_nebula.protocol.workers import Endpoint, Heartbeat
from sglang_nebula.tools.sim.background import Background
from sglang_nebula.tools.sim.prefixes import prompt_of
from sglang_nebula.tools.sim.records import Life, Records, clients_of
from sglang_nebula.tools.sim.scenario import UNLIMITED, Scenario

# Leases keep timers running, so a run that has stalled would otherwise never end.
_STALL_S = 3600.0


class Host:
    def __init__(self, scenario: Scenario, relay: Endpoint | None = None) -> None:
        policy = scenario.policy()
        limits = {TARGET: QueueLimits(running=scenario.layout.max_running or UNLIMITED), DRAFT: QueueLimits()}
        answering = {stage: limits[stage] for stage in policy.answering_stages}
        self.router = Router(policy, scenario.arena_tokens, answering, relay)
        self.records = Records()
        self._scenario, self._workload = scenario, scenario.workload
        self._ids = count(1)
        self._lives: dict[int, Life] = {}
        self._counters: dict[str, Counters] = {}

    def start(self, now: float) -> None:
        self.clients = clients_of(self._workload, self.records, now)
        self._background = Background(self._scenario, self.records.own_lives, now)
        self._served_at = now

    @property
    def wake_at(self) -> float:
        """When to call `plan` again, even if no message has come."""
        return min(self.router.wake_at, self._background.next_burst_at, self.clients.next_arrival())

    def receive(self, sender: str, message: Message, now: float) -> None:
        """A message to the router or to the relay."""
        if isinstance(message, Output):
            self._stream(message, now)
        elif isinstance(message, Progress | Proposals):
            self.router.receive(message, now)
        elif isinstance(message, Heartbeat):
            self.router.heard(sender, message)
            self._counters[sender] = message.counters
            self.records.passes += [each for each in message.passes if each.end > each.start]
            self.records.copies += message.copies

    def plan(self, now: float) -> Outbox:
        self.clients.advance(now)
        while life := self.clients.take(now):
            self._submit(life, TARGET, now)
            self._served_at = now
        for life in self._background.arrivals(now):
            self._submit(life, DRAFT, now)
        if now - self._served_at > _STALL_S and self.router.models[TARGET].requests:
            self.check_finished()
        return self.router.plan(now)

    def is_idle_for(self, seconds: float, now: float) -> bool:
        return not self._lives and now - self._served_at > seconds

    def check_finished(self) -> None:
        if self.clients.unfinished:
            raise RuntimeError(f"the policy stalled with {self.clients.unfinished} requests unfinished")

    def close(self) -> Records:
        """Call this when every worker's last heartbeat has been received."""
        records = self.records
        records.passes.sort(key=lambda each: each.start)
        records.copies.sort(key=lambda each: each.start)
        records.totals = sum(self._counters.values(), self.router.counters)
        records.restored_bytes, records.migrations = records.totals.restored_bytes, records.totals.migrations
        return records

    def _submit(self, life: Life, stage: Stage, now: float) -> None:
        number, job = next(self._ids), life.job
        self._lives[number] = life
        max_length, sampling = job.prompt_tokens + job.new_tokens, Sampling(prompt_length=job.prompt_tokens)
        request = Request(number, prompt_of(job, number), max_length, sampling, stage=stage, speculate=stage is TARGET)
        self.router.submit(request, now)

    def _stream(self, output: Output, now: float) -> None:
        if not self.clients.unfinished:
            return
        finished, is_own = [], output.stage is DRAFT
        for request, num_tokens in zip(output.requests, memoryview(output.body).cast("q"), strict=True):
            life = self._lives[request]
            if not life.tokens:
                life.first_token_at = now
            life.tokens += num_tokens
            if is_own:
                self._background.answered(life, now)
            if life.tokens >= life.job.new_tokens:
                finished.append(request)
                del self._lives[request]
                if not is_own:
                    self.clients.finish(life, now)
        if finished:
            self.router.receive(Finished(finished), now)
        if not is_own:
            self._served_at = now
        if not self.clients.unfinished:
            self._background.stop(now)
