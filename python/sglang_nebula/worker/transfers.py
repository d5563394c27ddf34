"""A worker's copies in flight. The DMA worker's threads run them, and the worker's loop learns of their ends here."""

import math
import os
import time
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Literal, NamedTuple

import torch

from sglang_nebula.kv.dma import DmaWorker, Moved
from sglang_nebula.kv.streams import Stream
from sglang_nebula.policy.worker.usage import Usage
from sglang_nebula.worker.mailbox import Mailbox
from sglang_nebula.worker.ranks import Ranks

# The most device memory for KV that has been gathered and has not reached the host.
STAGING_BYTES = 256 << 20
OnEnd = Callable[[float], None]  # it is told the time


class _Copy(NamedTuple):
    future: Future[Moved]
    began: float
    num_tokens: int
    on_end: OnEnd


class Transfers:
    def __init__(self, dma: DmaWorker, mailbox: Mailbox, ranks: Ranks, usage: Usage) -> None:
        self.room = max(STAGING_BYTES // dma.token_bytes, dma.pool.state_pages, 1)  # for write-backs, in pages
        self.pool = dma.pool
        self._dma, self._ranks, self._usage = dma, ranks, usage
        self._doorbell = mailbox.doorbell
        self._restores: deque[_Copy] = deque()
        self._write_backs: deque[_Copy] = deque()

    def restore(
        self, pages: Sequence[int], slots: torch.Tensor, compute: Stream, on_end: OnEnd, *, of_states: bool = False
    ) -> None:
        self._track(self._restores, self._dma.restore(pages, slots, compute, of_states=of_states), len(pages), on_end)

    def write_back(
        self, slots: torch.Tensor, pages: Sequence[int], compute: Stream, on_end: OnEnd, *, of_states: bool = False
    ) -> None:
        self.room -= len(pages)
        future = self._dma.write_back(slots, pages, compute, of_states=of_states)
        self._track(self._write_backs, future, len(pages), on_end)

    def collect(self, now: float) -> None:
        """Call `on_end` for each copy that has ended on every rank. One that has failed is raised."""
        if not (self._restores or self._write_backs):
            return
        restores, write_backs = self._ranks.least([_num_done(self._restores), _num_done(self._write_backs)])
        for _ in range(restores):
            self._end(self._restores.popleft(), "restore", now)
        for _ in range(write_backs):
            self.room += self._write_backs[0].num_tokens
            self._end(self._write_backs.popleft(), "write-back", now)
        if self._ranks.count > 1 and (self._restores or self._write_backs):
            os.eventfd_write(self._doorbell, 1)  # another rank's copy cannot wake this one

    def oldest_start(self) -> float:
        """Of the copies in flight. The heartbeat thread calls this."""
        copies = (*self._restores.copy(), *self._write_backs.copy())
        return min((each.began for each in copies if not each.future.done()), default=math.inf)

    def _track(self, queue: deque[_Copy], future: Future[Moved], num_tokens: int, on_end: OnEnd) -> None:
        queue.append(_Copy(future, time.monotonic(), num_tokens, on_end))
        future.add_done_callback(lambda _: os.eventfd_write(self._doorbell, 1))

    def _end(self, copy: _Copy, kind: Literal["restore", "write-back"], now: float) -> None:
        moved = copy.future.result()
        self._usage.copied(kind, moved.num_bytes * self._ranks.count, moved.seconds, now)
        copy.on_end(now)


def _num_done(copies: deque[_Copy]) -> int:
    return next((index for index, each in enumerate(copies) if not each.future.done()), len(copies))
