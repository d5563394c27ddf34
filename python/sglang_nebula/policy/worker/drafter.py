"""A drafter's decisions. Its caller owns the model and all I/O.

For each step the caller passes on the messages that have arrived, starts the copies of `plan_restores`, launches
`next_batch`, and calls `commit` when that has ended. Two may be in flight. It starts the copy of `plan_write_back`
before the next restore or batch, sends what `take` and `holdings.take_progress` return, and sleeps no later than
`wake_at`.
"""

import math
import sys
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from msgspec import Struct

from sglang_nebula.policy.costs import CostModel, Load
from sglang_nebula.policy.delay_bound import DelayBound
from sglang_nebula.policy.settings import USUAL_LAG, Policy
from sglang_nebula.policy.worker.draft_request import IDLE, RESTORING, RUNNING, Ask, DraftRequest
from sglang_nebula.policy.worker.holdings import Holdings, Span
from sglang_nebula.policy.worker.outcomes import likeliest
from sglang_nebula.policy.worker.ready import ReadyQueue
from sglang_nebula.policy.worker.residency import Residency
from sglang_nebula.policy.worker.slots import Row
from sglang_nebula.policy.worker.usage import Usage
from sglang_nebula.protocol.leases import AddBlocks, End, Grant, Revoke
from sglang_nebula.protocol.rounds import PROMISED, Asks, Chain, Lookahead, Proposals, QueuedAsk
from sglang_nebula.protocol.routes import Outbox
from sglang_nebula.protocol.stage import DRAFT
from sglang_nebula.protocol.tokens import Tokens, pack
from sglang_nebula.protocol.workers import Configure, Flush, Ready

_LEARNING_RATE = 0.25
_FADE = 1.01  # by which the shortest turnaround grows with each message, until one is as short again
_LEAD_S = 0.001  # about the time to launch a batch. The next is launched this long before the last should end.
_NOTHING = pack()

Draft = tuple[list[int], list[float]]  # a chain's tokens, and their probabilities if speculation is selective


class Branch(NamedTuple):
    """One chain of a lookahead. It follows `accepted` of the assumed tokens, then the draft's choice of this rank."""

    accepted: int
    rank: int
    fork: Row | None  # None: it goes on in the request's own row


