"""A drafter with no model, which searches each request's own tokens."""

import os
import time
from collections.abc import Callable

from sglang_nebula.cluster.sites import RankInfo
from sglang_nebula.draft.drafter import Drafter, Pending
from sglang_nebula.launch.deployment import Assignment
from sglang_nebula.policy.costs import Curve, Profile
from sglang_nebula.policy.worker.drafter import Draft, Job
from sglang_nebula.policy.worker.ngrams import Ngrams
from sglang_nebula.policy.worker.usage import Usage
from sglang_nebula.protocol.stage import DRAFT
from sglang_nebula.protocol.workers import Ready
from sglang_nebula.worker.mailbox import Mailbox
from sglang_nebula.worker.ranks import OneRank

# For each proposal: a message's latency, then a search for each request. Serving corrects these.
COSTS = Profile(Curve((1, 256), (5e-5, 1e-3)), Curve((1024,), (1e-4,)), 0.0, 0, 1.0, 1.0)
PAGE_SIZE = 64


class LookupProposer:
    def __init__(self, *, confidences: bool = False) -> None:
        self._confidences, self._ngrams = confidences, Ngrams()

    def launch(self, jobs: list[Job]) -> Pending:
        began = time.perf_counter()
        drafts = [self._propose(job) for job in jobs]
        seconds = time.perf_counter() - began
        return Pending(lambda: True, lambda: (drafts, seconds))

    def _propose(self, job: Job) -> Draft:
        if job.ask is None:
            return [], []
        depth = job.ask.depth + len(job.branches)  # a lookahead has its one branch
        match = self._ngrams.find(job.request, depth, job.ask.assumed)
        return match.tokens, match.confidences if self._confidences else []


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
