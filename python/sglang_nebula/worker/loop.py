"""A worker's loop. It starts a batch when input, KV and device are all ready, without asking the coordinator.

The calling thread only computes. A control thread owns the socket and all bookkeeping, so the next batch is
prepared and restored meanwhile, and the previous one written back.
"""

import gc
import math
import os
import sys
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field
from functools import partial
from queue import SimpleQueue

import zmq

from sglang_nebula.cluster.sockets import Link
from sglang_nebula.core.messages import (
    SKIP_PAGE,
    Command,
    Done,
    Drop,
    Input,
    Outcome,
    Prepare,
    Ready,
    Release,
    Restore,
    Started,
    Transfer,
    Written,
)
from sglang_nebula.kv.dma import Moved, Mover
from sglang_nebula.kv.streams import Event, Stream
from sglang_nebula.worker.sequences import Job, SequenceTable

# Python's default lets a thread that is launching kernels keep the control and DMA threads waiting for 5 ms.
_SWITCH_INTERVAL_S = 0.0005
HEARTBEAT_S = 0.5
# Returns an outcome for each job, in order.
Compute = Callable[[list[Job]], list[Outcome]]


@dataclass(eq=False)
class _Batch:
    id: int
    awaited: set[int]  # members with neither an INPUT nor a DROP
    jobs: dict[int, Job] = field(default_factory=dict)
    restores_in_flight: int = 0
    restored: Transfer = field(default_factory=Transfer)
    input_at: float = 0.0
    restored_at: float = 0.0
    queued: bool = False


