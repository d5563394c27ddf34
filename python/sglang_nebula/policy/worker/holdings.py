"""A worker's leases: which of their KV to write back and when, and what to tell the router."""

import math
from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Generic, NamedTuple, TypeVar

from sglang_nebula.protocol.leases import BLOCK_TOKENS, AddBlocks, End, HostKv, Progress, Resume, Started, Update
from sglang_nebula.protocol.tokens import Tokens

# Full blocks are written back together at this interval, so that a step seldom pays for a copy or a report.
SWEEP_S = 1.0


@dataclass(eq=False, slots=True)
class Holding:
    """What targets and drafters both keep for a lease. docs/architecture.md draws the positions."""

    lease: int
    request: int
    tokens: Tokens  # committed
    kv: HostKv
    rounds_left: float
    has_started: bool = False
    last_batch: int = 0
    num_kv_tokens: int = 0  # committed positions whose KV is on this device
    num_queued_tokens: int = field(init=False)  # on the host, or on their way there
    num_reported_tokens: int = field(init=False)  # that the router has
    end: End | None = None
    resume: Resume | None = None
    window_gap: int = 0  # as far as the write-backs that have ended show
    saves_state: bool = False  # it has been closed, and its recurrent state is to be written back

    def __post_init__(self) -> None:
        self.num_queued_tokens, self.num_reported_tokens = self.kv.num_host_tokens, len(self.tokens)

    @property
    def num_restorable_tokens(self) -> int:
        return self.kv.num_host_tokens + self.kv.num_borrowed_tokens

    @property
    def has_state(self) -> bool:
        """Whether its snapshot is, or will be, the one to go on from."""
        return 0 < self.kv.num_state_tokens == len(self.tokens) - 1

    def pages_of_state(self, count: int) -> list[int]:
        return [page for block in self.kv.state_blocks for page in _pages(block, 0, BLOCK_TOKENS)][:count]

    def pages_to_write(self, start: int, end: int) -> list[int]:
        pages: list[int] = []
        for block in self.kv.blocks[start // BLOCK_TOKENS : -(-end // BLOCK_TOKENS)]:
            pages += range(1 + block * BLOCK_TOKENS, 1 + (block + 1) * BLOCK_TOKENS)
        return pages[start % BLOCK_TOKENS : start % BLOCK_TOKENS + end - start]

    def pages_to_read(self, start: int, end: int) -> list[int]:
        own = self.kv.num_host_tokens
        pages = self.pages_to_write(start, min(end, own)) if start < own else []
        pages += _pages(self.kv.borrowed_block, max(start - own, 0), end - own)
        return pages


def _pages(block: int, start: int, end: int) -> range:
    """An arena's page 0 is padding."""
    return range(1 + block * BLOCK_TOKENS + start, 1 + block * BLOCK_TOKENS + end)


H = TypeVar("H", bound=Holding)


class Span(NamedTuple, Generic[H]):
    """Positions of one lease to copy."""

    holding: H
    start: int
    end: int


def pages_of(spans: Iterable[Span[H]]) -> list[int]:
    """To write, one span after another."""
    pages: list[int] = []
    for holding, start, end in spans:
        pages += holding.pages_to_write(start, end)
    return pages


class Holdings(Generic[H]):
    """A write-back takes its KV off the pool before any later pass runs, so slots are free once it has been planned."""

    def __init__(self, state_pages: int = 0) -> None:
        self.by_lease: dict[int, H] = {}
        self._state_pages = state_pages
        self._started: list[Started] = []
        self._due: dict[H, bool] = {}  # with whether it can wait for room in the staging buffers
        # Each after the number of write-backs that must end first: a lease, its tokens on the host, and its end.
        self._unreported: deque[tuple[int, list[tuple[H, int, End | None]]]] = deque()
        self._num_write_backs = self._num_ended_write_backs = 0
        self._sweep_at = 0.0

    @property
    def is_idle(self) -> bool:
        return not (self.by_lease or self._due or self._unreported)

    @property
    def wake_at(self) -> float:
        return self._sweep_at if self.by_lease else math.inf

    def add_blocks(self, message: AddBlocks) -> None:
        for lease, blocks in message.blocks.items():
            if holding := self.by_lease.get(lease):
                holding.kv.blocks += blocks

    def started(self, holdings: list[H], depths: list[int], seconds: float) -> None:
        if holdings:
            self._started.append(Started([each.lease for each in holdings], depths, seconds))
            for holding in holdings:
                holding.has_started = True

    def write_soon(self, holding: H) -> None:
        """All of its KV, without waiting for whole blocks: other requests may share a prompt."""
        self._due[holding] = True

    def close(self, holding: H, end: End, resume: Resume | None = None, *, keeps_slots: bool = False) -> None:
        """Unless it keeps its slots, the caller must plan a write-back before it lets them be overwritten."""
        del self.by_lease[holding.lease]
        holding.end, holding.resume = end, resume
        self._due[holding] = keeps_slots
        if holding.kv.state_blocks and keeps_slots and end is not End.FINISHED:
            holding.saves_state = 0 < holding.num_kv_tokens == len(holding.tokens) - 1 and not holding.has_state

    def plan_write_back(self, now: float, room: int) -> tuple[list[Span[H]], list[H]]:
        """One copy of `room` tokens at most, and the closed leases that need their slots no longer.

        Each of those that `saves_state` then takes a copy of its own, out of the same room.
        """
        sweeps = now >= self._sweep_at
        if not (sweeps or self._due):
            return [], []
        # The last token stays off the host. The next lease computes it again, and can only append to a block.
        due = sorted(self._due, key=self._due.__getitem__)
        wanted = {each: min(each.num_kv_tokens, len(each.tokens) - 1) for each in due}
        if sweeps:
            self._sweep_at = now + SWEEP_S
            for holding in self.by_lease.values():
                if (whole := holding.num_kv_tokens // BLOCK_TOKENS * BLOCK_TOKENS) > holding.num_queued_tokens:
                    wanted.setdefault(holding, whole)
        spans: list[Span[H]] = []
        reports, released = [], []
        for holding, end in wanted.items():
            start, end = holding.num_queued_tokens, min(end, len(holding.kv.blocks) * BLOCK_TOKENS)
            if (count := min(end - start, room)) > 0:
                spans.append(Span(holding, start, start + count))
                holding.num_queued_tokens, room = start + count, room - count
            is_complete = holding.num_queued_tokens >= end or self._due.get(holding) is False
            if is_complete and holding.saves_state and (is_complete := room >= self._state_pages):
                holding.kv.num_state_tokens, room = holding.num_kv_tokens, room - self._state_pages
                self._num_write_backs += 1
            if not is_complete:
                self._due[holding] = True
            elif self._due.pop(holding, None) is not None and holding.end:
                released.append(holding)
            if count > 0 or is_complete:
                reports.append((holding, holding.num_queued_tokens, holding.end if is_complete else None))
        self._num_write_backs += bool(spans)
        if reports:
            self._unreported.append((self._num_write_backs, reports))
        return spans, released

    def write_back_ended(self, now: float) -> None:
        """They end in the order in which they were planned."""
        self._num_ended_write_backs += 1

    def take_progress(self) -> Progress | None:
        updates = []
        while self._unreported and self._unreported[0][0] <= self._num_ended_write_backs:
            for holding, num_host_tokens, end in self._unreported.popleft()[1]:
                kv, start = holding.kv, holding.num_reported_tokens
                if num_host_tokens > kv.num_host_tokens:
                    kv.num_borrowed_tokens = 0  # its own block has taken that one's place
                kv.num_host_tokens, holding.num_reported_tokens = num_host_tokens, len(holding.tokens)
                update = Update(holding.lease, start, holding.tokens[start:], num_host_tokens, end)
                update.window_gap = holding.window_gap
                if end:
                    update.resume, update.has_state = holding.resume, holding.has_state
                updates.append(update)
        if not (updates or self._started):
            return None
        started, self._started = self._started, []
        return Progress(started, updates)
