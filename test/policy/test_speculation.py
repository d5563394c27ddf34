"""Depth, probes, selection and shared devices, in virtual time."""

from collections import Counter
from statistics import fmean

import pytest

from sglang_nebula.policy.worker.outcomes import RANK_SHARES
from sglang_nebula.protocol.stage import DRAFT, TARGET
from support.modelled import layout, ready, serve


def on_one_device(requests, acceptance, *, new_tokens=200, free_tokens=8, **policy):
    """A draft step takes a tenth of a target's, whose first 8 tokens are free."""
    specs = {
        "d": ready(DRAFT, batch_limit=64, round_s=0.004, device="0"),
        "t": ready(TARGET, batch_limit=64, free_tokens=free_tokens, device="0"),
    }
    return serve(specs, requests, acceptance=acceptance, new_tokens=new_tokens, **policy)


def mean_depth(server, keep):
    return fmean(depth for time, request, depth in server.depths if keep(time, request))


@pytest.mark.parametrize("requests", [1, 3, 16])
@pytest.mark.parametrize("acceptance", [0.0, 0.5, 0.9])
def test_adaptive_depth_keeps_up_with_the_best_fixed_one_and_with_plain_decoding(requests, acceptance):
    new_tokens = max(600 // requests, 100)  # enough to even out the luck of the draws
    fixed = [on_one_device(requests, acceptance, new_tokens=new_tokens, depth=depth).seconds for depth in range(5)]
    adaptive = on_one_device(requests, acceptance, new_tokens=new_tokens, adaptive=True).seconds
    assert adaptive < 1.1 * min(fixed)
    assert adaptive < fixed[0] / 0.97


@pytest.mark.parametrize("acceptance", [0.0, 0.9])
def test_at_128_clients_too_it_is_hardly_slower_than_plain_decoding(acceptance):
    plain, adaptive = (
        on_one_device(128, acceptance, new_tokens=40, **each).seconds for each in ({"depth": 0}, {"adaptive": True})
    )
    assert adaptive < plain / 0.95


def test_under_load_no_request_visits_a_drafter():
    server = on_one_device(16, 0.9, adaptive=True)
    assert sum(each.size for each in server.passes("d")) < 16
    assert server.counters.plain_steps > 16 * 190


def test_probes_bring_a_draft_back_once_it_turns_good():
    server = on_one_device(1, lambda request, now: 0.95 * (now > 2), new_tokens=900, adaptive=True)
    steps_while_useless = sum(0.5 < time < 2 for time, _, _ in server.depths)
    assert steps_while_useless > 0.97 * 1.5 / 0.01
    assert mean_depth(server, lambda time, request: time > 3.5) > 3.5
    assert server.counters.probes > 0


def test_each_request_gets_a_depth_of_its_own():
    server = on_one_device(2, lambda request, now: 0.95 if request == 1 else 0.0, new_tokens=400, adaptive=True)
    end = max(time for time, request, _ in server.depths if request == 1)
    good, bad = (mean_depth(server, lambda time, request, it=each: request == it and time < end) for each in (1, 2))
    assert good > bad + 1


def test_selection_drops_proposals_only_when_verifying_them_costs_something():
    whole, trimmed = (on_one_device(8, 0.6, selective=selective) for selective in (False, True))
    assert trimmed.seconds < 0.8 * whole.seconds
    assert on_one_device(8, 0.6, selective=True, free_tokens=64).counters.dropped_proposals == 0


def test_a_shared_device_serves_all_requests_in_one_batch_and_never_idles():
    server = on_one_device(6, 1.0, new_tokens=101, free_tokens=64)
    assert Counter(each.size for each in server.passes("t")) == {6: 21}
    assert server.seconds < 21 * 0.014 + 0.01


def test_a_drafter_does_not_keep_the_target_on_its_device_idle():
    drafter = {"draft-0": ready(DRAFT, batch_limit=32, round_s=0.002, device="0")}
    server = serve(layout(1, 2, devices=2, batch_limit=4) | drafter, 32)
    shared, alone = (len(server.passes(f"target-{index}")) for index in range(2))
    assert shared > 0.6 * alone


def test_a_slow_drafter_gives_way_to_the_targets_on_its_device():
    drafter = {"draft-0": ready(DRAFT, batch_limit=8, round_s=0.012, device="0")}
    server = serve(layout(1, 3, devices=2, batch_limit=2) | drafter, 20, acceptance=0.8, new_tokens=64)
    assert all(len(server.passes(f"target-{index}")) > 10 for index in range(3))


def test_adaptive_requests_that_a_drafter_has_no_room_for_take_plain_steps():
    specs = {
        "d": ready(DRAFT, batch_limit=16, round_s=0.004, num_slots=500, link=1e5),
        "t": ready(TARGET, batch_limit=16),
    }
    plain, adaptive = (
        serve(specs, 16, acceptance=0.9, new_tokens=200, **policy) for policy in ({"depth": 0}, {"adaptive": True})
    )
    assert adaptive.counters.plain_steps > 1000
    assert adaptive.seconds < 1.2 * plain.seconds


def test_lookaheads_of_a_right_draft_are_all_reused_and_of_a_wrong_one_only_its_other_choices():
    specs = {"d": ready(DRAFT, round_s=0.006), "t": ready(TARGET)}
    right, wrong = (serve(specs, 2, acceptance=each, new_tokens=200, overlap="on") for each in (1.0, 0.0))
    assert right.counters.reused_lookaheads > 70 > 0 == right.counters.rolled_back_lookaheads
    hits, misses = wrong.counters.reused_lookaheads, wrong.counters.rolled_back_lookaheads
    assert misses > 70
    assert 0 < hits / (hits + misses) < sum(RANK_SHARES)
    assert right.seconds < 1.1 * 0.01 * 200 / 5
