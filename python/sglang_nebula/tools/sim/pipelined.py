"""Runs the server's pipeline scheduler in virtual time, with limited KV. A retracted request is computed again."""

from array import array
from collections import deque
from itertools import count, islice

from sglang_nebula.policy.forecast import Forecast, Outlook
from sglang_nebula.policy.length_aware import LengthAwareAdmission
from sglang_nebula.policy.settings import MAX_RUNNING_REQUESTS
from sglang_nebula.protocol.sampling import Sampling
from sglang_nebula.protocol.stage import TARGET
from sglang_nebula.protocol.workers import Pass, Ready
from sglang_nebula.spexis.messages import Judged, Report
from sglang_nebula.spexis.request import Request
from sglang_nebula.spexis.scheduler import PipelineScheduler
from sglang_nebula.spexis.settings import PipelinePolicy
from sglang_nebula.tools.sim.clock import Clock
from sglang_nebula.tools.sim.prefixes import RadixCache
from sglang_nebula.tools.sim.records import Clients, Life, Records
from sglang_nebula.tools.sim.reserve import Reserve
from sglang_nebula.tools.sim.scenario import UNLIMITED, Scenario, ScenarioError
from sglang_nebula.tools.sim.stages import PRECISIONS, Stages

_WORKER = "target-0"
_LOOK_AHEAD = 64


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
        self._free = list(range(min(self._capacity, self._limit * longest), 0, -1))
        self._absent = self._capacity - len(self._free)  # slots that could never be needed
        self._pipeline = PipelineScheduler(policy, len(self._free))
        self._costs = scenario.split.costs(scenario.profile, guesses=speculates)
        spec = Ready(TARGET, layout.target_batch or UNLIMITED, self._capacity, self._limit, 1, self._costs)
        self._pipeline.add_worker(_WORKER, 1, spec)
        forecast = Forecast(layout.pp_size, PRECISIONS if layout.length_aware == "predictor" else ())
        self._by_length = None if layout.length_aware == "off" else LengthAwareAdmission(self._capacity, forecast)
        self._reserve, self._is_full = Reserve(layout.reserve_tokens), False
        self._clock, self._records = Clock(), Records()
        self._stages = Stages(scenario, self._clock, self._receive)
        self._clients = Clients(workload, self._records)
        self._waiting: deque[Life] = deque()
        self._running: dict[int, Life] = {}  # by epoch
        self._epochs = count()

    def run(self) -> Records:
        for time in self._workload.arrivals():
            self._clock.at(time, lambda: None)
        while self._clock.advance():
            while life := self._clients.take(self._clock.now):
                self._waiting.append(life)
            self._admit()
            if step := self._pipeline.plan():
                self._stages.run(step)
        if self._clients.unfinished:
            raise RuntimeError(f"the scheduler stalled with {self._clients.unfinished} requests unfinished")
        self._records.counters = self._pipeline.counters
        return self._records

    def _admit(self) -> None:
        pipeline, free = self._pipeline, len(self._free) + self._absent
        places = min(self._limit - len(self._running), _LOOK_AHEAD)
        if self._is_full or not (places and self._waiting and pipeline.wants_prefill):
            return
        asked = self._workload.asked_tokens
        waiting = [
            Outlook(life.job.prompt_tokens + life.tokens, life.tokens, asked(life.job) - life.tokens)
            for life in islice(self._waiting, places)
        ]
        running, rule = pipeline.requests.values(), self._by_length
        places = self._reserve.count_admissible(waiting, (each.outlook for each in running), free)
        self._is_full = not places
        for newcomer in waiting[:places]:
            if not pipeline.wants_prefill:
                break
            held, others = self._capacity - len(self._free) - self._absent, (each.outlook for each in running)
            if rule and not rule.admits(newcomer, others, len(running), held, pipeline.accuracy, self._costs):
                self._is_full = True
                break
            life, epoch = self._waiting.popleft(), next(self._epochs)
            slots, job = [self._free.pop() for _ in range(newcomer.length)], life.job
            # A cached prefix saves its prefill, but is charged its slots again.
            pipeline.filled.add(slots[: self._cache.acquire(job.prefix)])
            self._cache.evict(len(self._free) + self._absent)
            self._running[epoch], self._stages.final_lengths[epoch] = life, job.prompt_tokens + job.new_tokens
            tokens = array("B", bytes(newcomer.length))
            pipeline.admit(Request(epoch, tokens, slots, job.prompt_tokens + asked(job), Sampling(job.prompt_tokens)))

    def _receive(self, report: Report) -> None:
        now, pipeline = self._clock.now, self._pipeline
        verdicts = pipeline.receive(report)
        answered = [each.request for each in verdicts if each.outcome.token is not None]
        rounds = len(answered) - sum(each.ends_prefill for each in verdicts)
        if isinstance(report, Judged):
            self._records.passes.append(Pass(_WORKER, TARGET, now - report.seconds, now, len(verdicts), rounds))
        if rounds:
            self._reserve.stepped()
        for request in answered:
            life = self._running[request.epoch]
            life.tokens += 1
            life.first_token_at = life.first_token_at or now
            if life.tokens == life.job.new_tokens:
                self._release(request)
                self._clients.finish(life, now)
                if self._by_length and life.tokens < self._workload.asked_tokens(life.job):
                    self._by_length.forecast.observe(life.tokens)
        for request in answered:
            while not request.removed and len(request.slots) < request.num_slots_needed:
                if self._free:
                    request.slots.append(self._free.pop())
                else:
                    self._retract_one()

    def _release(self, request: Request) -> Life:
        self._pipeline.remove(request.epoch)
        self._pipeline.filled.discard(request.slots)
        self._free += request.slots
        self._cache.release(self._running[request.epoch].job.prefix, len(request.tokens))
        self._is_full = False
        return self._running.pop(request.epoch)

    def _retract_one(self) -> None:
        """As SGLang does: the one with the least output, and then the longest prompt. It queues behind the others."""
        running = self._pipeline.requests.values()
        victim = min(running, key=lambda each: (each.outlook.output, -each.sampling.prompt_length))
        self._pipeline.counters.retracted_tokens += len(victim.tokens)
        self._waiting.append(self._release(victim))
        self._reserve.retracted([each.outlook for each in running])
