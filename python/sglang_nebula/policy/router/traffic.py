"""What the router knows of the load: the requests that it holds, and what the workers' counters say of their rounds."""

from collections.abc import Iterable
from itertools import islice
from statistics import fmean
from typing import NamedTuple

from sglang_nebula.policy.evidence import Evidence
from sglang_nebula.policy.router.records import Request
from sglang_nebula.protocol.counters import Counters

_SAMPLE = 64  # requests that stand for all
# Each with its weight and memory: a typical draft's acceptance, in trials, and a typical reply's tokens, in replies.
_ACCEPTANCE, _ACCEPTANCE_WEIGHT, _ACCEPTANCE_MEMORY = 0.7, 2, 2048
_REPLY_TOKENS, _REPLY_WEIGHT, _REPLY_MEMORY = 256, 4, 1024


class Demand(NamedTuple):
    requests: int
    context: float  # tokens a request
    acceptance: float  # of a proposal, given that those before it passed
    prefill_tokens: float  # of a request, without those that are cached
    reply_tokens: float


def acceptance_for(accepted: float, proposed: float) -> float:
    """The chance at which chains of `proposed` tokens would have `accepted` of them pass, on average."""
    low, high = 0.0, 1.0
    for _ in range(10):
        chance = (low + high) / 2
        low, high = (chance, high) if chance * (1 - chance**proposed) / (1 - chance) < accepted else (low, chance)
    return (low + high) / 2


class Traffic:
    def __init__(self) -> None:
        self._counters: dict[str, Counters] = {}  # each worker's latest
        self._acceptance, self._replies = Evidence(), Evidence()

    def joined(self, worker: str) -> None:
        self._counters[worker] = Counters()

    def observe(self, worker: str, counters: Counters) -> None:
        before, self._counters[worker] = self._counters[worker], counters
        rounds, accepted = counters.rounds - before.rounds, counters.accepted - before.accepted
        chains, proposed = rounds - (counters.plain_steps - before.plain_steps), counters.proposed - before.proposed
        self._replies.add(rounds + accepted, 0, _REPLY_MEMORY)
        if 0 < chains <= proposed:
            chance, trials = acceptance_for(accepted / chains, proposed / chains), min(accepted + chains, proposed)
            self._acceptance.add(chance * trials, trials, _ACCEPTANCE_MEMORY)

    def finished(self, num_requests: int) -> None:
        self._replies.add(0, num_requests, _REPLY_MEMORY)

    def demand(self, num_requests: int, requests: Iterable[Request]) -> Demand:
        sample = list(islice(requests, _SAMPLE))
        allowed = fmean(each.max_length - each.sampling.prompt_length for each in sample)
        return Demand(
            num_requests,
            fmean(len(each.tokens) for each in sample),
            self._acceptance.chance(_ACCEPTANCE, _ACCEPTANCE_WEIGHT),
            fmean(each.num_uncached_tokens for each in sample),
            max(min(self._replies.chance(_REPLY_TOKENS, _REPLY_WEIGHT), allowed), 1.0),
        )
