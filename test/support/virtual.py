"""The real core under a virtual clock, with workers that track KV symbolically and check each use of it.

The KV of a position is the tuple of all tokens up to it, so a stale or misplaced entry can never pass.
"""

import heapq
from itertools import count
from types import SimpleNamespace

from sglang_nebula.core.messages import (
    SKIP_PAGE,
    Done,
    Drop,
    Input,
    Outcome,
    Prepare,
    Release,
    Restore,
    Started,
    Transfer,
    Written,
)
from sglang_nebula.protocol.stage import Stage


def next_token(tokens, skipped=0):
    """It rests on the end and the length alone, so that a draft of a compressed prompt can be right."""
    return hash((len(tokens) + skipped, *tokens[-3:])) % 50


def plain_decode(prompt, new_tokens):
    tokens = list(prompt)
    for _ in range(new_tokens):
        tokens.append(next_token(tokens))
    return tokens


class VirtualCluster:
    def __init__(self, frontend, specs, rng, *, acceptance=lambda epoch: 0.7, latency_s=0.0, copy_s=0.001, slowdown=1):
        """A batch takes up to `slowdown` times as long as its profile says."""
        self.frontend, self.rng, self.acceptance = frontend, rng, acceptance
        self.latency_s, self.copy_s, self.slowdown = latency_s, copy_s, slowdown
        self.now = 0.0
        self._alarms = set()
        self.arenas = {stage: {} for stage in Stage}
        self.workers = {name: VirtualWorker(self, name, spec) for name, spec in specs.items()}
        self._events, self._order, self._queue_ends = [], count(), {}
        for name, spec in specs.items():
            frontend.receive(name, spec, 0.0)

    def num_proposals(self, depth):
        return depth

    def at(self, time, action):
        heapq.heappush(self._events, (time, next(self._order), action))

    def in_order(self, queue, longest_s, action):
        """Run `action` after a random delay, but not before the earlier ones of its queue."""
        end = max(self._queue_ends.get(queue, 0.0), self.now) + longest_s * self.rng.random()
        self._queue_ends[queue] = end
        self.at(end, action)

    def send(self, worker, command):
        self.in_order(("down", worker), self.latency_s, lambda: worker.act(lambda: worker.handle(command)))

    def report(self, worker, report):
        self.in_order(("up", worker), self.latency_s, lambda: self.deliver(worker, report))

    def deliver(self, worker, report):
        self.frontend.receive(worker.name, report, self.now)

    def run(self):
        self._send()
        while self._events:
            self.now, _, action = heapq.heappop(self._events)
            action()
            self._send()

    def _send(self):
        for name, command in self.frontend.core.progress() + self.frontend.core.plan(self.now):
            self.send(self.workers[name], command)
        if (time := self.frontend.core.wake_at) is not None and time not in self._alarms:
            self._alarms.add(time)
            self.at(time, lambda: None)


