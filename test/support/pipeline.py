"""The pipeline's scheduler, on stages whose KV is symbolic, and which move in an order that a seed chooses."""

from collections import deque
from dataclasses import dataclass
from random import Random

from sglang_nebula.policy.costs import Curve, Profile
from sglang_nebula.protocol.counters import Counters
from sglang_nebula.protocol.stage import TARGET
from sglang_nebula.protocol.workers import Ready
from sglang_nebula.spexis.chain import Chain
from sglang_nebula.spexis.scheduler import PipelineScheduler

SLOTS = 400
FLAT = Profile(Curve((1, 1000), (0.01, 0.011)), Curve((1, 1000), (0.01, 0.1)), 0.0, 1, 1.0, 1.0)


def next_token(tokens):
    return hash(tuple(tokens)) % 5


def continued(prompt, length):
    tokens = list(prompt)
    while len(tokens) < length:
        tokens.append(next_token(tokens))
    return tokens


@dataclass(eq=False)
class Request:
    prompt: list
    tokens: list
    slots: list
    max_length: int
    speculates: bool
    chain: Chain | None = None


class Stage:
    """A slot holds the tokens that its KV was computed from."""

    def __init__(self):
        self.queue, self.kv = deque(), {}

    def run(self, slots, start, tokens, may_follow_a_gap=False):
        """Returns all tokens that the last of these follows, as this stage's KV has them."""
        if may_follow_a_gap:  # which a skipped step has left. Any row that reads this one's KV then fails.
            self.kv[slots[start]] = [-1]
            return [-1]
        context = self.kv[slots[start - 1]] if start else []
        assert len(context) == start, "stale KV"
        assert all(self.kv[slots[at]] == context[: at + 1] for at in range(start)), "stale KV"
        for at, token in enumerate(tokens, start):
            self.kv[slots[at]] = context = [*context, token]
        return context


class Pipeline:
    def __init__(self, policy, seed=0, accuracy=0.7, batch_limit=8):
        self.counters, self.rng, self.accuracy = Counters(), Random(seed), accuracy
        self.scheduler = PipelineScheduler(policy, Ready(TARGET, batch_limit, SLOTS, SLOTS, 1, FLAT), self.counters)
        self.free = list(range(1, SLOTS + 1))
        self.waiting, self.running, self.finished, self.steps, self.num_skipped = deque(), [], [], [], 0
        self._stages, self._verdicts, self._batch_limit = [Stage() for _ in range(policy.stages)], deque(), batch_limit

    def admit(self, prompt, length, speculates=True):
        self.waiting.append(Request(prompt, list(prompt), [self.free.pop() for _ in range(length)], length, speculates))
        return self.waiting[-1]

    def remove(self, request):
        """Its slots are the first to be used again."""
        self.scheduler.remove(request.chain)
        self.running.remove(request)
        self.free += request.slots

    def run(self):
        while self.waiting or self.running or self.scheduler.in_flight:
            assert self.move(), "stalled"

    def move(self):
        """One stage runs a step, or one verdict arrives. False if neither can happen."""
        options = [index for index, stage in enumerate(self._stages) if stage.queue]
        options += [0] * (self.scheduler.has_room and bool(self.waiting or self.scheduler.has_ready))
        if not (options := options + [None] * bool(self._verdicts)):
            return False
        if (chosen := self.rng.choice(options)) is None:
            self._commit(*self._verdicts.popleft())
        else:
            self._run_stage(chosen, *(self._stages[chosen].queue.popleft() if chosen else self._launch()))
        return True

    def _launch(self):
        request = self.waiting.popleft() if self.waiting else None
        rows = self.scheduler.launch([] if request else self.scheduler.next_batch(1000))
        assert request or 0 < len(rows) <= self._batch_limit
        self.steps += [rows] * bool(rows)
        return request, rows

    def _run_stage(self, index, request, rows):
        stage, is_last = self._stages[index], index == len(self._stages) - 1
        for row in rows if is_last else ():
            row.is_lost = row.is_lost or self._follows_a_wrong_guess(row)
        if is_last and rows and all(row.is_lost for row in rows):
            self.num_skipped += 1
            self._verdicts.append((None, []))
            return
        works = [
            (row.chain.request.slots, row.position - 1, [row.token], is_last and (row.is_lost or row.is_void))
            for row in rows
        ]
        works = works or [(request.slots, 0, request.tokens)]
        tokens = [next_token(stage.run(*work)) for work in works]
        if is_last:
            for row, token in zip(rows, tokens, strict=False):
                row.truth = token
            self._verdicts.append((request, tokens))
        else:
            self._stages[index + 1].queue.append((request, rows))
        if index == 0 and (wanted := self.scheduler.to_guess()):
            wrong = [self.rng.random() >= self.accuracy for _ in wanted]  # and then always less confident
            guesses = [tokens[at] + is_wrong for at, is_wrong in zip(wanted, wrong, strict=True)]
            self.scheduler.take_guesses(wanted, guesses, [0.1 if each else 0.9 for each in wrong])

    @staticmethod
    def _follows_a_wrong_guess(row):
        """All stages share one scheduler here, so a row may be made before the last has judged the one before it."""
        earlier = (each for each in row.chain.rows if each.position < row.position)
        return any(each.is_lost or each.truth != each.guess for each in earlier) and not row.is_void

    def _commit(self, prefilled, tokens):
        answered = [(each.chain.request, each.chain.last_token) for each in self.scheduler.commit(tokens)]
        if request := prefilled:
            request.chain = Chain(request, tokens[0], len(request.tokens) + 1, request.max_length, request.speculates)
            self.scheduler.join(request.chain)
            self.running.append(request)
            answered = [(request, tokens[0])]
        for request, token in answered:
            request.tokens.append(token)
            if len(request.tokens) == request.max_length:
                self.finished.append(request)
                self.remove(request)
