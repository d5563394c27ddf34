"""Whole workloads through the core in virtual time."""

import random
import statistics
from itertools import pairwise

import pytest

from sglang_nebula.policy.settings import Policy
from sglang_nebula.protocol.stage import Stage
from support.frontend import Frontend, layout, ready
from support.virtual import VirtualCluster


def run_load(specs, requests, *, prompt_tokens=8, new_tokens=60, **policy):
    frontend = Frontend(Policy(**policy), num_pages=20_000)
    cluster = VirtualCluster(frontend, specs, random.Random(0))
    for index in range(requests):
        frontend.admit([index] * prompt_tokens, new_tokens)
    cluster.run()
    assert len(frontend.outputs) == requests
    return cluster


@pytest.mark.parametrize(("drafters", "targets"), [(2, 2), (1, 3)])
def test_all_workers_serve_and_requests_move_and_regroup(drafters, targets):
    cluster = run_load(layout(drafters, targets, batch_limit=4), requests=23)
    assert all(len(worker.history) > 10 for worker in cluster.workers.values())
    assert cluster.frontend.core.counters.migrations > 0
    assert cluster.frontend.core.counters.regrouped_batches > 0


def test_a_loaded_worker_starts_each_batch_as_the_last_one_ends():
    specs = {"d": ready(Stage.DRAFT, batch_limit=32, round_s=0.02), "t": ready(Stage.TARGET, batch_limit=8)}
    starts = [start for start, _ in run_load(specs, requests=96).workers["t"].history]
    middle = starts[len(starts) // 5 : len(starts) * 3 // 5]
    assert middle[-1] - middle[0] == pytest.approx(0.01 * (len(middle) - 1))


def test_a_lone_request_stays_where_its_kv_is():
    counters = run_load(layout(2, 2), requests=1).frontend.core.counters
    assert (counters.migrations, counters.restored_bytes) == (0, 0)


def test_each_position_is_written_back_once():
    counters = run_load(layout(2, 2, batch_limit=3), requests=10).frontend.core.counters
    target_kv = 10 * (8 + 60 - 1) * 1000
    assert target_kv < counters.written_back_bytes <= 2 * target_kv


def test_full_restore_moves_the_whole_context_every_round():
    def restored(full):
        cluster = run_load(layout(2, 2, batch_limit=3), requests=10, prompt_tokens=200, restore_full=full)
        steps = sum(len(epochs) for worker in cluster.workers.values() for _, epochs in worker.history)
        return cluster.frontend.core.counters.restored_bytes / 1000, steps - 2 * 10

    (missing, _), (full, rounds) = restored(False), restored(True)
    assert full >= 199 * rounds
    assert missing < full / 10


def test_long_prompts_are_prefilled_in_chunks_by_both_stages_at_once():
    cluster = run_load(layout(1, 1), requests=1, prompt_tokens=100, new_tokens=8, prefill_chunk=25)
    for worker in cluster.workers.values():
        assert [start for start, _ in worker.history[:4]] == pytest.approx([0, 0.01, 0.02, 0.03])


def test_a_prefix_without_draft_kv_is_caught_up_once_for_all_later_requests():
    frontend = Frontend(Policy(), share_prompts=True)
    cluster = VirtualCluster(frontend, layout(1, 1), random.Random(0))
    computed = []
    for speculate in (False, True, True):
        frontend.admit(range(100), 3, cluster.now, speculate)
        cluster.run()
        computed.append([worker.recomputed for worker in cluster.workers.values()])
        for worker in cluster.workers.values():
            worker.recomputed = 0
    (cold_draft, cold_target), (lagging_draft, warm_target), (warm_draft, _) = computed
    assert (cold_draft, lagging_draft, warm_draft) == (0, 101, 2)
    assert cold_target > 100 > 5 > warm_target


@pytest.mark.parametrize("requests", [1, 4, 16])
def test_a_long_prefill_does_not_stall_requests_that_other_targets_can_serve(requests):
    frontend = Frontend(Policy(prefill_chunk=5000), num_pages=20_000)
    specs = layout(1, 3, batch_limit=16, num_slots=10_000)
    cluster = VirtualCluster(frontend, specs, random.Random(0))
    decoding = [frontend.admit([index] * 8, 200) for index in range(requests)]
    cluster.at(0.2, lambda: frontend.admit(range(5000), 1, cluster.now))  # half a second on one target
    cluster.run()
    targets = [worker for name, worker in cluster.workers.items() if name.startswith("target")]
    for request in decoding:
        starts = sorted(start for each in targets for start, epochs in each.history if request.epoch in epochs)
        if not any({request.epoch, requests + 1} <= set(epochs) for each in targets for _, epochs in each.history):
            assert max(later - earlier for earlier, later in pairwise(starts)) < 0.1


def test_a_batch_that_cannot_be_filled_yet_waits_for_the_requests_to_come():
    specs = layout(0, 3, batch_limit=4) | {"d": ready(Stage.DRAFT, batch_limit=32, round_s=0.03)}
    sizes = [len(epochs) for _, epochs in run_load(specs, requests=64).workers["d"].history]
    assert statistics.median(sizes) >= 28
