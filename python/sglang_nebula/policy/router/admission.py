"""One model's queue: which requests run, which wait, and which are refused."""

import heapq
import math
from collections import Counter
from dataclasses import dataclass
from http import HTTPStatus
from itertools import chain
from typing import Any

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
        self._calls: Counter[str] = Counter()  # of those that run
        self._most_of_a_call = math.inf
        self._held: dict[str, dict[Request, None]] = {}  # queued, but off the heap while their call has its most

    @property
    def is_full(self) -> bool:
        return len(self.running) >= self.limits.running

    def push(self, request: Request) -> None:
        self.queued[request] = len(request.tokens)
        self.num_queued_tokens += len(request.tokens)
        self._offer(request)

    def limit_calls(self, most: float) -> None:
        """No more requests of one call are admitted while `most` of them run. Others go past them."""
        if most > self._most_of_a_call:
            for request in chain.from_iterable(self._held.values()):
                self._offer(request)
            self._held.clear()
        self._most_of_a_call = most

    def first(self) -> Request | None:
        while self._heap:
            if (request := self._heap[0][3]) in self.queued:
                if request.call is None or self._calls[request.call] < self._most_of_a_call:
                    return request
                self._held.setdefault(request.call, {})[request] = None
            heapq.heappop(self._heap)
        return None

    def admit(self, request: Request) -> None:
        self.num_queued_tokens -= self.queued.pop(request)
        self.running[request] = None
        self._ranks[request.rank] += 1
        if request.call is not None:
            self._calls[request.call] += 1
        self.first()

    def remove(self, request: Request) -> None:
        self.num_queued_tokens -= self.queued.pop(request, 0)
        if request in self.running:
            del self.running[request]
            _count_down(self._ranks, request.rank)
            if request.call is not None:
                _count_down(self._calls, request.call)
        if request.call is not None and (held := self._held.get(request.call)):
            successor = request if request in held else next(iter(held))
            del held[successor]
            self._offer(successor)
            if not held:
                del self._held[request.call]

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
        if (excess := len(self.queued) - self.limits.queued) <= 0 or newcomer not in self.queued:
            return None
        if excess <= min(sum(map(len, self._held.values())), self.limits.running - len(self.running)):
            return None  # so many would be running, but for the limit on calls
        if newcomer.rank:  # without priorities all ranks are 0, and a full queue is not searched
            last = max(self.queued, key=lambda each: (each.rank, each.id))
            if last.rank > newcomer.rank:
                return last, _DISPLACED
        return newcomer, _FULL

    def _offer(self, request: Request) -> None:
        heapq.heappush(self._heap, (request.rank, request.order, request.id, request))


def _count_down(counts: Counter[Any], key: object) -> None:
    counts[key] -= 1
    if not counts[key]:
        del counts[key]
