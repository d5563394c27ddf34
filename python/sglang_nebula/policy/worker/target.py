"""A target's decisions. Its caller owns the model, the device's memory, the prefill queue and all I/O.

For each step the caller passes on the messages that have arrived, takes `next_batch` (or prefills), calls `launch`,
and later `commit`. It may launch one batch before it commits the last, which can be the same requests' next round if
`tables_after` has their drafts. It sends what `drafts.take` and `holdings.take_progress` return, and sleeps no later
than `wake_at`.
"""

import math
from bisect import bisect_right
from collections.abc import Collection, Container
from dataclasses import dataclass
from itertools import accumulate

from sglang_nebula.policy.costs import Load, padded_width
from sglang_nebula.policy.delay_bound import DelayBound
from sglang_nebula.policy.settings import Policy
from sglang_nebula.policy.worker.depth import PLAIN_REVIEW_TOKENS
from sglang_nebula.policy.worker.drafts import Drafts
from sglang_nebula.policy.worker.holdings import Holdings
from sglang_nebula.policy.worker.plans import Mode
from sglang_nebula.policy.worker.ready import ReadyQueue
from sglang_nebula.policy.worker.speculation import Speculation
from sglang_nebula.policy.worker.target_request import CLOSED, READY, VERIFYING, WAITING, TargetRequest
from sglang_nebula.policy.worker.usage import Usage
from sglang_nebula.protocol.leases import AddBlocks, End, Lease, Reroute, Resume
from sglang_nebula.protocol.rounds import Chain, Proposals, QueuedAsk
from sglang_nebula.protocol.stage import TARGET
from sglang_nebula.protocol.workers import Configure, Ready

_PADDING_MARGIN = 1.1  # that a batch may cost more, if it is launched before its chains are known


@dataclass(eq=False, slots=True)
class Batch:
    requests: list[TargetRequest]  # each of which gets a token
    positions: list[int]  # of that token
    load: Load
    size: int  # a prefill may also hold a chunk that stops short of its prompt's end
    looks_ahead: bool = False
    num_stock_proposals: int = 0  # for each request, that SGLang's own drafter makes within the batch
    successor: "Batch | None" = None  # of the same requests, if that was launched before this one's verdicts were read


