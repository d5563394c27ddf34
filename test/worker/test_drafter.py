"""Real drafters, with their policy, proposer and DMA workers, around a toy model. The test is router and target."""

import contextlib
import os
import random
import select
import threading
from collections import Counter, deque
from dataclasses import dataclass
from itertools import count

import pytest

from sglang_nebula.draft.drafter import Drafter
from sglang_nebula.draft.model_proposer import ModelProposer, PoolCopier
from sglang_nebula.kv.arena import HostArena, create_arena
from sglang_nebula.kv.dma import DmaWorker
from sglang_nebula.kv.streams import InlineStream
from sglang_nebula.policy.settings import Policy
from sglang_nebula.policy.worker.usage import Usage
from sglang_nebula.protocol.leases import BLOCK_TOKENS, DraftLease, Grant, HostKv, Progress, Revoke
from sglang_nebula.protocol.rounds import Asks
from sglang_nebula.protocol.routes import ROUTER
from sglang_nebula.protocol.sampling import Sampling
from sglang_nebula.protocol.stage import DRAFT
from sglang_nebula.protocol.tokens import pack
from sglang_nebula.worker.ranks import OneRank
from sglang_nebula.worker.transfers import Transfers
from support.specs import ready
from support.streams import HastyStream, LateStream
from support.toy import ToyModel, logit_table, plain_text

TABLE, NUM_REQUESTS = logit_table(40), 24
PAGES, SLOTS = 2 * BLOCK_TOKENS * NUM_REQUESTS, 128  # a device holds only a few requests, so its slots are reused


class Mailbox:
    """It never waits, and its clock goes by steps."""

    def __init__(self, doorbell, sent):
        self.doorbell, self.mail, self._sent, self._steps = doorbell, [], sent, count()

    def receive(self, until, is_done):
        mail, self.mail = self.mail, []
        return next(self._steps) * 0.01, mail

    def send(self, address, message):
        self._sent.append((address, message))

    def send_all(self, messages):
        self._sent.extend(messages)


@dataclass
class Request:
    number: int
    tokens: list[int]
    sampling: Sampling
    num_host_tokens: int = 0
    lease: int = 0
    rounds_left: int = 0
    drafter: int = 0
    is_over: bool = False


