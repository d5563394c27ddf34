"""Decides which requests each step of the pipeline holds. It has no tensor, socket or clock.

A step is one batch's way through all stages. The first stage guesses each row's next token, and the next step
starts on the guesses at once. The last stage gives the true token, which alone is ever committed.
"""

from collections import deque
from collections.abc import Container, Sequence
from dataclasses import dataclass
from itertools import islice
from operator import attrgetter
from typing import Generic

from sglang_nebula.policy.evidence import Evidence
from sglang_nebula.protocol.counters import Counters
from sglang_nebula.protocol.workers import Ready
from sglang_nebula.spexis.chain import Chain, R, Row
from sglang_nebula.spexis.selector import Selector
from sglang_nebula.spexis.settings import PipelinePolicy

_MEMORY = 2048  # tokens, of `accuracy`


@dataclass(slots=True)
class Verdict(Generic[R]):
    """The true token of a row that is not void."""

    chain: Chain[R]
    index: int  # of the row in its step
    is_followed: bool  # a row had been started on a guess at this token
    goes_on: bool  # and that guess was right
    num_earlier: int  # right guesses just before it


class PipelineScheduler(Generic[R]):
    def __init__(self, policy: PipelinePolicy, spec: Ready, counters: Counters) -> None:
        self.in_flight: deque[list[Row[R]]] = deque()  # steps, oldest first. A prefill has no rows.
        self.selector = Selector(policy.stages, policy.drop_share)
        self._stages, self._spec, self._counters = policy.stages, spec, counters
        # Ordered sets of the chains that a step could take.
        self._ready: dict[Chain[R], None] = {}  # for a committed token, longest wait first
        self._guessed: dict[Chain[R], None] = {}  # for a guess
        self._num_chains = self._num_plain = 0  # in all, and those that never speculate
        self._followed = Evidence()  # tokens on which a row had been started already
        self._num_steps = 0

    @property
    def has_room(self) -> bool:
        return len(self.in_flight) < self._stages

    @property
    def has_ready(self) -> bool:
        return bool(self._ready or self._guessed)

    @property
    def accuracy(self) -> float:
        """The chance that a request's next token takes one step, and not one for each stage."""
        return self._followed.chance(0.5, 1.0)

    def join(self, chain: Chain[R]) -> None:
        """Once its prefill has given it a token."""
        self._num_chains, self._num_plain = self._num_chains + 1, self._num_plain + (not chain.speculates)
        self._ready[chain] = None

    def remove(self, chain: Chain[R]) -> None:
        """Its slots may be used again at once: whoever gets them runs after its last row."""
        self._num_chains, self._num_plain = self._num_chains - 1, self._num_plain - (not chain.speculates)
        chain.void()
        self._ready.pop(chain, None)
        self._guessed.pop(chain, None)

    def next_batch(self, cap: float, without: Container[R] = ()) -> list[Chain[R]]:
        """Committed tokens come before guesses. It changes nothing."""
        limit, is_plain = int(min(self._spec.batch_limit, cap)), self.selector.share == 1
        # Requests that wait out the whole pipeline are spread over as many steps, or the stages would take turns.
        plain_room = -(-(self._num_chains if is_plain else self._num_plain) // self._stages)
        chosen = []
        for chain in (each for each in self._ready if each.request not in without):
            if chain.speculates and not is_plain:
                chosen.append(chain)
            elif plain_room:
                chosen.append(chain)
                plain_room -= 1
        guessed = (each for each in self._guessed if each.request not in without)
        return [*chosen[:limit], *islice(guessed, max(limit - len(chosen), 0))]

    def launch(self, chains: list[Chain[R]]) -> list[Row[R]]:
        """With no chains, it is a prefill."""
        for chain in chains:
            del (self._guessed if chain.rows else self._ready)[chain]
        self.in_flight.append([chain.add_row() for chain in chains])
        self._num_steps += bool(chains)
        return self.in_flight[-1]

    def to_guess(self) -> list[int]:
        """The rows of the newest step that want a guess. One at a request's last token would lead to nothing."""
        if not self.selector.wants_guesses(self._num_steps):
            return []
        return [
            index
            for index, row in enumerate(self.in_flight[-1])
            if row.chain.speculates and row.position + 1 < row.chain.max_length and not row.is_void
        ]

    def take_guesses(self, indices: list[int], tokens: Sequence[int], confidences: Sequence[float]) -> None:
        step = self.in_flight[-1]
        guessed = [step[index] for index in indices]
        for row, token, confidence in zip(guessed, tokens, confidences, strict=True):
            row.guess, row.confidence = token, confidence
        guessed.sort(key=attrgetter("confidence"))
        made = len(guessed) + sum(row.is_void for row in step)
        drops = self.selector.count_drops(made, [row.confidence for row in guessed])
        for row in guessed[:drops]:
            row.is_dropped = True
        self._guessed |= {row.chain: None for row in reversed(guessed[drops:])}

    def commit(self, tokens: Sequence[int]) -> list[Verdict[R]]:
        """End the oldest step. The caller then removes the requests that have ended."""
        step = self.in_flight.popleft()
        self._counters.steps += 1
        self._counters.step_rows += len(step)
        verdicts = [self._judge(row, index, tokens[index]) for index, row in enumerate(step) if not row.is_void]
        if step and self.selector.is_review_due:
            context, costs = sum(row.position for row in step) / len(step), self._spec.profile
            further_s = max(context - costs.base_context, 0) * costs.seconds_per_context_token
            curves = costs.unguessed_step or costs.step, costs.step
            self.selector.review(self._num_chains, lambda size, guesses: curves[guesses](size) + further_s * size)
        return verdicts

    def _judge(self, row: Row[R], index: int, token: int) -> Verdict[R]:
        chain, counters = row.chain, self._counters
        chain.rows.popleft()
        chain.last_token, chain.length = token, chain.length + 1
        is_right, is_followed = row.guess == token, bool(chain.rows)
        verdict = Verdict(chain, index, is_followed, is_followed and is_right, chain.num_guessed)
        if row.guess is not None:
            self.selector.observe(row.confidence, is_right)
            counters.dropped_guesses += not is_followed
        counters.rounds += 1
        self._followed.add(verdict.goes_on, 1, _MEMORY)
        if verdict.goes_on:
            counters.accepted_guesses += 1
            chain.num_guessed += 1
            return verdict
        counters.rejected_guesses += is_followed
        if is_followed and chain.rows[-1].is_dropped:
            self.selector.refund(self._stages - 1 - len(chain.rows))
        chain.num_guessed = 0
        chain.void()
        self._guessed.pop(chain, None)
        self._ready[chain] = None
        return verdict
