"""Requests between their lease and SGLang's batches. Each gets the KV that the host has and the device lacks."""

from collections import deque
from collections.abc import Callable, Sequence
from functools import partial

from sglang_nebula.compat.reply import Reply
from sglang_nebula.compat.restores import RestoreGroup
from sglang_nebula.compat.scheduler import TargetScheduler
from sglang_nebula.kv.streams import upload
from sglang_nebula.policy.forecast import WINDOW
from sglang_nebula.protocol.workers import Needs
from sglang_nebula.worker.model import Model
from sglang_nebula.worker.ranges import marked
from sglang_nebula.worker.transfers import Transfers


class Arrivals:
    def __init__(
        self,
        scheduler: TargetScheduler,
        model: Model,
        transfers: Transfers,
        admits: Callable[[Reply, Sequence[Reply]], bool],
        on_arrival: Callable[[Reply, bool, bool, float], None],
    ) -> None:
        """`on_arrival` is told whether the request was restored, whether it needs no prefill, and the time."""
        self.waiting: deque[Reply] = deque()  # for memory, in order, so that new requests cannot starve a moved one
        self.restoring: dict[Reply, None] = {}
        self._scheduler, self._model, self._transfers, self._on_arrival = scheduler, model, transfers, on_arrival
        self._admits = admits
        self._needs = Needs(transfers.pool.window, transfers.pool.state_pages)

    @marked("nebula.restore")
    def advance(self, now: float) -> Reply | None:
        """Start one copy for all that have room. Returns the first that has none."""
        group, scheduler, lacking = None, self._scheduler, None
        if scheduler.enable_priority_scheduling:
            self.waiting = deque(sorted(self.waiting, key=scheduler.rank_of))
        while self.waiting:
            reply = self.waiting[0]
            end = self._restorable_end(reply)
            if end or (_has_output(reply) and not self._model.has_state):
                others = [*scheduler.admitted(), *self.restoring] if group is None else []
                group = group or RestoreGroup(scheduler, others, self._model.verify_width, self._needs)
                start = group.match(reply)
                if start < end or self._needs_no_prefill(reply, start):
                    if not self._is_welcome(reply, group):
                        break
                    if not group.add(reply, max(start, end)):
                        lacking = reply
                        break
                    self.restoring[self.waiting.popleft()] = None
                    continue
            self._on_arrival(self.waiting.popleft(), False, False, now)
        if group and group.members:
            self._restore(group, now)
        return lacking

    def outranks(self, reply: Reply) -> bool:
        """Whether a request waits here that should have memory first."""
        rank_of = self._scheduler.rank_of
        return bool(self.waiting) and rank_of(self.waiting[0]) < rank_of(reply)

    def _is_welcome(self, reply: Reply, group: RestoreGroup) -> bool:
        """It leaves memory to a prefill of a higher priority. Length-aware admission is for requests that stay."""
        rank_of = self._scheduler.rank_of
        if self._scheduler.enable_priority_scheduling and any(
            rank_of(each) < rank_of(reply) for each in self._scheduler.waiting_queue
        ):
            return False
        return reply.request.rounds_left < WINDOW or self._admits(reply, [each for each, _, _ in group.members])

    def _restorable_end(self, reply: Reply) -> int:
        """The host's copy is of no use short of the snapshot that goes with it, or of the window that it ends with."""
        request = reply.request
        end = min(request.num_restorable_tokens, reply.most_reusable_tokens)
        if self._model.has_state:
            return end if request.has_state and self._needs_no_prefill(reply, end) else 0
        return 0 if self._needs.window and end < request.num_restorable_tokens else end

    def _restore(self, group: RestoreGroup, now: float) -> None:
        """Copies end in the order in which they start."""
        group.take_slots()
        copies = []
        if lacking := [(reply, start, end) for reply, start, end in group.members if start < end]:
            pages = [page for reply, start, end in lacking for page in reply.request.pages_to_read(start, end)]
            rows, starts, widths = zip(*((reply.row, start, end - start) for reply, start, end in lacking), strict=True)
            copies.append((pages, self._model.slots(list(rows), list(starts), list(widths)), False))
        if count := self._needs.state_pages:
            pages = [page for reply, _, _ in group.members for page in reply.request.pages_of_state(count)]
            copies.append((pages, upload([reply.row for reply, _, _ in group.members], self._model.device), True))
        if not copies:
            self._finish(group, now)
            return
        self._scheduler.order_compute_after_planning()
        for index, (pages, slots, of_states) in enumerate(copies, 1):
            on_end = partial(self._finish, group) if index == len(copies) else lambda now: None
            self._transfers.restore(pages, slots, self._scheduler.compute_stream, on_end, of_states=of_states)

    def _finish(self, group: RestoreGroup, now: float) -> None:
        group.finish([reply for reply, _, end in group.members if self._needs_no_prefill(reply, end)])
        for reply, start, end in group.members:
            del self.restoring[reply]
            self._on_arrival(reply, start < end, self._needs_no_prefill(reply, end), now)

    def _needs_no_prefill(self, reply: Reply, num_kv_tokens: int) -> bool:
        is_whole = _has_output(reply) and num_kv_tokens == len(reply.request.tokens) - 1
        return is_whole and self._scheduler.joins_without_prefill


def _has_output(reply: Reply) -> bool:
    return len(reply.request.tokens) > reply.request.sampling.prompt_length
