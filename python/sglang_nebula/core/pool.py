"""A stage's shared pool: the requests that any of its workers may put into a batch."""

import math
from collections import OrderedDict
from collections.abc import Iterable, Iterator
from itertools import islice
from operator import attrgetter

from msgspec import Struct

from sglang_nebula.core.request import Request

_READY_AT = attrgetter("ready_at")


class Candidate(Struct, frozen=True, gc=False):
    request: Request
    ready_at: float  # when its predecessor finished, or is predicted to
    behind_prefill: bool = False  # its predecessor's batch holds a prefill, and so may be long


class Pool:
    def __init__(self) -> None:
        # Events arrive in time order, so the longest wait is always at the front.
        self._finished: OrderedDict[Request, Candidate] = OrderedDict()
        self._pending: OrderedDict[Request, Candidate] = OrderedDict()

    def __len__(self) -> int:
        return len(self._finished) + len(self._pending)

    def waiting_since(self) -> float:
        for candidate in self._finished.values():
            return candidate.ready_at
        return math.inf

    def add_finished(self, request: Request, now: float) -> None:
        """A request that is already waiting keeps its age."""
        self._pending.pop(request, None)
        if request not in self._finished:
            self._finished[request] = Candidate(request, now)

    def add_pending(self, request: Request, ready_at: float, behind_prefill: bool = False) -> None:
        self._finished.pop(request, None)
        self._pending[request] = Candidate(request, ready_at, behind_prefill)

    def discard(self, request: Request) -> None:
        if self._finished.pop(request, None) is None:
            self._pending.pop(request, None)

    def window(self, size: int) -> Iterator[Iterable[Candidate]]:
        """The oldest finished candidates by age, then the oldest pending ones by their predicted ends.

        Planning sees no others, so its cost does not grow with load.
        """
        yield islice(self._finished.values(), size)
        yield sorted(islice(self._pending.values(), size), key=_READY_AT)
