"""The router's records of requests, leases and workers."""

from __future__ import annotations

from dataclasses import dataclass, field
from enum import Enum, auto
from typing import TYPE_CHECKING

from sglang_nebula.policy.delay_bound import DelayBound
from sglang_nebula.policy.router.host_cache import PrefixHashes, Reservation
from sglang_nebula.protocol.leases import Abort, Resume
from sglang_nebula.protocol.sampling import Sampling
from sglang_nebula.protocol.stage import TARGET, Stage
from sglang_nebula.protocol.tokens import Tokens
from sglang_nebula.protocol.workers import Ready

if TYPE_CHECKING:
    from sglang_nebula.policy.router.pool import Pool


class State(Enum):
    QUEUED = auto()
    FOLLOWING = auto()  # admitted, but another request is prefilling much of its prompt
    POOLED = auto()  # waits for a worker
    LEASED = auto()
    RETRACTING = auto()  # goes back to the queue when its lease has come back
    FINISHED = auto()


@dataclass(eq=False, slots=True)
class Lane:
    """A request's standing in one stage."""

    tokens: Tokens  # as this stage's model sees them
    hashes: PrefixHashes
    lease: LeaseRecord | None = None
    home: str | None = None  # the worker whose device is likeliest to have its KV
    ran_on: str | None = None  # the worker of its latest lease, once that has started
    last_group: int = 0
    strikes: int = 0  # workers that have died while they held it


@dataclass(eq=False, slots=True)
class Request:
    id: int
    tokens: Tokens  # as far as the router has heard. The holder of the lease is ahead.
    max_length: int
    sampling: Sampling
    body: bytes = b""
    namespace: str = ""  # requests share cached prefixes only within one
    stage: Stage = TARGET  # whose model answers it
    speculate: bool = True
    reuses_prompt: bool = True  # False if it needs the logits of its prompt
    rank: int = 0  # a lower one is served first
    order: float = 0.0  # in the queue, within a rank. Arrival breaks ties.
    routing_key: str | None = None  # for SGLang's gauges
    adapter: str | None = None  # LoRA
    call: str | None = None  # the same for all replies to one call of a client, if it asked for several
    is_streamed: bool = False

    state: State = State.QUEUED
    since: float = 0.0  # when it was last queued or admitted
    abort: Abort | None = None  # once it has been asked to end
    resume: Resume | None = None
    num_uncached_tokens: int = 0  # to be computed before its next token
    length_at_failure: int = 0
    passed_trials: int = 0
    lane: Lane = field(init=False)
    draft_lane: Lane | None = None

    def __post_init__(self) -> None:
        self.lane = Lane(self.tokens, PrefixHashes(self.namespace))

    @property
    def has_output(self) -> bool:
        return len(self.tokens) > self.sampling.prompt_length


@dataclass(eq=False, slots=True)
class Member:
    """One generation of a worker, in one pool."""

    name: str
    generation: int
    spec: Ready
    bound: DelayBound
    speed: float  # requests a second in full batches
    leases: dict[int, LeaseRecord] = field(default_factory=dict)
    num_unstarted: int = 0
    prefill_backlog: int = 0  # the uncached tokens of those
    free_at: float = 0.0  # predicted end of its latest batch
    granted_at: float = 0.0
    has_next_group: bool = False
    adapters: dict[str, None] = field(default_factory=dict)  # on its device, the one used last at the end


@dataclass(eq=False, slots=True)
class LeaseRecord:
    id: int
    request: Request
    lane: Lane
    pool: Pool
    member: Member
    reservation: Reservation
    num_uncached_tokens: int
    has_started: bool = False
    is_revoked: bool = False
