"""Keeps the ranks of a tensor-parallel worker in step.

Every rank runs the whole worker, on its own KV heads and its own arena. They make the same decisions because they get
the same inputs: only the first has sockets and a clock, and a copy has ended when it has on all.
"""

from typing import Protocol, TypeVar

T = TypeVar("T")


class Ranks(Protocol):
    index: int
    count: int

    def share(self, value: T) -> T:
        """The first rank's."""

    def least(self, values: list[int]) -> list[int]:
        """Of each, over all ranks."""


class OneRank:
    index, count = 0, 1

    def share(self, value: T) -> T:
        return value

    def least(self, values: list[int]) -> list[int]:
        return values
