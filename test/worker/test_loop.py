"""The real core, sockets, worker loops, drafter, verifier and DMA workers, around a toy model."""

import contextlib
import os
import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from sglang_nebula.cluster.sockets import Hub, Link
from sglang_nebula.kv.arena import HostArena, create_arena
from sglang_nebula.kv.dma import DmaWorker
from sglang_nebula.kv.streams import InlineStream
from sglang_nebula.policy.settings import Policy
from sglang_nebula.protocol.stage import Stage
from sglang_nebula.worker.drafter import ModelDrafter
from sglang_nebula.worker.loop import Worker
from sglang_nebula.worker.verifier import Verifier
from support import reference
from support.frontend import Frontend, ready
from support.streams import HastyStream, LateStream
from support.toy import ToyModel, logit_table, logits_after

TABLE = logit_table(40)
PAGES, SLOTS = 2048, 128  # a device holds only two or three requests, so its slots are reused all the time


class Cluster:
    def __init__(self, stack, policy, *, make_stream=LateStream, page_size=1, wrap=lambda compute: compute):
        self.frontend, self.hub = Frontend(policy, PAGES, share_prompts=True), Hub()
        self.workers, self.runs = [], []
        stack.callback(self.hub.close)
        threads = stack.enter_context(ThreadPoolExecutor(4))
        for stage in Stage:
            descriptor = create_arena("test", PAGES, 32)
            stack.callback(os.close, descriptor)
            for index in range(2):
                model = ToyModel(TABLE, SLOTS + page_size)
                arena = HostArena(descriptor, PAGES, model.planes.token_shape, model.device)
                dma = DmaWorker(model.planes, arena, chunk_bytes=16 * 32, make_stream=make_stream)
                compute = ModelDrafter(model, policy.depth, 40) if stage is Stage.DRAFT else Verifier(model)
                spec = ready(stage, batch_limit=2, num_slots=SLOTS, page_size=page_size, round_s=0.001)
                worker = Worker(Link(self.hub.invite(f"{stage}-{index}")), spec, wrap(compute), dma, InlineStream())
                self.workers.append(worker)
                self.runs.append(threads.submit(worker.run))
                stack.callback(worker.stop)
        self.run_until(lambda: len(self.frontend.core.workers) == 4)

    def run_until(self, condition):
        deadline = time.monotonic() + 60
        while not condition():
            assert time.monotonic() < deadline
            for worker_id, command in self.frontend.core.plan(time.monotonic()):
                self.hub.send(worker_id, command)
            self.hub.socket.poll(5)
            for worker_id, report in self.hub.receive():
                self.frontend.receive(worker_id, report, time.monotonic())
            for run in self.runs:
                if run.done():
                    run.result()

    def serve(self):
        """Run a workload with aborts, and return whether every answer was the model's own."""
        rng, core = random.Random(0), self.frontend.core
        prompts = [[rng.randrange(40) for _ in range(rng.randint(1, 25))] for _ in range(6)]
        kept = []
        for seed in range(24):
            request = self.frontend.admit(rng.choice(prompts), 24, time.monotonic(), temperature=seed % 2, seed=seed)
            until = time.monotonic() + rng.random() * 0.03
            self.run_until(lambda until=until: time.monotonic() > until)
            if seed % 3 == 0 and not request.removed:
                self.frontend.end(request)
            else:
                kept.append(request)
        self.run_until(lambda: not core.requests and not core.has_batches)
        return all(
            token == reference.scores(logits_after(TABLE, each.tokens[:at]), each.sampling, each.tokens[:at]).argmax()
            for each in kept
            for at, token in enumerate(each.tokens)
            if at >= each.sampling.prompt_length
        )


@pytest.fixture
def stack():
    with contextlib.ExitStack() as stack:
        yield stack


@pytest.mark.parametrize(("restore_full", "page_size"), [(False, 1), (False, 8), (True, 1)])
def test_late_copies_aborts_and_reused_slots_change_no_answer(stack, restore_full, page_size):
    cluster = Cluster(stack, Policy(prefill_chunk=10, restore_full=restore_full), page_size=page_size)
    assert cluster.serve()
    frontend = cluster.frontend
    assert frontend.accepted == frontend.proposed > 0, "the draft is the target, so only bad KV is ever rejected"
    assert frontend.core.counters.migrations > 0
    frontend.assert_idle()
    cluster.run_until(lambda: not any(len(worker.sequences) for worker in cluster.workers))


def test_a_missing_wait_does_change_answers(stack):
    assert not Cluster(stack, Policy(prefill_chunk=10), make_stream=HastyStream).serve()


def test_the_next_batch_is_restored_while_the_current_one_computes(stack):
    computing, overlaps = set(), []

    def slow(compute):
        def run(jobs):
            computing.add(compute._model.planes)
            time.sleep(0.01)
            computing.remove(compute._model.planes)
            return compute(jobs)

        return run

    cluster = Cluster(stack, Policy(restore_full=True), wrap=slow)
    for dma in (worker._dma for worker in cluster.workers):
        restore = dma._restore_chunk
        dma._restore_chunk = lambda *args, d=dma, r=restore: (overlaps.append(d._planes in computing), r(*args))
    assert cluster.serve()
    assert any(overlaps)


@pytest.mark.parametrize("failing", ["compute", "copy"])
def test_a_failure_on_any_thread_stops_the_worker(stack, failing):
    def fail(*args):
        raise OSError(f"broken on {threading.current_thread().name}")

    class BrokenStream(InlineStream):
        submit = fail

    fault = {"wrap": lambda compute: fail} if failing == "compute" else {"make_stream": lambda _: BrokenStream()}
    with pytest.raises(OSError, match="broken"):
        Cluster(stack, Policy(), **fault).serve()
