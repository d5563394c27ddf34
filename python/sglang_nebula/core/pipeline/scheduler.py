"""The core's entry point for a target that is split into stages. It is driven as `core.scheduler.Scheduler` is.

A step is one batch's way through all stages. The first stage guesses each row's next token, and the next step
starts on the guesses at once. The last stage gives the true token, which alone is ever committed. KV stays on the
stages, and a request's pages are its slots on each of them.
"""

from itertools import count, islice
from operator import attrgetter

from sglang_nebula.protocol.counters import Counters
from sglang_nebula.core.messages import Guessed, Judged, Outcome, Ready, Report, Step
from sglang_nebula.core.outbox import Commands
from sglang_nebula.core.pages import VALID, PageLedger
from sglang_nebula.core.pipeline.chain import Chain, Flight, PipelineView, Row
from sglang_nebula.core.pipeline.selector import Selector
from sglang_nebula.core.request import SUSPECT_STRIKES, Request
from sglang_nebula.core.scheduler import Verdict
from sglang_nebula.policy.costs import Load
from sglang_nebula.policy.evidence import Evidence
from sglang_nebula.policy.settings import Policy
from sglang_nebula.policy.router.throttle import Throttle
from sglang_nebula.protocol.stage import TARGET, Stage

_MEMORY = 2048  # tokens, of `accuracy`


