"""What a worker and the router say about the worker itself."""

from typing import Literal, NamedTuple

from msgspec import Struct, field

from sglang_nebula.policy.costs import Profile
from sglang_nebula.protocol.counters import Counters
from sglang_nebula.protocol.stage import Stage


class Endpoint(Struct, frozen=True, array_like=True):
    """A socket that workers connect to. Over a network it has keys, which travel only on encrypted links."""

    address: str
    server_key: bytes | None = None
    client_secret: bytes | None = None


class Needs(Struct, frozen=True, array_like=True):
    """What a model needs in order to go on from a prefix, besides the rows that it keeps for every position."""

    window: int = 0  # positions before the next, in its sliding-window layers
    state_pages: int = 0  # of an arena, for a snapshot of its recurrent state

    def window_start(self, num_tokens: int, page_size: int) -> int:
        """The first position whose sliding-window KV must be there."""
        return max(num_tokens - self.window, 0) // page_size * page_size if self.window else 0


class FeaturePart(Struct, frozen=True, array_like=True):
    """All that it takes to read one rank's columns of a target's hidden states, which have a row for each KV slot."""

    metadata: bytes  # of its NIXL agent
    address: int
    gpu: int | None


class FeatureSource(Struct, frozen=True, array_like=True):
    name: str  # no other generation of any worker has it
    parts: tuple[FeaturePart, ...]


class Ready(Struct, frozen=True, tag=True, array_like=True):
    """The worker has loaded and measured itself."""

    stage: Stage
    batch_limit: int
    num_slots: int
    num_rows: int  # requests that it can hold at once
    page_size: int
    profile: Profile
    token_limit: int = 1 << 31  # in one verification, so that a batch of shallow rounds can be larger
    devices: tuple[str, ...] = ()  # workers that have one in common take turns
    endpoint: Endpoint | None = None  # at which a drafter takes asks
    details: bytes = b""  # of a worker that answers requests: SGLang's description of its model, in JSON
    drafter: "Ready | None" = None  # of a target whose process holds the draft model too
    needs: Needs = Needs()
    features: FeatureSource | None = None  # of a target, if the drafters run a head


def inner_drafter_name(worker: str) -> str:
    """Under which the passes and copies of a drafter inside a target are reported."""
    return f"{worker}/draft"


class Configure(Struct, array_like=True, tag=True):
    """All that a worker knows of the rest of the server. It is sent again whenever that changes."""

    workers: dict[str, Ready]
    relay: Endpoint | None
    paused: bool
    batch_cap: int | None  # after large batches have crashed workers of its stage
    weight_version: str | None = None  # the label that replies carry, if a client has changed it


class Flush(Struct, array_like=True, tag=True):
    """Drop all cached KV. The worker has no lease."""


class Call(Struct, array_like=True, tag=True):
    """One of SGLang's messages for a Scheduler, such as to load an adapter or to update the weights."""

    number: int
    body: bytes


class Answer(Struct, array_like=True, tag=True):
    number: int
    error: str | None  # why the call has failed
    body: bytes = b""  # SGLang's own answer, unless it raised


class Loading(Struct, array_like=True, tag=True):
    """A worker that is not ready yet has got further."""


class Probe(Struct, array_like=True, tag=True):
    """Asks for a heartbeat now."""

    number: int


class Pass(NamedTuple):
    """One batch on one worker."""

    worker: str
    stage: Stage
    start: float
    end: float
    size: int
    rounds: int  # the members that were not in prefill
    kv_wait_s: float = 0.0  # for which it waited for a restore alone (NebulaSD, Eq. G.1)


class Copy(NamedTuple):
    worker: str
    kind: Literal["restore", "write-back"]
    start: float
    end: float


class SchedulerReport(Struct, array_like=True):
    """What only a worker's own Scheduler knows, for SGLang's gauges."""

    num_compiling: int  # requests that wait for their grammars
    new_token_ratio: float


MetricKind = Literal["counter", "histogram", "summary"]


class Series(NamedTuple):
    """One number of a Prometheus metric, such as one bucket of a histogram with one set of labels."""

    kind: MetricKind
    family: str
    name: str
    labels: tuple[tuple[str, str], ...]
    meaning: str


class Rise(NamedTuple):
    series: Series
    amount: float


class Heartbeat(Struct, array_like=True, tag=True):
    """Sent by each rank, busy or idle. Only the first rank's has more than `stalled_s` and `rises`."""

    stalled_s: float = 0.0  # for which one batch or copy has been running
    probe: int = 0  # the latest that it has had
    counters: Counters = field(default_factory=Counters)  # since this process started
    num_used_slots: int = 0
    num_parked: int = 0
    # Since the last heartbeat, on the worker's own clock.
    passes: list[Pass] = []
    copies: list[Copy] = []
    now: float = 0.0
    scheduler: SchedulerReport | None = None
    rises: list[Rise] = []  # of SGLang's metrics, from a worker on Ray
    num_draft_slots: int = 0  # in use in the pool of a drafter inside a target
    num_cached_slots: int = 0  # that only its prefix cache holds
    drop_share: float = 0.0  # of a pipeline's guesses
