"""Drafting with no model: what followed the last time that a request's latest tokens occurred in it."""

import os
import time
from collections.abc import Callable
from itertools import cycle, islice
from weakref import WeakKeyDictionary

from sglang_nebula.cluster.sites import RankInfo
from sglang_nebula.draft.drafter import Drafter, Pending
from sglang_nebula.launch.deployment import Assignment
from sglang_nebula.policy.costs import Curve, Profile
from sglang_nebula.policy.worker.draft_request import DraftRequest
from sglang_nebula.policy.worker.drafter import Draft, Job
from sglang_nebula.policy.worker.usage import Usage
from sglang_nebula.protocol.stage import DRAFT
from sglang_nebula.protocol.workers import Ready
from sglang_nebula.worker.mailbox import Mailbox
from sglang_nebula.worker.ranks import OneRank

# Tokens that must match. A single one is nearly always found, and says little.
_LONGEST_MATCH, _SHORTEST_MATCH = 8, 2
# For each proposal: a message's latency, then a search for each request. Serving corrects these.
COSTS = Profile(Curve((1, 256), (5e-5, 1e-3)), Curve((1024,), (1e-4,)), 0.0, 0, 1.0, 1.0)
PAGE_SIZE = 64


class LookupProposer:
    def __init__(self, *, confidences: bool = False) -> None:
        self._confidences = confidences
        # A character for each token, since `str.rfind` is the fastest search that needs no index.
        self._texts: WeakKeyDictionary[DraftRequest, str] = WeakKeyDictionary()

    def launch(self, jobs: list[Job]) -> Pending:
        began = time.perf_counter()
        drafts = [self._propose(job) for job in jobs]
        seconds = time.perf_counter() - began
        return Pending(lambda: True, lambda: (drafts, seconds))

    def _propose(self, job: Job) -> Draft:
        if job.ask is None:
            return [], []
        text = self._texts.get(job.request, "")
        text = self._texts[job.request] = text + "".join(map(chr, job.request.tokens[len(text) :]))
        text += "".join(map(chr, job.ask.assumed))
        start, matched, depth = -1, 0, job.ask.depth + len(job.branches)  # a lookahead has its one branch
        # A longer match is also a shorter one, so the first search that fails ends it.
        for length in range(_SHORTEST_MATCH, min(_LONGEST_MATCH, len(text) - 1) + 1):
            if (found := text.rfind(text[-length:], 0, start if matched else len(text) - 1)) < 0:
                break
            start, matched = found + length, length
        # A match that runs into the end of the text is a loop, and is taken to go round again.
        following = text[start : start + depth] if matched else ""
        tokens = [ord(each) for each in islice(cycle(following), depth)]
        return tokens, [1 - 1 / length for length in range(matched, matched + len(tokens) * self._confidences)]


class _NoKv:
    """Its tokens come with each lease, so a copy has nothing to move."""

    room = 1 << 31

    def __init__(self, doorbell: int) -> None:
        self._doorbell = doorbell
        self._ends: list[Callable[[float], None]] = []

    def restore(self, pages: list[int], slots: list[int], on_end: Callable[[float], None]) -> None:
        self._ends.append(on_end)
        os.eventfd_write(self._doorbell, 1)

    def write_back(self, slots: list[int], pages: list[int], on_end: Callable[[float], None]) -> None:
        self.restore(pages, slots, on_end)

    def collect(self, now: float) -> None:
        while self._ends:
            self._ends.pop(0)(now)


def run(argument: tuple[Assignment, RankInfo], meeting_place: int) -> None:
    """A worker's process. It runs beside the router, even when the targets are on Ray."""
    assignment, info = argument
    deployment, name = assignment.deployment, info.address.worker_id
    plan, policy = deployment.stages[DRAFT], deployment.policy
    limit = plan.batch_limit or plan.max_batch
    spec = Ready(DRAFT, limit, plan.pool_tokens, deployment.max_running_requests, PAGE_SIZE, COSTS)
    usage, ranks = Usage(name, DRAFT), OneRank()
    mailbox = Mailbox(info.address, spec, usage, ranks, deployment.ray.host if deployment.ray else None)
    proposer = LookupProposer(confidences=policy.selective)
    Drafter(name, policy, spec, proposer, _NoKv(mailbox.doorbell), mailbox, ranks, usage).run()
