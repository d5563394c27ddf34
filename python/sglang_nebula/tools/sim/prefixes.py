"""A model of SGLang's radix cache, and prompts in which both it and the router can see what is shared."""

from collections import Counter, OrderedDict
from collections.abc import Sequence
from itertools import count, takewhile

from sglang_nebula.protocol.tokens import Tokens, pack
from sglang_nebula.tools.sim.workload import Job, Segment

_ID_SHIFT = 32


def prompt_of(job: Job, number: int) -> Tokens:
    """Every token of a segment spells that segment out. The request's `number` begins the rest."""
    tokens = pack()
    for segment in job.prefix:
        tokens += pack([segment.id + 1 << _ID_SHIFT | segment.tokens]) * segment.tokens
    return tokens + pack([number]) + pack([0]) * (job.prompt_tokens - len(tokens) - 1)


def prefix_of(tokens: Tokens) -> list[Segment]:
    prefix, position = [], 0
    while (parts := divmod(tokens[position], 1 << _ID_SHIFT))[0]:
        prefix.append(Segment(parts[0] - 1, parts[1]))
        position += parts[1]
    return prefix


class RadixCache:
    """Prefills run in order of admission, so a segment is there for all who are admitted after its first user."""

    def __init__(self) -> None:
        self._users = Counter[Segment]()
        self._idle: OrderedDict[Segment, None] = OrderedDict()  # the least recently used first
        self._num_idle_tokens = 0
        self._unshared = count(-1, -1)

    def in_use(self, prefix: Sequence[Segment]) -> int:
        """Its tokens that running requests hold, and for which another needs no room."""
        return sum(each.tokens for each in prefix if self._users[each])

    def acquire(self, prefix: Sequence[Segment]) -> int:
        """Returns its tokens that need no prefill."""
        hits = sum(each.tokens for each in takewhile(lambda each: self._users[each] or each in self._idle, prefix))
        for segment in prefix:
            if segment in self._idle:
                del self._idle[segment]
                self._num_idle_tokens -= segment.tokens
            self._users[segment] += 1
        return hits

    def release(self, prefix: Sequence[Segment], num_tokens: int) -> None:
        """What a request has of its own stays too. Nobody will use it, but it pushes older prefixes out."""
        own = Segment(next(self._unshared), num_tokens - sum(each.tokens for each in prefix))
        self._users[own] += 1
        for segment in (own, *reversed(prefix)):
            self._users[segment] -= 1
            if not self._users[segment]:
                del self._users[segment]
                self._idle[segment] = None
                self._num_idle_tokens += segment.tokens

    def evict(self, free_tokens: int) -> None:
        while self._idle and self._num_idle_tokens > free_tokens:
            self._num_idle_tokens -= self._idle.popitem(last=False)[0].tokens
