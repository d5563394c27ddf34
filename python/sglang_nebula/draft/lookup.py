"""Drafting with no model: what followed the last time that a request's latest tokens occurred in it."""

from concurrent.futures import Future
from itertools import cycle, islice
from typing import Any
from weakref import WeakKeyDictionary

from sglang_nebula.cluster.sites import RankInfo
from sglang_nebula.cluster.sockets import Link
from sglang_nebula.core.messages import Outcome, Ready
from sglang_nebula.kv.dma import Moved
from sglang_nebula.kv.streams import InlineStream
from sglang_nebula.policy.costs import Curve, Profile
from sglang_nebula.worker.loop import Worker
from sglang_nebula.worker.sequences import Job, Sequence

# Tokens that must match. A single one is nearly always found, and says little.
_LONGEST_MATCH, _SHORTEST_MATCH = 8, 2
# For each proposal: a message's latency, then a search for each request. Serving corrects these.
COSTS = Profile(Curve((1, 256), (5e-5, 1e-3)), Curve((1024,), (1e-4,)), 0.0, 0, 1.0, 1.0)
PAGE_SIZE = 64


class LookupDrafter:
    def __init__(self, *, confidences: bool = False) -> None:
        self._confidences = confidences
        # A character for each token, since `str.rfind` is the fastest search that needs no index.
        self._texts: WeakKeyDictionary[Sequence, str] = WeakKeyDictionary()

    def __call__(self, jobs: list[Job]) -> list[Outcome]:
        return [self._propose(job) if job.ends_turn else Outcome(job.work.epoch, []) for job in jobs]

    def _propose(self, job: Job) -> Outcome:
        text = self._texts.get(job.sequence, "")
        text = self._texts[job.sequence] = text + "".join(map(chr, job.tokens(len(text), job.work.end)))
        text += "".join(map(chr, job.work.assumed or ()))
        start, matched = -1, 0
        # A longer match is also a shorter one, so the first search that fails ends it.
        for length in range(_SHORTEST_MATCH, min(_LONGEST_MATCH, len(text) - 1) + 1):
            if (found := text.rfind(text[-length:], 0, start if matched else len(text) - 1)) < 0:
                break
            start, matched = found + length, length
        # A match that runs into the end of the text is a loop, and is taken to go round again.
        following = text[start : start + job.work.depth] if matched else ""
        tokens = [ord(each) for each in islice(cycle(following), job.work.depth)]
        lengths = range(matched, matched + len(tokens) * self._confidences)
        return Outcome(job.work.epoch, tokens, confidences=[1 - 1 / length for length in lengths])


class _NoKv:
    """Its tokens come with each INPUT, so there is nothing to move."""

    def restore(self, *places: Any, **options: Any) -> Future[Moved]:
        future: Future[Moved] = Future()
        future.set_result(Moved(0, 0.0))
        return future

    write_back = restore

    def close(self) -> None:
        pass


def run(argument: tuple[tuple[Ready, bool], RankInfo], meeting_place: int) -> None:
    """A worker process. The flag says whether to report confidences."""
    (spec, confidences), info = argument
    Worker(Link(info.address), spec, LookupDrafter(confidences=confidences), _NoKv(), InlineStream()).run()
