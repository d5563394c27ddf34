"""A drafter's device is a cache. Committed KV never changes, so an old copy is still a valid prefix."""

from collections import OrderedDict
from collections.abc import Callable

from sglang_nebula.policy.worker.draft_request import IDLE, DeviceCopy, DraftRequest
from sglang_nebula.policy.worker.slots import Row, SlotTable
from sglang_nebula.protocol.workers import Ready

# Slots are taken this many ahead where there is room, so that the device's table seldom changes.
_SPARE_SLOTS = 128
# Whether the first request may evict the second, which has been asked.
Precedence = Callable[[DraftRequest, DraftRequest], bool]


class Residency:
    def __init__(self, spec: Ready) -> None:
        self._table = SlotTable(spec.num_slots, spec.num_rows, spec.page_size)
        self._leased: OrderedDict[DraftRequest, None] = OrderedDict()  # the one that ran last is last
        self._kept: OrderedDict[int, DeviceCopy] = OrderedDict()  # by request, from leases that have ended
        self._num_kept_slots, self._page_size = 0, spec.page_size

    @property
    def num_leased_slots(self) -> int:
        return self._table.num_used_slots - self._num_kept_slots

    def reserve(self, request: DraftRequest, num_slots: int, precedes: Precedence | None = None) -> bool:
        """False if evicting idle requests does not make room. Without `precedes`, none that is asked is evicted."""
        if request.copy is None and not self._place(request, precedes):
            return False
        assert request.copy
        self._leased.move_to_end(request)
        row = request.copy.row
        if len(row.slots) < num_slots and not self._table.grow(row, num_slots + _SPARE_SLOTS):
            while not self._table.grow(row, num_slots):
                if not self._evict_one(request, precedes):
                    return False
        return True

    def fork(self, num_shared: int, num_more: int) -> Row | None:
        """A row that goes on from a prefix of another. It takes only room that no lease has. Pass it to `discard`."""
        start = num_shared - num_shared % self._page_size
        while True:
            if row := self._table.new_row():
                row.start = start
                if self._table.grow(row, num_shared - start + num_more):
                    return row
                self._table.release(row)
            if not self._kept:
                return None
            self._evict_kept()

    def discard(self, fork: Row) -> None:
        self._table.release(fork)

    def release(self, request: DraftRequest, *, keep: bool = False) -> None:
        if (copy := request.copy) is None:
            return
        del self._leased[request]
        request.copy, request.num_kv_tokens = None, 0
        if keep and request.request not in self._kept:
            self._kept[request.request] = copy
            self._num_kept_slots += len(copy.row.slots)
        else:
            self._table.release(copy.row)

    def clear(self) -> None:
        while self._kept:
            self._evict_kept()

    def _place(self, request: DraftRequest, precedes: Precedence | None) -> bool:
        if copy := self._kept.pop(request.request, None):
            self._num_kept_slots -= len(copy.row.slots)
        while copy is None:
            if row := self._table.new_row():
                copy = DeviceCopy(row)
            elif not self._evict_one(request, precedes):
                return False
        request.copy, self._leased[request] = copy, None
        return True

    def _evict_kept(self) -> None:
        _, copy = self._kept.popitem(last=False)
        self._num_kept_slots -= len(copy.row.slots)
        self._table.release(copy.row)

    def _evict_one(self, spared: DraftRequest, precedes: Precedence | None) -> bool:
        """Requests come round in a cycle, so the one served last is needed last. LRU would evict the next one up."""
        if self._kept:
            self._evict_kept()
            return True
        for is_asked in (False, True) if precedes else (False,):
            for each in reversed(self._leased):
                is_free = each.state is IDLE and bool(each.ask) is is_asked and each is not spared and not each.end
                if is_free and (not is_asked or (precedes and precedes(spared, each))):
                    self.release(each)
                    return True
        return False
