"""A round between a target and a drafter: one message of columns each way, for each batch."""

from msgspec import Struct, field

from sglang_nebula.policy.costs import Load
from sglang_nebula.protocol.tokens import Tokens, pack

# In place of a proposal that is still being drafted, on the asker's own device. A second reply has the token.
PROMISED = -2


class Lookahead(Struct, array_like=True, gc=False):
    """Asks for a draft after each of the likeliest outcomes of the verification that is running."""

    fan_out: int  # the most outcomes
    chances: list[float]  # that each assumed token passes, and then that the draft's next one would


class Chain(Struct, array_like=True, gc=False):
    """A draft for the outcome that `accepted` proposals pass, and that the target's own token is `guess`."""

    accepted: int
    guess: int
    tokens: list[int]
    confidences: list[float]


class QueuedAsk(Struct, gc=False):
    """Names an ask whose draft is to start from a verdict that is still on the device. It never leaves its process."""

    draft_lease: int
    number: int
    verdict: int  # the request's index in the verification


class FeatureSlots(Struct, array_like=True, gc=False):
    """Where the asker keeps a request's hidden states, from position `start` on. They replace any from there."""

    start: int
    slots: Tokens


class Asks(Struct, array_like=True, tag=True):
    """Each row brings a drafter up to date with a request, and asks it to continue from there."""

    draft_leases: list[int] = []
    leases: list[int] = []  # the asker's
    numbers: list[int] = []  # the reply quotes this and the asker's lease
    starts: list[int] = []  # the position of the row's first token
    counts: list[int] = []  # of the row's tokens
    num_assumed: list[int] = []  # the last of them, which are still being verified
    depths: list[int] = []  # 0 asks only for the KV to be computed
    tokens: Tokens = field(default_factory=pack)
    lookaheads: dict[int, Lookahead] = {}  # by number
    # For a head: the name of the asker's `FeatureSource`, and by draft lease the slots that it has not told before.
    source: str = ""
    features: dict[int, FeatureSlots] = {}

    def add(
        self, draft_lease: int, lease: int, number: int, start: int, tokens: Tokens, num_assumed: int, depth: int
    ) -> None:
        self.draft_leases.append(draft_lease)
        self.leases.append(lease)
        self.numbers.append(number)
        self.starts.append(start)
        self.counts.append(len(tokens))
        self.num_assumed.append(num_assumed)
        self.depths.append(depth)
        self.tokens += tokens

    def add_rows(self, rows: list[tuple[int, ...]], tokens: list[Tokens]) -> None:
        """Each row has a value for each of `columns`."""
        for column, values in zip(self.columns, zip(*rows, strict=True), strict=True):
            column += values
        self.tokens.frombytes(b"".join(tokens))

    @property
    def columns(self) -> tuple[list[int], ...]:
        return self.draft_leases, self.leases, self.numbers, self.starts, self.counts, self.num_assumed, self.depths


class Proposals(Struct, array_like=True, tag=True):
    leases: list[int] = []
    numbers: list[int] = []
    tokens: list[list[int]] = []
    confidences: list[list[float]] = []  # a row is empty unless speculation is selective
    # The drafter's batch, from which a target learns what drafts cost.
    drafter: str = ""
    load: Load | None = None
    seconds: float = 0.0
    tables: dict[int, list[Chain]] = {}  # by lease: the answer to a lookahead, whose row has no tokens

    def add(self, lease: int, number: int, tokens: list[int], confidences: list[float]) -> None:
        self.leases.append(lease)
        self.numbers.append(number)
        self.tokens.append(tokens)
        self.confidences.append(confidences)
