"""Leases: how the router hands requests to workers, and how they come back.

A lease's id is never reused, so a message about one that has ended finds nothing and is dropped.
docs/architecture.md draws the positions that the `num_*_tokens` fields count.
"""

from enum import StrEnum

from msgspec import Struct

from sglang_nebula.protocol.sampling import Sampling
from sglang_nebula.protocol.tokens import Tokens

BLOCK_TOKENS = 32  # host pages are granted and cached in blocks of this many


class HostKv(Struct, array_like=True, gc=False):
    """A request's blocks of the host arena, by position. The lease's holder may append to them."""

    blocks: list[int]
    num_host_tokens: int
    # Another request's block, whose first tokens are this request's next ones. It is only read.
    borrowed_block: int = 0
    num_borrowed_tokens: int = 0
    # For a snapshot of a recurrent model's state, and the tokens that the one in them has seen, if there is one.
    state_blocks: list[int] = []
    num_state_tokens: int = 0


class Resume(Struct, array_like=True, gc=False):
    """What the next worker needs, besides the tokens, to go on with a reply."""

    num_sent_tokens: int = 0  # of the output
    cached_tokens: int = 0
    retractions: int = 0
    rounds: int = 0
    accepted: int = 0
    verified_tokens: int = 0
    accepted_histogram: list[int] = []
    logprobs: bytes = b""  # SGLang's, if some have not been sent
    hidden_states: bytes = b""  # all so far, in msgpack, if the client wants each token's


class DraftRoute(Struct, array_like=True, gc=False):
    """Where a target asks for a request's proposals."""

    worker: str
    lease: int
    num_told_tokens: int  # that the drafter has already
    num_kv_tokens: int  # that it need not compute


class Lease(Struct, array_like=True, gc=False):
    """The right to commit a request's tokens."""

    id: int
    request: int
    tokens: Tokens  # the prompt, then the output so far
    max_length: int
    sampling: Sampling
    kv: HostKv
    rounds: int | None  # None: until it is revoked
    body: bytes  # SGLang's own record of the request
    namespace: str  # requests share a device's cached prefixes only within one
    resume: Resume | None = None
    max_draft_length: int = 0  # it speculates only while it is shorter
    route: DraftRoute | None = None
    proposals_in_s: float | None = None  # if the router has asked for them, when it expects them


class DraftLease(Struct, array_like=True, gc=False):
    """The duty to propose for a request when asked. It takes no device memory until then."""

    id: int
    request: int
    tokens: Tokens  # without the `sampling.skipped` tokens of a compressed prompt
    sampling: Sampling
    kv: HostKv
    rounds: int | None
    ask_in_s: float | None = None  # if an ask is certain, when the router expects it


class Grant(Struct, array_like=True, tag=True):
    leases: list[Lease] = []
    draft_leases: list[DraftLease] = []


class Reroute(Struct, array_like=True, tag=True):
    """By lease: the request has another drafter, or none."""

    routes: dict[int, DraftRoute | None]


class AddBlocks(Struct, array_like=True, tag=True):
    blocks: dict[int, list[int]]  # by lease


class Abort(Struct, array_like=True, frozen=True):
    """What the client of a request that is ended early is told."""

    message: str | None = None
    status: int | None = None


class Revoke(Struct, array_like=True, tag=True):
    """By lease: return it, or with an `Abort` end its reply first."""

    leases: dict[int, Abort | None]


class End(StrEnum):
    FINISHED = "finished"
    EXPIRED = "expired"  # its rounds have run
    REVOKED = "revoked"
    RETRACTED = "retracted"  # the worker ran short of memory


class Update(Struct, array_like=True, gc=False):
    """A lease's tokens from `start` on, and how far its blocks are valid. With an `end`, no copy touches them."""

    lease: int
    start: int
    tokens: Tokens
    num_host_tokens: int
    end: End | None = None
    resume: Resume | None = None
    window_gap: int = 0  # new positions before this one may lack the KV of sliding-window layers
    has_state: bool = False  # with an `end`: its snapshot has seen all its tokens but the last


class Started(Struct, array_like=True):
    """A batch that holds the first round of these leases has been launched."""

    leases: list[int]
    depths: list[int]  # of the round that follows, for a target
    seconds: float  # predicted


class Progress(Struct, array_like=True, tag=True):
    started: list[Started]
    updates: list[Update]
