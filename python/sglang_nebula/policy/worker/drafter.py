"""A drafter's decisions. Its caller owns the model and all I/O.

For each step the caller passes on the messages that have arrived, starts the copies of `plan_restores`, launches
`next_batch`, and calls `commit` when that has ended. It starts the copy of `plan_write_back` before the next restore or
batch, sends what `take` and `holdings.take_progress` return, and sleeps no later than `wake_at`.
"""

import math
from collections import defaultdict
from dataclasses import dataclass
from typing import NamedTuple

from sglang_nebula.policy.costs import CostModel, Load
from sglang_nebula.policy.delay_bound import DelayBound
from sglang_nebula.policy.settings import Policy
from sglang_nebula.policy.worker.draft_request import IDLE, RESTORING, RUNNING, Ask, DraftRequest
from sglang_nebula.policy.worker.holdings import Holdings, Span
from sglang_nebula.policy.worker.ready import ReadyQueue
from sglang_nebula.policy.worker.residency import Residency
from sglang_nebula.policy.worker.slots import Row
from sglang_nebula.policy.worker.usage import Usage
from sglang_nebula.protocol.leases import AddBlocks, End, Grant, Revoke
from sglang_nebula.protocol.rounds import Asks, Proposals
from sglang_nebula.protocol.routes import Outbox
from sglang_nebula.protocol.stage import DRAFT
from sglang_nebula.protocol.tokens import Tokens, pack
from sglang_nebula.protocol.workers import Configure, Flush, Ready

_LEARNING_RATE = 0.25
_FADE = 1.01  # by which the shortest turnaround grows with each message, until one is as short again


class Job(NamedTuple):
    """Compute KV for `tokens`, from position `start`, and then propose `ask.depth` more if there is an ask."""

    request: DraftRequest
    row: Row
    start: int
    tokens: Tokens
    ask: Ask | None  # None for a chunk of a prefill


@dataclass(eq=False, slots=True)
class DraftBatch:
    jobs: list[Job]
    load: Load


