"""What each host page holds, and the fence that keeps a page from being reused under a copy.

A page number addresses one token in both arenas. Pages are shared through the prefix cache and draft KV may
lag target KV, so validity belongs to the page and the arena, not to a request.
"""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import chain
from typing import Final

from sglang_nebula.core.messages import SKIP_PAGE
from sglang_nebula.protocol.stage import Stage

EMPTY: Final = 0
ABANDONED: Final = 1  # a fenced worker may still write it, so no one waits for it and no one else may write it
CLAIMED: Final = 2  # a batch that has not finished may write it
WRITING: Final = 3  # computed, and on its way to the host
VALID: Final = 4


@dataclass(eq=False, slots=True)
class Pins:
    """The pages of each of one batch's copies."""

    pages: list[Sequence[int]] = field(default_factory=list)


class PageLedger:
    def __init__(self, num_pages: int) -> None:
        self._states = {stage: bytearray(num_pages + 1) for stage in Stage}
        self._counts: Counter[int] = Counter()  # page -> unfinished copies that touch it
        # How many of each one's copies are counted. Most end before any page is freed, and so never need to be.
        self._holders: dict[Pins, int] = {}
        self._fenced: set[int] = set()  # freed by their owner while pinned
        self._unfenced: list[int] = []
        # Pins held for requests that have ended. The prefix cache may count up to this many pages as evictable
        # that would only be fenced.
        self.num_lingering = 0

    def state(self, stage: Stage, page: int) -> int:
        return self._states[stage][page]

    def reach(self, stage: Stage, pages: Sequence[int], start: int, limit: int, at_least: int) -> int:
        """The first position from `start` whose page is in a state before `at_least`, or else `limit`."""
        states = self._states[stage]
        while start < limit and states[pages[start]] >= at_least:
            start += 1
        return start

    def claim(self, stage: Stage, pages: Sequence[int]) -> list[int]:
        """Become the one writer of the empty pages. The others come back as SKIP_PAGE."""
        states = self._states[stage]
        claimed = list(pages)
        for index, page in enumerate(pages):
            if states[page] == EMPTY:
                states[page] = CLAIMED
            else:
                claimed[index] = SKIP_PAGE
        return claimed

    def mark(self, stage: Stage, pages: Iterable[int], state: int) -> None:
        states = self._states[stage]
        for page in pages:
            states[page] = state  # SKIP_PAGE has a place too, which nothing reads

    def pin(self, pins: Pins) -> None:
        """Keep from reuse the pages that `pins` has, or goes on to get."""
        self._holders[pins] = 0

    def unpin(self, pins: Pins) -> None:
        for page in chain.from_iterable(pins.pages[: self._holders.pop(pins)]):
            if self._counts[page] > 1:
                self._counts[page] -= 1
                continue
            del self._counts[page]
            if page in self._fenced:
                self._fenced.remove(page)
                self._unfenced.append(page)

    def free(self, pages: Sequence[int] = ()) -> list[int]:
        """Give pages up, and return those that may be reused now, with any whose copies have since ended."""
        for pins, counted in self._holders.items() if pages else ():
            if counted < len(pins.pages):
                self._counts.update(chain.from_iterable(pins.pages[counted:]))
                self._holders[pins] = len(pins.pages)
        reusable, self._unfenced = self._unfenced, []
        for page in pages:
            if page in self._counts:
                self._fenced.add(page)
            else:
                reusable.append(page)
        for stage in Stage:
            self.mark(stage, reusable, EMPTY)
        return reusable

    def clear(self) -> None:
        """Forget all contents."""
        if self._holders:
            raise RuntimeError("host pages cannot be cleared while copies are in flight")
        self._unfenced.clear()
        for states in self._states.values():
            states[:] = bytes(len(states))
