"""A worker's loop. It starts a batch when input, KV and device are all ready, without asking the coordinator.

The calling thread only computes. A control thread owns the socket and all bookkeeping, so the next batch is
prepared and restored meanwhile, and the previous one written back.
"""

import time
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field
from functools import partial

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
from sglang_nebula.worker.control import Threads
from sglang_nebula.worker.sequences import Job, SequenceTable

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
        self._compute = compute
        self._dma = dma
        self._stream = stream
        self._free_at = 0.0
        self._batches: dict[int, _Batch] = {}  # until they start
        self._threads = Threads(link, spec, self._on_command)

    def run(self) -> None:
        """Serve until `stop`. A failure on any of the worker's threads is raised here."""
        self._threads.run()
        # Not after a failure, when a copy may never end.
        self._dma.close()
        self._threads.close()

    def stop(self) -> None:
        self._threads.stop()

    def _run_batch(self, batch: _Batch) -> None:
        jobs = list(batch.jobs.values())
        kv_wait_s = max(batch.restored_at - max(batch.input_at, self._free_at), 0.0)
        self._threads.to_control(partial(self._on_started, Started(batch.id, kv_wait_s)))
        began = time.perf_counter()
        outcomes = self._compute(jobs) if jobs else []
        finished = self._stream.record()
        # A batch of prefill chunks reads nothing back, and would otherwise seem to take no time.
        finished.synchronize()
        self._free_at = time.perf_counter()
        done = Done(batch.id, outcomes, self._free_at - began)
        self._threads.to_control(partial(self._on_done, batch, jobs, done, finished))

    def _when_done(self, future: Future[Moved], handler: Callable[[Moved], None]) -> None:
        future.add_done_callback(lambda _: self._threads.to_control(lambda: handler(future.result())))

    # Everything below runs on the control thread.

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
            self._threads.to_compute(partial(self._run_batch, batch))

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
