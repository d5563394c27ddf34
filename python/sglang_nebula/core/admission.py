"""The working set: the live requests that device memory and the links can carry.

The others are *parked*. They keep their KV on the host and wait, since running them too would only make every
batch wait for restores. The oldest are always in the set, so none starves. The draft model's own requests
need no target, and are only counted.
"""

from bisect import bisect_left
from operator import attrgetter

from sglang_nebula.core.request import Request
from sglang_nebula.policy.settings import Policy, headroom
from sglang_nebula.protocol.stage import DRAFT

_ORDER = attrgetter("rank", "epoch")
# A parked request comes back only with this much to spare, or it would be parked again within a few rounds.
_RESUME_BELOW = 0.98


class WorkingSet:
    def __init__(self, policy: Policy) -> None:
        self._policy = policy
        self._headroom = headroom(policy.depth)
        self._requests: list[Request] = []  # the first `size` are in the set
        self.size = self.num_own = 0
        # Device slots that the set needs. Only the requests that speculate need a drafter's.
        self.target_tokens = self.draft_tokens = 0

    @property
    def num_parked(self) -> int:
        return len(self._requests) - self.size

    def add(self, request: Request) -> None:
        if request.author is DRAFT:
            self.num_own += 1
            return
        index = bisect_left(self._requests, _ORDER(request), key=_ORDER)
        self._requests.insert(index, request)
        request.parked = index > self.size
        self.size += not request.parked
        self.recount(request)

    def remove(self, request: Request) -> None:
        if request.author is DRAFT:
            self.num_own -= 1
            return
        del self._requests[bisect_left(self._requests, _ORDER(request), key=_ORDER)]
        self.size -= not request.parked
        self.recount(request)

    def recount(self, request: Request) -> None:
        """After any change to the request's length, depth or standing."""
        is_outside = request.parked or request.removed or request.author is DRAFT
        target, draft = (0, 0) if is_outside else self._demand(request)
        self.target_tokens += target - request.target_demand
        self.draft_tokens += draft - request.draft_demand
        request.target_demand, request.draft_demand = target, draft

    def balance(self, target_room: float, draft_room: float) -> list[Request]:
        """Park or resume requests to suit the room, and return those that changed."""
        changed = []
        while self.size > 1 and (self.target_tokens > target_room or self.draft_tokens > draft_room):
            self.size -= 1
            changed.append(self._set(self._requests[self.size], parked=True))
        while self.size < len(self._requests):
            target, draft = self._demand(self._requests[self.size])
            fits = self.target_tokens + target <= _RESUME_BELOW * target_room
            if self.size and not (fits and (not draft or self.draft_tokens + draft <= _RESUME_BELOW * draft_room)):
                break
            changed.append(self._set(self._requests[self.size], parked=False))
            self.size += 1
        return changed

    def _set(self, request: Request, *, parked: bool) -> Request:
        request.parked = parked
        self.recount(request)
        return request

    def _demand(self, request: Request) -> tuple[int, int]:
        length = len(request.tokens)
        tokens = length + self._headroom
        return tokens, tokens - request.skipped if request.depth_at(length, self._policy) else 0
