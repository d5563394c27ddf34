"""Drafters that also serve the draft model's *own* requests (SPECTRE): who goes first, and what if a draft is late."""

import math
from collections import OrderedDict

from sglang_nebula.protocol.counters import Counters
from sglang_nebula.core.outbox import Outbox
from sglang_nebula.core.reconstruction import Reconstruction
from sglang_nebula.core.request import Request, Step
from sglang_nebula.core.residency import WorkerView
from sglang_nebula.policy.costs import Load
from sglang_nebula.protocol.stage import DRAFT, TARGET, Stage

# The breaker opens when drafts are late this many times in a row, and stays open for this many deadlines.
_TRIP_AFTER, _PAUSE = 3, 10


def serves_own(
    worker: WorkerView, priority: int, speculative: Reconstruction, own: Reconstruction, steps: list[Step]
) -> bool:
    """Whether the own requests' `steps` go next: if they delay no draft, or after `priority` speculative batches."""
    if not priority or math.inf in (own.ready_at, speculative.ready_at):
        return own.ready_at <= speculative.ready_at
    if worker.speculative_streak >= priority:
        return True
    loads = [step.load for step in steps]
    fields = ("rounds", "context_tokens", "prefill_tokens")
    load = Load(*(sum(getattr(each, field) for each in loads) for field in fields))
    return bool(steps) and own.starts_at + worker.costs.compute_s(load) <= speculative.starts_at


class Deadlines:
    """A request whose draft is late takes a plain step. When that keeps happening, none asks for a while."""

    def __init__(self, outbox: Outbox, counters: Counters) -> None:
        self.paused_until = -math.inf
        self.patience_s = math.inf
        self._outbox = outbox
        self._counters = counters
        self._asked_at: OrderedDict[Request, float] = OrderedDict()
        self._misses = 0

    @property
    def wake_at(self) -> float:
        return next(iter(self._asked_at.values()), math.inf) + self.patience_s

    def step_ended(self, request: Request, stage: Stage, now: float) -> None:
        if stage is request.author:
            self.forget(request)
            if request.turn is not stage:
                self._asked_at[request] = now
        elif request.turn is TARGET and self._asked_at.pop(request, None) is not None:
            self._misses = 0

    def forget(self, request: Request) -> None:
        self._asked_at.pop(request, None)

    def expire(self, now: float) -> list[Request]:
        """Hand the turn of each late request to the targets, and return them."""
        late = []
        while self.wake_at <= now:
            request, _ = self._asked_at.popitem(last=False)
            if request.turn is DRAFT and not request.parked:
                self._give_up(request)
                late.append(request)
        self._counters.late_drafts += len(late)
        self._misses += bool(late)
        # The count stands through a pause, so one more miss after it starts the next.
        if late and self._misses >= _TRIP_AFTER and now >= self.paused_until:
            self.paused_until = now + _PAUSE * self.patience_s
            self._counters.breaker_trips += 1
        return late

    def _give_up(self, request: Request) -> None:
        lane = request.lanes[DRAFT]
        for ticket in (lane.running, lane.prepared):
            if ticket and ticket.write_back is not None:
                ticket.ends_turn = False  # its KV is still of use
            elif ticket and ticket.ends_turn:
                self._outbox.drop(ticket)
        request.lookahead = request.in_flight = None
        request.depth, request.turn = 0, TARGET