class TargetPolicy:
    def __init__(self, policy: Policy, spec: Ready, usage: Usage) -> None:
        self.holdings: Holdings[TargetRequest] = Holdings(spec.needs.state_pages)
        self.is_paused = False
        self._policy = policy
        self._spec = spec
        self._usage = usage
        self._queue: ReadyQueue[TargetRequest] = ReadyQueue(DelayBound(policy, TARGET, spec.profile))
        self._speculation = Speculation(policy, spec, usage.counters)
        self.costs = self._speculation.own.costs
        self.drafts = Drafts(policy, self._speculation, self._queue, usage.counters)
        self.batch_cap: float = math.inf
        self._waits_until = math.inf
        self._in_flight: list[Batch] = []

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
                self.is_paused, self.batch_cap = message.paused, message.batch_cap or math.inf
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
        self._usage.restored(input_at, now, is_busy=bool(self._in_flight))

    def join(self, request: TargetRequest, now: float) -> None:
        """The device has the KV of all its tokens but the last, so it needs no prefill."""
        request.state, request.num_kv_tokens = VERIFYING, len(request.tokens) - 1
        self._speculation.review(self.holdings.by_lease.values(), now)
        if request.route and request.ask is None:
            self._choose_depth(request, len(request.tokens), now)
        self.drafts.continue_after([request], [0], now)

    def next_batch(self, now: float, without: Collection[TargetRequest] = ()) -> list[TargetRequest]:
        """Those that have been ready longest. It changes nothing but which drafts are late."""
        self._waits_until = math.inf
        self.drafts.expire(now)
        if not (self._queue.ready and self.may_compute):
            return []
        if self._in_flight and self._in_flight[-1].looks_ahead:
            return []  # they join that batch's next round. One of their own would double everyone's time.
        ready = [each for each in self._queue.ready if each not in without] if without else list(self._queue.ready)
        widths = [1 + len(each.proposals) for each in ready]
        if max(widths, default=1) == 1:
            return ready[: int(min(self._policy.plain_batch_limit or len(ready), self.batch_cap))]
        limit = min(self._spec.batch_limit, self.batch_cap)
        if self._speculation.plan.mode is Mode.TURNS:
            limit = min(limit, -(-(len(ready) + self._num_elsewhere()) // 2))
        totals = list(accumulate(widths[: int(limit)]))
        chosen = ready[: max(bisect_right(totals, self._spec.token_limit), 1)]
        is_full = len(chosen) >= limit or totals[-1] + self._policy.depth >= self._spec.token_limit
        if not is_full and (until := self._queue.wait_until(now, self._usage.free_at)):
            self._waits_until = until
            return []
        return chosen

    def launch(self, requests: list[TargetRequest], now: float) -> Batch:
        """Each request's `proposals` stay as they are until the batch is committed."""
        self._speculation.review(self.holdings.by_lease.values(), now)
        ready, is_ahead = self._queue.ready, self._speculation.plan.mode is Mode.AHEAD
        positions, depths, looks_ahead = [], [len(each.proposals) for each in requests], False
        for request in requests:
            del ready[request]
            position = len(request.tokens) + request.num_unread_tokens
            positions.append(position)
            request.rounds_left -= 1
            if position >= request.review_at_length:
                self._choose_depth(request, position, now)
            if request.depth or request.proposals or request.confidences:
                request.state = VERIFYING
                if is_ahead and request.rounds_left and not request.num_unread_tokens:
                    self.drafts.look_ahead(request, now)
                    looks_ahead = True
            elif request.rounds_left and position + 1 < request.max_length:
                ready[request] = now  # a plain step adds one token, so the next need not wait for it
            else:
                request.state = VERIFYING
            request.num_unread_tokens += 1
        load = Load(len(requests), sum(positions), 0, sum(depths), longest=max(depths))
        return self._launched(Batch(requests, positions, load, len(requests), looks_ahead))

    def launch_all(self, requests: list[TargetRequest], now: float) -> Batch:
        """A batch that SGLang has chosen, and drafts for. The one before may still add tokens to each position."""
        positions, count = (
            [len(each.tokens) + each.num_unread_tokens for each in requests],
            self._policy.stock_proposals,
        )
        for request in requests:
            self._queue.discard(request)
            request.state = VERIFYING
            request.rounds_left -= 1
            request.num_unread_tokens += 1
        load = Load(len(requests), sum(positions), 0, count * len(requests), longest=count)
        return self._launched(Batch(requests, positions, load, len(requests), num_stock_proposals=count))

    def ask_queued(self, drafter: str, now: float) -> list[QueuedAsk]:
        """Ask the drafter inside this target for drafts queued behind the one batch in flight, if that pays."""
        if self._speculation.plan.mode is not Mode.QUEUED or len(self._in_flight) != 1:
            return []
        asks, batch = [], self._in_flight[0]
        for index, request in enumerate(batch.requests if batch.load.rounds else ()):
            route, is_due = request.route, request.state is VERIFYING and request.ask is None and request.rounds_left
            if is_due and route and route.worker == drafter and (number := self.drafts.ask_queued(request, route, now)):
                asks.append(QueuedAsk(route.lease, number, index))
        return asks

    @property
    def awaits_tables(self) -> bool:
        """Whether the one batch in flight can have a successor, once its lookaheads have been answered."""
        if len(self._in_flight) != 1 or not (batch := self._in_flight[0]).looks_ahead:
            return False
        if self._policy.looks_up:  # which needs the verdicts on the host
            return False
        if self._queue.ready or self.drafts.awaited or not (self.may_compute and self._speculation.plan.steps_plainly):
            return False
        span, padded = 2 * self._policy.depth + 2, self._padded(batch)
        return (
            batch.size <= self.batch_cap
            and padded.rounds + padded.proposals <= self._spec.token_limit
            and self.costs.typical_s(padded) <= _PADDING_MARGIN * self.costs.typical_s(batch.load)
            and all(
                each.ask
                and each.rounds_left
                and each.sampling.prompt_length + each.sampling.min_new_tokens <= position < each.max_length - span
                for each, position in zip(batch.requests, batch.positions, strict=True)
            )
        )

    def tables_after(self) -> list[list[Chain]] | None:
        """For each request of the batch in flight, the drafts that its next round can be picked from on the device."""
        if not self.awaits_tables:
            return None
        tables = [each.ask.reply for each in self._in_flight[0].requests if each.ask and each.ask.reply is not None]
        return tables if len(tables) == self._in_flight[0].size else None

    def launch_successor(self, now: float) -> Batch:
        """With those tables. Its positions and proposals are known once the batch before it has been committed."""
        self._speculation.review(self.holdings.by_lease.values(), now)
        batch = self._in_flight[0]
        for request in batch.requests:
            request.rounds_left -= 1
            request.num_unread_tokens += 1
        batch.successor = self._launched(Batch(batch.requests, [], self._padded(batch), batch.size))
        return batch.successor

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
        self._in_flight.remove(batch)
        self.costs.observe_compute(batch.load, seconds)
        self._usage.ran(batch.size, batch.load.rounds, seconds, now)
        judged, counts, rounds = [], [], 0
        for request, run in (pairs := list(zip(batch.requests, runs, strict=True))):
            if request.state is CLOSED:
                continue
            rounds += 1
            request.tokens.fromlist(run)
            request.num_kv_tokens = len(request.tokens) - 1
            request.num_unread_tokens -= 1
            if request.state is not READY and (batch.successor or not request.num_unread_tokens):
                judged.append(request)
                counts.append(len(run) - 1 if run else 0)
        for request in () if batch.load.rounds else batch.requests:
            if request.state is not CLOSED:
                self.holdings.write_soon(request)
                if self.drafts.slot_teller:
                    self.drafts.slot_teller.forget(request)
        expired, drafted = self._judge(batch, judged, counts, finished, now) if judged else ([], 0)
        counters = self._usage.counters
        if self._spec.stage is not TARGET:
            counters.own_tokens += rounds
        elif batch.num_stock_proposals:
            counters.rounds += rounds
            counters.proposed += rounds * batch.num_stock_proposals
            passed = [len(run) - 1 for each, run in pairs if each.state is not CLOSED]
            counters.accepted += sum(passed)
            counters.rejected += sum(each < batch.num_stock_proposals for each in passed)
        elif batch.load.rounds:
            counters.rounds += rounds
            counters.plain_steps += rounds - drafted
        return expired

    def prefilled(self, request: TargetRequest, end: int) -> None:
        """A chunk that stops short of its prompt's end has been committed. A head can now compute that far."""
        if self.drafts.slot_teller and request.state is WAITING and request.depth_at(len(request.tokens) + 1):
            self.drafts.slot_teller.prefilled(request, end)
            self.drafts.prepare(request)

    def close(
        self, request: TargetRequest, end: End, resume: Resume | None = None, *, keeps_slots: bool = False
    ) -> None:
        """At any point. What a batch in flight makes of it is ignored."""
        request.state = CLOSED
        self._queue.discard(request)
        self.drafts.forget(request)
        if self.drafts.slot_teller:
            self.drafts.slot_teller.forget(request)
        self.holdings.close(request, end, resume, keeps_slots=keeps_slots)

    def _judge(
        self,
        batch: Batch,
        requests: list[TargetRequest],
        counts: list[int],
        finished: Container[TargetRequest],
        now: float,
    ) -> tuple[list[TargetRequest], int]:
        """Those whose next step depended on the batch go on. Returns the expired, and how many had proposals."""
        self._speculation.judged(requests, counts)
        going, going_counts, expired, drafted = [], [], [], 0
        for request, accepted in zip(requests, counts, strict=True):
            if request.proposals:
                drafted += 1
            request.proposals, request.confidences, request.is_drafted_ahead = [], [], False
            if request in finished:
                continue
            if request.rounds_left or batch.successor:
                going.append(request)
                going_counts.append(accepted)
            else:
                expired.append(request)
        if batch.successor:
            self._follow_device(batch.successor, going, going_counts, now)
        else:
            self.drafts.continue_after(going, going_counts, now, after_prefill=not batch.load.rounds)
        return expired, drafted

    def _follow_device(self, batch: Batch, requests: list[TargetRequest], counts: list[int], now: float) -> None:
        """Pick the chains that the device has picked for this batch, and ask for the drafts after it."""
        batch.positions = [len(each.tokens) for each in batch.requests]
        for request, accepted in zip(requests, counts, strict=True):
            ask = request.ask
            assert ask
            assert ask.reply is not None
            ask.accepted = accepted
            self.drafts.pick(request, ask, ask.reply)
            self._choose_depth(request, len(request.tokens), now)
            if self._speculation.plan.mode is Mode.AHEAD and request.rounds_left:
                self.drafts.look_ahead(request, now)
                batch.looks_ahead = True

    def _padded(self, batch: Batch) -> Load:
        """Its successor, in which every chain is as long as the longest that has been asked for."""
        width = padded_width(1 + max(max(each.depth for each in batch.requests), 1), self._policy.depth + 1)
        return Load(batch.size, sum(batch.positions), 0, batch.size * (width - 1))

    def _num_elsewhere(self) -> int:
        """The requests that are being drafted or verified."""
        return len(self.drafts.awaited) + sum(each.load.rounds for each in self._in_flight)

    def _launched(self, batch: Batch) -> Batch:
        self._in_flight.append(batch)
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
