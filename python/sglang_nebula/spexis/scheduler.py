"""Decides what each step of the pipeline holds, and commits what comes out. It has no tensor, socket or clock.

A step is one batch's way through all stages. The first stage guesses each row's next token, and the next step
starts on the guesses at once. The last stage gives the true token, which alone is ever committed.
"""

from dataclasses import dataclass, field
from itertools import count, islice
from operator import attrgetter

from msgspec import Struct

from sglang_nebula.policy.costs import Load
from sglang_nebula.policy.evidence import Evidence
from sglang_nebula.policy.router.throttle import Throttle
from sglang_nebula.protocol.counters import Counters
from sglang_nebula.protocol.workers import Ready
from sglang_nebula.spexis.chain import Chain, StepRow
from sglang_nebula.spexis.messages import Guessed, Judged, Outcome, Report, Step
from sglang_nebula.spexis.request import Request
from sglang_nebula.spexis.selector import Selector
from sglang_nebula.spexis.settings import PipelinePolicy
from sglang_nebula.spexis.slots import FilledSlots

_MEMORY = 2048  # tokens, of `accuracy`
# A request that has seen this many pipelines die runs alone, so that one more death is its own doing.
_SUSPECT_STRIKES = 2


class Verdict(Struct, gc=False):
    """The last stage's result for a live request. Its token, if any, is already in `request.tokens`."""

    request: Request
    outcome: Outcome
    ends_prefill: bool
    is_followed: bool = False  # a row had been started on a guess at this token
    goes_on: bool = False  # and that guess was right


@dataclass(eq=False, slots=True)
class StepInFlight:
    id: int
    rows: dict[int, StepRow]  # by epoch
    load: Load
    is_trial: bool  # of one suspect, with nothing else in the pipeline
    is_guessed: bool = False
    judged: Judged | None = None


@dataclass(eq=False, slots=True)
class StagesView:
    """One generation of the worker that the stages make up."""

    name: str
    spec: Ready
    released: list[int] = field(default_factory=list)  # epochs that the next step lets go


