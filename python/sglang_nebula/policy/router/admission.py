"""One model's queue: which requests run, which wait, and which are refused."""

import heapq
import math
from collections import Counter
from dataclasses import dataclass
from http import HTTPStatus

from sglang_nebula.policy.router.records import Request
from sglang_nebula.policy.settings import MAX_RUNNING_REQUESTS
from sglang_nebula.protocol.leases import Abort

_FULL = Abort("The request queue is full.", HTTPStatus.SERVICE_UNAVAILABLE)
_DISPLACED = Abort("The request is aborted by a higher priority request.", HTTPStatus.SERVICE_UNAVAILABLE)


@dataclass(frozen=True, kw_only=True)
class QueueLimits:
    running: int = MAX_RUNNING_REQUESTS
    queued: float = math.inf
    preemption_threshold: float = math.inf  # a request takes the place of one that it outranks by more


class Admission:
    def __init__(self, limits: QueueLimits) -> None:
        self.queued: dict[Request, int] = {}  # with its tokens
        self.num_queued_tokens = 0
        self.running: dict[Request, None] = {}  # the oldest first
        self.limits = limits
        self._heap: list[tuple[int, float, int, Request]] = []  # it keeps removed requests until they surface
        self._ranks: Counter[int] = Counter()  # of those that run

    @property
    def is_full(self) -> bool:
        return len(self.running) >= self.limits.running

    def push(self, request: Request) -> None:
        self.queued[request] = len(request.tokens)
        self.num_queued_tokens += len(request.tokens)
        heapq.heappush(self._heap, (request.rank, request.order, request.id, request))

    def first(self) -> Request | None:
        while self._heap and self._heap[0][3] not in self.queued:
            heapq.heappop(self._heap)
        return self._heap[0][3] if self._heap else None

    def admit(self, request: Request) -> None:
        self.num_queued_tokens -= self.queued.pop(request)
        self.first()
        self.running[request] = None
        self._ranks[request.rank] += 1

    def remove(self, request: Request) -> None:
        self.num_queued_tokens -= self.queued.pop(request, 0)
        if request in self.running:
            del self.running[request]
            self._ranks[request.rank] -= 1
            if not self._ranks[request.rank]:
                del self._ranks[request.rank]

    def outranks_any(self, request: Request) -> bool:
        return request.rank < max(self._ranks, default=request.rank)

    def preempted_by(self, request: Request) -> Request | None:
        """The latest of the lowest rank, if that is low enough."""
        lowest = max(self._ranks)
        if lowest - request.rank <= self.limits.preemption_threshold:
            return None
        return next(each for each in reversed(self.running) if each.rank == lowest)

    def overflow(self, newcomer: Request) -> tuple[Request, Abort] | None:
        """Who is refused, if the newcomer has made the queue too long."""
        if len(self.queued) <= self.limits.queued or newcomer not in self.queued:
            return None
        if newcomer.rank:  # without priorities all ranks are 0, and a full queue is not searched
            last = max(self.queued, key=lambda each: (each.rank, each.id))
            if last.rank > newcomer.rank:
                return last, _DISPLACED
        return newcomer, _FULL