class Pool:
    """Two drafters, whose batches end only when `may_end` says so."""

    def __init__(self, stack, policy, *, make_stream=LateStream, page_size=1):
        self.drafters, self.mailboxes, self.usages, self.models = [], [], [], []
        self.sent, self.by_lease, self.seen, self.rng = deque(), {}, Counter(), random.Random(0)
        self.may_end, self._leases = lambda: True, count(1)
        descriptor, self._doorbell = create_arena("test", PAGES, 32), os.eventfd(0, os.EFD_NONBLOCK)
        stack.callback(os.close, descriptor)
        stack.callback(os.close, self._doorbell)
        for name in ("draft-0", "draft-1"):
            model, mailbox = ToyModel(TABLE, SLOTS + page_size), Mailbox(self._doorbell, self.sent)
            pool, usage, ranks = model.records(), Usage(name, DRAFT), OneRank()
            arena = HostArena(descriptor, PAGES, pool.tokens.num_bytes, model.device)
            dma = DmaWorker(pool, arena, chunk_bytes=16 * 32, make_stream=make_stream)
            stack.callback(dma.close)
            copier = PoolCopier(Transfers(dma, mailbox, ranks, usage), model.device, InlineStream())
            spec = ready(DRAFT, batch_limit=2, num_slots=SLOTS, num_rows=4, page_size=page_size, round_s=0.001)
            self.drafters.append(Drafter(name, policy, spec, self._proposer(model), copier, mailbox, ranks, usage))
            self.mailboxes.append(mailbox)
            self.usages.append(usage)
            self.models.append(model)

    def _proposer(self, model):
        proposer = ModelProposer(model, 4, 40)
        launch = proposer.launch
        proposer.launch = lambda jobs: launch(jobs)._replace(has_ended=lambda: self.may_end())
        return proposer

    def lease(self, request, drafter, rounds):
        request.lease, request.drafter, request.rounds_left = next(self._leases), drafter, rounds
        self.by_lease[request.lease] = request
        kv = HostKv([2 * request.number, 2 * request.number + 1], request.num_host_tokens)
        lease = DraftLease(request.lease, request.number, pack(request.tokens), request.sampling, kv, rounds)
        self.mailboxes[drafter].mail.append((ROUTER, Grant(draft_leases=[lease])))
        self._ask(request, [])

    def run_until(self, condition):
        while not condition():
            for drafter in self.drafters:
                drafter.step()
            while self.sent:
                self._receive(*self.sent.popleft())
            if select.select([self._doorbell], [], [], 0.0005)[0]:
                os.eventfd_read(self._doorbell)

    def serve(self):
        """Run a workload with moves and aborts, and return whether every draft was the model's own text."""
        for number in range(NUM_REQUESTS):
            prompt = self.rng.choices(range(40), k=self.rng.randint(1, 25))
            options = {"temperature": number % 2, "frequency_penalty": number % 4 // 2, "seed": number}
            self.lease(Request(number, prompt, Sampling(prompt_length=len(prompt), **options)), number % 2, 2)
            self.run_until(lambda: len(self.by_lease) < 8)
        self.run_until(lambda: not self.by_lease)
        return not self.seen["wrong drafts"]

    def _ask(self, request, news):
        asks = Asks()
        asks.add(request.lease, request.lease, 0, len(request.tokens) - len(news), pack(news), 0, 4)
        self.mailboxes[request.drafter].mail.append((f"target-{request.number % 3}", asks))

    def _receive(self, address, message):
        if isinstance(message, Progress):
            for update in message.updates:
                request = self.by_lease[update.lease]
                request.num_host_tokens = update.num_host_tokens
                if update.end:
                    self._ended(self.by_lease.pop(update.lease))
            return
        for lease, tokens in zip(message.leases, message.tokens, strict=True):
            request = self.by_lease[lease]
            assert address == f"target-{request.number % 3}"
            if not request.is_over:
                self._judge(request, tokens)

    def _judge(self, request, tokens):
        self.seen["drafts"] += 1
        self.seen["wrong drafts"] += tokens != plain_text(TABLE, request.tokens, request.sampling, 4)
        run = [*tokens[: self.rng.randint(0, 4)], self.rng.randrange(40)]
        request.tokens += run
        request.rounds_left -= 1
        is_aborted = request.number % 3 == 0 and self.rng.random() < 0.3
        request.is_over = is_aborted or len(request.tokens) >= request.sampling.prompt_length + 24
        if request.rounds_left:
            self._ask(request, run)
            if request.is_over:
                self.seen["revoked"] += 1
                self.mailboxes[request.drafter].mail.append((ROUTER, Revoke({request.lease: None})))

    def _ended(self, request):
        if not request.is_over:
            self.lease(request, self.rng.randrange(2), self.rng.randint(1, 3))


@pytest.fixture
def stack():
    with contextlib.ExitStack() as stack:
        yield stack


@pytest.mark.parametrize(("restore_full", "page_size"), [(False, 1), (False, 8), (True, 1)])
def test_late_copies_aborts_and_reused_slots_change_no_draft(stack, restore_full, page_size):
    pool = Pool(stack, Policy(prefill_chunk=10, restore_full=restore_full), page_size=page_size)
    pool.may_end = lambda: pool.rng.random() < 0.5
    assert pool.serve()
    assert pool.seen["drafts"] > 4 * NUM_REQUESTS
    assert pool.seen["revoked"] > 0
    for drafter, usage in zip(pool.drafters, pool.usages, strict=True):
        assert usage.counters.restored_bytes > 0
        assert drafter.policy.holdings.is_idle
        assert usage.num_draft_slots == 0


def test_a_missing_wait_does_change_drafts(stack):
    assert not Pool(stack, Policy(prefill_chunk=10), make_stream=HastyStream).serve()


def test_the_next_batch_is_restored_while_the_current_one_computes(stack):
    pool, (running, moved) = Pool(stack, Policy()), (Request(number, [5] * 9, Sampling()) for number in range(2))
    pool.lease(moved, 1, 1)
    moved.is_over = True
    pool.run_until(lambda: not pool.by_lease)

    pool.may_end, moved.is_over = lambda: False, False
    pool.lease(running, 0, 1)
    pool.run_until(lambda: pool.models[0].passes)
    pool.lease(moved, 0, 1)
    pool.run_until(lambda: pool.usages[0].counters.restored_bytes)
    assert (pool.usages[0].counters.restored_bytes, pool.seen["drafts"]) == (8 * 32, 0)

    pool.may_end = lambda: True
    pool.run_until(lambda: pool.seen["drafts"] >= 2)
    assert not pool.seen["wrong drafts"]


def test_only_a_step_learns_that_a_copy_has_ended(stack):
    """A drafter with clients starts copies on the model's stream. Its other role must not hear of an end there."""
    pool, ended = Pool(stack, Policy(), make_stream=lambda device: InlineStream()), []
    drafter = pool.drafters[0]
    drafter._copier.restore([1], [1], ended.append)
    assert select.select([pool.mailboxes[0].doorbell], [], [])[0]
    drafter.move_kv(0.0)
    assert not ended
    drafter.step()
    assert len(ended) == 1


@pytest.mark.parametrize("failing", ["compute", "copy"])
def test_a_failure_on_any_thread_stops_the_worker(stack, failing):
    def fail(*args):
        raise OSError(f"broken on {threading.current_thread().name}")

    class BrokenStream(InlineStream):
        submit = fail

    pool = Pool(stack, Policy(), make_stream=(lambda device: BrokenStream()) if failing == "copy" else LateStream)
    if failing == "compute":
        pool.models[0].decode = fail
    with pytest.raises(OSError, match="broken on MainThread" if failing == "compute" else "broken on write-back"):
        pool.serve()
