"""What a target's process does around `TargetPolicy`: slots, a prefix cache, restores, prefills and streaming."""

from collections import deque
from dataclasses import dataclass, field
from functools import partial
from itertools import takewhile
from operator import eq

import msgspec

from sglang_nebula.policy.settings import headroom
from sglang_nebula.policy.worker.target import TargetPolicy
from sglang_nebula.policy.worker.target_request import CLOSED, WAITING
from sglang_nebula.protocol.leases import BLOCK_TOKENS, End, Grant, Resume, Revoke
from sglang_nebula.protocol.rounds import Asks
from sglang_nebula.protocol.routes import RELAY
from sglang_nebula.protocol.streams import Output
from sglang_nebula.protocol.workers import Configure, Flush
from support.faults.texts import Text, kv_after


@dataclass(eq=False)
class Row:
    """What the device has of one lease."""

    text: Text
    namespace: str
    num_sent_tokens: int
    length: int  # with the tokens of the batches in flight
    kv: list[int] = field(default_factory=list)
    num_slots: int = 0
    is_restoring: bool = False
    revocation: list = field(default_factory=list)  # its `Abort` or None, if that came during the restore


class TargetLoop:
    def __init__(self, worker):
        self.worker, self.world, self.scenario = worker, worker.world, worker.world.scenario
        self.policy = TargetPolicy(self.scenario.policy, worker.spec, worker.usage)
        self.rows = {}
        self.num_free_slots = self.scenario.target_slots
        self._waiting, self._prefilling = {}, {}
        self._prefix_cache = deque(maxlen=self.scenario.cached_prefixes)
        self._batch_cap = None
        self._num_in_flight = 0
        self._latest_runs = []

    @property
    def is_idle(self):
        return self.policy.holdings.is_idle and not (self.rows or self._num_in_flight)

    def assert_empty(self):
        assert self.num_free_slots == self.scenario.target_slots, "idle: a target has slots in use"
        assert not any((self.policy.has_ready, self.policy.drafts.awaited)), "idle: a target has requests"

    def receive(self, sender, message, now):
        match message:
            case Grant():
                for lease in message.leases:
                    self._add(lease, now)
            case Revoke():
                for lease, abort in message.leases.items():
                    if request := self.policy.holdings.by_lease.get(lease):
                        self._revoke(request, abort)
            case Flush():
                self._prefix_cache.clear()
            case Asks():
                pass
            case _:
                self._batch_cap = message.batch_cap if isinstance(message, Configure) else self._batch_cap
                self.policy.receive(message, now)

    def step(self, now):
        policy = self.policy
        self._write_back(now)
        self._admit(now)
        while self._num_in_flight < self.scenario.batches_in_flight and (
            self._prefill(now) or self._follow(now) or self._decode(now)
        ):
            self._num_in_flight += 1
        self._ask()
        drafter = self.worker.drafter
        if self.worker.spec.drafter and not drafter.promised and (asks := policy.ask_queued(self.worker.name, now)):
            self._ask()
            drafter.queue(asks, self._latest_runs, now)
        if progress := policy.holdings.take_progress():
            self.worker.send(RELAY, progress)
        is_busy = self._num_in_flight == self.scenario.batches_in_flight
        return policy.holdings.wake_at if is_busy else policy.wake_at

    def retract(self, request):
        """As for lack of memory. Its slots go at once."""
        self.world.seen["retractions"] += 1
        self._close(request, End.RETRACTED)
        self._write_back(self.worker.clock.now)
        assert request not in self.rows, "memory: a retracted request keeps its slots"
        self.worker.wake(self.worker.clock.now)

    def preempt(self, request):
        """As for a higher priority. It keeps its slots until its KV has been written back."""
        self.world.seen["preemptions"] += 1
        self._close(request, End.RETRACTED, keeps_slots=True)
        self.worker.wake(self.worker.clock.now)

    def _ask(self):
        for address, message in self.policy.drafts.take():
            self.worker.send(address, message)

    def _add(self, lease, now):
        text = self.world.texts[lease.id]
        assert list(lease.tokens) == text.tokens[: len(lease.tokens)], "output: a lease has foreign tokens"
        assert len(lease.tokens) < text.client.length, "output: a finished request is leased"
        is_short = len(lease.kv.blocks) * BLOCK_TOKENS < len(lease.tokens) < self.scenario.arena_tokens
        self.world.seen["leases that a full arena has no room for"] += is_short
        request = self.policy.add(lease, now)
        self.rows[request] = Row(text, lease.namespace, (lease.resume or Resume()).num_sent_tokens, len(lease.tokens))
        self._waiting[request] = None

    def _revoke(self, request, abort):
        row = self.rows[request]
        if row.is_restoring:
            row.revocation.append(abort)
        elif abort:
            self._send([(request, abort)])
            self._close(request, End.FINISHED)
        else:
            self._close(request, End.REVOKED)

    def _close(self, request, end, keeps_slots=False):
        self._waiting.pop(request, None)
        self._prefilling.pop(request, None)
        resume = None if end is End.FINISHED else Resume(self.rows[request].num_sent_tokens)
        self.policy.close(request, end, resume, keeps_slots=keeps_slots or end in (End.REVOKED, End.EXPIRED))

    def _reserve(self, row):
        wanted = max(row.length + headroom(self.scenario.policy.depth) - row.num_slots, 0)
        if fits := wanted <= self.num_free_slots:
            self.num_free_slots, row.num_slots = self.num_free_slots - wanted, row.num_slots + wanted
        return fits

    def _admit(self, now):
        for request in list(self._waiting):
            row = self.rows[request]
            if not self._reserve(row):
                self.world.seen["parked requests"] += len(row.text.client.received) > 0
                return
            del self._waiting[request]
            wanted = row.text.kv[: row.length - 1] if row.text.client.request.reuses_prompt else []
            cached = (kv for namespace, kv in self._prefix_cache if namespace == row.namespace)
            row.kv = wanted[: max((len(list(takewhile(bool, map(eq, kv, wanted)))) for kv in cached), default=0)]
            if len(row.kv) < (end := min(request.num_restorable_tokens, len(wanted))):
                row.is_restoring = True
                pages = request.pages_to_read(len(row.kv), end)
                self.worker.restore(self.worker.spec.stage, pages, partial(self._restored, request))
            else:
                self._begin(request, now)

    def _restored(self, request, kv):
        row, now = self.rows[request], self.worker.clock.now
        row.kv += kv
        row.is_restoring = False
        assert row.kv == row.text.kv[: len(row.kv)], "KV: a target has restored the wrong pages"
        self.policy.restored(request, now)
        if row.revocation:
            self._revoke(request, *row.revocation)
        else:
            self._begin(request, now)

    def _begin(self, request, now):
        row = self.rows[request]
        if len(row.kv) == row.length - 1 >= request.sampling.prompt_length:
            self.world.seen["joins"] += 1
            self.policy.join(request, now)
        else:
            self._prefilling[request] = None

    def _prefill(self, now):
        if not (self._prefilling and self.policy.may_compute):
            return False
        budget, spans, requests, unfinished = self.scenario.policy.prefill_chunk, [], [], None
        for request in list(self._prefilling)[: self._batch_cap]:
            row = self.rows[request]
            assert request.state is WAITING
            start, end = len(row.kv), min(row.length, len(row.kv) + budget)
            row.kv += row.text.kv[start:end]
            spans.append((row.text, start, end))
            if end < row.length:
                unfinished = request
            else:
                requests.append(request)
                del self._prefilling[request]
                row.length += 1
            if not (budget := budget - (end - start)):
                break
        batch = self.policy.launch_prefill(requests, unfinished, self.scenario.policy.prefill_chunk - budget, now)
        runs = [[self.rows[each].text.tokens[at]] for each, at in zip(requests, batch.positions, strict=True)]
        self.worker.compute(self.worker.spec, batch.load, spans, self._commit, batch, runs, (unfinished, spans[-1][2]))
        return True

    def _decode(self, now):
        while short := [each for each in self.policy.next_batch(now) if not self._reserve(self.rows[each])]:
            if self._num_in_flight:
                return False  # its token would be lost, and two requests could take turns at that
            self.retract(short[-1])
        if not (requests := self.policy.next_batch(now)):
            return False
        batch = self.policy.launch(requests, now)
        spans, runs, picked = [], [], []
        for request, position in zip(requests, batch.positions, strict=True):
            row, proposals = self.rows[request], request.proposals
            if request.has_promised_proposals:
                self.world.seen["verifications of promises"] += 1
                proposals = self.worker.drafter.promised[request.queued_number][: len(proposals)]
            picked.append(proposals)
            runs.append(self._verify(request, row, position, proposals))
            spans.append((row.text, position - 1, row.length - 1))
        self._latest_runs = runs
        self.worker.compute(self.worker.spec, batch.load, spans, self._commit_picked, batch, runs, picked)
        return True

    def _follow(self, now):
        """The next round of the batch in flight, with chains picked by verdicts that are not yet committed."""
        if (tables := self.policy.tables_after()) is None:
            return False
        last = self.policy._in_flight[0]
        if not all(self._reserve(self.rows[each]) for each in last.requests):
            return False
        batch, spans, runs, picked = self.policy.launch_successor(now), [], [], []
        for request, table, last_position in zip(last.requests, tables, last.positions, strict=True):
            row, position = self.rows[request], self.rows[request].length
            outcome = position - last_position - 1, row.text.tokens[position - 1]
            picked.append(next((each.tokens for each in table if (each.accepted, each.guess) == outcome), []))
            runs.append(self._verify(request, row, position, picked[-1]))
            spans.append((row.text, position - 1, row.length - 1))
        self.world.seen["picks on the device"] += 1
        self.worker.compute(self.worker.spec, batch.load, spans, self._commit_picked, batch, runs, picked)
        return True

    def _commit_picked(self, batch, runs, picked, seconds):
        for request, proposals in zip(batch.requests, picked, strict=True):
            assert request.state is CLOSED or request.proposals == proposals, "one verification: another pick"
        self._commit(batch, runs, (None, 0), seconds)

    def _verify(self, request, row, position, proposals):
        text = row.text
        assert position == row.length, "one verification: a request is launched before its verdict is in"
        assert row.kv[: position - 1] == text.kv[: position - 1], "KV: a target reads the wrong slots"
        assert position + len(proposals) < request.max_length, "output: a round goes past the longest reply"
        if proposals:
            at = position - text.skipped
            expected = text.propose(text.draft_kv[at - 1], at, len(proposals))
            assert proposals == expected, "one verification: proposals that do not extend the committed tokens"
            assert len(proposals) <= self.scenario.policy.depth
        del row.kv[position - 1 :]
        for token in (text.tokens[position - 1], *proposals):
            row.kv.append(kv_after(row.kv[-1], token))
        row.length += 1 + len(list(takewhile(bool, map(eq, proposals, text.tokens[position:]))))
        return text.tokens[position : row.length]

    def _commit(self, batch, runs, chunk, seconds):
        self._num_in_flight -= 1
        if (unfinished := chunk[0]) and unfinished.state is not CLOSED:
            unfinished.num_kv_tokens = chunk[1]
        live = [each for each in batch.requests if each.state is not CLOSED]
        finished = []
        for request, run in zip(batch.requests, runs, strict=True):
            if request in live and len(run) >= (left := self.rows[request].text.client.length - len(request.tokens)):
                del run[left:]
                finished.append(request)
        expired = self.policy.commit(batch, runs, finished, seconds, self.worker.clock.now)
        self._send([(each, None) for each in live])
        for request in finished:
            self._close(request, End.FINISHED)
        for request in expired:
            self.world.seen["expired leases"] += 1
            self._close(request, End.EXPIRED)

    def _send(self, requests):
        ids, body = [], []
        for request, abort in requests:
            row = self.rows[request]
            tokens = list(request.tokens[request.sampling.prompt_length + row.num_sent_tokens :])
            ends = bool(abort) or len(request.tokens) == row.text.client.length
            if ends or len(tokens) >= row.text.client.stream_interval:
                row.num_sent_tokens += len(tokens)
                ids.append(request.request)
                body.append((tokens, row.num_sent_tokens, ends, bool(abort)))
        if ids:
            self.worker.send(RELAY, Output(self.worker.spec.stage, ids, msgspec.msgpack.encode(body)))

    def _write_back(self, now):
        spans, released = self.policy.holdings.plan_write_back(now, self.worker.room)
        pages, kv = [], []
        for request, start, end in spans:
            row = self.rows[request]
            assert row.kv[start:end] == row.text.kv[start:end], "write-back: of positions that are not committed"
            pages += request.pages_to_write(start, end)
            kv += row.kv[start:end]
        if spans:
            self.worker.write_back(self.worker.spec.stage, pages, kv, self.policy.holdings)
        for request in released:
            row = self.rows.pop(request)
            self.num_free_slots += row.num_slots
            self._prefix_cache.append((row.namespace, row.kv[: request.num_kv_tokens]))
