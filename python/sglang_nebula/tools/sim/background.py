"""The draft model's own clients. They send bursts for as long as the workload runs, and are measured until it ends."""

from collections import deque
from collections.abc import Iterator
from random import Random

from sglang_nebula.core.pages import PageLedger
from sglang_nebula.core.request import Request
from sglang_nebula.protocol.stage import DRAFT
from sglang_nebula.tools.sim.records import Life
from sglang_nebula.tools.sim.scenario import Scenario

_BURST = 16  # requests


class Background:
    def __init__(self, scenario: Scenario, ledger: PageLedger, free_pages: range, lives: list[Life]) -> None:
        workload = self._workload = scenario.workload
        self._bursts_per_s = scenario.own_tokens_per_s / workload.new_tokens / _BURST
        self._rng = Random(f"{workload.seed} background")
        self._ledger = ledger
        self._free_pages = list(free_pages)
        self._lives = lives
        self._queue: deque[Life] = deque()
        self._running: dict[Request, Life] = {}
        self.next_burst_at: float | None = None

    def start(self, now: float) -> None:
        self.next_burst_at = now if self._bursts_per_s else None

    def stop(self, now: float) -> None:
        """What runs on from here is not measured, and ends at its next token."""
        self.next_burst_at = None
        for life in (*self._queue, *self._running.values()):
            _wait(life, now)
        self._queue.clear()
        self._running.clear()

    def arrivals(self, epochs: Iterator[int], now: float) -> Iterator[Request]:
        while self.next_burst_at is not None and self.next_burst_at <= now:
            self._lives += [Life(self.next_burst_at) for _ in range(_BURST)]
            self._queue += self._lives[-_BURST:]
            self.next_burst_at += self._rng.expovariate(self._bursts_per_s)
        length = self._workload.prompt_tokens + self._workload.new_tokens
        self._free_pages += self._ledger.free() if self._queue else ()
        while self._queue and len(self._free_pages) >= length:
            pages = [self._free_pages.pop() for _ in range(length)]
            request = Request(next(epochs), [0] * self._workload.prompt_tokens, pages, length, author=DRAFT)
            self._running[request] = self._queue.popleft()
            yield request

    def answered(self, request: Request, now: float) -> bool:
        """It has got a token. Returns whether it has ended."""
        if life := self._running.get(request):
            _wait(life, now)
            life.ended_at = now
            life.first_token_at = life.first_token_at if life.tokens else now
            life.tokens += 1
            if len(request.tokens) < request.max_length:
                return False
            del self._running[request]
        self._free_pages += self._ledger.free(request.pages)
        return True


def _wait(life: Life, now: float) -> None:
    life.longest_wait_s = max(life.longest_wait_s, now - (life.ended_at or life.arrived_at))
