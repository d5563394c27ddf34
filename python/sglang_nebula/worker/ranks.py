"""Keeps the ranks of a tensor-parallel worker in step.

Every rank runs the whole worker, on its own KV heads and its own arena. They make the same decisions because they get
the same inputs: only the first has sockets and a clock, and a copy has ended when it has on all.

With data-parallel attention, the ranks form *replicas*. Each replica keeps in step so, over requests of its own.
"""

from typing import Protocol, TypeVar

T = TypeVar("T")


class Ranks(Protocol):
    index: int
    count: int

    @property
    def replica(self) -> "Ranks":
        """Those that have the same requests as this one. Without data-parallel attention, all do."""

    def gather(self, value: T) -> list[T]:
        """That of each replica's first rank."""

    def share(self, value: T) -> T:
        """The first rank's."""

    def least(self, values: list[int]) -> list[int]:
        """Of each, over all ranks."""


class OneRank:
    index, count = 0, 1

    @property
    def replica(self) -> Ranks:
        return self

    def gather(self, value: T) -> list[T]:
        return [value]

    def share(self, value: T) -> T:
        return value

    def least(self, values: list[int]) -> list[int]:
        return values
