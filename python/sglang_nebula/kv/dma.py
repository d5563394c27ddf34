"""The DMA worker: restores KV from the host arena and writes it back, while the device computes.

Each direction has a thread, a stream and a pinned buffer of its own, and has one chunk in flight, so a large
transfer delays neither the other direction nor the model's own small copies by more than a chunk.

    write-back:  pool --gather kernel--> device staging --DMA--> arena
    restore:     arena --DMA--> device staging --scatter kernel--> pool

The gather runs on the model's own stream, between two passes, so the slots may be reused at once.

The DMA goes straight to the registered arena when a chunk's pages form long runs. When they are scattered,
one DMA through the pinned staging buffer and a host copy cost less than a launch per run. An arena on another
machine is always reached through that buffer.

A request's recurrent state takes the same path, as one record that fills many pages.
"""

import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import NamedTuple

import torch

from sglang_nebula.kv.arena import Arena, find_runs
from sglang_nebula.kv.records import PoolRecords, Records
from sglang_nebula.kv.streams import Stream, current_stream, new_stream

CHUNK_BYTES = 32 << 20
_CHUNKS_AHEAD = 4  # of a restore, that can reach the device while a batch is still running
# About what a PCIe link moves in the time that Python takes to launch one copy.
DIRECT_RUN_BYTES = 256 << 10


class Moved(NamedTuple):
    num_bytes: int
    seconds: float


def _use_one_thread() -> None:
    torch.get_num_threads()  # torch sets a thread up on first use, which would undo the next line
    torch.set_num_threads(1)


class _Channel:
    """What one direction owns."""

    def __init__(self, name: str, records: Records, arena: Arena, tokens: int, stream: Stream) -> None:
        shape = tokens, records.num_bytes
        self.stream = stream
        # On a CPU a second team of OpenMP threads would outnumber the cores, and stop the model's from spinning.
        limit = _use_one_thread if records.device.type == "cpu" else None
        self.thread = ThreadPoolExecutor(1, thread_name_prefix=name, initializer=limit)
        self.pinned = torch.empty(shape, dtype=torch.uint8, pin_memory=records.device.type == "cuda")
        self.window = arena.window(self.pinned)


