"""What each worker did and when, as its reports tell it, and the same as a trace for Perfetto."""

from collections import defaultdict, deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from sglang_nebula.protocol.workers import Copy, Pass

TRACKS = {"round": "compute", "prefill": "compute", "restore": "restore", "write-back": "write-back"}


class Activity(NamedTuple):
    worker: str
    name: str
    start: float
    end: float
    details: dict[str, float]


@dataclass(slots=True)
class Usage:
    """Totals of one worker id."""

    batches: int = 0
    requests: int = 0  # summed over the batches
    busy_s: float = 0.0
    gap_s: float = 0.0  # between one batch and the next
    kv_wait_s: float = 0.0
    ended_at: float | None = None


class Timeline:
    def __init__(self, keep: int | None = None) -> None:
        """Only the latest `keep` passes and copies are kept."""
        self.passes: deque[Pass] = deque(maxlen=keep)
        self.copies: deque[Copy] = deque(maxlen=keep)
        self.usage: defaultdict[str, Usage] = defaultdict(Usage)

    def add(self, batch: Pass) -> None:
        self.passes.append(batch)
        usage = self.usage[batch.worker]
        usage.batches += 1
        usage.requests += batch.size
        usage.busy_s += batch.end - batch.start
        usage.kv_wait_s += batch.kv_wait_s
        if usage.ended_at is not None and batch.start > usage.ended_at:
            usage.gap_s += batch.start - usage.ended_at
        usage.ended_at = batch.end


def activities(passes: Iterable[Pass], copies: Iterable[Copy]) -> Iterator[Activity]:
    for each in passes:
        details = {"requests": each.size, "exposed_kv_wait_ms": each.kv_wait_s * 1e3}
        yield Activity(each.worker, "round" if each.rounds == each.size else "prefill", each.start, each.end, details)
    for copy in copies:
        yield Activity(*copy, {})


def in_order(workers: Iterable[str]) -> list[str]:
    return sorted(set(workers), key=lambda name: (name[0], len(name), name))


def trace_events(shown: Iterable[Activity]) -> list[dict[str, object]]:
    """Chrome's trace format: a process for each worker, and a track for each thing that it does at once."""
    shown = list(shown)
    pids = {worker: pid for pid, worker in enumerate(in_order(each.worker for each in shown), start=1)}
    tids = {track: tid for tid, track in enumerate(dict.fromkeys(TRACKS.values()), start=1)}
    events: list[dict[str, object]] = []
    for worker, pid in pids.items():
        events.append({"ph": "M", "name": "process_name", "pid": pid, "args": {"name": worker}})
        events += [
            {"ph": "M", "name": "thread_name", "pid": pid, "tid": pid * 10 + tid, "args": {"name": track}}
            for track, tid in tids.items()
        ]
    # Perfetto drops a slice that overlaps the one before, as rounding or a late report could make it.
    ends: dict[int, int] = {}
    for worker, name, start, end, details in shown:
        tid = pids[worker] * 10 + tids[TRACKS[name]]
        first = max(round(start * 1e6), ends.get(tid, 0))
        ends[tid] = max(round(end * 1e6), first)
        track = {"pid": pids[worker], "tid": tid}
        events.append({"ph": "X", "name": name, "ts": first, "dur": ends[tid] - first, "args": details, **track})
    return events
