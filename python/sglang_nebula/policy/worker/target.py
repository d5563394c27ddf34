"""A target's decisions. Its caller owns the model, the device's memory, the prefill queue and all I/O.

For each step the caller passes on the messages that have arrived, takes `next_batch` (or prefills), calls `launch`,
and later `commit`. It may launch one batch before it commits the last. It sends what `drafts.take` and
`holdings.take_progress` return, and sleeps no later than `wake_at`.
"""

import math
from collections.abc import Container
from dataclasses import dataclass

from sglang_nebula.policy.costs import Load
from sglang_nebula.policy.delay_bound import DelayBound
from sglang_nebula.policy.settings import Policy
from sglang_nebula.policy.worker.depth import PLAIN_REVIEW_TOKENS
from sglang_nebula.policy.worker.drafts import Drafts
from sglang_nebula.policy.worker.holdings import Holdings
from sglang_nebula.policy.worker.ready import ReadyQueue
from sglang_nebula.policy.worker.speculation import Speculation
from sglang_nebula.policy.worker.target_request import CLOSED, READY, VERIFYING, WAITING, TargetRequest
from sglang_nebula.policy.worker.usage import Usage
from sglang_nebula.protocol.leases import AddBlocks, End, Lease, Reroute, Resume
from sglang_nebula.protocol.rounds import Proposals
from sglang_nebula.protocol.stage import TARGET
from sglang_nebula.protocol.workers import Configure, Ready


@dataclass(eq=False, slots=True)
class Batch:
    requests: list[TargetRequest]  # each of which gets a token
    positions: list[int]  # of that token
    load: Load
    size: int  # a prefill may also hold a chunk that stops short of its prompt's end


