"""Where requests run, when they move, and what that costs, in virtual time."""

import statistics

import pytest

from sglang_nebula.protocol.stage import DRAFT, TARGET
from support.modelled import TOKEN_BYTES, Server, layout, ready, serve

any_lease = pytest.mark.parametrize("lease_rounds", [None, 1, 3])


@pytest.mark.parametrize(("drafters", "targets"), [(2, 2), (1, 3)])
def test_with_leases_of_one_round_all_workers_serve_and_requests_move_and_regroup(drafters, targets):
    server = serve(layout(drafters, targets, batch_limit=4), 23, lease_rounds=1)
    assert all(len(server.passes(name)) > 10 for name in server.workers)
    assert server.counters.migrations > 0
    assert server.counters.regrouped_batches > 0


@pytest.mark.parametrize(("drafters", "targets"), [(2, 2), (1, 3)])
def test_under_even_load_batches_regroup_and_no_request_moves(drafters, targets):
    server = serve(layout(drafters, targets, batch_limit=4), 24, new_tokens=400, acceptance=1.0)
    assert server.seconds > 1.5, "the load has been reviewed several times"
    assert all(len(server.passes(name)) > 10 for name in server.workers)
    assert (server.counters.migrations, server.counters.restored_bytes) == (0, 0)


def with_a_late_worker(stage, **spec):
    """That stage is the bottleneck, and gets a second worker when all requests have their leases."""
    specs = {str(each): ready(each, batch_limit=32, round_s=0.002) for each in (DRAFT, TARGET)}
    specs[stage] = ready(stage, batch_limit=4, **spec)
    server = Server(specs, 24, new_tokens=600)
    server.clock.at(0.5, lambda: server.add_worker("late", specs[stage]))
    return server.serve(), serve(specs, 24, new_tokens=600)


@pytest.mark.parametrize("stage", [DRAFT, TARGET])
def test_under_uneven_load_requests_move_once_and_take_their_kv_along(stage):
    helped, alone = with_a_late_worker(stage)
    assert 10 <= helped.counters.migrations <= 14
    assert helped.counters.restored_bytes > 0
    assert all(each.rounds == each.size for each in helped.passes("late")), "nothing is prefilled again"
    assert helped.seconds < 0.65 * alone.seconds


def test_no_request_moves_over_a_link_that_would_take_longer_than_it_saves():
    helped, _ = with_a_late_worker(TARGET, link=2e4)
    assert helped.counters.migrations == 0


def test_a_faster_worker_gets_more_leases():
    specs = {"d": ready(DRAFT, batch_limit=64, round_s=0.002), "slow": ready(TARGET, batch_limit=4)}
    server = serve(specs | {"fast": ready(TARGET, batch_limit=4, round_s=0.005)}, 48)
    assert [len({each for _, batch in server.batches[name] for each in batch}) for name in ("slow", "fast")] == [16, 32]


@any_lease
def test_a_loaded_worker_starts_each_batch_as_the_last_one_ends(lease_rounds):
    specs = {"d": ready(DRAFT, batch_limit=32, round_s=0.02), "t": ready(TARGET, batch_limit=8)}
    starts = [each.start for each in serve(specs, 96, lease_rounds=lease_rounds).passes("t")]
    middle = starts[len(starts) // 5 : len(starts) * 3 // 5]
    assert middle[-1] - middle[0] == pytest.approx(0.01 * (len(middle) - 1))


@any_lease
def test_a_lone_request_stays_where_its_kv_is(lease_rounds):
    counters = serve(layout(2, 2), 1, lease_rounds=lease_rounds).counters
    assert (counters.migrations, counters.restored_bytes) == (0, 0)


@any_lease
def test_each_position_is_written_back_once(lease_rounds):
    counters = serve(layout(2, 2, batch_limit=3), 10, lease_rounds=lease_rounds).counters
    target_kv = 10 * (8 + 60 - 1) * TOKEN_BYTES
    assert target_kv < counters.written_back_bytes <= 2 * target_kv


def test_full_restore_moves_the_whole_context_every_round():
    missing, full = (
        serve(layout(2, 2, batch_limit=3), 10, prompt_tokens=200, lease_rounds=1, restore_full=each)
        for each in (False, True)
    )
    steps = sum(each.rounds for each in full.records.passes) - 10  # a drafter's first round is a prefill
    assert full.counters.restored_bytes >= 199 * steps * TOKEN_BYTES
    assert missing.counters.restored_bytes < full.counters.restored_bytes / 10


def test_long_prompts_are_prefilled_in_chunks_by_both_stages_at_once():
    server = serve(layout(1, 1), 1, prompt_tokens=100, new_tokens=8, prefill_chunk=25)
    for name in server.workers:
        assert [each.start for each in server.passes(name)[:4]] == pytest.approx([0, 0.01, 0.02, 0.03], abs=1e-6)


def test_a_group_that_cannot_be_filled_yet_waits_for_the_requests_to_come():
    specs = layout(0, 3, batch_limit=4) | {"d": ready(DRAFT, batch_limit=32, round_s=0.03)}
    passes = serve(specs, 64, lease_rounds=1).passes("d")
    assert statistics.median(each.size for each in passes) >= 28
    assert max(each.end - each.start for each in passes[3:]) == pytest.approx(0.03), "no catching up is a prefill"


def test_requests_beyond_a_targets_memory_wait_and_are_not_swapped():
    """There is room for about 8 of 24, and the link takes five rounds to restore one."""
    specs = {"d": ready(DRAFT, batch_limit=4), "t": ready(TARGET, batch_limit=4, num_slots=1000, link=2e6)}
    assert serve(specs, 24, new_tokens=200).counters.restored_bytes < 24 * 208 * TOKEN_BYTES / 3


def test_length_aware_admission_swaps_more_of_those_and_still_finishes_sooner():
    specs = {"d": ready(DRAFT, batch_limit=4), "t": ready(TARGET, batch_limit=4, num_slots=1000, link=2e6)}
    reserving, aware = (serve(specs, 24, new_tokens=200, length_aware=each) for each in (False, True))
    assert reserving.counters.restored_bytes < aware.counters.restored_bytes < 24 * 208 * TOKEN_BYTES / 2
    assert aware.seconds < 0.8 * reserving.seconds
