"""Runs the server's pipeline scheduler in virtual time, with limited KV. A retracted request is computed again."""

from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import islice

from sglang_nebula.policy.costs import Load
from sglang_nebula.policy.forecast import Forecast, Outlook
from sglang_nebula.policy.length_aware import LengthAwareAdmission
from sglang_nebula.policy.settings import MAX_RUNNING_REQUESTS
from sglang_nebula.protocol.counters import Counters
from sglang_nebula.protocol.stage import TARGET
from sglang_nebula.protocol.workers import Pass, Ready
from sglang_nebula.spexis.chain import Chain
from sglang_nebula.spexis.scheduler import PipelineScheduler
from sglang_nebula.spexis.settings import PipelinePolicy
from sglang_nebula.tools.sim.clock import Clock
from sglang_nebula.tools.sim.prefixes import RadixCache
from sglang_nebula.tools.sim.records import Clients, Life, Records
from sglang_nebula.tools.sim.reserve import Reserve
from sglang_nebula.tools.sim.scenario import UNLIMITED, Scenario, ScenarioError
from sglang_nebula.tools.sim.stages import PRECISIONS, Stages

_WORKER = "target-0"


@dataclass(eq=False, slots=True)
class _Admitted:
    life: Life
    asked_tokens: int
    num_uncomputed: int  # of its prefill
    predict: Callable[[int], int] | None
    chain: "Chain[_Admitted] | None" = None

    @property
    def length(self) -> int:
        return self.life.job.prompt_tokens + self.life.tokens

    @property
    def outlook(self) -> Outlook:
        output = self.life.tokens
        hint = self.predict(self.life.job.new_tokens - output) if self.predict and self.chain else 0
        return Outlook(self.length, output, self.asked_tokens - output, hint)


