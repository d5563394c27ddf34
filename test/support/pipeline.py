"""The pipeline's scheduler, on stages whose KV is symbolic, and which move in an order that a seed chooses."""

from collections import deque
from itertools import count
from random import Random

from sglang_nebula.policy.costs import Curve, Profile
from sglang_nebula.protocol.sampling import Sampling
from sglang_nebula.protocol.stage import TARGET
from sglang_nebula.protocol.workers import Ready
from sglang_nebula.spexis.messages import Guess, Guessed, Judged, Outcome
from sglang_nebula.spexis.request import Request
from sglang_nebula.spexis.scheduler import PipelineScheduler

SLOTS, POISON = 400, -1
FLAT = Profile(Curve((1, 1000), (0.01, 0.011)), Curve((1, 1000), (0.01, 0.1)), 0.0, 1, 1.0, 1.0)


class CrashError(Exception):
    pass


def next_token(tokens):
    return hash(tuple(tokens)) % 5


def continued(prompt, length):
    tokens = list(prompt)
    while len(tokens) < length:
        tokens.append(next_token(tokens))
    return tokens


class Stage:
    """A slot holds the tokens that its KV was computed from."""

    def __init__(self):
        self.queue, self.kv, self.tokens, self.slots = deque(), {}, {}, {}

    def run(self, step):
        """Each work, with the tokens that its next one follows if it reaches the last."""
        for epoch in step.released:
            del self.tokens[epoch], self.slots[epoch]
        for epoch in step.joined:
            self.tokens[epoch], self.slots[epoch] = [], []
        for work in step.work:
            known, slots = self.tokens[work.epoch], self.slots[work.epoch]
            known += work.new_tokens
            slots[work.slots_from :] = work.slots
            tokens = known[: work.end] + work.assumed
            assert len(tokens) == work.end
            if POISON in tokens:
                raise CrashError
            for at in range(len(tokens)):
                if at >= work.start:
                    self.kv[slots[at]] = tokens[: at + 1]
                assert self.kv.get(slots[at]) == tokens[: at + 1], "stale KV"
            yield work, tokens if work.end >= len(known) else None


class Pipeline:
    def __init__(self, policy, seed=0, accuracy=0.7, batch_limit=8):
        self.scheduler = PipelineScheduler(policy, SLOTS)
        self.rng, self.accuracy = Random(seed), accuracy
        self.free = list(range(1, SLOTS + 1))
        self.finished, self.failed, self.steps = [], [], []
        self._epochs, self._batch_limit = count(), batch_limit
        self._start()

    def admit(self, prompt, length, **options):
        slots = [self.free.pop() for _ in prompt]
        request = Request(next(self._epochs), list(prompt), slots, length, Sampling(len(prompt)), **options)
        self.scheduler.admit(request)
        return request

    def remove(self, request):
        """Its slots are the first to be used again."""
        self.scheduler.remove(request.epoch)
        self.scheduler.filled.discard(request.slots)
        self.free += request.slots

    def crash(self):
        self.scheduler.fence("target", 0.0)
        for request in self.scheduler.take_culprits():
            self.failed.append(request)
            self.remove(request)
        self._start()

    def run(self):
        while self.scheduler.requests or self.scheduler.in_flight:
            assert self.move(), "stalled"

    def move(self):
        """One stage runs a step, or one report arrives. False if neither can happen."""
        if step := self.scheduler.plan():
            assert len(step.work) <= self._batch_limit
            self.steps.append(step)
            for stage in self._stages:
                stage.queue.append(step)
        queued = [0, *(len(stage.queue) for stage in self._stages)]
        ready = [index for index in range(len(self._stages)) if queued[index + 1] > queued[index]]
        if not (options := ready + [reports for reports in self._reports if reports]):
            return False
        if isinstance(chosen := self.rng.choice(options), deque):
            self._receive(chosen.popleft())
            return True
        try:
            self._run_stage(chosen)
        except CrashError:
            self.crash()
        return True

    def _start(self):
        self._stages, self._reports = [Stage() for _ in range(self.scheduler.policy.stages)], (deque(), deque())
        self.scheduler.add_worker("target", 1, Ready(TARGET, self._batch_limit, SLOTS, SLOTS, 1, FLAT))

    def _run_stage(self, index):
        step = self._stages[index].queue.popleft()
        rows = list(self._stages[index].run(step))
        if index == 0:
            guesses = [self._guess(work, tokens) for work, tokens in rows if work.wants_guess]
            self._reports[0].append(Guessed(step.id, guesses, 0.01))
        if index == len(self._stages) - 1:
            outcomes = [Outcome(work.epoch, next_token(tokens) if tokens else None) for work, tokens in rows]
            self._reports[1].append(Judged(step.id, outcomes, 0.01))

    def _guess(self, work, tokens):
        """A wrong one is always less confident than a right one."""
        is_right = self.rng.random() < self.accuracy
        return Guess(work.epoch, next_token(tokens) + (not is_right), 0.9 if is_right else 0.1)

    def _receive(self, report):
        for verdict in self.scheduler.receive(report):
            request = verdict.request
            if len(request.tokens) == request.max_length:
                self.finished.append(request)
                self.remove(request)
            while not request.removed and len(request.slots) < request.num_slots_needed:
                request.slots.append(self.free.pop())
