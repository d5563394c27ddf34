"""A modelled target's pool of KV slots, with a server's rules of admission and retraction, and its prefix cache."""

from collections import OrderedDict
from collections.abc import Iterable

from sglang_nebula.policy.forecast import Forecast, Outlook
from sglang_nebula.policy.length_aware import LengthAwareAdmission
from sglang_nebula.policy.settings import Policy, headroom
from sglang_nebula.policy.worker.target_request import WAITING, TargetRequest
from sglang_nebula.protocol.workers import Ready
from sglang_nebula.tools.sim.prefixes import RadixCache, prefix_of
from sglang_nebula.tools.sim.reserve import Reserve
from sglang_nebula.tools.sim.scenario import SGLANG_RESERVE


class Memory:
    def __init__(self, spec: Ready, num_rows: int, policy: Policy) -> None:
        self.num_used_slots = 0
        self.reserve = Reserve(1 if policy.length_aware else SGLANG_RESERVE)
        depth, self._costs = policy.depth, spec.profile
        self._by_length = LengthAwareAdmission(spec.num_slots, Forecast(1)) if policy.length_aware else None
        self._num_slots, self._headroom, self._width = spec.num_slots, headroom(depth), depth + 1
        self._num_rows = num_rows
        self._longest: dict[TargetRequest, int] = {}  # that each admitted request can get within its lease
        self._num_promised_slots = 0  # if all got that long
        self._prefixes = RadixCache()
        self._cached: OrderedDict[int, int] = OrderedDict()  # of those that may come back, the oldest first
        self._num_cached_slots = 0

    def admit(self, request: TargetRequest) -> int | None:
        """Returns how many of its tokens the cache has, or None if it must wait."""
        if len(self._longest) >= self._num_rows:
            return None
        length = len(request.tokens)
        longest = int(min(request.max_length, length + request.rounds_left * self._width))
        shared = self._prefixes.in_use(prefix := prefix_of(request.tokens))
        if self._longest and self._num_promised_slots + longest + self._headroom - shared > self._num_slots:
            newcomer = Outlook(length + self._headroom - shared, 0, longest - length)
            if not self._admits(newcomer):
                return None
        self._longest[request] = longest
        self._num_promised_slots += longest + self._headroom - shared
        num_cached_tokens, num_hits = self._cached.pop(request.request, 0), self._prefixes.acquire(prefix)
        self._num_cached_slots -= num_cached_tokens
        self.grow(length + self._headroom - shared)
        return max(num_cached_tokens, num_hits)

    def grow(self, num_tokens: int) -> None:
        self.num_used_slots += num_tokens
        self._prefixes.evict(self._num_slots - self.num_used_slots - self._num_cached_slots)
        while self._cached and self.num_used_slots + self._num_cached_slots > self._num_slots:
            self._num_cached_slots -= self._cached.popitem(last=False)[1]

    def release(self, request: TargetRequest, *, caches: bool) -> None:
        if (longest := self._longest.pop(request, None)) is None:
            return
        self._prefixes.release(prefix := prefix_of(request.tokens), len(request.tokens))
        shared = self._prefixes.in_use(prefix)
        self._num_promised_slots -= longest + self._headroom - shared
        self.num_used_slots -= len(request.tokens) + self._headroom - shared
        if caches:
            self._cached[request.request] = request.num_kv_tokens
            self._num_cached_slots += request.num_kv_tokens

    def retract_one(self) -> TargetRequest | None:
        """If the next step might not fit, the running request with the least output gives its slots up."""
        if self.num_used_slots <= self._num_slots:
            return None
        running = [each for each in self._longest if each.state is not WAITING]
        if len(running) < 2:
            return None
        request = min(reversed(running), key=lambda each: len(each.tokens) - each.sampling.prompt_length)
        self.release(request, caches=False)
        self.reserve.retracted(list(self._outlooks()))
        return request

    def _admits(self, newcomer: Outlook) -> bool:
        held, rule = self.num_used_slots, self._by_length
        if not self.reserve.admits(newcomer, self._outlooks(), self._num_slots - held):
            return False
        return not rule or rule.admits(newcomer, self._outlooks(), len(self._longest), held, 1.0, self._costs)

    def _outlooks(self) -> Iterable[Outlook]:
        for request, longest in self._longest.items():
            length = len(request.tokens)
            yield Outlook(length, length - request.sampling.prompt_length, longest - length)