class PipelineHost:
    def __init__(self, scenario: Scenario) -> None:
        layout, workload = scenario.layout, scenario.workload
        self._workload, self._cache = workload, RadixCache()
        self._capacity = layout.kv_tokens or scenario.split.kv_tokens(scenario.profile)
        longest = max(
            job.prompt_tokens + workload.asked_tokens(job) for job in islice(workload.jobs(), workload.requests)
        )
        if longest > self._capacity:
            room = max(self._capacity, 0)
            raise ScenarioError(f"a request needs KV for {longest} tokens, but the stages have room for {room}")
        speculates = layout.policy == "spexis"
        policy = PipelinePolicy(
            depth=layout.pp_size - 1 if speculates else 0,
            stages=layout.pp_size,
            drop_share=layout.drop_share if speculates else 1.0,
            prefill_chunk=layout.prefill_chunk,
        )
        self._limit = layout.max_running or MAX_RUNNING_REQUESTS
        self._policy, self._predicts = policy, layout.length_aware == "predictor"
        self._held, self._counters = 0, Counters()
        self._costs = scenario.split.costs(scenario.profile, guesses=speculates)
        spec = Ready(TARGET, layout.target_batch or UNLIMITED, self._capacity, self._limit, 1, self._costs)
        self._pipeline: PipelineScheduler[_Admitted] = PipelineScheduler(policy, spec, self._counters)
        forecast = Forecast(layout.pp_size, PRECISIONS if self._predicts else ())
        self._by_length = None if layout.length_aware == "off" else LengthAwareAdmission(self._capacity, forecast)
        self._reserve, self._is_full = Reserve(layout.reserve), False
        self._clock, self._records = Clock(), Records()
        self._stages = Stages(scenario, self._clock, self._passed, self._judged)
        self._clients = Clients(workload, self._records)
        self._waiting: deque[Life] = deque()
        self._running: dict[_Admitted, None] = {}
        self._prefills: deque[list[_Admitted]] = deque()  # for each step in flight, those whose prefills it ends
        self._chunked: _Admitted | None = None
        self._is_computing = self._rounds_are_due = False  # the first stage

    def run(self) -> Records:
        for time in self._workload.arrivals():
            self._clock.at(time, lambda: None)
        while self._clock.advance():
            while life := self._clients.take(self._clock.now):
                self._waiting.append(life)
            if self._pipeline.has_room and not self._is_computing:
                self._is_computing = self._launch()
        if self._clients.unfinished:
            raise RuntimeError(f"the scheduler stalled with {self._clients.unfinished} requests unfinished")
        self._records.counters = self._counters
        return self._records

    def _launch(self) -> bool:
        """A prefill goes first, but running requests get a step between the chunks of a long one."""
        pipeline = self._pipeline
        whole, num_tokens = ([], 0) if self._rounds_are_due and pipeline.has_ready else self._plan_prefill()
        self._rounds_are_due = bool(num_tokens and self._chunked)
        chains = [] if num_tokens else pipeline.next_batch(UNLIMITED)
        if not (num_tokens or chains):
            return False
        rows = pipeline.launch(chains)
        self._prefills.append(whole)
        load = Load(len(rows), sum(row.position for row in rows), num_tokens)
        self._stages.run(load, guesses=bool(pipeline.to_guess()))
        return True

    def _plan_prefill(self) -> tuple[list[_Admitted], int]:
        whole, room = [], self._policy.prefill_chunk
        while room and (request := self._chunked or self._admit()):
            count = min(request.num_uncomputed, room)
            request.num_uncomputed, room = request.num_uncomputed - count, room - count
            self._chunked = request if request.num_uncomputed else None
            whole += [] if self._chunked else [request]
        return whole, self._policy.prefill_chunk - room

    def _admit(self) -> _Admitted | None:
        """As in SGLang, a refusal stands until memory is freed."""
        running, rule = self._running, self._by_length
        if self._is_full or not self._waiting or len(running) >= self._limit:
            return None
        life, free = self._waiting[0], self._capacity - self._held
        asked, length = self._workload.asked_tokens(life.job), life.job.prompt_tokens + life.tokens
        newcomer, accuracy = Outlook(length, life.tokens, asked - life.tokens), self._pipeline.accuracy
        self._is_full = bool(running) and not self._reserve.admits(newcomer, self._outlooks(), free)
        if rule and not self._is_full:
            self._is_full = not rule.admits(newcomer, self._outlooks(), len(running), self._held, accuracy, self._costs)
        if self._is_full:
            return None
        # A cached prefix saves its prefill, but is charged its slots again.
        num_uncomputed = max(length - self._cache.acquire(life.job.prefix), 1)
        self._held += length + self._policy.depth
        self._cache.evict(self._capacity - self._held)
        predict = self._stages.new_predictor() if self._predicts else None
        running[request := _Admitted(self._waiting.popleft(), asked, num_uncomputed, predict)] = None
        return request

    def _outlooks(self) -> Iterator[Outlook]:
        return (each.outlook for each in self._running)

    def _passed(self) -> None:
        self._is_computing = False
        if indices := self._pipeline.to_guess():
            self._pipeline.take_guesses(indices, *zip(*(self._stages.guess() for _ in indices), strict=True))

    def _judged(self, seconds: float) -> None:
        now, pipeline, prefilled = self._clock.now, self._pipeline, self._prefills.popleft()
        answered = [each.chain.request for each in pipeline.commit([0] * len(pipeline.in_flight[0]))]
        self._records.passes.append(
            Pass(_WORKER, TARGET, now - seconds, now, len(answered or prefilled), len(answered))
        )
        if answered:
            self._reserve.stepped()
        for request in prefilled:
            request.chain = Chain(request, 0, request.length + 1, request.life.job.prompt_tokens + request.asked_tokens)
            pipeline.join(request.chain)
        for request in answered or prefilled:
            life, self._held = request.life, self._held + 1
            life.tokens += 1
            life.first_token_at = life.first_token_at or now
            if life.tokens == life.job.new_tokens:
                self._release(request)
                self._clients.finish(life, now)
                if self._by_length and life.tokens < request.asked_tokens:
                    self._by_length.forecast.observe(life.tokens)
        while self._held > self._capacity and len(self._running) > 1 and self._retract_one():
            pass

    def _release(self, request: _Admitted) -> None:
        assert request.chain
        self._pipeline.remove(request.chain)
        del self._running[request]
        self._held, self._is_full = self._held - request.length - self._policy.depth, False
        self._cache.release(request.life.job.prefix, request.length)

    def _retract_one(self) -> bool:
        """As SGLang does: the one with the least output, and then the longest prompt. It queues behind the others."""
        decoding = (each for each in self._running if each.chain)
        if victim := min(decoding, key=lambda each: (each.life.tokens, -each.life.job.prompt_tokens), default=None):
            self._counters.retracted_tokens += victim.length
            self._release(victim)
            self._waiting.append(victim.life)
            self._reserve.retracted(list(self._outlooks()))
        return victim is not None
