"""Measures a worker's profile at start-up, which also compiles its most used kernels."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from sglang_nebula.core.costs import Curve, Profile
from sglang_nebula.core.messages import Sampling, Span, Stage, Work
from sglang_nebula.core.policy import Policy
from sglang_nebula.kv.dma import CHUNK_BYTES, DmaWorker
from sglang_nebula.kv.streams import Stream
from sglang_nebula.worker.loop import Compute
from sglang_nebula.worker.sequences import Job, Sequence

_SHORT_CONTEXT = 16
_LONG_CONTEXT = 1024
# A curve stops at the first point that takes this long. Serving refines the rest.
_LONGEST_POINT_S = 0.3


@dataclass(frozen=True, kw_only=True)
class Calibration:
    stage: Stage
    policy: Policy
    compute: Compute
    stream: Stream
    dma: DmaWorker
    max_length: int  # of a request on this worker
    num_slots: int
    page_size: int
    arena_pages: int

    def measure(self, max_batch: int) -> Profile:
        # The link comes first, while the pool is all zeros: other workers are using the same host pages.
        count = min(max(CHUNK_BYTES // self.dma.token_bytes, 1), self.num_slots, self.arena_pages)
        places = range(1, count + 1)
        write_s = _fastest(lambda: self.dma.write_back(places, places, self.stream.record()).result())
        restore_s = _fastest(lambda: self.dma.restore(places, places).result())

        short, long = min(_SHORT_CONTEXT, self.max_length), min(_LONG_CONTEXT, self.max_length)
        self._run(self._round(1, short, Sampling(temperature=1.0)))
        rounds = self._curve(1, max_batch, 2, lambda size: self._round(size, short, Sampling()))
        long_jobs = self._round(1, long, Sampling())
        context_s = (_fastest(lambda: self._run(long_jobs)) - rounds(1)) / max(long - short, 1)
        longest_chunk = min(self.policy.prefill_chunk, self.max_length)
        prefill = self._curve(min(short, longest_chunk), longest_chunk, 4, self._prefill)
        num_bytes = count * self.dma.token_bytes
        return Profile(
            rounds,
            prefill,
            max(context_s, 0.0),
            self.dma.token_bytes,
            num_bytes / restore_s,
            num_bytes / write_s,
            short,
        )

    def _curve(self, first: int, last: int, factor: int, make_jobs: Callable[[int], list[Job]]) -> Curve:
        points: dict[int, float] = {}
        size = first
        while size not in points:
            points[size] = _fastest(partial(self._run, make_jobs(size)))
            if points[size] < _LONGEST_POINT_S:
                size = min(size * factor, last)
        return Curve(tuple(points), tuple(points.values()))

    def _run(self, jobs: list[Job]) -> None:
        self.compute(jobs)
        self.stream.record().synchronize()

    def _round(self, size: int, context: int, sampling: Sampling) -> list[Job]:
        depth, proposals = (self.policy.depth, []) if self.stage is Stage.DRAFT else (0, [0] * self.policy.depth)
        works = [Work(index, [], context - 1, context, depth, proposals, Span(index, 0, [])) for index in range(size)]
        return [Job(self._sequence(work.epoch, context, sampling), work, ends_turn=True) for work in works]

    def _prefill(self, tokens: int) -> list[Job]:
        work = Work(0, [], 0, tokens, 0, [], Span(0, 0, []))
        return [Job(self._sequence(0, tokens, Sampling()), work, ends_turn=False)]

    def _sequence(self, index: int, length: int, sampling: Sampling) -> Sequence:
        # Every sequence has the same slots. What they hold does not matter, and this fits any pool.
        slots = range(self.page_size, self.page_size + length + self.policy.depth)
        return Sequence(index + 1, sampling, [0] * length, list(slots))


def _fastest(run: Callable[[], object]) -> float:
    """The better of two runs, as the first may compile a kernel."""
    seconds = []
    for _ in range(2):
        began = time.perf_counter()
        run()
        seconds.append(time.perf_counter() - began)
    return min(seconds)