class DmaWorker:
    """Copies between device slots and host pages. Transfers in one direction finish in order.

    The caller keeps a transfer's pages, and a restore's slots, untouched until its future is done.
    """

    def __init__(
        self,
        pool: PoolRecords,
        arena: Arena,
        *,
        chunk_bytes: int = CHUNK_BYTES,
        direct_run_bytes: int = DIRECT_RUN_BYTES,
        make_stream: Callable[[torch.device], Stream] = new_stream,
    ) -> None:
        self.pool, self.token_bytes, self._device = pool, pool.tokens.num_bytes, pool.tokens.device
        self._arena = arena
        self._chunk_tokens = max(chunk_bytes // self.token_bytes, 1)
        self._direct_run_bytes = direct_run_bytes
        self._in = _Channel("restore", pool.tokens, arena, self._chunk_tokens, make_stream(self._device))
        self._out = _Channel("write-back", pool.tokens, arena, self._chunk_tokens, make_stream(self._device))
        self._staging = self._new_staging(max(_CHUNKS_AHEAD * self._chunk_tokens, pool.state_pages))

    def restore(
        self, pages: Sequence[int], slots: torch.Tensor, compute: Stream, *, of_states: bool = False
    ) -> Future[Moved]:
        """The DMA starts at once. The scatter follows the work that is on `compute` now, which may touch the slots."""
        records, places, width = self._locate(pages, slots, compute, of_states)
        after, stream, size = compute.record(), self._in.stream, len(self._staging) // width

        def run() -> Moved:
            began = time.perf_counter()
            for start in range(0, len(slots), size):
                own_pages = pages[start * width : (start + size) * width]
                staging = self._staging[: len(own_pages)]
                self._transfer(self._read_chunk, own_pages, staging)
                stream.wait(after)
                by_record = staging.view(-1, width * self.token_bytes)
                stream.submit(partial(records.scatter, places[:, start : start + size], by_record))
                stream.record().synchronize()
            return Moved(len(pages) * self.token_bytes, time.perf_counter() - began)

        return self._in.thread.submit(run)

    def write_back(
        self, slots: torch.Tensor, pages: Sequence[int], compute: Stream, *, of_states: bool = False
    ) -> Future[Moved]:
        """It takes device memory for all of these pages until it is done."""
        records, places, width = self._locate(pages, slots, compute, of_states)
        # The places are kept too: they may have been allocated on another stream, which must not reuse them yet.
        held = [places]

        def gather() -> None:
            held.append(self._new_staging(len(pages)))
            records.gather(places, held[-1].view(-1, width * self.token_bytes))

        compute.submit(gather)
        gathered = compute.record()

        def run() -> Moved:
            gathered.synchronize()
            return self._transfer(self._write_chunk, pages, held.pop())

        return self._out.thread.submit(run)

    def close(self) -> None:
        """Finish the queued transfers and stop the threads."""
        self._in.thread.shutdown()
        self._out.thread.shutdown()

    def _locate(
        self, pages: Sequence[int], slots: torch.Tensor, compute: Stream, of_states: bool
    ) -> tuple[Records, torch.Tensor, int]:
        """The kind of record, their places, and the pages of each."""
        records, width = (self.pool.states, self.pool.state_pages) if of_states else (self.pool.tokens, 1)
        if records is None or len(pages) != len(slots) * width:
            raise ValueError(f"cannot pair {len(pages)} pages with {len(slots)} slots")
        places = records.locate(slots)
        if records.translates:
            compute.wait(current_stream(self._device).record())
        return records, places, width

    def _new_staging(self, tokens: int) -> torch.Tensor:
        return torch.empty((tokens, self.token_bytes), dtype=torch.uint8, device=self._device)

    def _transfer(
        self, move: Callable[[Sequence[int], torch.Tensor], None], pages: Sequence[int], by_token: torch.Tensor
    ) -> Moved:
        began = time.perf_counter()
        for start in range(0, len(pages), self._chunk_tokens):
            move(pages[start : start + self._chunk_tokens], by_token[start : start + self._chunk_tokens])
        return Moved(len(pages) * self.token_bytes, time.perf_counter() - began)

    def _direct_runs(self, pages: Sequence[int]) -> list[tuple[slice, torch.Tensor]]:
        """Parts of the chunk, each with its part of the arena. Empty if it should go through the pinned buffer."""
        if (mapped := self._arena.pages) is None:
            return []
        most = len(pages) * self.token_bytes / max(self._direct_run_bytes, 1)
        return [(run.staged, mapped[run.pages]) for run in find_runs(pages, most, self._arena.part_pages)]

    def _read_chunk(self, pages: Sequence[int], staging: torch.Tensor) -> None:
        pinned = self._in.pinned[: len(pages)]
        runs = self._direct_runs(pages)
        if not runs:
            self._in.window.read(pages)

        def enqueue() -> None:
            if not runs:
                staging.copy_(pinned, non_blocking=True)
            for staged, host in runs:
                staging[staged].copy_(host, non_blocking=True)

        self._in.stream.submit(enqueue)
        self._in.stream.record().synchronize()

    def _write_chunk(self, pages: Sequence[int], staging: torch.Tensor) -> None:
        pinned = self._out.pinned[: len(pages)]
        runs = self._direct_runs(pages)

        def enqueue() -> None:
            if not runs:
                pinned.copy_(staging, non_blocking=True)
            for staged, host in runs:
                host.copy_(staging[staged], non_blocking=True)

        self._out.stream.submit(enqueue)
        self._out.stream.record().synchronize()
        if not runs:
            self._out.window.write(pages)