class PipelineScheduler:
    num_parked = 0
    wake_at = None

    def __init__(self, policy: Policy, pages: PageLedger) -> None:
        self.policy = policy
        self.pages = pages
        self.workers: dict[str, PipelineView] = {}  # one at most
        self.requests: dict[int, Request] = {}
        self.counters = Counters()
        self.selector = Selector(policy.stages, policy.drop_share)
        self._chains: dict[int, Chain] = {}
        # Ordered sets of the chains that a step could take.
        self._ready: dict[Chain, None] = {}  # for committed tokens, longest wait first
        self._guessed: dict[Chain, None] = {}  # for a guess
        self._suspects: dict[Chain, None] = {}
        self._num_plain = 0  # requests that never speculate
        self._followed = Evidence()  # tokens on which a row had been started already
        self._throttle = Throttle()
        self._ids = count()

    @property
    def has_batches(self) -> bool:
        return any(worker.batches for worker in self.workers.values())

    @property
    def pool_depths(self) -> dict[Stage, int]:
        return {Stage.DRAFT: 0, TARGET: len(self._ready) + len(self._guessed)}

    @property
    def wants_prefill(self) -> bool:
        """Whether the next step has room for more of a prompt."""
        backlog = sum(chain.backlog for chain in self._ready if not chain.request.prefilled)
        return bool(self.workers) and backlog < self.policy.prefill_chunk

    @property
    def accuracy(self) -> float:
        """The chance that a request's next token takes one beat, and not one for each stage."""
        return self._followed.chance(0.5, 1.0)

    def admit(self, request: Request, now: float) -> None:
        request.depth = self.policy.depth if request.speculate else 0
        self._num_plain += not request.speculate
        self.requests[request.epoch] = request
        self._chains[request.epoch] = chain = Chain(request, self.pages)
        self._ready[chain] = None

    def remove(self, epoch: int) -> None:
        """Its pages may be used again at once: whoever gets them runs after its last row."""
        request, chain = self.requests.pop(epoch), self._chains.pop(epoch)
        request.removed = True
        self._num_plain -= not request.speculate
        chain.void()
        for chains in (self._ready, self._guessed, self._suspects):
            chains.pop(chain, None)
        for worker in self.workers.values() if chain.told_tokens else ():
            worker.released.append(epoch)

    def receive(self, worker_id: str, report: Report, now: float) -> list[Verdict]:
        worker = self.workers.get(worker_id)
        flight = worker.batches.get(report.batch) if worker and isinstance(report, Guessed | Judged) else None
        match report:
            case Ready() if not self.workers:
                self.workers[worker_id] = PipelineView(worker_id, report)
            case Guessed() if flight and not flight.is_guessed:
                self._take_guesses(flight, report)
            case Judged() if flight and not flight.judged:
                flight.judged = report
            case _:
                self.counters.stale_reports += 1
        return self._land(worker) if worker else []

    def progress(self) -> Commands:
        return []

    def plan(self, now: float) -> Commands:
        """A step, if the first stage is free. It is held back until then, to hold the newest guesses."""
        for worker in self.workers.values():
            flights = worker.batches.values()
            if len(flights) < self.policy.stages and all(each.is_guessed and not each.is_trial for each in flights):
                if not self._suspects:
                    return self._send(worker, self._choose(worker), is_trial=False)
                if not flights:
                    suspect = next(iter(self._suspects))
                    return self._send(worker, {suspect: min(suspect.backlog, self.policy.prefill_chunk)}, is_trial=True)
        return []

    def retire(self, worker_id: str, now: float) -> None:
        raise RuntimeError("the only target cannot be drained")

    def fence(self, worker_id: str, now: float) -> list[Request]:
        """All KV is lost with the stages. Returns the requests that crashed them, to be removed."""
        flights = list(self.workers.pop(worker_id).batches.values())
        present = {row.chain: None for each in flights for row in each.rows.values() if not row.chain.request.removed}
        if (size := max((len(each.rows) for each in flights), default=0)) > 1 and any(c.strikes for c in present):
            self._throttle.died_again(size)
        for chain in present:
            chain.strikes += 1
            if chain.strikes >= SUSPECT_STRIKES:
                self._suspects[chain] = None
        self.pages.clear()
        for chain in self._chains.values():
            chain.start_over(self.pages)
        self._ready, self._guessed = dict.fromkeys(self._chains.values()), {}
        return [chain.request for chain in present] if flights and flights[0].is_trial else []

    def bury(self, worker_id: str) -> None:
        """The stages shared no memory with anyone."""

    def _choose(self, worker: PipelineView) -> dict[Chain, int]:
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
            chain.follow_pages(self.pages)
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

    def _send(self, worker: PipelineView, chosen: dict[Chain, int], *, is_trial: bool) -> Commands:
        if not chosen:
            return []
        step, rows = Step(next(self._ids), worker.released, {}, []), {}
        worker.released = []
        may_guess = not is_trial and self.selector.wants_guesses(step.batch)
        rounds = context_tokens = prefill_tokens = 0
        for chain, size in chosen.items():
            request = chain.request
            if not chain.told_tokens:
                step.joined[request.epoch] = request.sampling
            is_round = size == 1 and chain.backlog <= 1
            # A guess at the last token would have nothing to lead to. Until its first one, a request has no room.
            guesses = is_round and request.prefilled and request.depth > 0 and chain.fed + 2 < request.max_length
            row, work = chain.feed(size, guesses=may_guess and guesses)
            rows[request.epoch] = row
            step.work.append(work)
            if is_round:
                rounds, context_tokens = rounds + 1, context_tokens + row.start
            else:
                prefill_tokens += size
            if row.ends_turn:
                self._ready.pop(chain, None)
                self._guessed.pop(chain, None)
        worker.batches[step.batch] = Flight(step.batch, rows, Load(rounds, context_tokens, prefill_tokens), is_trial)
        return [(worker.id, step)]

    def _take_guesses(self, flight: Flight, report: Guessed) -> None:
        flight.is_guessed = True
        guessed = []
        for outcome in report.outcomes:
            row = flight.rows[outcome.epoch]
            row.ends_within = outcome.ends_within
            if outcome.tokens and not row.is_void:
                row.guess, row.confidence = outcome.tokens[0], outcome.confidences[0]
                guessed.append(row)
        guessed.sort(key=attrgetter("confidence"))
        drops = self.selector.count_drops(sum(len(each.tokens) for each in report.outcomes), len(guessed))
        for row in guessed[:drops]:
            row.is_dropped = True
        self._guessed |= {row.chain: None for row in reversed(guessed[drops:])}

    def _land(self, worker: PipelineView) -> list[Verdict]:
        """End the oldest step, if both of its reports are in. They come from two processes, in either order."""
        flight = next(iter(worker.batches.values()), None)
        if flight is None or flight.judged is None or not flight.is_guessed:
            return []
        del worker.batches[flight.id]
        self._throttle.survived(worker.spec.batch_limit)
        self.counters.steps += 1
        self.counters.step_rows += flight.load.rounds
        rows = [(flight.rows[outcome.epoch], outcome) for outcome in flight.judged.outcomes]
        verdicts = [self._judge(row, outcome) for row, outcome in rows if not row.is_void]
        if rounds := flight.load.rounds:
            context, costs = flight.load.context_tokens / rounds, worker.spec.profile
            further_s = max(context - costs.base_context, 0) * costs.seconds_per_context_token
            curves = costs.unguessed_step or costs.step, costs.step
            self.selector.review(len(self._chains), lambda size, guesses: curves[guesses](size) + further_s * size)
        return verdicts

    def _judge(self, row: Row, outcome: Outcome) -> Verdict:
        chain, request, counters = row.chain, row.chain.request, self.counters
        chain.rows.popleft()
        self.pages.mark(TARGET, request.pages[row.start : row.end], VALID)
        verdict = Verdict(request, outcome, 0, row.ends_turn and not request.prefilled)
        if not row.ends_turn:
            return verdict
        is_right, is_followed = row.guess == outcome.tokens[0], bool(chain.rows)
        if row.guess is not None:
            self.selector.observe(row.confidence, is_right)
            counters.dropped_guesses += not is_followed
        if request.prefilled:
            counters.rounds += 1
            self._followed.add(is_followed and is_right, 1, _MEMORY)
        request.commit(outcome.tokens, self.policy)
        request.ends_within, chain.strikes = row.ends_within, 0
        self._suspects.pop(chain, None)
        verdict.proposed, verdict.goes_on = int(is_followed), is_followed and is_right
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
