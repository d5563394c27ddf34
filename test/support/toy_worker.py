"""In place of a server's worker processes: their policy, sockets and KV paths, around a toy model.

Each token depends on the KV of every position before it. Each rank has KV of its own.
"""

import os
from functools import partial

import msgspec
import torch
from prometheus_client import Counter
from torch import distributed

from sgl_kernel_nebula.kv_copy import KVPlanes
from sglang_nebula.cluster.remote_metrics import MetricsReader
from sglang_nebula.draft.drafter import Drafter, Pending
from sglang_nebula.draft.model_proposer import PoolCopier
from sglang_nebula.kv.arena import HostArena
from sglang_nebula.kv.dma import DmaWorker
from sglang_nebula.kv.records import PoolRecords, Records, Rows
from sglang_nebula.kv.remote import RemoteArena
from sglang_nebula.kv.streams import InlineStream
from sglang_nebula.policy.worker.slots import SlotTable
from sglang_nebula.policy.worker.target import TargetPolicy
from sglang_nebula.policy.worker.usage import Usage
from sglang_nebula.protocol.leases import End, Grant, Resume, Revoke
from sglang_nebula.protocol.routes import RELAY
from sglang_nebula.protocol.stage import DRAFT
from sglang_nebula.protocol.streams import Output
from sglang_nebula.worker.mailbox import Mailbox
from sglang_nebula.worker.ranks import OneRank
from sglang_nebula.worker.transfers import Transfers
from support.specs import ready

SLOTS, VOCABULARY, TOKEN_BYTES = 2048, 41, 32
_CPU = torch.device("cpu")


def _kv_of(token, position):
    return (token + 1) * (position * 7919 + 13) % 1_000_003


def plain_text(prompt, length):
    tokens = list(prompt)
    while len(tokens) < length:
        tokens.append(sum(map(_kv_of, tokens, range(len(tokens)))) % VOCABULARY)
    return tokens


class _Model:
    def __init__(self, rank):
        buffers = [torch.zeros(SLOTS + 1, 2, dtype=torch.int64) for _ in range(2)]
        self.planes = KVPlanes(buffers)
        self._keys, self._values = (each.numpy() for each in buffers)
        self._rank = rank

    def forward(self, slots, start, tokens):
        """Returns the token after each."""
        after = []
        for position, token in enumerate(tokens, start):
            value = _kv_of(token, position)
            self._keys[slots[position]], self._values[slots[position]] = 2 * value + self._rank, value
            context = slots[: position + 1]
            after.append(int((self._keys[context, 0] - self._values[context, 1] - self._rank).sum()) % VOCABULARY)
        return after

    def launch(self, jobs):
        drafts = []
        for job in jobs:
            proposals = self.forward(job.row.slots, job.start, job.tokens)[-1:] if job.tokens else []
            while job.ask and len(proposals) < job.ask.depth:
                proposals += self.forward(
                    job.row.slots, job.start + len(job.tokens) + len(proposals) - 1, proposals[-1:]
                )
            drafts.append((proposals if job.ask else [], []))
        return Pending(lambda: True, lambda: (drafts, 0.001))


class _GlooRanks:
    def __init__(self, meeting_place, index, count):
        self.index, self.count = index, count
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        distributed.init_process_group("gloo", f"file:///proc/self/fd/{meeting_place}", rank=index, world_size=count)

    def all(self, value):
        values = [None] * self.count
        distributed.all_gather_object(values, value)
        return values

    def gather(self, value):
        return [self.share(value)]

    def share(self, value):
        return self.all(value)[0]

    def least(self, values):
        return list(map(min, *self.all(values)))


