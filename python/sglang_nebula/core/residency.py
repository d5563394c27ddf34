"""The coordinator's view of a worker: its batches, and the KV that its device holds."""

from __future__ import annotations

from itertools import chain

from msgspec import Struct

from sglang_nebula.core.messages import Ready
from sglang_nebula.core.request import Batch, Request
from sglang_nebula.policy.costs import CostModel


class Resident(Struct, eq=False, gc=False):
    """A request's copy on one device. Committed KV never changes, so an old copy is still a valid prefix."""

    num_slots: int = 0
    valid: int = 0  # positions that will be right once the commands sent so far have run
    known_tokens: int = 0
    pins: int = 0  # batches not yet WRITTEN


class WorkerView:
    def __init__(self, worker_id: str, spec: Ready) -> None:
        self.id = worker_id
        self.spec = spec
        self.stage = spec.stage
        self.costs = CostModel(spec.profile)
        self.neighbours: list[WorkerView] = []  # on the same device
        self.prepared: Batch | None = None
        self.running: Batch | None = None
        self.batches: dict[int, Batch] = {}  # from PREPARE to WRITTEN
        self.retired = False  # it finishes its batches, and gets no more
        self.speculative_streak = 0  # batches since its last one of a draft model's own requests
        self.slots_in_use = 0
        self.rows_in_use = 0
        self.slots_pinned = 0
        self.rows_pinned = 0
        # Unpinned residents, oldest first, by whether the request is due to come back here.
        self._current: dict[Request, None] = {}
        self._outdated: dict[Request, None] = {}

    def occupant(self) -> Batch | None:
        """The batch that is running on this worker's device."""
        for neighbour in self.neighbours:
            if neighbour.running:
                return neighbour.running
        return self.running

    def free_at(self, now: float) -> float:
        """The predicted availability in Eq. 6."""
        return max(now, batch.ends_at) if (batch := self.occupant()) else now

    def demand(self, request: Request, num_slots: int) -> tuple[int, int]:
        """How many more slots and rows would be pinned if the request joined a batch."""
        resident = request.residents.get(self)
        num_slots += -num_slots % self.spec.page_size
        if resident is None:
            return num_slots, 1
        if num_slots < resident.num_slots:
            num_slots = resident.num_slots
        return (num_slots - resident.num_slots, 0) if resident.pins else (num_slots, 1)

    def room(self) -> tuple[int, int]:
        """The slots and rows for Fit in Eq. 8. Whatever is not pinned can be evicted."""
        return self.spec.num_slots - self.slots_pinned, self.spec.num_rows - self.rows_pinned

    def pin(self, request: Request, num_slots: int) -> Resident:
        resident = request.residents.get(self)
        if resident is None:
            resident = request.residents[self] = Resident()
            self.rows_in_use += 1
            self.rows_pinned += 1
        elif not resident.pins:
            self._unlist(request)
            self.slots_pinned += resident.num_slots
            self.rows_pinned += 1
        if (growth := num_slots + -num_slots % self.spec.page_size - resident.num_slots) > 0:
            resident.num_slots += growth
            self.slots_in_use += growth
            self.slots_pinned += growth
        resident.pins += 1
        return resident

    def unpin(self, request: Request, keep: bool = True) -> bool:
        """Unless it is to be kept, the last unpin evicts the request. Returns whether this one did."""
        resident = request.residents[self]
        resident.pins -= 1
        if resident.pins:
            return False
        self.slots_pinned -= resident.num_slots
        self.rows_pinned -= 1
        if keep:
            is_due = request.lanes[self.stage].home is self and not request.parked
            (self._current if is_due else self._outdated)[request] = None
        else:
            self._free(request)
        return not keep

    def outdate(self, request: Request) -> None:
        """The request has moved to another worker, or been parked."""
        if request in self._current:
            del self._current[request]
            self._outdated[request] = None

    def evict(self, request: Request) -> None:
        self._unlist(request)
        self._free(request)

    def forget_residents(self) -> list[Request]:
        """The device's KV is lost. Returns the requests that had some there."""
        pinned = (ticket.request for batch in self.batches.values() for ticket in batch.tickets)
        requests = list(dict.fromkeys(chain(pinned, self._current, self._outdated)))
        for request in requests:
            del request.residents[self]
        self._current.clear()
        self._outdated.clear()
        return requests

    def make_room(self) -> list[Request]:
        """Evict until the residents fit, and return the evicted.

        Requests come round in a cycle, so the one served last is needed last. LRU would evict the next one up.
        """
        evicted = []
        while self.slots_in_use > self.spec.num_slots or self.rows_in_use > self.spec.num_rows:
            evicted.append(next(chain(self._outdated, reversed(self._current))))
            self.evict(evicted[-1])
        return evicted

    def _free(self, request: Request) -> None:
        self.slots_in_use -= request.residents.pop(self).num_slots
        self.rows_in_use -= 1

    def _unlist(self, request: Request) -> None:
        self._current.pop(request, None)
        self._outdated.pop(request, None)