class VirtualWorker:
    def __init__(self, cluster, name, spec):
        self.cluster, self.name, self.spec = cluster, name, spec
        self.arena = cluster.arenas[spec.stage]
        self.held = {}
        self.prepared = None
        self.busy = self.fenced = False
        self.history = []  # (start time, epochs) of each batch
        self.recomputed = 0
        self.depths = []  # (time, epoch, proposals) of each verification

    def act(self, action):
        """All that the worker does passes through here."""
        action()

    def _copy(self, direction, action):
        self.cluster.in_order((direction, self), self.cluster.copy_s, lambda: self.act(action))

    def handle(self, command):
        batch = self.prepared if self.prepared and self.prepared.id == getattr(command, "batch", None) else None
        match command:
            case Release():
                for epoch in command.epochs:
                    assert self.held.pop(epoch).users == 0, "released under a batch or a copy"
            case Prepare():
                self._prepare(command)
            case Restore():
                batch.restores += 1
                self._copy("in", lambda: self._restore(batch, command))
            case Input():
                for work in command.work:
                    batch.awaited.remove(work.epoch)
                    batch.work[work.epoch] = work
                    self.held[work.epoch].tokens += work.new_tokens
            case Drop() if batch:
                for epoch in command.epochs:
                    batch.awaited.discard(epoch)
                    batch.work.pop(epoch, None)
        self._try_start()

    def _prepare(self, command):
        assert self.prepared is None
        assert 0 < len(command.members) <= self.spec.batch_limit
        for member in command.members:
            assert (member.sampling is None) == (member.epoch in self.held)
            held = self.held.setdefault(
                member.epoch, SimpleNamespace(kv={}, tokens=[], users=0, sampling=member.sampling)
            )
            held.slots, held.users = member.num_slots, held.users + 1
        assert sum(held.slots for held in self.held.values()) <= self.spec.num_slots
        assert len(self.held) <= self.spec.num_rows
        members = [member.epoch for member in command.members]
        assert len({self.held[epoch].sampling.is_own for epoch in members}) == 1, "a mixed batch"
        self.prepared = SimpleNamespace(
            id=command.batch, members=members, awaited=set(members), work={}, restores=0, restored=0
        )

    def _restore(self, batch, command):
        for span in command.spans:
            assert span.start + len(span.pages) <= self.held[span.epoch].slots
            self.held[span.epoch].kv |= {span.start + i: self.arena[page] for i, page in enumerate(span.pages)}
            batch.restored += len(span.pages)
        batch.restores -= 1
        self._try_start()

    def _try_start(self):
        batch, cluster = self.prepared, self.cluster
        if batch is None or batch.awaited or batch.restores or self.busy:
            return
        if batch.work and self.spec.devices and not self.fenced:
            users = [each for each in cluster.workers.values() if each.spec.devices == self.spec.devices]
            assert not any(each.busy and each.history[-1][1] and not each.fenced for each in users), (
                "two batches on one device"
            )
        self.prepared, self.busy = None, True
        self.history.append((cluster.now, list(batch.work)))
        cluster.report(self, Started(batch.id))
        outcomes = [self._compute(work) for work in batch.work.values()]
        lags = [lag for work in batch.work.values() if (lag := work.end - work.trusted) > 5]
        steps = max([work.depth for work in batch.work.values()] + [1])
        tokens = sum(1 + len(work.proposals) for work in batch.work.values())
        seconds = max(steps * self.spec.profile.step(tokens), self.spec.profile.prefill(sum(lags)))
        assert sum(1 + len(work.proposals) for work in batch.work.values() if work.proposals) <= self.spec.token_limit
        if cluster.slowdown > 1:
            seconds *= cluster.rng.uniform(1, cluster.slowdown)
        done = Done(batch.id, outcomes, seconds)
        cluster.at(cluster.now + seconds, lambda: self.act(lambda: self._finish(batch, done)))

    def _compute(self, work):
        held = self.held[work.epoch]
        tokens = held.tokens[: work.end] + (work.assumed or [])
        assert work.trusted < work.end + len(work.assumed or ()) == len(tokens)
        assert all(held.kv.get(i) == tuple(tokens[: i + 1]) for i in range(work.trusted)), "trusted wrong KV"
        self.recomputed += len(tokens) - work.trusted
        outcome = Outcome(work.epoch, [])
        if work.end == len(held.tokens) and self.spec.stage is Stage.DRAFT and not held.sampling.is_own:
            for _ in range(self.cluster.num_proposals(work.depth)):
                wrong = self.cluster.rng.random() >= self.cluster.acceptance(work.epoch)
                outcome.tokens.append(next_token(tokens + outcome.tokens, held.sampling.skipped) + wrong)
                outcome.confidences.append(self.cluster.rng.random() ** (4 if wrong else 0.25))
            tokens += outcome.tokens[:-1]
        elif work.end == len(held.tokens):
            outcome.tokens.append(next_token(tokens))
            while outcome.tokens == work.proposals[: len(outcome.tokens)]:
                outcome.tokens.append(next_token(tokens + outcome.tokens))
            self.depths.append((self.cluster.now, work.epoch, len(work.proposals)))
            outcome.accepted = len(outcome.tokens) - 1
            tokens += work.proposals
        assert len(tokens) <= held.slots
        held.kv |= {i: tuple(tokens[: i + 1]) for i in range(work.trusted, len(tokens))}
        return outcome

    def _finish(self, batch, done):
        self.busy = False
        self.cluster.report(self, done)
        self._copy("out", lambda: self._write_back(batch, done))
        self._try_start()

    def _writes(self, batch, done):
        """Epoch, position and page."""
        for outcome in done.outcomes:
            work = batch.work[outcome.epoch]
            positions = range(work.write_back.start, work.end + outcome.accepted)
            for position, page in zip(positions, work.write_back.pages, strict=False):
                if page != SKIP_PAGE:
                    yield outcome.epoch, position, page

    def _write_back(self, batch, done):
        written = 0
        for epoch, position, page in self._writes(batch, done):
            self.arena[page] = self.held[epoch].kv[position]
            written += 1
        for epoch in batch.members:
            self.held[epoch].users -= 1
        token_bytes = self.spec.profile.token_bytes
        moved = [Transfer(tokens * token_bytes, 0.001) for tokens in (batch.restored, written)]
        self.cluster.report(self, Written(batch.id, *moved))
