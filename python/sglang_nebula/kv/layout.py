"""What a model keeps of a request, as data. The budget sizes memory from it, before any pool exists."""

from dataclasses import dataclass
from enum import StrEnum


class Kept(StrEnum):
    ALL = "all"  # a row for every position: full or latent attention
    WINDOW = "window"  # a row for each of the latest positions: sliding-window or chunked attention
    STATE = "state"  # one row for the whole request: linear attention or Mamba


@dataclass(frozen=True)
class LayerGroup:
    kept: Kept
    layers: int
    row_bytes: int  # of one layer on one rank


@dataclass(frozen=True)
class Layout:
    groups: tuple[LayerGroup, ...]
    is_split: bool = True  # False if every rank has the same rows, so that one arena serves them all

    @property
    def token_bytes(self) -> int:
        """Of one position, as an arena holds it."""
        return self.bytes_of(Kept.ALL) + self.bytes_of(Kept.WINDOW)

    def bytes_of(self, kept: Kept) -> int:
        return sum(each.layers * each.row_bytes for each in self.groups if each.kept is kept)
