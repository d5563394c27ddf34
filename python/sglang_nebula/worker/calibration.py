"""Times a worker's model and link on made-up batches, which also compiles its most used kernels."""

import statistics
import time
import timeit
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple, Protocol

import torch

from sglang_nebula.kv.dma import DmaWorker
from sglang_nebula.kv.streams import Stream
from sglang_nebula.policy.costs import Curve, Profile
from sglang_nebula.policy.settings import Policy
from sglang_nebula.policy.worker.slots import Row
from sglang_nebula.profiles.scaling import step_curve
from sglang_nebula.protocol.sampling import Sampling
from sglang_nebula.protocol.stage import Stage

SHORT_CONTEXT = 16
_LONG_CONTEXT = 1024


class Effort(NamedTuple):
    longest_point_s: float  # a curve stops at the first point that takes this long
    repeats: int  # timed runs of each point, after one that is thrown away


AT_START_UP = Effort(0.4, 1)  # serving refines it
THOROUGH = Effort(10.0, 5)


class Measurement(NamedTuple):
    costs: Profile
    # What `costs.step` was made from, by requests.
    rounds: Curve
    plain: Curve  # a target's step without proposals


class Rehearsal(Protocol):
    """A worker's own passes, on rows that hold nothing of value."""

    def rehearse_round(self, rows: list[Row], context: int, depth: int, sampling: Sampling) -> None: ...
    def rehearse_prefill(self, row: Row, num_tokens: int) -> None: ...


@dataclass(frozen=True, kw_only=True)
class PassTimer:
    stage: Stage
    policy: Policy
    passes: Rehearsal
    stream: Stream
    max_length: int  # of a request on this worker
    max_batch: int
    max_rows: int = 1 << 31  # of its table of slots
    num_slots: int
    page_size: int
    # Ranks must take the same path through every pass, so all of them go by one clock.
    agree: Callable[[float], float] = float
    effort: Effort = AT_START_UP
    on_point: Callable[[], object] = lambda: None

    def warm_up(self) -> None:
        for sampling in (Sampling(), Sampling(temperature=1.0)):
            self._round(1, sampling=sampling)()
            self.stream.record().synchronize()

    def num_points(self) -> int:
        """The most times that `on_point` will be called."""
        return 3 + len(self._batch_sizes()) + len(self._plain_sizes()) + len(self._chunk_sizes())

    def measure_passes(
        self, token_bytes: int, restore_bytes_per_s: float, write_back_bytes_per_s: float
    ) -> Measurement:
        self.warm_up()
        rounds = self._curve(self._batch_sizes(), self._round)
        long = min(_LONG_CONTEXT, self.max_length)
        context_s = max(self._time(self._round(1, context=long)) - rounds(1), 0.0) / max(long - SHORT_CONTEXT, 1)
        prefill = self._curve(self._chunk_sizes(), self._prefill)
        plain = self._curve(self._plain_sizes(), partial(self._round, depth=0))
        step, steps = step_curve(self.stage, self.policy.depth, rounds, plain)
        links = restore_bytes_per_s, write_back_bytes_per_s
        costs = Profile(step, prefill, context_s / steps, token_bytes, *links, SHORT_CONTEXT)
        return Measurement(costs, rounds, plain)

    def compare_depths(self, depths: list[int], repeats: int) -> list[Curve]:
        """Rounds of each depth, timed in turn so that a slow spell cannot favour one. Each point is its fastest run."""
        tried = _sizes_up_to(self.max_batch)
        runs = [[self._curve(tried, partial(self._round, depth=each)) for each in depths] for _ in range(repeats)]
        sizes = min((curve.sizes for run in runs for curve in run), key=len)
        return [
            Curve(sizes, tuple(min(each(size) for each in own) for size in sizes)) for own in zip(*runs, strict=True)
        ]

    def _plain_sizes(self) -> list[int]:
        """Passes of fewer tokens than one verification."""
        return [] if self.stage is Stage.DRAFT else _sizes_up_to(min(self.policy.depth, self.max_rows))

    def _batch_sizes(self) -> list[int]:
        return _doublings(1, self.max_batch)

    def _chunk_sizes(self) -> list[int]:
        return _doublings(SHORT_CONTEXT, min(self.policy.prefill_chunk, self.max_length))

    def _curve(self, sizes: list[int], make_run: Callable[[int], Callable[[], None]]) -> Curve:
        seconds: list[float] = []
        for size in sizes:
            seconds.append(self._time(make_run(size)))
            if seconds[-1] >= self.effort.longest_point_s:
                break
        return Curve(tuple(sizes[: len(seconds)]), tuple(seconds))

    def _time(self, run: Callable[[], object]) -> float:
        seconds = []
        for _ in range(1 + self.effort.repeats):
            began = time.perf_counter()
            run()
            self.stream.record().synchronize()
            seconds.append(time.perf_counter() - began)
        self.on_point()
        return self.agree(statistics.median(seconds[1:]))

    def _round(
        self, size: int, *, context: int = SHORT_CONTEXT, depth: int | None = None, sampling: Sampling | None = None
    ) -> Callable[[], None]:
        context, depth = min(context, self.max_length), self.policy.depth if depth is None else depth
        rows = [self._row(index, context) for index in range(size)]
        return partial(self.passes.rehearse_round, rows, context, depth, sampling or Sampling())

    def _prefill(self, num_tokens: int) -> Callable[[], None]:
        return partial(self.passes.rehearse_prefill, self._row(0, num_tokens), num_tokens)

    def _row(self, index: int, length: int) -> Row:
        # Each has slots of its own as far as the pool allows, so that no cache flatters it. Contents do not matter.
        count = length + self.policy.depth
        return Row(index + 1, [self.page_size + (index * count + offset) % self.num_slots for offset in range(count)])


@dataclass(frozen=True, kw_only=True)
class Calibration(PassTimer):
    dma: DmaWorker
    device: torch.device
    spare_pages: range  # of the arena, which no request has
    ranks: int = 1

    def measure(self) -> Measurement:
        return self.measure_passes(self.ranks * self.dma.token_bytes, *self.measure_link())

    def measure_link(self) -> tuple[float, float]:
        """Bytes a second, restored and written back. Do it while the pool is all zeros: workers share the pages."""
        pages, slots = self.spare_pages, torch.arange(1, len(self.spare_pages) + 1, device=self.device)
        write_s = self._time(lambda: self.dma.write_back(slots, pages, self.stream).result())
        restore_s = self._time(lambda: self.dma.restore(pages, slots, self.stream).result())
        num_bytes = len(pages) * self.ranks * self.dma.token_bytes
        return num_bytes / restore_s, num_bytes / write_s

    def measure_round_trip(self) -> float:
        """To the arena's machine: the shortest restore of one token. Serving never corrects it."""
        restore = partial(self.dma.restore, self.spare_pages[:1], torch.arange(1, 2, device=self.device), self.stream)
        return self.agree(min(timeit.repeat(lambda: restore().result(), number=1, repeat=20)))


def _sizes_up_to(most: int) -> list[int]:
    """A CPU's kernels take six rows for the cost of one, but not seven."""
    return sorted({*_doublings(1, most), *range(6, min(most, 7) + 1)})


def _doublings(first: int, last: int) -> list[int]:
    return [*(first << power for power in range(last.bit_length()) if first << power < last), last]