class _Target:
    """It has no prefix cache, so each lease restores all that the host has."""

    def __init__(self, policy, spec, model, copier, mailbox, ranks, usage):
        self._policy = TargetPolicy(policy, spec, usage)
        self._spec, self._model, self._copier, self._mailbox, self._ranks = spec, model, copier, mailbox, ranks
        self._table = SlotTable(SLOTS, spec.num_rows, 1)
        self._rows, self._restoring, self._prefills, self._revoked = {}, set(), [], set()

    def run(self):
        has_computed = False
        while True:
            now, mail = self._mailbox.receive(0.0 if has_computed else self._policy.wake_at)
            for _, message in mail:
                self._receive(message, now)
            self._copier.collect(now)
            self._give_back()
            has_computed = self._compute(now)
            self._mailbox.send_all(self._policy.drafts.take())
            self._write_back(now)

    def _receive(self, message, now):
        if isinstance(message, Revoke):
            self._revoked.update(message.leases)
        elif not isinstance(message, Grant):
            self._policy.receive(message, now)
        for lease in message.leases if isinstance(message, Grant) else ():
            request = self._policy.add(lease, now)
            row = self._rows[request] = self._table.new_row()
            assert self._table.grow(row, lease.max_length)
            self._restoring.add(request)
            end = request.num_restorable_tokens
            self._copier.restore(request.pages_to_read(0, end), row.slots[:end], partial(self._restored, request, end))

    def _restored(self, request, end, now):
        self._restoring.remove(request)
        if end == len(request.tokens) - 1 >= request.sampling.prompt_length:
            self._policy.join(request, now)
        else:
            self._prefills.append((request, end))

    def _give_back(self):
        for request in list(self._policy.holdings.by_lease.values()):
            if request.lease in self._revoked and request not in self._restoring:
                self._prefills = [each for each in self._prefills if each[0] is not request]
                self._close(request, End.REVOKED)

    def _compute(self, now):
        if self._prefills:
            request, start = self._prefills.pop(0)
            batch = self._policy.launch_prefill([request], None, len(request.tokens) - start, now)
            runs = [self._model.forward(self._rows[request].slots, start, request.tokens[start:])[-1:]]
        elif requests := self._policy.next_batch(now):
            batch, runs = self._policy.launch(requests, now), list(map(self._verify, requests))
        else:
            return False
        assert self._ranks.count == 1 or all(each == runs for each in self._ranks.all(runs)), "the ranks differ"
        finished = [each for each, run in zip(batch.requests, runs, strict=True) if self._emit(each, run)]
        for request in self._policy.commit(batch, runs, finished, 0.001, now):
            self._close(request, End.EXPIRED)
        for request in finished:
            self._close(request, End.FINISHED)
        return True

    def _verify(self, request):
        inputs = [request.tokens[-1], *request.proposals]
        after = self._model.forward(self._rows[request].slots, len(request.tokens) - 1, inputs)
        return after[: next(at for at, token in enumerate([*request.proposals, None]) if token != after[at]) + 1]

    def _emit(self, request, run):
        ends = len(request.tokens) + len(run) == request.max_length
        self._mailbox.send(RELAY, Output(self._spec.stage, [request.request], msgspec.msgpack.encode((run, ends))))
        return ends

    def _close(self, request, end):
        self._policy.close(request, end, Resume(), keeps_slots=True)

    def _write_back(self, now):
        holdings = self._policy.holdings
        spans, released = holdings.plan_write_back(now, self._copier.room)
        if spans:
            slots = [slot for request, start, end in spans for slot in self._rows[request].slots[start:end]]
            pages = [page for request, start, end in spans for page in request.pages_to_write(start, end)]
            self._copier.write_back(slots, pages, holdings.write_back_ended)
        for request in released:
            self._table.release(self._rows.pop(request))
        if progress := holdings.take_progress():
            self._mailbox.send(RELAY, progress)


def run(argument, meeting_place, descriptor=None):
    assignment, info = argument
    assert "secret" not in repr(assignment), "an API key has left the router"
    stage, deployment, name = assignment.worker.stage, assignment.deployment, info.address.worker_id
    ranks = _GlooRanks(meeting_place, info.rank, info.address.ranks) if info.address.ranks > 1 else OneRank()
    model, usage = _Model(info.rank), Usage(name, stage)
    size = deployment.arena_pages(stage), TOKEN_BYTES
    arena = RemoteArena(info.permit, *size) if info.permit else HostArena(descriptor, *size, _CPU)
    dma = DmaWorker(PoolRecords(Records([Rows(model.planes)])), arena, chunk_bytes=16 * TOKEN_BYTES)
    spec = ready(stage, batch_limit=2, num_slots=SLOTS, round_s=0.001)
    Counter("sglang:toy_starts", "Processes.", ["worker", "rank"]).labels(name, info.rank).inc()
    usage.take_rises = MetricsReader().take
    mailbox = Mailbox(info.address, spec, usage, ranks)
    copier = PoolCopier(Transfers(dma, mailbox, ranks, usage), _CPU, InlineStream())
    loop = partial(Drafter, name) if stage is DRAFT else _Target
    loop(deployment.policy, spec, model, copier, mailbox, ranks, usage).run()
