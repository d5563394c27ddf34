"""A request as the worker that commits its tokens sees it."""

import math
from dataclasses import dataclass, field
from enum import Enum, auto

from msgspec import Struct

from sglang_nebula.policy.evidence import Evidence
from sglang_nebula.policy.worker.holdings import Holding
from sglang_nebula.protocol.leases import DraftRoute, Lease
from sglang_nebula.protocol.rounds import PROMISED, Chain
from sglang_nebula.protocol.sampling import Sampling


class State(Enum):
    WAITING = auto()  # for memory, a restore or its prefill
    READY = auto()  # for the next batch. A plain step of it may still be running.
    VERIFYING = auto()  # what it does next depends on the batch that is running
    DRAFTING = auto()
    CLOSED = auto()


# For the inner loops: in Python 3.11, reading a member from its enum costs as much as a call.
WAITING, READY, VERIFYING, DRAFTING, CLOSED = State


class SentAsk(Struct, gc=False):
    """A request's latest call for proposals. Requests that are asked together, and then wait, share one."""

    number: int
    asked_at: float
    expected_at: float  # when the reply came, if it is in
    late_at: float
    num_assumed: int | None = None  # for a lookahead: the proposals that are being verified
    accepted: int = 0  # of those, once the verdict is in
    # The reply, if it came before it could be used. Only one to a lookahead has a choice of chains.
    reply: list[Chain] | None = None


@dataclass(eq=False, slots=True, kw_only=True, weakref_slot=True)
class TargetRequest(Holding):
    max_length: int
    max_draft_length: int
    sampling: Sampling
    route: DraftRoute | None
    leased_at: float
    state: State = WAITING
    num_unread_tokens: int = 0  # of plain steps that have been launched
    depth: int = 0  # of its next round, chosen as the round before is launched
    review_at_length: int = 0  # of plain steps
    acceptance: Evidence = field(default_factory=Evidence)
    ask: SentAsk | None = None
    queued_number: int | None = None  # of its latest ask for a queued draft
    proposals: list[int] = field(default_factory=list)
    confidences: list[float] = field(default_factory=list)  # of the whole draft, which `proposals` may stop short of
    is_drafted_ahead: bool = False

    @classmethod
    def of(cls, lease: Lease, now: float) -> "TargetRequest":
        return cls(
            lease.id,
            lease.request,
            lease.tokens,
            lease.kv,
            lease.rounds or math.inf,
            max_length=lease.max_length,
            max_draft_length=lease.max_draft_length,
            sampling=lease.sampling,
            route=lease.route,
            leased_at=now,
        )

    @property
    def has_promised_proposals(self) -> bool:
        return bool(self.proposals) and self.proposals[0] == PROMISED

    def depth_at(self, length: int) -> int:
        """How many tokens to propose after `length` committed ones. At 0 it takes a plain step."""
        room = self.max_length - length - 1
        if room <= 0 or length >= self.max_draft_length:
            return 0
        return self.depth if self.depth < room else room
