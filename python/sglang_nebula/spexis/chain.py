"""A running request's rows in the pipeline."""

from __future__ import annotations

from collections import deque
from dataclasses import dataclass, field
from typing import Generic, TypeVar

R = TypeVar("R")


@dataclass(eq=False, slots=True)
class Row(Generic[R]):
    """One token of one request, in one step."""

    chain: Chain[R]
    token: int  # the last committed one, or the guess of the row before
    position: int  # of the token that follows it
    guess: int | None = None  # the first stage's, at that one
    confidence: float = 0.0
    is_dropped: bool = False  # no row will be started on its guess
    is_void: bool = False  # it followed a wrong guess, or its request has ended
    # Only the last stage knows these, since it has each true token before that is committed.
    truth: int | None = None
    is_lost: bool = False  # it will be void


@dataclass(eq=False, slots=True)
class Chain(Generic[R]):
    """Every stage runs steps in order. So the KV of a void row is overwritten before any other row reads it."""

    request: R
    last_token: int
    length: int  # of the committed tokens
    max_length: int
    speculates: bool = True
    rows: deque[Row[R]] = field(default_factory=deque)  # in flight and not void, oldest first
    num_guessed: int = 0  # of the last committed tokens, in a run

    @property
    def assumed(self) -> list[int]:
        """The guesses that the rows in flight were started on."""
        return [row.token for row in self.rows][1:]

    @property
    def next_assumed(self) -> list[int]:
        """The same, once it has its next row."""
        return [row.guess for row in self.rows if row.guess is not None]

    def add_row(self) -> Row[R]:
        row = Row(self, self.last_token, self.length + len(self.rows))
        if self.rows:
            before = self.rows[-1]
            assert before.guess is not None
            row.token, row.is_lost = before.guess, before.is_lost or before.truth not in (None, before.guess)
        self.rows.append(row)
        return row

    def void(self) -> None:
        """Give up the rows in flight."""
        while self.rows:
            self.rows.pop().is_void = True
