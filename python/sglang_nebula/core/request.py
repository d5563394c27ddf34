"""A live request, and its places in batches."""

from __future__ import annotations

from collections.abc import MutableSequence, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from msgspec import Struct
from msgspec.structs import replace

from sglang_nebula.core.compression import Spliced, tail_length
from sglang_nebula.core.messages import Outcome, Span
from sglang_nebula.core.pages import Pins
from sglang_nebula.policy.costs import Load
from sglang_nebula.policy.evidence import Evidence
from sglang_nebula.policy.settings import Policy, round_load
from sglang_nebula.protocol.sampling import Sampling
from sglang_nebula.protocol.stage import DRAFT, TARGET, Stage

if TYPE_CHECKING:
    from sglang_nebula.core.residency import Resident, WorkerView

NO_LOAD = Load(0)
# One death may be anyone's fault, or no one's, and running its whole batch singly would only slow the failover.
SUSPECT_STRIKES = 2


@dataclass(eq=False, slots=True)
class Lane:
    """A request as one stage sees it, and its standing there. Positions count along these tokens."""

    tokens: Sequence[int]
    pages: Sequence[int]
    sampling: Sampling
    prepared: Ticket | None = None
    running: Ticket | None = None
    home: WorkerView | None = None  # the worker that served it last
    last_batch: int | None = None
    computed: int = 0  # positions that some worker has, or has been told to compute
    on_host: int = 0  # positions known to be valid there
    offered: int = 0  # positions that need no further write-back
    written_at: float = 0.0  # predicted end of the latest write-back
    strikes: int = 0  # workers that have died on it since its last turn ended


@dataclass(eq=False, slots=True)
class Request:
    """One admission of a request. Its stages take turns, starting with its author's prefill."""

    epoch: int
    tokens: MutableSequence[int]  # committed: the prompt, then the output
    pages: Sequence[int]  # host page by position; the owner keeps `pages_needed` of them
    max_length: int
    sampling: Sampling = field(default_factory=Sampling)
    speculate: bool = True
    rank: int = 0  # when memory is short, a lower one runs first
    author: Stage = TARGET  # the model that answers it. A drafter does so in plain steps.

    skipped: int = 0  # tokens of the prompt that drafters do not see
    depth: int = 0  # of its next round; chosen as a target starts on the round before
    acceptance: Evidence = field(default_factory=Evidence)
    ends_within: int = 0  # the length predictor's latest word
    parked: bool = False  # outside the working set, and so in no pool
    # The tokens that it adds to the working set.
    target_demand: int = 0
    draft_demand: int = 0
    turn: Stage = TARGET
    in_flight: Ticket | None = None  # the running step that will end that turn
    overlaps: bool = False  # whether a drafter may work ahead of the verification in flight
    lookahead: Lookahead | None = None  # until it is settled
    prefilled: bool = False
    removed: bool = False
    prefill_backlog: int = 0  # tokens that it adds to the scheduler's count
    pinned_pages: int = 0  # by its copies in flight
    proposals: list[int] = field(default_factory=list)
    confidences: Sequence[float] = ()  # of the whole draft, which `proposals` may stop short of
    proposer: Resident | None = None  # holds the KV of `proposals`
    lanes: dict[Stage, Lane] = field(init=False)
    residents: dict[WorkerView, Resident] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if self.author is DRAFT:
            self.turn, self.speculate, self.sampling = DRAFT, False, replace(self.sampling, is_own=True)
        self.lanes = {stage: Lane(self.tokens, self.pages, self.sampling) for stage in (DRAFT, TARGET)}

    def spare_pages_needed(self, policy: Policy) -> int:
        """If there are any, the owner must `compress` the request before admitting it, or else not speculate."""
        return tail_length(policy.draft_prompt) if self.speculate and len(self.tokens) > policy.draft_prompt else 0

    def compress(self, spare_pages: Sequence[int], policy: Policy) -> None:
        """The owner frees these pages with the request's own, but never caches them."""
        head, self.skipped = policy.draft_prompt - len(spare_pages), len(self.tokens) - policy.draft_prompt
        self.lanes[DRAFT] = Lane(
            Spliced(self.tokens, head, self.skipped),
            Spliced(self.pages, head, self.skipped, spare_pages),
            replace(self.sampling, skipped=self.skipped),
        )

    def pages_needed(self, policy: Policy) -> int:
        """Enough for the committed tokens and the next round's proposals."""
        return len(self.tokens) + self.depth_at(len(self.tokens), policy)

    def propose(self, tokens: list[int], confidences: Sequence[float], proposer: Resident) -> None:
        """End the drafter's turn."""
        self.proposals, self.confidences, self.proposer, self.turn = tokens, confidences, proposer, TARGET

    def commit(self, tokens: list[int], policy: Policy) -> None:
        """End the author's turn."""
        self.tokens.extend(tokens)
        self.proposals, self.overlaps = [], False
        self.confidences, self.proposer, self.prefilled = (), None, True
        self.turn = DRAFT if self.depth_at(len(self.tokens), policy) else self.author

    def remap(self, pages: Sequence[int]) -> None:
        """Follow the prefix cache to pages that another request filled, perhaps with no draft KV."""
        self.pages = pages
        for lane in self.lanes.values():
            lane.offered = lane.on_host = 0
            if isinstance(lane.pages, Spliced):
                lane.pages.whole = pages
            else:
                lane.pages = pages

    def depth_at(self, length: int, policy: Policy) -> int:
        """How many tokens to propose after `length` committed ones. At 0 the target takes a plain step."""
        room = self.max_length - length - 1
        if room <= 0 or length - self.skipped + policy.depth > policy.draft_context:
            return 0
        return self.depth if self.depth < room else room

    def upcoming(self, policy: Policy) -> Stage | None:
        """The stage whose turn is the next to start, as far as can be known."""
        if self.in_flight is None:
            return self.turn
        if self.turn is not self.author or self.lookahead:
            return TARGET
        length = len(self.tokens) + 1
        if length >= self.max_length:
            return None
        return DRAFT if self.depth_at(length, policy) else self.author


