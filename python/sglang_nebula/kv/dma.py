"""The DMA worker: restores KV from the host arena and writes it back, while the device computes.

Each direction has a thread, a stream and staging buffers of its own, and has one chunk in flight, so a large
transfer delays neither the other direction nor the model's own small copies by more than a chunk.

    write-back:  pool --gather kernel--> device staging --DMA--> arena
    restore:     arena --DMA--> device staging --scatter kernel--> pool

The DMA goes straight to the registered arena when a chunk's pages form long runs. When they are scattered,
one DMA through the pinned staging buffer and a host copy cost less than a launch per run. An arena on another
machine is always reached through that buffer.
"""

import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple, Protocol

import torch

from sgl_kernel_nebula.kv_copy import KVPlanes, gather_kv, scatter_kv
from sglang_nebula.kv.arena import Arena, find_runs
from sglang_nebula.kv.streams import Event, Stream, new_stream, upload

CHUNK_BYTES = 32 << 20
# About what a PCIe link moves in the time that Python takes to launch one copy.
DIRECT_RUN_BYTES = 256 << 10


class Moved(NamedTuple):
    num_bytes: int
    seconds: float


class Mover(Protocol):
    """What a worker's loop needs of a DmaWorker."""

    def restore(self, pages: Sequence[int], slots: Sequence[int]) -> Future[Moved]: ...

    def write_back(self, slots: Sequence[int], pages: Sequence[int], after: Event) -> Future[Moved]: ...

    def close(self) -> None: ...


def _use_one_thread() -> None:
    torch.get_num_threads()  # torch sets a thread up on first use, which would undo the next line
    torch.set_num_threads(1)


class _Channel:
    """What one direction owns."""

    def __init__(self, name: str, planes: KVPlanes, arena: Arena, tokens: int, stream: Stream) -> None:
        shape = (tokens, *planes.token_shape)
        self.stream = stream
        # On a CPU a second team of OpenMP threads would outnumber the cores, and stop the model's from spinning.
        limit = _use_one_thread if planes.device.type == "cpu" else None
        self.thread = ThreadPoolExecutor(1, thread_name_prefix=name, initializer=limit)
        self.staging = torch.empty(shape, dtype=torch.uint8, device=planes.device)
        self.pinned = torch.empty(shape, dtype=torch.uint8, pin_memory=planes.device.type == "cuda")
        self.window = arena.window(self.pinned)


class DmaWorker:
    """Copies between device slots and host pages. Transfers in one direction finish in order.

    The caller keeps both ends of a transfer untouched until its future is done.
    """

    def __init__(
        self,
        planes: KVPlanes,
        arena: Arena,
        *,
        chunk_bytes: int = CHUNK_BYTES,
        direct_run_bytes: int = DIRECT_RUN_BYTES,
        make_stream: Callable[[torch.device], Stream] = new_stream,
    ) -> None:
        self.token_bytes = planes.token_bytes
        self._planes = planes
        self._arena = arena
        self._chunk_tokens = max(chunk_bytes // planes.token_bytes, 1)
        self._direct_run_bytes = direct_run_bytes
        self._in = _Channel("restore", planes, arena, self._chunk_tokens, make_stream(planes.device))
        self._out = _Channel("write-back", planes, arena, self._chunk_tokens, make_stream(planes.device))

    def restore(self, pages: Sequence[int], slots: Sequence[int]) -> Future[Moved]:
        return self._in.thread.submit(self._transfer, self._restore_chunk, pages, slots)

    def write_back(self, slots: Sequence[int], pages: Sequence[int], after: Event) -> Future[Moved]:
        """Copy `slots` to `pages` once `after`, the end of the compute that fills them, has passed."""

        def run() -> Moved:
            self._out.stream.wait(after)
            return self._transfer(self._write_chunk, pages, slots)

        return self._out.thread.submit(run)

    def close(self) -> None:
        """Finish the queued transfers and stop the threads."""
        self._in.thread.shutdown()
        self._out.thread.shutdown()

    def _transfer(
        self, move: Callable[[Sequence[int], Sequence[int]], None], pages: Sequence[int], slots: Sequence[int]
    ) -> Moved:
        if len(pages) != len(slots):
            raise ValueError(f"cannot pair {len(pages)} pages with {len(slots)} slots")
        began = time.perf_counter()
        for start in range(0, len(pages), self._chunk_tokens):
            move(pages[start : start + self._chunk_tokens], slots[start : start + self._chunk_tokens])
        return Moved(len(pages) * self.token_bytes, time.perf_counter() - began)

    def _direct_runs(self, pages: Sequence[int]) -> list[tuple[slice, torch.Tensor]]:
        """Parts of the chunk, each with its part of the arena. Empty if it should go through the pinned buffer."""
        if (mapped := self._arena.pages) is None:
            return []
        runs = find_runs(pages)
        are_long = len(pages) * self.token_bytes >= len(runs) * self._direct_run_bytes
        return [(run.staged, mapped[run.pages]) for run in runs] if are_long else []

    def _restore_chunk(self, pages: Sequence[int], slots: Sequence[int]) -> None:
        staging, pinned = self._in.staging[: len(pages)], self._in.pinned[: len(pages)]
        runs = self._direct_runs(pages)
        if not runs:
            self._in.window.read(pages)

        def enqueue() -> None:
            if not runs:
                staging.copy_(pinned, non_blocking=True)
            for staged, host in runs:
                staging[staged].copy_(host, non_blocking=True)
            scatter_kv(self._planes, upload(slots, staging.device), staging)

        self._in.stream.submit(enqueue)
        self._in.stream.record().synchronize()

    def _write_chunk(self, pages: Sequence[int], slots: Sequence[int]) -> None:
        staging, pinned = self._out.staging[: len(pages)], self._out.pinned[: len(pages)]
        runs = self._direct_runs(pages)

        def enqueue() -> None:
            gather_kv(self._planes, upload(slots, staging.device), staging)
            if not runs:
                pinned.copy_(staging, non_blocking=True)
            for staged, host in runs:
                host.copy_(staging[staged], non_blocking=True)

        self._out.stream.submit(enqueue)
        self._out.stream.record().synchronize()
        if not runs:
            self._out.window.write(pages)