class Worker:
    def __init__(self, link: Link, spec: Ready, compute: Compute, dma: Mover, stream: Stream) -> None:
        """`stream` is the one on which `compute` runs."""
        self.sequences = SequenceTable(spec.num_slots, spec.num_rows, spec.page_size)
        self._link = link
        self._spec = spec
        self._compute = compute
        self._dma = dma
        self._stream = stream
        self._free_at = 0.0
        self._batches: dict[int, _Batch] = {}  # until they start
        # To the compute thread: a batch, the control thread's failure, or None to stop.
        self._runnable: SimpleQueue[_Batch | BaseException | None] = SimpleQueue()
        # To the control thread, with a doorbell that it can poll beside the socket.
        self._calls: SimpleQueue[Callable[[], None] | None] = SimpleQueue()
        self._doorbell = os.eventfd(0)

    def run(self) -> None:
        """Serve until `stop`. A failure on any of the worker's threads is raised here."""
        sys.setswitchinterval(_SWITCH_INTERVAL_S)
        # Without this, each full collection walks everything that was imported, and stalls a round.
        gc.freeze()
        control = threading.Thread(target=self._control_loop, name="control", daemon=True)
        control.start()
        try:
            while (batch := self._runnable.get()) is not None:
                if isinstance(batch, BaseException):
                    raise batch
                self._run_batch(batch)
        finally:
            self._call(None)
            control.join()
        # Not after a failure, when a copy may never end.
        self._dma.close()
        os.close(self._doorbell)

    def stop(self) -> None:
        self._runnable.put(None)

    def _run_batch(self, batch: _Batch) -> None:
        jobs = list(batch.jobs.values())
        kv_wait_s = max(batch.restored_at - max(batch.input_at, self._free_at), 0.0)
        self._call(partial(self._on_started, Started(batch.id, kv_wait_s)))
        began = time.perf_counter()
        outcomes = self._compute(jobs) if jobs else []
        finished = self._stream.record()
        # A batch of prefill chunks reads nothing back, and would otherwise seem to take no time.
        finished.synchronize()
        self._free_at = time.perf_counter()
        done = Done(batch.id, outcomes, self._free_at - began)
        self._call(partial(self._on_done, batch, jobs, done, finished))

    def _call(self, function: Callable[[], None] | None) -> None:
        self._calls.put(function)
        os.eventfd_write(self._doorbell, 1)

    def _when_done(self, future: Future[Moved], handler: Callable[[Moved], None]) -> None:
        future.add_done_callback(lambda _: self._call(lambda: handler(future.result())))

    # Everything below runs on the control thread.

    def _control_loop(self) -> None:
        poller = zmq.Poller()
        poller.register(self._link.socket, zmq.POLLIN)
        poller.register(self._doorbell, zmq.POLLIN)
        try:
            self._link.send(self._spec)
            beat_at = time.monotonic()
            while True:
                if (now := time.monotonic()) >= beat_at:
                    self._link.send_heartbeat()
                    beat_at = now + HEARTBEAT_S
                if self._doorbell in dict(poller.poll(math.ceil((beat_at - now) * 1e3))):
                    for _ in range(os.eventfd_read(self._doorbell)):
                        if (function := self._calls.get()) is None:
                            return
                        function()
                for command in self._link.receive():
                    self._on_command(command)
        except BaseException as error:
            self._runnable.put(error)

    def _on_command(self, command: Command) -> None:
        match command:
            case Release():
                for epoch in command.epochs:
                    self.sequences.release(epoch)
            case Prepare():
                for member in command.members:
                    self.sequences.reserve(member)
                self._batches[command.batch] = _Batch(command.batch, {each.epoch for each in command.members})
            case Restore():
                self._start_restore(self._batches[command.batch], command)
            case Input():
                batch = self._batches[command.batch]
                for work in command.work:
                    sequence = self.sequences[work.epoch]
                    sequence.tokens += work.new_tokens
                    batch.jobs[work.epoch] = Job(sequence, work, ends_turn=work.end == len(sequence.tokens))
                    batch.awaited.remove(work.epoch)
                batch.input_at = time.perf_counter()
                self._queue_if_ready(batch)
            case Drop() if command.batch in self._batches:
                batch = self._batches[command.batch]
                batch.awaited.difference_update(command.epochs)
                # Ranks must run the same batch, and another may have started already.
                if self._link.ranks == 1:
                    # A new dict, because the compute thread may be reading the old one.
                    batch.jobs = {epoch: job for epoch, job in batch.jobs.items() if epoch not in command.epochs}
                self._queue_if_ready(batch)

    def _start_restore(self, batch: _Batch, command: Restore) -> None:
        pages: list[int] = []
        slots: list[int] = []
        for span in command.spans:
            pages += span.pages
            slots += self.sequences[span.epoch].slots[span.start : span.start + len(span.pages)]
        batch.restores_in_flight += 1
        self._when_done(self._dma.restore(pages, slots), partial(self._on_restored, batch))

    def _on_restored(self, batch: _Batch, moved: Moved) -> None:
        batch.restores_in_flight -= 1
        batch.restored_at = time.perf_counter()
        batch.restored = batch.restored.plus(*moved)
        self._queue_if_ready(batch)

    def _queue_if_ready(self, batch: _Batch) -> None:
        if not (batch.awaited or batch.restores_in_flight or batch.queued):
            batch.queued = True
            self._runnable.put(batch)

    def _on_started(self, started: Started) -> None:
        del self._batches[started.batch]
        self._link.send(started)

    def _on_done(self, batch: _Batch, jobs: list[Job], done: Done, finished: Event) -> None:
        self._link.send(done)
        pages: list[int] = []
        slots: list[int] = []
        for outcome, job in zip(done.outcomes, jobs, strict=True):
            span = job.work.write_back
            end = job.work.end + outcome.accepted
            for page, slot in zip(span.pages, job.sequence.slots[span.start : end], strict=False):
                if page != SKIP_PAGE:
                    pages.append(page)
                    slots.append(slot)
        self._when_done(self._dma.write_back(slots, pages, after=finished), partial(self._on_written, batch))

    def _on_written(self, batch: _Batch, moved: Moved) -> None:
        self._link.send(Written(batch.id, batch.restored, Transfer(*moved), time.perf_counter() - batch.restored_at))