class Step(Struct, eq=False):
    """What a worker would do for a request: restore `restore_from` to `start`, then compute from there."""

    request: Request
    lane: Lane
    restore_from: int
    start: int
    chunk_end: int | None  # None: to the last committed token, and then the stage's own work
    num_slots: int
    context_tokens: int  # 0 unless it holds a round
    prefill_tokens: int
    looks_ahead: bool = False

    @property
    def load(self) -> Load:
        return Load(self.context_tokens > 0, self.context_tokens, self.prefill_tokens)


class Ticket(Struct, eq=False):
    """A request's place in a batch. It pins the resident and the pages below until the batch is WRITTEN."""

    request: Request
    lane: Lane
    step: Step
    batch: Batch
    resident: Resident
    ends_turn: bool
    restore: Span | None = None  # None until the host has the pages
    write_back: Span | None = None  # None until INPUT is sent
    end: int = 0
    depth: int = 0  # proposals that it makes or judges
    written: Sequence[int] = ()  # the part of `write_back` that the worker keeps to
    pinned_pages: int = 0
    dropped: bool = False


class Lookahead(Struct, eq=False):
    ticket: Ticket
    assumed: int  # proposals that must pass
    is_judged: bool = False
    outcome: Outcome | None = None


@dataclass(eq=False, slots=True)
class Batch:
    id: int
    worker: WorkerView
    tickets: list[Ticket] = field(default_factory=list)
    pins: Pins = field(default_factory=Pins)
    is_trial: bool = False  # of one suspect, with no other batch on the worker
    # Known once it has started.
    load: Load = NO_LOAD
    ends_at: float = 0.0  # Eq. 4
    plan_by: float = 0.0  # the latest time to prepare the worker's next batch

    @property
    def has_input(self) -> bool:
        """Whether the worker waits for nothing more from the coordinator."""
        return all(ticket.dropped or ticket.write_back is not None for ticket in self.tickets)

    def start(self, now: float, policy: Policy) -> None:
        costs, stage = self.worker.costs, self.worker.stage
        rounds = context_tokens = prefill_tokens = restored_tokens = 0
        depths = [0]
        for ticket in self.tickets:
            if not ticket.dropped:
                step = ticket.step
                rounds += step.context_tokens > 0
                context_tokens += step.context_tokens
                prefill_tokens += step.prefill_tokens
                restored_tokens += step.start - step.restore_from
                depths.append(ticket.depth)
        if stage is DRAFT:
            self.load = Load(rounds, context_tokens, prefill_tokens, steps=max(depths) or 1)
        else:
            self.load = Load(rounds, context_tokens, prefill_tokens, proposals=sum(depths))
        self.ends_at = now + costs.compute_s(self.load)
        # The next batch is taken to need as much restored as this one.
        lead_s = costs.restore_s(restored_tokens) + policy.lead * costs.compute_s(round_load(stage, 1, policy.depth))
        # STARTED came late and PREPARE will too, and a restore needs a round trip of its own.
        self.plan_by = self.ends_at - lead_s - costs.profile.round_trip_s * (2 if restored_tokens else 1)