class Job(Struct, gc=False):
    """Compute KV for `tokens`, from position `start`, and then propose `ask.depth` more if there is an ask."""

    request: DraftRequest
    row: Row
    start: int
    tokens: Tokens
    ask: Ask | None  # None for a chunk of a prefill
    branches: Sequence[Branch] = ()  # of a lookahead. Each has one token more than the depth.
    # Of a queued draft: which of the latest verdicts it starts from. Its `Draft` begins with that verdict's tokens.
    verdict: int | None = None
    is_void: bool = False  # a head's proposer sets it if the hidden states could not be read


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
        self._num_in_flight, self._ends_at = 0, 0.0
        self._spare_rows = self._spare_places = 0  # of the batch that is being planned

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
            start, end = self._keep_valid_kv(request), min(request.num_restorable_tokens, len(request.tokens) - 1)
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
            self._usage.restored(
                request.ask.asked_at if request.ask else math.inf, now, is_busy=self._num_in_flight > 0
            )
            self._settle(request, now)

    def next_batch(self, now: float) -> DraftBatch | None:
        """It mixes the requests of all targets, those that have waited longest first."""
        self._waits_until = math.inf
        ready, limit = self.queue.ready, self._batch_limit
        if self._num_in_flight > 1 or not ready:
            return None
        if len(ready) < limit:
            # Until the device is almost free, more may join.
            until = self._ends_at - _LEAD_S if self._num_in_flight else 0.0
            if until > now or (until := self.queue.wait_until(now, self._usage.free_at) or 0.0):
                self._waits_until = until
                return None
        size = min(len(ready), limit)
        self._spare_rows, self._spare_places = self._spec.num_rows - USUAL_LAG * size, limit // size - 1
        batch = self._batch_of(dict.fromkeys(ready), now)
        if batch is None and ready:
            # They lack room until a batch or a copy ends. Those that they have evicted would only be evicted again.
            self._waits_until = math.inf
        return batch

    def queued_batch(self, asks: list[QueuedAsk], now: float) -> DraftBatch | None:
        """For asks that it has just received. It promises the proposals of those that it can draft for at once."""
        verdicts: dict[DraftRequest, int | None] = {}
        for each in asks:
            request = self.holdings.by_lease.get(each.draft_lease)
            if request and request.ask and request.ask.number == each.number:
                verdicts[request] = each.verdict
        batch = self._batch_of({each: at for each, at in verdicts.items() if each in self.queue.ready}, now)
        for request in verdicts:
            if request.ask:  # its verdict will be gone by the next batch, so only its KV is still of use
                request.ask.assumed, request.ask.depth = _NOTHING, 0
        for ask in filter(None, (job.ask for job in batch.jobs)) if batch else ():
            self._replies[ask.sender].add(ask.lease, ask.number, [PROMISED] * ask.depth, [])
        return batch

    def commit(self, batch: DraftBatch, drafts: list[Draft], seconds: float, now: float) -> None:
        """`drafts` has one for each branch of each job, and one for a job that has no branches."""
        self._num_in_flight -= 1
        self.costs.observe_compute(batch.load, seconds)
        self._usage.ran(len(batch.jobs), sum([job.ask is not None for job in batch.jobs]), seconds, now)
        results, expected, expected_at = iter(drafts), self.queue.expected, now + self._turnaround_s
        for job in batch.jobs:
            request, ask, copy = job.request, job.ask, job.request.copy
            assert copy
            copy.tokens += job.tokens
            request.state, request.num_kv_tokens = IDLE, len(copy.tokens) - (len(ask.assumed) if ask else 0)
            if request.num_queued_tokens < request.sampling.prompt_length - 1 - request.sampling.skipped:
                self.holdings.write_soon(request)
            if ask is None:
                next(results)
            elif job.branches:
                self._add_table(job, ask, [next(results) for _ in job.branches])
            else:
                tokens, confidences = next(results)
                if job.verdict is not None:
                    del copy.tokens[request.num_kv_tokens :]
                    copy.tokens.fromlist(tokens[: -ask.depth])
                    del tokens[: -ask.depth]
                if not self._policy.recurrent_draft:  # whose state has been put back to before the proposals
                    copy.tokens.fromlist(tokens[:-1])  # the last proposal has no KV
                self._replies[ask.sender].add(ask.lease, ask.number, tokens, confidences)
            if self._policy.head:
                self._keep_kv_of_features(job)
            if ask:
                request.rounds_left, request.replied_at = request.rounds_left - 1, now
            if request.ask or request.is_revoked or not request.rounds_left:
                self._settle(request, now)
            elif ask and expected_at < math.inf:
                expected[request] = expected_at
        self._usage.num_draft_slots = self._residency.num_leased_slots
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
        early, end, replied_at = Asks(lookaheads=asks.lookaheads, source=asks.source, features=asks.features), 0, None
        by_lease, tokens, lookaheads = self.holdings.by_lease, asks.tokens, asks.lookaheads
        for draft_lease, lease, number, start, count, num_assumed, depth in zip(*asks.columns, strict=True):
            first, end = end, end + count
            if (request := by_lease.get(draft_lease)) is None:
                if draft_lease > self._latest_lease:
                    early.add(draft_lease, lease, number, start, tokens[first:end], num_assumed, depth)
                continue
            num_known = len(request.tokens) + request.sampling.skipped - start
            if lease < request.asker_lease or num_known < 0:  # or an earlier ask was lost with its connection
                continue
            request.tokens += tokens[first + num_known : end - num_assumed]
            if self._policy.head and not _note_features(request, asks, depth):
                continue
            request.asker_lease, replied_at = lease, request.replied_at or replied_at
            assumed = tokens[end - num_assumed : end] if num_assumed else _NOTHING
            request.ask = Ask(sender, lease, number, assumed, depth, now, lookaheads.get(number) if depth else None)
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
            self.queue.ready.pop(request, None)  # it may have been evicted there, and no batch may meet its restore
            self._cold[request] = None

    def _keep_kv_of_features(self, job: Job) -> None:
        """Past the committed tokens, the head has read its own hidden states in place of the target's."""
        request = job.request
        assert request.copy
        del request.copy.tokens[job.start if job.is_void else request.num_kv_tokens :]
        request.num_kv_tokens = len(request.copy.tokens)
        if job.is_void and job.ask is None and (ask := request.ask):  # to try again would hold up other targets
            self._replies[ask.sender].add(ask.lease, ask.number, [], [])
            request.ask = None

    def _keep_valid_kv(self, request: DraftRequest) -> int:
        return request.keep_valid_kv(all_or_none=self._policy.recurrent_draft)

    def _batch_of(self, verdicts: dict[DraftRequest, int | None], now: float) -> DraftBatch | None:
        """Of as many of these requests as there is room for. Each comes with its `Job.verdict`."""
        jobs: list[Job] = []
        # A drafter is up to a whole verdict behind in every round, and a restore leaves out one token more.
        prefill_budget, longest_lag = self._policy.prefill_chunk, self._policy.depth + 2
        for request, verdict in verdicts.items():
            if job := self._take_job(request, verdict, prefill_budget, now):
                jobs.append(job)
                if job.ask is None or len(job.tokens) - len(job.ask.assumed) > longest_lag:
                    prefill_budget -= len(job.tokens)
                if len(jobs) == self._batch_limit:
                    break
        self._usage.num_draft_slots = self._residency.num_leased_slots
        return self._launch(jobs, self._policy.prefill_chunk - prefill_budget, now) if jobs else None

    def _take_job(self, request: DraftRequest, verdict: int | None, prefill_budget: int, now: float) -> Job | None:
        ask = request.ask
        assert ask
        if request.copy is None:  # it has been evicted since it was asked
            self.queue.discard(request)
            self._cold[request], self._waits_until = None, now
            return None
        # Every job of a batch writes KV for the steps of the deepest, and a lookahead has one step more.
        num_slots = len(request.tokens) + len(ask.assumed) + self._policy.depth + (self._policy.head == "block")
        if not self._residency.reserve(request, num_slots, self._precedes):
            return None
        start = self._keep_valid_kv(request) if verdict is None else request.keep_assumed_kv(ask.assumed)
        tokens = request.tokens[start:]
        if ask.assumed:
            tokens += ask.assumed[max(start - len(request.tokens), 0) :]
        if ask.depth and (len(tokens) <= prefill_budget or len(request.tokens) - start <= self._policy.depth + 2):
            job, request.ask = Job(request, request.copy.row, start, tokens, ask, (), verdict), None
            if ask.lookahead:
                job.branches = self._branches(request, ask, ask.lookahead)
        elif prefill_budget > 0:
            last = min(len(request.tokens) - 1, len(request.feature_slots) if self._policy.head else sys.maxsize)
            end = min(start + prefill_budget, last)
            job = Job(request, request.copy.row, start, request.tokens[start:end], None)
            if not ask.depth and end == last:
                request.ask = None
        else:
            return None
        del self.queue.ready[request]
        request.state = RUNNING if job.tokens else IDLE
        return job if job.tokens else None

    def _branches(self, request: DraftRequest, ask: Ask, lookahead: Lookahead) -> list[Branch]:
        """For the likeliest outcomes, as far as the batch has places for them and the pool has room."""
        num_assumed, branches = len(ask.assumed), []
        # The first pass needs a row for each position from the earliest outcome on.
        earliest = max(num_assumed + 1 - USUAL_LAG - max(self._spare_rows, 0), 0)
        self._spare_rows -= max(num_assumed + 1 - earliest - USUAL_LAG, 0)
        count = min(lookahead.fan_out, 1 + self._spare_places)
        # An n-gram lookup has no second choice.
        outcomes = likeliest(lookahead.chances, count, earliest) if self._spec.profile.token_bytes else []
        for _, accepted, rank in outcomes:
            if rank == 0:
                branches.append(Branch(accepted, rank, None))
            elif fork := self._residency.fork(len(request.tokens) + accepted, self._policy.depth):
                branches.append(Branch(accepted, rank, fork))
        return branches or [Branch(num_assumed, 0, None)]

    def _add_table(self, job: Job, ask: Ask, drafts: list[Draft]) -> None:
        assert job.request.copy
        reply, table = self._replies[ask.sender], []
        for branch, (tokens, confidences) in zip(job.branches, drafts, strict=True):
            if branch.fork:
                self._residency.discard(branch.fork)
            else:
                job.request.copy.tokens.fromlist(tokens[:-1])
            if len(tokens) > 1:
                table.append(Chain(branch.accepted, tokens[0], tokens[1:], confidences[1:]))
        reply.add(ask.lease, ask.number, [], [])
        reply.tables[ask.lease] = table

    def _precedes(self, request: DraftRequest, other: DraftRequest) -> bool:
        """The earlier ask keeps its slots, or two prefills could evict each other's chunks without end."""
        assert request.ask
        assert other.ask
        return other in self._cold or (request.ask.asked_at, request.lease) < (other.ask.asked_at, other.lease)

    def _launch(self, jobs: list[Job], prefill_tokens: int, now: float) -> DraftBatch:
        drafting = [job for job in jobs if job.ask]
        if any(job.branches for job in drafting):
            load = _load_ahead(drafting, prefill_tokens, stands_in=bool(self._policy.head))
        else:
            context_tokens = sum([len(job.request.tokens) for job in drafting])
            steps = max([job.ask.depth for job in drafting if job.ask], default=1)
            load = Load(len(drafting), context_tokens, prefill_tokens, steps=steps)
        batch, seconds = DraftBatch(jobs, load), self.costs.compute_s(load)
        self._ends_at = (max(self._ends_at, now) if self._num_in_flight else now) + seconds
        self._num_in_flight += 1
        self._usage.launched([job.request for job in jobs])
        newcomers = [job.request for job in drafting if not job.request.has_started]
        self.holdings.started(newcomers, [0] * len(newcomers), seconds)
        return batch


def _note_features(request: DraftRequest, asks: Asks, depth: int) -> bool:
    """Returns whether the ask can be served. It cannot if an earlier one has been lost."""
    if (told := asks.features.get(request.lease)) and told.start <= len(request.feature_slots):
        request.source, request.feature_slots[told.start :] = asks.source, told.slots
    return request.source == asks.source and (not depth or len(request.feature_slots) >= len(request.tokens))


def _load_ahead(jobs: list[Job], prefill_tokens: int, *, stands_in: bool) -> Load:
    """A head `stands_in` for the target with a further pass for each assumed token."""
    asks = [job.ask for job in jobs if job.ask]
    steps = max(ask.depth + bool(job.branches) for job, ask in zip(jobs, asks, strict=True))
    return Load(
        len(jobs),
        sum(job.start + len(job.tokens) for job in jobs),
        prefill_tokens,
        steps=steps + stands_in * max(len(ask.assumed) for ask in asks),
        first_rows=sum(1 + len(ask.assumed) for ask in asks),
        chains=sum(len(job.branches) or 1 for job in jobs),
    )
