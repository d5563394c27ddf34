"""A request's rows in the pipeline."""

from __future__ import annotations

from collections import deque

from msgspec import Struct

from sglang_nebula.spexis.messages import Work
from sglang_nebula.spexis.request import Request
from sglang_nebula.spexis.slots import FilledSlots


class StepRow(Struct, eq=False):
    """Positions `start` to `end` of one request, in one step."""

    chain: Chain
    start: int
    end: int
    yields_token: bool  # false for a chunk that stops short of the last token
    guess: int | None = None  # the first stage's, at the token after it
    confidence: float = 0.0
    ends_within: int = 0
    is_dropped: bool = False  # no row will be started on its guess
    is_void: bool = False  # it followed a wrong guess, or its request has ended


class Chain:
    """Every stage runs steps in order. So the KV of a void row is overwritten before any other row reads it."""

    def __init__(self, request: Request, filled: FilledSlots) -> None:
        self.request = request
        self.rows: deque[StepRow] = deque()  # in flight and not void, oldest first
        self.assumed: list[int] = []  # the guesses that those rows were started on
        self.strikes = 0  # pipelines that have died on it since its last token
        self.start_over(filled)

    def start_over(self, filled: FilledSlots) -> None:
        """On stages that know nothing of the request."""
        self.void()
        self.num_told_tokens = self._num_told_slots = 0
        self._slots = self.request.slots
        # Positions whose KV is right once the steps sent so far have run, if the guesses are.
        self.fed = filled.count_leading(self._slots, len(self.request.tokens) - 1)

    def follow_slots(self, filled: FilledSlots) -> None:
        """The prefix cache may have swapped the prompt's slots for equal ones, which a crash may have emptied."""
        if self._slots is not self.request.slots:
            self._slots, self._num_told_slots = self.request.slots, 0
            self.fed = filled.count_leading(self._slots, self.fed)

    @property
    def backlog(self) -> int:
        """Committed tokens that no step has taken."""
        return max(len(self.request.tokens) - self.fed, 0)

    def void(self) -> None:
        """Give up the rows in flight."""
        for row in self.rows:
            row.is_void = True
        self.rows.clear()
        self.assumed = []
        self.fed = len(self.request.tokens) - 1

    def feed(self, count: int, *, wants_guess: bool) -> tuple[StepRow, Work]:
        """The next `count` committed tokens, or with none left, the newest row's guess."""
        request, length = self.request, len(self.request.tokens)
        if self.fed >= length:
            guess = self.rows[-1].guess
            assert guess is not None
            self.assumed = [*self.assumed, guess]
        row = StepRow(self, self.fed, self.fed + count, yields_token=self.fed + count >= length)
        new_tokens, slots_from = request.tokens[self.num_told_tokens :], self._num_told_slots
        slots = request.slots[slots_from : row.end]
        work = Work(request.epoch, new_tokens, row.start, row.end, self.assumed, slots_from, slots, wants_guess)
        self.rows.append(row)
        self.fed, self.num_told_tokens, self._num_told_slots = row.end, length, max(slots_from, row.end)
        return row, work
