"""A tensor-parallel worker is several processes, its *ranks*. To the router they are one."""

from collections.abc import Sequence

from msgspec.structs import replace

from sglang_nebula.cluster.processes import Process
from sglang_nebula.protocol.workers import Heartbeat, Ready


class Quorum:
    """A worker is ready when all of its ranks are, and silent when any is."""

    def __init__(self, ranks: int) -> None:
        self._ranks = ranks
        self._ready: dict[int, Ready] = {}
        self._stalled_s: dict[int, float] = {}

    def add(self, rank: int, report: Ready | Heartbeat) -> Ready | Heartbeat | None:
        if isinstance(report, Ready):
            self._ready[rank] = report
            return self._ready[0] if len(self._ready) == self._ranks else None
        self._stalled_s[rank] = report.stalled_s
        if len(self._stalled_s) < self._ranks:
            return None
        heard, self._stalled_s = self._stalled_s, {}
        return replace(report, stalled_s=max(heard.values()))


class RankProcesses:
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
