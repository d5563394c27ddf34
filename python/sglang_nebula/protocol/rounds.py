"""A round between a target and a drafter: one message of columns each way, for each batch."""

from msgspec import Struct, field

from sglang_nebula.policy.costs import Load
from sglang_nebula.protocol.tokens import Tokens, pack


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


class Proposals(Struct, array_like=True, tag=True):
    leases: list[int] = []
    numbers: list[int] = []
    tokens: list[list[int]] = []
    confidences: list[list[float]] = []  # a row is empty unless speculation is selective
    # The drafter's batch, from which a target learns what drafts cost.
    drafter: str = ""
    load: Load | None = None
    seconds: float = 0.0

    def add(self, lease: int, number: int, tokens: list[int], confidences: list[float]) -> None:
        self.leases.append(lease)
        self.numbers.append(number)
        self.tokens.append(tokens)
        self.confidences.append(confidences)