class PipelineScheduler:
    def __init__(self, policy: PipelinePolicy, num_slots: int) -> None:
        self.policy = policy
        self.filled = FilledSlots(num_slots)  # the caller discards the slots that it frees
        self.worker: StagesView | None = None
        self.in_flight: dict[int, StepInFlight] = {}  # oldest first
        self.requests: dict[int, Request] = {}
        self.counters = Counters()
        self.selector = Selector(policy.stages, policy.drop_share)
        self._chains: dict[int, Chain] = {}
        # Ordered sets of the chains that a step could take.
        self._ready: dict[Chain, None] = {}  # for committed tokens, longest wait first
        self._guessed: dict[Chain, None] = {}  # for a guess
        self._suspects: dict[Chain, None] = {}
        self._culprits: list[Request] = []
        self._num_plain = 0  # requests that never speculate
        self._followed = Evidence()  # tokens on which a row had been started already
        self._throttle = Throttle()
        self._ids = count()

    @property
    def num_ready(self) -> int:
        """The requests that the next step could take."""
        return len(self._ready) + len(self._guessed)

    @property
    def wants_prefill(self) -> bool:
        """Whether the next step has room for more of a prompt."""
        backlog = sum(chain.backlog for chain in self._ready if not chain.request.prefilled)
        return self.worker is not None and backlog < self.policy.prefill_chunk

    @property
    def accuracy(self) -> float:
        """The chance that a request's next token takes one beat, and not one for each stage."""
        return self._followed.chance(0.5, 1.0)

    def admit(self, request: Request) -> None:
        request.depth = self.policy.depth if request.speculate else 0
        self._num_plain += not request.speculate
        self.requests[request.epoch] = request
        self._chains[request.epoch] = chain = Chain(request, self.filled)
        self._ready[chain] = None

    def remove(self, epoch: int) -> None:
        """Its slots may be used again at once: whoever gets them runs after its last row."""
        request, chain = self.requests.pop(epoch), self._chains.pop(epoch)
        request.removed = True
        self._num_plain -= not request.speculate
        chain.void()
        for chains in (self._ready, self._guessed, self._suspects):
            chains.pop(chain, None)
        if self.worker and chain.num_told_tokens:
            self.worker.released.append(epoch)

    def plan(self) -> Step | None:
        """A step, if the first stage is free. It is held back until then, to hold the newest guesses."""
        worker, steps = self.worker, self.in_flight.values()
        if worker and len(steps) < self.policy.stages and all(each.is_guessed and not each.is_trial for each in steps):
            if not self._suspects:
                return self._send(worker, self._choose(worker), is_trial=False)
            if not steps:
                suspect = next(iter(self._suspects))
                return self._send(worker, {suspect: min(suspect.backlog, self.policy.prefill_chunk)}, is_trial=True)
        return None

    def receive(self, report: Report) -> list[Verdict]:
        step = self.in_flight.get(report.step)
        match report:
            case Guessed() if step and not step.is_guessed:
                self._take_guesses(step, report)
            case Judged() if step and not step.judged:
                step.judged = report
            case _:
                self.counters.dropped_messages += 1
        return self._end_oldest(self.worker) if self.worker else []

    def take_culprits(self) -> list[Request]:
        """The requests that have crashed the stages while alone on them. The caller removes them."""
        culprits, self._culprits = self._culprits, []
        return culprits

    # What the supervisor calls.

    def add_worker(self, name: str, generation: int, spec: Ready) -> None:
        self.worker = StagesView(name, spec)

    def has_work(self, name: str) -> bool:
        return bool(self.in_flight)

    def retire(self, name: str, now: float) -> None:
        raise RuntimeError("the only target cannot be drained")

    def fence(self, name: str, now: float) -> None:
        """All KV is lost with the stages."""
        steps, self.in_flight, self.worker = list(self.in_flight.values()), {}, None
        present = {row.chain: None for each in steps for row in each.rows.values() if not row.chain.request.removed}
        if (size := max((len(each.rows) for each in steps), default=0)) > 1 and any(c.strikes for c in present):
            self._throttle.died_again(size)
        for chain in present:
            chain.strikes += 1
            if chain.strikes >= _SUSPECT_STRIKES:
                self._suspects[chain] = None
        self.filled.clear()
        for chain in self._chains.values():
            chain.start_over(self.filled)
        self._ready, self._guessed = dict.fromkeys(self._chains.values()), {}
        if steps and steps[0].is_trial:
            self._culprits += [chain.request for chain in present]

    def exited(self, name: str) -> None:
        """The stages shared no memory with anyone."""

    def _choose(self, worker: StagesView) -> dict[Chain, int]:
        """The tokens that each chain adds to the next step. Committed ones come before guesses."""
        limit, prefill_room = worker.spec.batch_limit, self.policy.prefill_chunk
        limit = min(limit, self._throttle.limit or limit)
        # Requests that wait out the whole pipeline are spread over as many steps, or the stages would take turns.
        is_plain = self.selector.share == 1
        plain_room = -(-(len(self._chains) if is_plain else self._num_plain) // self.policy.stages)
        chosen: dict[Chain, int] = {}
        for chain in self._ready:
            if len(chosen) == limit:
                break
            chain.follow_slots(self.filled)
            if (backlog := chain.backlog) > 1:
                if prefill_room:
                    chosen[chain] = min(backlog, prefill_room)
                    prefill_room -= chosen[chain]
            elif chain.request.speculate and not is_plain:
                chosen[chain] = 1
            elif plain_room:
                chosen[chain] = 1
                plain_room -= 1
        return chosen | dict.fromkeys(islice(self._guessed, limit - len(chosen)), 1)

    def _send(self, worker: StagesView, chosen: dict[Chain, int], *, is_trial: bool) -> Step | None:
        if not chosen:
            return None
        step, rows = Step(next(self._ids), worker.released, {}, []), {}
        worker.released = []
        may_guess = not is_trial and self.selector.wants_guesses(step.id)
        rounds = context_tokens = prefill_tokens = 0
        for chain, size in chosen.items():
            request = chain.request
            if not chain.num_told_tokens:
                step.joined[request.epoch] = request.sampling
            is_round = size == 1 and chain.backlog <= 1
            # A guess at the last token would have nothing to lead to. Until its first one, a request has no room.
            guesses = is_round and request.prefilled and request.depth > 0 and chain.fed + 2 < request.max_length
            row, work = chain.feed(size, wants_guess=may_guess and guesses)
            rows[request.epoch] = row
            step.work.append(work)
            if is_round:
                rounds, context_tokens = rounds + 1, context_tokens + row.start
            else:
                prefill_tokens += size
            if row.yields_token:
                self._ready.pop(chain, None)
                self._guessed.pop(chain, None)
        self.in_flight[step.id] = StepInFlight(step.id, rows, Load(rounds, context_tokens, prefill_tokens), is_trial)
        return step

    def _take_guesses(self, step: StepInFlight, report: Guessed) -> None:
        step.is_guessed = True
        guessed = []
        for guess in report.guesses:
            row = step.rows[guess.epoch]
            row.ends_within = guess.ends_within
            if guess.token is not None and not row.is_void:
                row.guess, row.confidence = guess.token, guess.confidence
                guessed.append(row)
        guessed.sort(key=attrgetter("confidence"))
        made = sum(each.token is not None for each in report.guesses)
        drops = self.selector.count_drops(made, [row.confidence for row in guessed])
        for row in guessed[:drops]:
            row.is_dropped = True
        self._guessed |= {row.chain: None for row in reversed(guessed[drops:])}

    def _end_oldest(self, worker: StagesView) -> list[Verdict]:
        """End the oldest step, if both of its reports are in. They come from two processes, in either order."""
        step = next(iter(self.in_flight.values()), None)
        if step is None or step.judged is None or not step.is_guessed:
            return []
        del self.in_flight[step.id]
        self._throttle.survived(1, worker.spec.batch_limit)
        self.counters.steps += 1
        self.counters.step_rows += step.load.rounds
        rows = [(step.rows[outcome.epoch], outcome) for outcome in step.judged.outcomes]
        verdicts = [self._judge(row, outcome) for row, outcome in rows if not row.is_void]
        if rounds := step.load.rounds:
            context, costs = step.load.context_tokens / rounds, worker.spec.profile
            further_s = max(context - costs.base_context, 0) * costs.seconds_per_context_token
            curves = costs.unguessed_step or costs.step, costs.step
            self.selector.review(len(self._chains), lambda size, guesses: curves[guesses](size) + further_s * size)
        return verdicts

    def _judge(self, row: StepRow, outcome: Outcome) -> Verdict:
        chain, request, counters = row.chain, row.chain.request, self.counters
        chain.rows.popleft()
        self.filled.add(request.slots[row.start : row.end])
        if outcome.token is None:
            return Verdict(request, outcome, ends_prefill=False)
        is_right, is_followed = row.guess == outcome.token, bool(chain.rows)
        verdict = Verdict(request, outcome, not request.prefilled, is_followed, is_followed and is_right)
        if row.guess is not None:
            self.selector.observe(row.confidence, is_right)
            counters.dropped_guesses += not is_followed
        if request.prefilled:
            counters.rounds += 1
            self._followed.add(verdict.goes_on, 1, _MEMORY)
        request.tokens.append(outcome.token)
        request.prefilled, request.ends_within, chain.strikes = True, row.ends_within, 0
        self._suspects.pop(chain, None)
        if verdict.goes_on:
            counters.accepted_guesses += 1
            chain.assumed = chain.assumed[1:]
            return verdict
        counters.rejected_guesses += is_followed
        if is_followed and chain.rows[-1].is_dropped:
            self.selector.refund(self.policy.depth - len(chain.rows))
        chain.void()
        self._guessed.pop(chain, None)
        self._ready[chain] = None
        return verdict
