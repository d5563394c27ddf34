"""Symbolic models. A position's KV stands for the tuple of all tokens up to it, and is kept as that tuple's hash."""

from dataclasses import dataclass, field
from itertools import accumulate

from sglang_nebula.policy.router.records import Request
from sglang_nebula.protocol.stage import DRAFT, TARGET, Stage

VOCABULARY = 50


def kv_after(kv, token):
    return hash((kv, token))


def kv_of(stage, namespace, tokens):
    return list(accumulate(tokens, kv_after, initial=hash((stage is TARGET, len(namespace)))))[1:]


class Text:
    """A request's plain text, up to its longest, and what its draft model makes of it."""

    def __init__(self, client, start, rounding=0):
        """Another `rounding` breaks near-ties another way, as a different batch may."""
        request, policy = client.request, client.scenario.policy
        self.client = client
        self.tokens, self.kv = list(start), kv_of(request.stage, request.namespace, start)
        while len(self.tokens) < request.max_length + 2 * policy.depth + 2:
            self.tokens.append((self.kv[-1] + rounding) % VOCABULARY)
            self.kv.append(kv_after(self.kv[-1], self.tokens[-1]))
        head, self.skipped = policy.draft_prompt // 4, max(len(client.prompt) - policy.draft_prompt, 0)
        self.draft_tokens = self.tokens[:head] + self.tokens[head + self.skipped :]
        self.draft_kv = kv_of(DRAFT, request.namespace, self.draft_tokens)

    def propose(self, kv, position, depth):
        """After the draft model's `kv`, from its own `position` on."""
        proposals = []
        for at in range(position, position + depth):
            is_right = kv % 100 < self.client.scenario.accuracy and at < len(self.draft_tokens)
            proposals.append(self.draft_tokens[at] if is_right else kv // 100 % VOCABULARY)
            kv = kv_after(kv, proposals[-1])
        return proposals

    def second_choice(self, kv, position, rank):
        """The draft model's token of that rank. One of the first three is right, or is the first choice again."""
        is_right = kv % 3 + 1 == rank and position < len(self.draft_tokens)
        return self.draft_tokens[position] if is_right else (kv // 100 + rank) % VOCABULARY


@dataclass(eq=False)
class Client:
    scenario: object
    request: Request
    prompt: list[int]
    length: int  # at which it stops, perhaps before its `max_length`
    stream_interval: int
    poison: tuple[Stage, int] | None  # a worker of this stage dies when it computes this position
    received: list[int] = field(default_factory=list)
    has_ended: bool = False
    lost_workers: list = field(default_factory=list)  # that were fenced while they held it

    def __post_init__(self):
        self.text = Text(self, self.prompt)

    def receive(self, tokens):
        assert not self.has_ended, "output: tokens after the end"
        start = len(self.prompt) + len(self.received)
        assert tokens == self.text.tokens[start : min(start + len(tokens), self.length)], "output: not the plain text"
        self.received += tokens

    def end(self, abort):
        assert not self.has_ended, "output: a reply ends twice"
        assert abort or len(self.prompt) + len(self.received) == self.length, "output: a reply is cut short"
        self.has_ended = True