class DrafterPolicy:
    def __init__(self, name: str, policy: Policy, spec: Ready, usage: Usage) -> None:
        self.holdings: Holdings[DraftRequest] = Holdings()
        self.costs = CostModel(spec.profile)
        self.queue: ReadyQueue[DraftRequest] = ReadyQueue(DelayBound(policy, DRAFT, spec.profile))
        self._name = name
        self._policy = policy
        self._spec = spec
        self._usage = usage
        self._residency = Residency(spec)
        self._cold: dict[DraftRequest, None] = {}  # needed soon, and may lack KV that the host has
        self._early: list[tuple[str, Asks]] = []  # that have overtaken a lease of theirs
        self._latest_lease = 0
        self._replies: defaultdict[str, Proposals] = defaultdict(Proposals)
        self._batch_limit = spec.batch_limit
        self._turnaround_s = self._shortest_turnaround_s = math.inf  # from a reply to the request's next ask
        self._waits_until = math.inf
        self._is_busy = False

    @property
    def wake_at(self) -> float:
        return min(self._waits_until, self.holdings.wake_at)

    def receive(self, sender: str, message: Asks | Grant | Revoke | AddBlocks | Configure | Flush, now: float) -> None:
        match message:
            case Asks():
                self._asked(sender, message, now)
            case Grant():
                self._granted(message, now)
            case AddBlocks():
                self.holdings.add_blocks(message)
            case Revoke():
                for request in filter(None, map(self.holdings.by_lease.get, message.leases)):
                    request.is_revoked = True
                    self._settle(request, now)
            case Configure():
                self._batch_limit = min(message.batch_cap or self._spec.batch_limit, self._spec.batch_limit)
            case Flush():
                self._residency.clear()

    def plan_restores(self, now: float) -> list[Span[DraftRequest]]:
        """One copy, into each request's row. Call `restored` when it has ended."""
        spans = []
        for request in list(self._cold):
            # One that could run now is not evicted for one that cannot yet.
            if not self._residency.reserve(request, len(request.tokens)):
                break
            del self._cold[request]
            start, end = request.keep_valid_kv(pack()), min(request.num_restorable_tokens, len(request.tokens) - 1)
            if start < end:
                request.state = RESTORING
                spans.append(Span(request, start, end))
            elif request.ask:
                self.queue.add(request, now)
        self._usage.num_draft_slots = self._residency.num_leased_slots
        return spans

    def restored(self, spans: list[Span[DraftRequest]], now: float) -> None:
        for request, start, end in spans:
            assert request.copy
            request.copy.tokens += request.tokens[start:end]
            request.state, request.num_kv_tokens = IDLE, end
            self._usage.restored(request.ask.asked_at if request.ask else math.inf, now, is_busy=self._is_busy)
            self._settle(request, now)

    def next_batch(self, now: float) -> DraftBatch | None:
        """It mixes the requests of all targets, those that have waited longest first."""
        self._waits_until = math.inf
        if self._is_busy or not self.queue.ready:
            return None
        if len(self.queue.ready) < self._batch_limit and (until := self.queue.wait_until(now, self._usage.free_at)):
            self._waits_until = until
            return None
        jobs: list[Job] = []
        prefill_budget = self._policy.prefill_chunk
        for request in list(self.queue.ready):
            if len(jobs) == self._batch_limit:
                break
            if job := self._take_job(request, prefill_budget, now):
                jobs.append(job)
                prefill_budget -= len(job.tokens) if self._is_prefill(job) else 0
        self._usage.num_draft_slots = self._residency.num_leased_slots
        return self._launch(jobs, self._policy.prefill_chunk - prefill_budget) if jobs else None

    def commit(
        self, batch: DraftBatch, drafts: list[tuple[list[int], list[float]]], seconds: float, now: float
    ) -> None:
        """`drafts` has the proposals and the confidences of each job."""
        self._is_busy = False
        self.costs.observe_compute(batch.load, seconds)
        self._usage.ran(len(batch.jobs), batch.load.rounds, seconds, now)
        for job, (tokens, confidences) in zip(batch.jobs, drafts, strict=True):
            request, ask, copy = job.request, job.ask, job.request.copy
            assert copy
            copy.tokens += job.tokens
            copy.tokens.extend(tokens[:-1])  # the last proposal has no KV
            request.state = IDLE
            request.num_kv_tokens = job.start + len(job.tokens) - (len(ask.assumed) if ask else 0)
            if request.num_queued_tokens < request.sampling.prompt_length - 1 - request.sampling.skipped:
                self.holdings.write_soon(request)
            if ask:
                self._replies[ask.sender].add(ask.lease, ask.number, tokens, confidences)
                request.rounds_left, request.replied_at = request.rounds_left - 1, now
                if request.ask is None and self._turnaround_s < math.inf:
                    self.queue.expected[request] = now + self._turnaround_s
            self._settle(request, now)
        for reply in self._replies.values():
            reply.drafter, reply.load, reply.seconds = self._name, batch.load, seconds

    def plan_write_back(self, now: float, room: int) -> list[tuple[Span[DraftRequest], list[int]]]:
        """Each span with its slots."""
        spans, released = self.holdings.plan_write_back(now, room)
        copies = [(span, copy.row.slots[span.start : span.end]) for span in spans if (copy := span.holding.copy)]
        for request in released:
            self._residency.release(request, keep=request.end is End.EXPIRED and not self._policy.restore_full)
        self._usage.num_draft_slots = self._residency.num_leased_slots
        return copies

    def take(self) -> Outbox:
        messages: Outbox = list(self._replies.items())
        self._replies.clear()
        return messages

    def _granted(self, grant: Grant, now: float) -> None:
        for lease in grant.draft_leases:
            request = self.holdings.by_lease[lease.id] = DraftRequest.of(lease)
            self._latest_lease = lease.id
            if lease.ask_in_s is not None:
                self._cold[request] = None
                self.queue.expected[request] = now + lease.ask_in_s
        early, self._early = self._early, []
        for sender, asks in early:
            self._asked(sender, asks, now)

    def _asked(self, sender: str, asks: Asks, now: float) -> None:
        """Leases arrive in the order of their ids, so a higher one than the latest is on its way."""
        early, first, replied_at = Asks(), 0, None
        columns = asks.draft_leases, asks.leases, asks.numbers, asks.starts, asks.counts, asks.num_assumed, asks.depths
        for draft_lease, lease, number, start, count, num_assumed, depth in zip(*columns, strict=True):
            tokens, first = asks.tokens[first : first + count], first + count
            request = self.holdings.by_lease.get(draft_lease)
            if draft_lease > self._latest_lease:
                early.add(draft_lease, lease, number, start, tokens, num_assumed, depth)
            elif request and lease >= request.asker_lease:
                known = len(request.tokens) + request.sampling.skipped
                if start > known:
                    continue  # an earlier ask was lost with its connection
                request.tokens += tokens[known - start : count - num_assumed]
                request.asker_lease, replied_at = lease, request.replied_at or replied_at
                request.ask = Ask(sender, lease, number, tokens[count - num_assumed :], depth, now)
                self._settle(request, now)
        if early.leases:
            self._early.append((sender, early))
        if replied_at is not None:
            seconds, usual_s = now - replied_at, self._turnaround_s
            # A request that comes back from a spell of plain steps says little about the others.
            self._turnaround_s = (
                seconds if usual_s == math.inf else usual_s + _LEARNING_RATE * min(seconds - usual_s, usual_s)
            )
            self._shortest_turnaround_s = min(self._shortest_turnaround_s * _FADE, seconds)
        if self._shortest_turnaround_s < math.inf:
            # The sender has just ended a batch, and its next takes about that long.
            self.queue.may_come_at = now + self._shortest_turnaround_s

    def _settle(self, request: DraftRequest, now: float) -> None:
        """Put a request that no copy or batch is touching where it belongs."""
        if request.state is not IDLE:
            return
        if request.is_revoked or not request.rounds_left:
            self.queue.discard(request)
            self._cold.pop(request, None)
            self.holdings.close(request, End.EXPIRED if not request.rounds_left else End.REVOKED, keeps_slots=True)
        elif request.ask and request.copy and request not in self._cold:
            self.queue.add(request, now)
        elif request.ask:
            self._cold[request] = None

    def _take_job(self, request: DraftRequest, prefill_budget: int, now: float) -> Job | None:
        ask = request.ask
        assert ask
        if request.copy is None:  # it has been evicted since it was asked
            self.queue.discard(request)
            self._cold[request], self._waits_until = None, now
            return None
        # Every job of a batch writes KV for the steps of the deepest, and a lookahead has one step more.
        num_slots = len(request.tokens) + len(ask.assumed) + self._policy.depth
        if not self._residency.reserve(request, num_slots, self._precedes):
            return None
        start = request.keep_valid_kv(ask.assumed)
        tokens = request.tokens[start:] + ask.assumed[max(start - len(request.tokens), 0) :]
        if ask.depth and len(tokens) <= max(self._policy.depth + 2, prefill_budget):
            job, request.ask = Job(request, request.copy.row, start, tokens, ask), None
        elif prefill_budget > 0:
            end = min(start + prefill_budget, len(request.tokens) - (not ask.assumed))
            job = Job(request, request.copy.row, start, request.tokens[start:end], None)
            if not ask.depth and end == len(request.tokens) - 1:
                request.ask = None
        else:
            return None
        del self.queue.ready[request]
        request.state = RUNNING if job.tokens else IDLE
        return job if job.tokens else None

    def _precedes(self, request: DraftRequest, other: DraftRequest) -> bool:
        """The earlier ask keeps its slots, or two prefills could evict each other's chunks without end."""
        assert request.ask
        assert other.ask
        return other in self._cold or (request.ask.asked_at, request.lease) < (other.ask.asked_at, other.lease)

    def _is_prefill(self, job: Job) -> bool:
        """A drafter is up to a whole verdict behind in every round, and a restore leaves out one token more."""
        return job.ask is None or len(job.tokens) > self._policy.depth + 2

    def _launch(self, jobs: list[Job], prefill_tokens: int) -> DraftBatch:
        drafting = [job for job in jobs if job.ask]
        context_tokens = sum(job.start + len(job.tokens) for job in drafting)
        steps = max((job.ask.depth for job in drafting if job.ask), default=1)
        batch = DraftBatch(jobs, Load(len(drafting), context_tokens, prefill_tokens, steps=steps))
        self._is_busy = True
        self._usage.launched([job.request for job in jobs])
        newcomers = [job.request for job in drafting if not job.request.has_started]
        self.holdings.started(newcomers, [0] * len(newcomers), self.costs.compute_s(batch.load))
        return batch
