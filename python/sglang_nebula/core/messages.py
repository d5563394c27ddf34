"""What the coordinator and its workers say to each other.

An *epoch* names one admission of one request. It is never reused: a retracted request comes back under a new
one, so nothing said about its earlier life can reach it. Every batch goes through PREPARE, STARTED, DONE and
WRITTEN, even if all of its members were dropped. A pipeline's goes through STEP, GUESSED and JUDGED instead.
"""

from collections.abc import Sequence

from msgspec import Struct

from sglang_nebula.policy.costs import Profile
from sglang_nebula.protocol.sampling import Logprobs, Sampling
from sglang_nebula.protocol.stage import Stage

# In a list of host pages: this position is not the worker's to write.
SKIP_PAGE = 0


# Coordinator to worker.


class Member(Struct, array_like=True, gc=False):
    epoch: int
    num_slots: int  # device slots that the request must hold, in all
    sampling: Sampling | None  # sent when the worker does not hold the request yet


class Prepare(Struct, array_like=True, tag=True):
    """Freeze the worker's next batch. Each member then gets an INPUT or a DROP."""

    batch: int
    members: list[Member]


class Span(Struct, array_like=True, gc=False):
    """The host pages of a request's positions, from `start` on."""

    epoch: int
    start: int
    pages: Sequence[int]


class Restore(Struct, array_like=True, tag=True):
    """Copy KV to the device before the batch runs. A member's RESTORE precedes its INPUT."""

    batch: int
    spans: list[Span]


class Work(Struct, array_like=True, gc=False):
    """Compute KV for the committed positions `trusted` to `end`.

    If those are all of the committed tokens, go on: a drafter proposes `depth` more, and a target judges
    `proposals` and adds a token of its own. A worker that runs ahead takes `assumed` to follow the committed
    tokens, and `trusted` may reach into those.
    """

    epoch: int
    new_tokens: Sequence[int]  # the committed tokens that this worker has not been told
    trusted: int
    end: int
    depth: int
    proposals: list[int]
    write_back: Span  # a target stops at the last position that it accepts
    masks: list[bytes] = []  # by position, the tokens that a grammar allows: a bit each
    assumed: list[int] | None = None


class Input(Struct, array_like=True, tag=True):
    batch: int
    work: list[Work]


class Drop(Struct, array_like=True, tag=True):
    """Leave these members out. One that has had its INPUT may still run."""

    batch: int
    epochs: list[int]


class Release(Struct, array_like=True, tag=True):
    """Free these requests' device slots. No batch or copy still touches them."""

    epochs: list[int]


class Step(Struct, array_like=True, tag=True):
    """A batch for every stage of a pipeline, to run after the one before.

    A work's `write_back` holds the request's slots from where they are news, and a `depth` of 1 asks for a guess.
    """

    batch: int
    released: list[int]
    joined: dict[int, Sampling]  # by epoch
    work: list[Work]


Command = Prepare | Restore | Input | Drop | Release | Step


# Worker to coordinator.


class Ready(Struct, frozen=True, tag=True, array_like=True):
    """The worker has loaded and measured itself."""

    stage: Stage
    batch_limit: int
    num_slots: int
    num_rows: int  # requests that it can hold at once
    page_size: int
    profile: Profile
    token_limit: int = 1 << 31  # in one pass of rounds, so that a batch of shallow ones can be larger
    devices: tuple[str, ...] = ()  # workers that have one in common take turns


class Started(Struct, array_like=True, tag=True):
    batch: int
    kv_wait_s: float = 0.0  # how long it waited for a restore alone: the paper's Eq. G.1


class Outcome(Struct, array_like=True, gc=False):
    """A drafter's proposals, or a target's verdict: the proposals that it accepts, then its own token."""

    epoch: int
    tokens: list[int]  # empty for a prefill chunk that stops short of the last token
    accepted: int = 0  # proposals that a target accepted, whose KV it writes back too
    logprobs: list[Logprobs] = []
    prompt_logprobs: dict[int, Logprobs] = {}  # by the position of the token scored
    confidences: list[float] = []  # a drafter's probability for each of its proposals
    ends_within: int = 0  # the most tokens that a length predictor expects to follow, if it expects an end


class Done(Struct, array_like=True, tag=True):
    batch: int
    outcomes: list[Outcome]  # one for each member that ran
    seconds: float


class Transfer(Struct, frozen=True, array_like=True):
    num_bytes: int = 0
    seconds: float = 0.0

    def plus(self, num_bytes: int, seconds: float) -> "Transfer":
        return Transfer(self.num_bytes + num_bytes, self.seconds + seconds)


class Written(Struct, array_like=True, tag=True):
    """All of the batch's copies are over, in both directions."""

    batch: int
    restored: Transfer
    written_back: Transfer
    restored_ago_s: float = 0.0  # since its last restore ended


class Guessed(Struct, array_like=True, tag=True):
    """A pipeline's first stage has passed a step on. An outcome's token, if it has one, is a guess."""

    batch: int
    outcomes: list[Outcome]
    seconds: float


class Judged(Struct, array_like=True, tag=True):
    """A pipeline's last stage has finished a step. Its seconds include the wait for the stages before."""

    batch: int
    outcomes: list[Outcome]
    seconds: float


class Heartbeat(Struct, array_like=True, tag=True):
    """Sent whether the worker is busy or idle."""

    dropped_frames: int = 0  # since its last one


Report = Ready | Started | Done | Written | Guessed | Judged | Heartbeat