class TargetPolicy:
    def __init__(self, policy: Policy, spec: Ready, usage: Usage) -> None:
        self.holdings: Holdings[TargetRequest] = Holdings()
        self.is_paused = False
        self._policy = policy
        self._spec = spec
        self._usage = usage
        self._queue: ReadyQueue[TargetRequest] = ReadyQueue(DelayBound(policy, TARGET, spec.profile))
        self._speculation = Speculation(policy, spec, usage.counters)
        self.costs = self._speculation.own.costs
        self.drafts = Drafts(policy, self._speculation, self._queue, usage.counters)
        self._batch_cap: float = math.inf
        self._waits_until = math.inf
        self._num_in_flight = 0

    @property
    def wake_at(self) -> float:
        return min(self._waits_until, self.drafts.late_at, self.holdings.wake_at)

    @property
    def may_compute(self) -> bool:
        return not (self.is_paused or self.drafts.needs_this_device)

    @property
    def has_ready(self) -> bool:
        return bool(self._queue.ready)

    @property
    def ready_since(self) -> float:
        """Of the request that has been ready longest, or infinity."""
        return next(iter(self._queue.ready.values()), math.inf)

    @property
    def ready_times(self) -> list[float]:
        """Since when each request has been ready, in the order in which batches take them."""
        return list(self._queue.ready.values())

    def receive(self, message: Configure | Reroute | AddBlocks | Proposals, now: float) -> None:
        match message:
            case Proposals():
                self.drafts.receive(message, self.holdings.by_lease, now)
            case AddBlocks():
                self.holdings.add_blocks(message)
            case Reroute():
                for lease, route in message.routes.items():
                    if request := self.holdings.by_lease.get(lease):
                        self.drafts.reroute(request, route, now)
            case Configure():
                self.is_paused, self._batch_cap = message.paused, message.batch_cap or math.inf
                self._speculation.set_workers(message.workers)
                self.drafts.set_drafters()

    def add(self, lease: Lease, now: float) -> TargetRequest:
        request = self.holdings.by_lease[lease.id] = TargetRequest.of(lease, now)
        if lease.proposals_in_s is not None:
            self.drafts.expect(request, lease.proposals_in_s, now)
        return request

    def restored(self, request: TargetRequest, now: float) -> None:
        ask = request.ask
        input_at = request.leased_at if ask is None else ask.expected_at if ask.reply else math.inf
        self._usage.restored(input_at, now, is_busy=self._num_in_flight > 0)

    def join(self, request: TargetRequest, now: float) -> None:
        """The device has the KV of all its tokens but the last, so it needs no prefill."""
        request.state, request.num_kv_tokens = VERIFYING, len(request.tokens) - 1
        self._speculation.review(self.holdings.by_lease.values(), now)
        if request.route and request.ask is None:
            self._choose_depth(request, len(request.tokens), now)
        self.drafts.continue_after(request, 0, now)

    def next_batch(self, now: float) -> list[TargetRequest]:
        """Those that have been ready longest. It changes nothing but which drafts are late."""
        self._waits_until = math.inf
        self.drafts.expire(now)
        if not (self._queue.ready and self.may_compute):
            return []
        ready = list(self._queue.ready)
        if not any(each.proposals for each in ready):
            return ready[: int(min(self._policy.plain_batch_limit or len(ready), self._batch_cap))]
        chosen: list[TargetRequest] = []
        tokens_left = self._spec.token_limit
        for request in ready[: int(min(self._spec.batch_limit, self._batch_cap))]:
            if (tokens_left := tokens_left - 1 - len(request.proposals)) < 0 and chosen:
                return chosen
            chosen.append(request)
        is_full = len(chosen) >= min(self._spec.batch_limit, self._batch_cap) or tokens_left <= self._policy.depth
        if not is_full and (until := self._queue.wait_until(now, self._usage.free_at)):
            self._waits_until = until
            return []
        return chosen

    def launch(self, requests: list[TargetRequest], now: float) -> Batch:
        """Each request's `proposals` stay as they are until the batch is committed."""
        self._speculation.review(self.holdings.by_lease.values(), now)
        ready, looks_ahead = self._queue.ready, self._speculation.overlap.is_on
        positions, num_proposals = [], 0
        for request in requests:
            del ready[request]
            position = len(request.tokens) + request.num_unread_tokens
            positions.append(position)
            num_proposals += len(request.proposals)
            request.rounds_left -= 1
            if position >= request.review_at_length:
                self._choose_depth(request, position, now)
            if request.depth or request.proposals or request.confidences:
                request.state = VERIFYING
                if looks_ahead and request.rounds_left and not request.num_unread_tokens:
                    self.drafts.look_ahead(request, now)
            elif request.rounds_left and position + 1 < request.max_length:
                ready[request] = now  # a plain step adds one token, so the next need not wait for it
            else:
                request.state = VERIFYING
            request.num_unread_tokens += 1
        load = Load(len(requests), sum(positions), 0, num_proposals)
        return self._launched(Batch(requests, positions, load, len(requests)))

    def launch_prefill(
        self, requests: list[TargetRequest], unfinished: TargetRequest | None, num_tokens: int, now: float
    ) -> Batch:
        """It ends the prefill of `requests`, and may have a chunk of one more."""
        self._speculation.review(self.holdings.by_lease.values(), now)
        for request in [*requests, unfinished] if unfinished else requests:
            self.drafts.forget(request)
            self._choose_depth(request, len(request.tokens), now)
            if request.depth_at(len(request.tokens) + 1) and not request.num_kv_tokens:
                self.drafts.prepare(request)
        for request in requests:
            request.state, request.num_unread_tokens, request.review_at_length = VERIFYING, 1, 0
            request.rounds_left -= 1
        positions, size = [len(each.tokens) for each in requests], len(requests) + bool(unfinished)
        return self._launched(Batch(requests, positions, Load(0, 0, num_tokens), size))

    def commit(
        self, batch: Batch, runs: list[list[int]], finished: Container[TargetRequest], seconds: float, now: float
    ) -> list[TargetRequest]:
        """`runs` are each request's new tokens. The caller closes the finished, and the expired that this returns."""
        self._num_in_flight -= 1
        self.costs.observe_compute(batch.load, seconds)
        self._usage.ran(batch.size, batch.load.rounds, seconds, now)
        expired, rounds, drafted = [], 0, 0
        for request, run in zip(batch.requests, runs, strict=True):
            if request.state is CLOSED:
                continue
            rounds += 1
            request.tokens.extend(run)
            request.num_kv_tokens = len(request.tokens) - 1
            request.num_unread_tokens -= 1
            if not batch.load.rounds:
                self.holdings.write_soon(request)
            if request.state is READY or request.num_unread_tokens:
                continue
            accepted = len(run) - 1
            if request.proposals or request.confidences:
                drafted += bool(request.proposals)
                self._speculation.judged(request, max(accepted, 0))
                request.proposals, request.confidences = [], []
            if request in finished:
                continue
            if request.rounds_left:
                self.drafts.continue_after(request, accepted, now)
            else:
                expired.append(request)
        counters = self._usage.counters
        if self._spec.stage is not TARGET:
            counters.own_tokens += rounds
        elif batch.load.rounds:
            counters.rounds += rounds
            counters.plain_steps += rounds - drafted
        return expired

    def close(
        self, request: TargetRequest, end: End, resume: Resume | None = None, *, keeps_slots: bool = False
    ) -> None:
        """At any point. What a batch in flight makes of it is ignored."""
        request.state = CLOSED
        self._queue.discard(request)
        self.drafts.forget(request)
        self.holdings.close(request, end, resume, keeps_slots=keeps_slots)

    def _launched(self, batch: Batch) -> Batch:
        self._num_in_flight += 1
        self._usage.launched(batch.requests)
        if newcomers := [each for each in batch.requests if not each.has_started]:
            depths = [each.depth_at(len(each.tokens) + 1) for each in newcomers]
            self.holdings.started(newcomers, depths, self.costs.compute_s(batch.load))
        return batch

    def _choose_depth(self, request: TargetRequest, length: int, now: float) -> None:
        may_draft = length < request.max_draft_length and self.drafts.is_available(request, now)
        request.depth = self._speculation.choose_depth(request) if may_draft else 0
        is_plain = not (request.depth or request.state is WAITING)
        request.review_at_length = length + PLAIN_REVIEW_TOKENS if is_plain else 0
