"""Draft-side prompt compression (SPECTRE): a drafter sees the head and the tail of a long prompt, joined.

The head's KV is that of the whole prompt, and is shared like any other. The tail's is not, so it goes to *spare*
pages that only this request has. The output's goes to the request's own pages, which the prefix cache will get. But
those lie past `Policy.draft_prompt`, where every later request is compressed too, and so reads no cached draft KV.
"""

from collections.abc import Sequence
from typing import overload


def tail_length(kept: int) -> int:
    """The end of a prompt says more about what follows than its start."""
    return kept - kept // 4


class Spliced(Sequence[int]):
    """A view of a list that may grow, with `skipped` items left out after `head`, and the next ones replaced."""

    def __init__(self, whole: Sequence[int], head: int, skipped: int, replacements: Sequence[int] = ()) -> None:
        self.whole = whole
        self._head = head
        self._skipped = skipped
        self._replacements = replacements

    def __len__(self) -> int:
        return len(self.whole) - self._skipped

    @overload
    def __getitem__(self, index: int) -> int: ...

    @overload
    def __getitem__(self, index: slice) -> list[int]: ...

    def __getitem__(self, index: int | slice) -> int | list[int]:
        if isinstance(index, slice):
            return [self[each] for each in range(*index.indices(len(self)))]
        if index < self._head:
            return self.whole[index]
        if index - self._head < len(self._replacements):
            return self._replacements[index - self._head]
        return self.whole[index + self._skipped]
