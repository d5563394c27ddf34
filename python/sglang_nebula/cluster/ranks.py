"""A tensor-parallel worker is several processes, its *ranks*. To the scheduler and the supervisor they are one.

Each rank gets every command and runs the whole worker loop, on its own KV heads and its own arena. They meet only in
the model's collectives, and to take the first one's verdicts.
"""

from collections.abc import Sequence
from typing import cast

from sglang_nebula.cluster.processes import Process
from sglang_nebula.core.messages import Done, Guessed, Heartbeat, Judged, Report, Started, Transfer, Written


class Quorum:
    """A worker has said what all of its ranks have. So it is ready when all are, and silent when any is."""

    def __init__(self, ranks: int) -> None:
        self._ranks = ranks
        self._heard: dict[tuple[type, int | None], dict[int, Report]] = {}

    def add(self, rank: int, report: Report) -> Report | None:
        if self._ranks == 1 or isinstance(report, Guessed | Judged):  # of a pipeline, one rank says each of these
            return report
        key = type(report), getattr(report, "batch", None)
        parts = self._heard.setdefault(key, {})
        parts[rank] = report
        if len(parts) < self._ranks:
            return None
        del self._heard[key]
        return _merge([parts[rank] for rank in range(self._ranks)])


def _merge(parts: list[Report]) -> Report:
    match first := parts[0]:
        case Started():
            return Started(first.batch, max(each.kv_wait_s for each in cast(list[Started], parts)))
        case Done():
            # A rank that started early has counted its wait for the others.
            return Done(first.batch, first.outcomes, min(each.seconds for each in cast(list[Done], parts)))
        case Written():
            written = cast(list[Written], parts)
            restored = _side_by_side([each.restored for each in written])
            written_back = _side_by_side([each.written_back for each in written])
            return Written(first.batch, restored, written_back, min(each.restored_ago_s for each in written))
        case Heartbeat():
            return Heartbeat(sum(each.dropped_frames for each in cast(list[Heartbeat], parts)))
    return first


def _side_by_side(transfers: list[Transfer]) -> Transfer:
    return Transfer(sum(each.num_bytes for each in transfers), max(each.seconds for each in transfers))


class Gang:
    """The ranks' processes. When one exits the others are killed, and the worker has exited once all are gone."""

    def __init__(self, members: Sequence[Process]) -> None:
        self.pids = [each.pid for each in members]
        self._members = members
        self._first_code: int | None = None

    def poll(self) -> int | None:
        codes = [code for each in self._members if (code := each.poll()) is not None]
        if codes and self._first_code is None:
            # A rank that loses a peer fails in its next collective, so a signal is the likelier cause.
            self._first_code = min(codes)
            self.kill()
        return self._first_code if len(codes) == len(self._members) else None

    def wait(self) -> int:
        return min([each.wait() for each in self._members])

    def kill(self) -> None:
        for each in self._members:
            each.kill()
