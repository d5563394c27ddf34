"""A request's rows in the pipeline, and the steps that carry them."""

from __future__ import annotations

from collections import deque
from dataclasses import dataclass, field

from msgspec import Struct

from sglang_nebula.core.messages import Judged, Ready, Span, Work
from sglang_nebula.core.pages import VALID, PageLedger
from sglang_nebula.core.request import Request
from sglang_nebula.policy.costs import Load
from sglang_nebula.protocol.stage import TARGET


class Row(Struct, eq=False):
    """Positions `start` to `end` of one request, in one step."""

    chain: Chain
    start: int
    end: int
    ends_turn: bool  # false for a chunk that stops short of the last token
    guess: int | None = None  # the first stage's, at the token after it
    confidence: float = 0.0
    ends_within: int = 0
    is_dropped: bool = False  # its guess is
    is_void: bool = False  # it followed a wrong guess, or its request has ended


@dataclass(eq=False, slots=True)
class Flight:
    """A step, from its command to the last stage's report."""

    id: int
    rows: dict[int, Row]  # by epoch
    load: Load
    is_trial: bool  # of one suspect, with nothing else in the pipeline
    is_guessed: bool = False
    judged: Judged | None = None
    has_input: bool = True  # for the supervisor: a step never waits for more


@dataclass(eq=False, slots=True)
class PipelineView:
    id: str
    spec: Ready
    batches: dict[int, Flight] = field(default_factory=dict)  # oldest first
    released: list[int] = field(default_factory=list)  # epochs that the next step lets go


class Chain:
    """Every stage runs steps in order. So the KV of a void row is overwritten before any other row reads it."""

    def __init__(self, request: Request, pages: PageLedger) -> None:
        self.request = request
        self.rows: deque[Row] = deque()  # in flight and not void, oldest first
        self.assumed: list[int] = []  # the guesses that those rows were started on
        self.strikes = 0  # pipelines that have died on it since its last token
        self.start_over(pages)

    def start_over(self, pages: PageLedger) -> None:
        """On stages that know nothing of the request."""
        self.void()
        self.told_tokens = self._told_pages = 0
        self._pages = self.request.pages
        # Positions whose KV is right once the steps sent so far have run, if the guesses are.
        self.fed = pages.reach(TARGET, self._pages, 0, len(self.request.tokens) - 1, VALID)

    def follow_pages(self, pages: PageLedger) -> None:
        """The prefix cache may have swapped the prompt's pages for equal ones, which a crash may have emptied."""
        if self._pages is not self.request.pages:
            self._pages, self._told_pages = self.request.pages, 0
            self.fed = pages.reach(TARGET, self._pages, 0, self.fed, VALID)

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

    def feed(self, count: int, *, guesses: bool) -> tuple[Row, Work]:
        """The next `count` committed tokens, or with none left, the newest row's guess."""
        request, length = self.request, len(self.request.tokens)
        if self.fed >= length:
            guess = self.rows[-1].guess
            assert guess is not None
            self.assumed = [*self.assumed, guess]
        row = Row(self, self.fed, self.fed + count, ends_turn=self.fed + count >= length)
        slots = Span(request.epoch, self._told_pages, request.pages[self._told_pages : row.end])
        new_tokens, end = request.tokens[self.told_tokens :], min(row.end, length)
        work = Work(request.epoch, new_tokens, row.start, end, int(guesses), [], slots, assumed=self.assumed or None)
        self.rows.append(row)
        self.fed, self.told_tokens, self._told_pages = row.end, length, max(self._told_pages, row.end)
        return row, work
