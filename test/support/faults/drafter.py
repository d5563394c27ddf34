"""What a drafter's process does around `DrafterPolicy`, with symbolic KV in the slots that the policy gives out."""

from functools import partial

from sglang_nebula.policy.worker.drafter import DrafterPolicy
from sglang_nebula.protocol.leases import Reroute
from sglang_nebula.protocol.rounds import Proposals
from sglang_nebula.protocol.routes import ROUTER
from sglang_nebula.protocol.stage import DRAFT
from sglang_nebula.protocol.tokens import pack
from sglang_nebula.protocol.workers import Flush
from support.faults.texts import kv_after, kv_of


class DrafterLoop:
    def __init__(self, worker):
        self.worker, self.world, self.scenario = worker, worker.world, worker.world.scenario
        self._spec = worker.spec.drafter or worker.spec
        self.policy = DrafterPolicy(worker.name, self.scenario.policy, self._spec, worker.usage)
        self._slots = {}
        self._touched = set()  # the slots that a batch or a restore may be writing
        self.promised = {}  # the proposals of queued drafts that are still running, by the ask's number

    @property
    def is_idle(self):
        return self.policy.holdings.is_idle and not self._touched

    def assert_empty(self):
        assert not self.worker.usage.num_draft_slots, "idle: a drafter has slots in use"
        assert not any((self.policy.queue.ready, self.policy.queue.expected)), "idle: a drafter has requests"

    def receive(self, sender, message, now):
        if isinstance(message, Flush):
            self._slots.clear()
        if not isinstance(message, Reroute | Proposals):
            self.policy.receive(sender, message, now)

    def step(self, now):
        self._write_back(now)
        self._restore(now)
        if batch := self.policy.next_batch(now):
            self._launch(batch)
        self._reply()
        if progress := self.policy.holdings.take_progress():
            self.worker.send(ROUTER, progress)
        return self.policy.wake_at

    def queue(self, asks, runs, now):
        """`runs` are the new tokens of the verification that is running."""
        self._write_back(now)
        self._restore(now)
        if batch := self.policy.queued_batch(asks, now):
            self.world.seen["queued drafts"] += 1
            self._launch(batch, runs)
        self._reply()

    def _reply(self):
        for address, message in self.policy.take():
            self.worker.send(address, message)

    def _touch(self, slots):
        assert self._touched.isdisjoint(slots), "reuse: a slot is given out under a batch or a restore"
        self._touched.update(slots)

    def _restore(self, now):
        if spans := self.policy.plan_restores(now):
            pages = [page for request, start, end in spans for page in request.pages_to_read(start, end)]
            slots = [slot for request, start, end in spans for slot in request.copy.row.slots[start:end]]
            self._touch(slots)
            self.world.seen["drafters' restores"] += 1
            self.worker.restore(DRAFT, pages, partial(self._restored, spans, slots))

    def _restored(self, spans, slots, kv):
        self._slots.update(zip(slots, kv, strict=True))
        self._touched.difference_update(slots)
        self.policy.restored(spans, self.worker.clock.now)

    def _launch(self, batch, runs=None):
        drafts, spans, touched = [], [], []
        for job in batch.jobs:
            text, end = self.world.texts[job.request.lease], job.start + len(job.tokens)
            context = job.request.tokens + job.ask.assumed if job.ask else job.request.tokens[:end]
            committed = list(job.request.tokens)
            assert committed == text.draft_tokens[: len(committed)], "draft KV: a drafter has foreign tokens"
            assert context[job.start :] == job.tokens, "draft KV: a job leaves a gap"
            kv = kv_of(DRAFT, text.client.request.namespace, context)
            slots = job.row.slots
            assert list(map(self._slots.get, slots[: job.start])) == kv[: job.start], "draft KV: the wrong slots"
            self._slots.update(zip(slots[job.start :], kv[job.start :], strict=False))
            run = [] if job.verdict is None else runs[job.verdict]
            if run:
                assert run[:-1] == list(job.ask.assumed[: len(run) - 1]), "draft KV: another request's verdict"
                context = job.request.tokens + pack(run)
                kv, end = kv_of(DRAFT, text.client.request.namespace, context), len(context)
                self._slots[slots[end - 1]] = kv[-1]
            touched += slots[:end]
            for branch in job.branches or [None]:
                (proposals, confidences), written = self._chain(job, branch, text, context, kv, batch.load.steps)
                drafts.append((run + proposals, confidences))
                self.promised |= {job.ask.number: proposals} if run else {}
                touched += written
            spans.append((text, job.start, end))
        assert len(set(touched)) == len(touched), "reuse: two jobs share a slot"
        self._touch(touched)
        self.worker.compute(self._spec, batch.load, spans, self._commit, batch, drafts, touched)

    def _chain(self, job, branch, text, context, kv, steps):
        """One draft, and the slots that it writes after the job's tokens."""
        depth, rng = job.ask.depth + bool(branch) if job.ask else 0, self.worker.rng
        end = len(job.request.tokens) + branch.accepted if branch else len(context)
        assert end > job.start or not job.ask or job.verdict is not None, (
            "draft KV: the first pass lacks a chain's logits"
        )
        proposals, kv, is_lookup = [], kv[:end], self.scenario.looks_up and job.verdict is None
        if branch and branch.rank:
            guess = text.second_choice(kv[-1], end, branch.rank)
            proposals = [guess, *text.propose(kv_after(kv[-1], guess), end + 1, depth - 1)]
        elif depth:
            proposals = text.propose(kv[-1], end, rng.randint(0, depth) if is_lookup else depth)
        for token in proposals[:-1]:
            kv.append(kv_after(kv[-1], token))
        # Each round writes KV for as many steps as the deepest.
        kv += [None] * (end + (steps - 1 if job.ask else 0) - len(kv))
        row = (branch and branch.fork) or job.row
        assert row.start <= end, "draft KV: a fork shares slots that it writes"
        assert len(kv) <= min(row.start + len(row.slots), self.scenario.policy.draft_context), "memory: past its row"
        written = row.slots[end - row.start if row is job.row else 0 : len(kv) - row.start]
        self._slots.update(zip(written, kv[len(kv) - len(written) :], strict=True))
        return (proposals, [rng.random() for _ in proposals] if self.scenario.policy.selective else []), written

    def _commit(self, batch, drafts, touched, seconds):
        self._touched.difference_update(touched)
        self.policy.commit(batch, drafts, seconds, self.worker.clock.now)
        for job in batch.jobs:
            if job.verdict is not None:
                del self.promised[job.ask.number]
        self._reply()

    def _write_back(self, now):
        pages, kv = [], []
        for (request, start, end), slots in self.policy.plan_write_back(now, self.worker.room):
            values = list(map(self._slots.get, slots))
            assert values == self.world.texts[request.lease].draft_kv[start:end], "write-back: of the wrong draft KV"
            pages += request.pages_to_write(start, end)
            kv += values
        if pages:
            self.worker.write_back(DRAFT, pages, kv, self.policy.holdings)
