"""What a worker has done, kept for its next heartbeat. Another thread may take that at any time."""

from collections import deque
from collections.abc import Callable, Sequence
from typing import Literal

from msgspec.structs import replace

from sglang_nebula.policy.worker.holdings import Holding
from sglang_nebula.protocol.counters import Counters
from sglang_nebula.protocol.stage import Stage
from sglang_nebula.protocol.workers import Copy, Heartbeat, Pass, Rise, SchedulerReport


class Usage:
    def __init__(self, name: str, stage: Stage) -> None:
        self.counters = Counters()
        self.num_used_slots = self.num_draft_slots = 0  # of the requests that it answers, and that it drafts for
        self.num_parked = self.num_cached_slots = 0
        self.drop_share = 0.0
        self.free_at = 0.0  # when the latest batch ended
        # The heartbeat calls these, so that they cost a step nothing.
        self.read_scheduler: Callable[[], SchedulerReport | None] = lambda: None
        self.take_rises: Callable[[float], list[Rise]] = lambda now: []
        self._name, self._stage = name, stage
        self._passes: deque[Pass] = deque()
        self._copies: deque[Copy] = deque()
        self._num_batches = self._num_restored = 0
        self._kv_wait_s = 0.0

    def launched(self, members: Sequence[Holding]) -> None:
        self._num_batches = number = self._num_batches + 1
        origins = {each.last_batch for each in members}
        self.counters.regrouped_batches += len(origins) - (0 in origins) > 1
        for member in members:
            member.last_batch = number
        restored = min(self._num_restored, len(members))
        self._num_restored -= restored
        self.counters.residency_misses += restored
        self.counters.residency_hits += len(members) - restored

    def ran(self, size: int, rounds: int, seconds: float, now: float) -> None:
        self._passes.append(Pass(self._name, self._stage, now - seconds, now, size, rounds, self._kv_wait_s))
        self.free_at, self._kv_wait_s = now, 0.0

    def restored(self, input_at: float, now: float, *, is_busy: bool) -> None:
        """A request has got its KV. The device has waited for that alone if it is idle and the input is there."""
        self._num_restored += 1
        if not is_busy:
            self._kv_wait_s = max(self._kv_wait_s, now - max(input_at, self.free_at))

    def copied(self, kind: Literal["restore", "write-back"], num_bytes: int, seconds: float, now: float) -> None:
        self._copies.append(Copy(self._name, kind, now - seconds, now))
        if kind == "restore":
            self.counters.restored_bytes += num_bytes
        else:
            self.counters.written_back_bytes += num_bytes

    def heartbeat(self, now: float, stalled_s: float = 0.0, probe: int = 0) -> Heartbeat:
        passes = [self._passes.popleft() for _ in range(len(self._passes))]
        copies = [self._copies.popleft() for _ in range(len(self._copies))]
        counters, slots = replace(self.counters), self.num_used_slots + self.num_draft_slots
        scheduler, rises = self.read_scheduler(), self.take_rises(now)
        heartbeat = Heartbeat(stalled_s, probe, counters, slots, self.num_parked, passes, copies, now, scheduler, rises)
        heartbeat.num_cached_slots, heartbeat.drop_share = self.num_cached_slots, self.drop_share
        return heartbeat
