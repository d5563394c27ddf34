"""A target's hidden states, and how a drafter reads them.

A position's *feature* is what the head takes of them, after its first projection. The target keeps one beside each KV
slot, so it is cached, moved and restored with that KV. A drafter reads the rows that it lacks straight from there.
"""

import logging
import math
import time
import uuid
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import torch

from sglang_nebula.kv.agent import Agent, Region
from sglang_nebula.kv.arena import find_runs
from sglang_nebula.launch.deployment import HeadPlan
from sglang_nebula.policy.worker.drafter import Job
from sglang_nebula.protocol.counters import Counters
from sglang_nebula.protocol.workers import FeaturePart, FeatureSource

logger = logging.getLogger(__name__)

# A read waits for a frozen target this long, and then none is tried for a while.
_TIMEOUT_S, _PAUSE_S = 1.0, 5.0


def _gpu_of(tensor: torch.Tensor) -> int | None:
    return tensor.device.index if tensor.is_cuda else None


class FeatureStore:
    """One rank's columns of a target's features."""

    def __init__(self, rows: torch.Tensor, project: Callable[[torch.Tensor], torch.Tensor]) -> None:
        self.rows, self._project = rows, project

    def write(self, states: torch.Tensor, slots: torch.Tensor) -> None:
        self.rows[slots] = self._project(states)

    def share(self) -> FeaturePart:
        self._agent = Agent([(self.rows.data_ptr(), self.rows.nbytes)], _gpu_of(self.rows))
        return FeaturePart(self._agent.metadata(), self.rows.data_ptr(), _gpu_of(self.rows))


def new_source(parts: Sequence[FeaturePart]) -> FeatureSource:
    return FeatureSource(uuid.uuid4().hex, tuple(parts))


class Wanted(NamedTuple):
    job: Job
    start: int
    end: int


class FeatureReader:
    def __init__(self, head: HeadPlan, most_rows: int, dtype: torch.dtype, device: torch.device) -> None:
        # One buffer for each batch that can be in flight.
        shape = 2, head.parts, most_rows, head.width // head.parts
        self._buffers = list((whole := torch.zeros(shape, dtype=dtype, device=device)).unbind())
        self._agent, self._row_bytes = Agent([(whole.data_ptr(), whole.nbytes)], _gpu_of(whole)), whole[0, 0, 0].nbytes
        self._peers: dict[str, list[tuple[str, FeaturePart]]] = {}  # by source
        self._paused_until: dict[str, float] = {}
        self.counters = Counters()

    def set_sources(self, sources: Iterable[FeatureSource]) -> None:
        wanted = {each.name: each.parts for each in sources}
        for name in self._peers.keys() - wanted:
            self._paused_until.pop(name, None)
            for peer, _ in self._peers.pop(name):
                self._try(name, self._agent.forget, peer)
        for name in wanted.keys() - self._peers:
            self._try(name, self._meet, name, wanted[name])

    def read(self, wanted: list[Wanted]) -> torch.Tensor:
        """`[positions, width]`, in order. It waits for them, and makes void each job whose own cannot be read."""
        self._buffers.reverse()
        buffer, size = self._buffers[0], 0
        by_source: dict[str, list[tuple[Wanted, int]]] = {}
        for each in wanted:
            by_source.setdefault(each.job.request.source, []).append((each, size))
            size += each.end - each.start
        for name, members in by_source.items():
            is_there = name in self._peers and time.monotonic() > self._paused_until.get(name, -math.inf)
            if not (is_there and self._try(name, self._read_from, name, members, buffer)):
                for each, _ in members:
                    each.job.is_void = True
        return buffer[:, :size].transpose(0, 1).flatten(1)

    def zeros(self, num_rows: int) -> torch.Tensor:
        """In the shape and type of features."""
        parts, _, columns = self._buffers[0].shape
        return self._buffers[0].new_zeros(num_rows, parts * columns)

    def _meet(self, name: str, parts: Sequence[FeaturePart]) -> None:
        self._peers[name] = [(self._agent.meet(each.metadata), each) for each in parts]

    def _read_from(self, name: str, members: list[tuple[Wanted, int]], buffer: torch.Tensor) -> None:
        runs = [
            (first + run.staged.start, run.pages.start, run.pages.stop - run.pages.start)
            for (job, start, end), first in members
            for run in find_runs(job.request.feature_slots[start:end])
        ]
        for (peer, part), columns in zip(self._peers[name], buffer, strict=True) if runs else ():
            own = self._regions(columns.data_ptr(), ((row, count) for row, _, count in runs))
            theirs = self._regions(part.address, ((slot, count) for _, slot, count in runs))
            began = time.perf_counter()
            self._agent.read(peer, own, theirs, part.gpu, _TIMEOUT_S)
            self.counters.feature_read_s += time.perf_counter() - began
            self.counters.feature_bytes += sum(size for _, size in own)

    def _regions(self, address: int, runs: Iterable[tuple[int, int]]) -> list[Region]:
        return [(address + first * self._row_bytes, count * self._row_bytes) for first, count in runs]

    def _try(self, source: str, work: Callable[..., None], *args: object) -> bool:
        """A target may die or freeze at any time, which must cost only its own requests' drafts."""
        try:
            work(*args)
        except Exception as error:  # NIXL's have no common base
            logger.warning("Cannot reach a target's hidden states: %s", error)
            self._paused_until[source] = time.monotonic() + _PAUSE_S
            return False
        return True
