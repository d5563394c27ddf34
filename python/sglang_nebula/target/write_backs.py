"""A target's copies to the host: KV in blocks, and a snapshot of the recurrent state of each request that leaves."""

from collections.abc import Mapping
from functools import partial

import numpy as np
import torch

from sglang_nebula.compat.reply import Reply
from sglang_nebula.compat.scheduler import TargetScheduler
from sglang_nebula.kv.streams import download, upload
from sglang_nebula.policy.worker.holdings import Holdings, Span, pages_of
from sglang_nebula.policy.worker.target_request import TargetRequest
from sglang_nebula.worker.model import Model
from sglang_nebula.worker.transfers import Transfers


class WriteBacks:
    def __init__(
        self,
        scheduler: TargetScheduler,
        model: Model,
        transfers: Transfers,
        holdings: Holdings[TargetRequest],
        replies: Mapping[TargetRequest, Reply],
    ) -> None:
        self._scheduler, self._model, self._transfers = scheduler, model, transfers
        self._holdings, self._replies = holdings, replies

    def start(self, now: float) -> list[TargetRequest]:
        """Those that are due. Returns the closed requests that need their slots no longer."""
        spans, released = self._holdings.plan_write_back(now, self._transfers.room)
        if spans:
            self._write_tokens(spans)
        for request in released:
            if request.saves_state:
                self._write_state(request)
        return released

    def _write_tokens(self, spans: list[Span[TargetRequest]]) -> None:
        rows = [self._replies[request].row for request, _, _ in spans]
        slots = self._model.slots(rows, [each.start for each in spans], [each.end - each.start for each in spans])
        on_end = self._holdings.write_back_ended
        if lacks_window := self._transfers.pool.lacks_window:
            on_end = partial(self._note_gaps, spans, download(lacks_window(slots)))
        self._scheduler.order_compute_after_planning()
        self._transfers.write_back(slots, pages_of(spans), self._scheduler.compute_stream, on_end)

    def _note_gaps(self, spans: list[Span[TargetRequest]], were_freed: torch.Tensor, now: float) -> None:
        """Only the device knows which rows of a sliding window SGLang had freed when they were gathered."""
        for span, own in zip(spans, were_freed.split([each.end - each.start for each in spans]), strict=True):
            if len(freed := np.flatnonzero(own.numpy())):
                span.holding.window_gap = span.start + int(freed[-1]) + 1
        self._holdings.write_back_ended(now)

    def _write_state(self, request: TargetRequest) -> None:
        row = upload([self._replies[request].row], self._model.device)
        pages, on_end = request.pages_of_state(self._transfers.pool.state_pages), self._holdings.write_back_ended
        self._transfers.write_back(row, pages, self._scheduler.compute_stream, on_end, of_states=True)
