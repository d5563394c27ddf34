"""Proposals with no model: what followed the last time that a request's latest tokens occurred in it."""

from collections.abc import Sequence
from itertools import cycle, islice
from typing import NamedTuple
from weakref import WeakKeyDictionary

from sglang_nebula.policy.worker.holdings import Holding

# Tokens that must match. A single one is nearly always found, and says little.
_LONGEST_MATCH, SHORTEST_MATCH = 8, 2
LONG_MATCH = 6  # which is trusted more than a model


class Match(NamedTuple):
    length: int
    tokens: list[int]

    @property
    def confidences(self) -> list[float]:
        return [1 - 1 / length for length in range(self.length, self.length + len(self.tokens))]


class Ngrams:
    def __init__(self) -> None:
        # A character for each token, since `str.rfind` is the fastest search that needs no index.
        self._texts: WeakKeyDictionary[Holding, str] = WeakKeyDictionary()

    def find(self, request: Holding, depth: int, assumed: Sequence[int] = (), least: int = SHORTEST_MATCH) -> Match:
        """The latest of the longest matches. It has no tokens if none is `least` long."""
        text = self._texts.get(request, "")
        text = self._texts[request] = text + "".join(map(chr, request.tokens[len(text) :]))
        text += "".join(map(chr, assumed))
        start, matched = -1, 0
        # A longer match is also a shorter one, so the first search that fails ends it.
        for length in range(least, min(_LONGEST_MATCH, len(text) - 1) + 1):
            if (found := text.rfind(text[-length:], 0, start if matched else len(text) - 1)) < 0:
                break
            start, matched = found + length, length
        # A match that runs into the end of the text is a loop, and is taken to go round again.
        following = text[start : start + depth] if matched else ""
        return Match(matched, [ord(each) for each in islice(cycle(following), depth)])
