"""A request as a drafter sees it. Positions count along its own tokens, without those that it skips."""

import math
from dataclasses import dataclass, field
from enum import Enum, auto

from msgspec import Struct

from sglang_nebula.policy.worker.holdings import Holding
from sglang_nebula.policy.worker.slots import Row
from sglang_nebula.protocol.leases import DraftLease
from sglang_nebula.protocol.rounds import Lookahead
from sglang_nebula.protocol.sampling import Sampling
from sglang_nebula.protocol.tokens import Tokens, pack


class State(Enum):
    IDLE = auto()  # its slots may be taken
    RESTORING = auto()
    RUNNING = auto()


IDLE, RESTORING, RUNNING = State


class Ask(Struct, gc=False):
    sender: str
    lease: int  # the sender's
    number: int
    assumed: Tokens
    depth: int
    asked_at: float
    lookahead: Lookahead | None = None


@dataclass(eq=False, slots=True)
class DeviceCopy:
    """A request's KV on the device. It may run past the committed tokens, into proposals and assumed tokens."""

    row: Row
    tokens: Tokens = field(default_factory=pack)  # whose KV the row holds


@dataclass(eq=False, slots=True, kw_only=True, weakref_slot=True)
class DraftRequest(Holding):
    sampling: Sampling
    state: State = IDLE
    ask: Ask | None = None  # the latest, until it is taken up
    asker_lease: int = 0  # an earlier one has been fenced or revoked
    copy: DeviceCopy | None = None
    is_revoked: bool = False  # and so closes once its copy or batch has ended
    replied_at: float | None = None
    # For a head: the target that has the hidden states of its first positions, and their slots there.
    source: str = ""
    feature_slots: Tokens = field(default_factory=pack)

    @classmethod
    def of(cls, lease: DraftLease) -> "DraftRequest":
        return cls(lease.id, lease.request, lease.tokens, lease.kv, lease.rounds or math.inf, sampling=lease.sampling)

    def keep_valid_kv(self, *, all_or_none: bool = False) -> int:
        """Drop the KV of what has not come true, and of the last token, whose logits are needed. Returns the rest."""
        assert self.copy
        known, tokens, first = self.copy.tokens, self.tokens, self.num_kv_tokens
        valid = len(known) if len(known) < len(tokens) else len(tokens) - 1
        if known[first:valid] != tokens[first:valid]:
            valid = next(position for position in range(first, valid) if known[position] != tokens[position])
        valid = 0 if all_or_none and valid < len(known) else valid
        del known[valid:]
        self.num_kv_tokens = valid
        return valid

    def keep_assumed_kv(self, assumed: Tokens) -> int:
        """The same, but it keeps the KV of assumed tokens that it has proposed itself."""
        assert self.copy
        known, first, end = self.copy.tokens, self.num_kv_tokens, len(self.tokens) + len(assumed) - 1
        if not assumed or known[first:end] != self.tokens[first:] + assumed[:-1]:
            return self.keep_valid_kv()
        del known[end:]
        self.num_kv_tokens = len(self.tokens)
        return end
