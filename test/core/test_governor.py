"""Depth, selection, admission and shared devices, in virtual time."""

import random
from collections import Counter
from statistics import fmean

import pytest

from sglang_nebula.policy.worker.throughput import Throughput
from sglang_nebula.policy.settings import Policy
from sglang_nebula.protocol.stage import Stage
from support.frontend import Frontend, layout, ready
from support.virtual import VirtualCluster, plain_decode


def serve(requests, acceptance, *, new_tokens=200, specs=None, free_tokens=8, **policy):
    """By default on one device, where a draft step takes a tenth of a target's, whose first 8 tokens are free."""
    specs = specs or {
        "d": ready(Stage.DRAFT, batch_limit=64, round_s=0.004, device="0"),
        "t": ready(Stage.TARGET, batch_limit=64, num_slots=50_000, free_tokens=free_tokens, device="0"),
    }
    frontend = Frontend(Policy(**policy), num_pages=50_000)
    chance = acceptance if callable(acceptance) else lambda cluster, epoch: acceptance
    cluster = VirtualCluster(frontend, specs, random.Random(0), acceptance=lambda epoch: chance(cluster, epoch))
    for index in range(requests):
        frontend.admit([index] * 8, new_tokens)
    cluster.run()
    assert frontend.outputs == {index + 1: plain_decode([index] * 8, new_tokens) for index in range(requests)}
    frontend.assert_idle()
    return cluster


def mean_depth(cluster, keep=lambda time, epoch: True):
    return fmean(depth for time, epoch, depth in cluster.workers["t"].depths if keep(time, epoch))


@pytest.mark.parametrize("requests", [1, 3, 16])
@pytest.mark.parametrize("acceptance", [0.0, 0.5, 0.9])
def test_adaptive_depth_keeps_up_with_the_best_fixed_one_and_with_plain_decoding(requests, acceptance):
    new_tokens = max(600 // requests, 100)  # enough to even out the luck of the draws
    fixed = [serve(requests, acceptance, new_tokens=new_tokens, depth=depth).now for depth in range(5)]
    adaptive = serve(requests, acceptance, new_tokens=new_tokens, adaptive=True).now
    assert adaptive < 1.1 * min(fixed)
    assert adaptive < fixed[0] / 0.97


@pytest.mark.parametrize("acceptance", [0.0, 0.9])
def test_at_128_clients_too_it_is_hardly_slower_than_plain_decoding(acceptance):
    plain, adaptive = (serve(128, acceptance, new_tokens=40, **each).now for each in ({"depth": 0}, {"adaptive": True}))
    assert adaptive < plain / 0.95


def test_under_load_no_request_visits_a_drafter():
    cluster = serve(16, 0.9, adaptive=True)
    drafted = sum(len(epochs) for _, epochs in cluster.workers["d"].history)
    assert drafted < 16
    assert cluster.frontend.core.counters.plain_steps > 16 * 190


def test_probes_bring_a_draft_back_once_it_turns_good():
    cluster = serve(1, lambda cluster, epoch: 0.95 * (cluster.now > 2), new_tokens=900, adaptive=True)
    steps_while_useless = sum(0.5 < time < 2 for time, _, _ in cluster.workers["t"].depths)
    assert steps_while_useless > 0.97 * 1.5 / 0.01
    assert mean_depth(cluster, lambda time, epoch: time > 3.5) > 3.5
    assert cluster.frontend.core.counters.probes > 0


def test_each_request_gets_a_depth_of_its_own():
    cluster = serve(2, lambda cluster, epoch: 0.95 if epoch == 1 else 0.0, new_tokens=400, adaptive=True)
    end = max(time for time, epoch, _ in cluster.workers["t"].depths if epoch == 1)
    good, bad = (mean_depth(cluster, lambda time, epoch, e=each: epoch == e and time < end) for each in (1, 2))
    assert good > bad + 1


def test_selection_drops_proposals_only_when_verifying_them_costs_something():
    whole, trimmed = (serve(8, 0.6, selective=selective) for selective in (False, True))
    assert trimmed.now < 0.8 * whole.now
    assert serve(8, 0.6, selective=True, free_tokens=64).frontend.core.counters.dropped_proposals == 0


def test_a_shared_device_serves_all_requests_in_one_batch_and_never_idles():
    cluster = serve(6, 1.0, new_tokens=101, free_tokens=64)
    assert Counter(len(epochs) for _, epochs in cluster.workers["t"].history) == {6: 21}
    assert cluster.now < 21 * 0.014 + 0.01


def test_a_drafter_does_not_keep_the_target_on_its_device_idle():
    cluster = serve(
        32,
        0.7,
        new_tokens=60,
        specs=layout(1, 2, devices=2, batch_limit=4)
        | {"draft-0": ready(Stage.DRAFT, batch_limit=32, round_s=0.002, device="0")},
    )
    shared, alone = (len(cluster.workers[f"target-{index}"].history) for index in range(2))
    assert shared > 0.6 * alone


def test_a_slow_drafter_gives_way_to_the_targets_on_its_device_when_they_have_the_longer_queue():
    drafter = {"draft-0": ready(Stage.DRAFT, batch_limit=8, round_s=0.012, device="0")}
    cluster = serve(20, 0.8, new_tokens=64, specs=layout(1, 3, devices=2, batch_limit=2) | drafter)
    assert all(len(cluster.workers[f"target-{index}"].history) > 10 for index in range(3))


def test_adaptive_requests_that_a_drafter_has_no_room_for_take_plain_steps():
    specs = {
        "d": ready(Stage.DRAFT, batch_limit=16, round_s=0.004, num_slots=500, link=1e5),
        "t": ready(Stage.TARGET, batch_limit=16, num_slots=50_000),
    }
    plain, adaptive = (serve(16, 0.9, specs=specs, **policy) for policy in ({"depth": 0}, {"adaptive": True}))
    assert adaptive.frontend.core.counters.plain_steps > 1000
    assert adaptive.now < 1.2 * plain.now


@pytest.fixture
def cramped():
    """Room for about 8 of 24 requests, over a link that takes five rounds to restore one."""
    return layout(1, 1, num_slots=1000, link=2e6, batch_limit=4)


def test_requests_beyond_memory_and_link_are_parked_and_not_swapped(cramped, monkeypatch):
    bounded = serve(24, 0.7, specs=cramped)
    monkeypatch.setattr(Throughput, "room", lambda *args: float("inf"))
    unbounded = serve(24, 0.7, specs=cramped)
    assert bounded.frontend.core.counters.restored_bytes < unbounded.frontend.core.counters.restored_bytes / 3


def test_a_fast_link_carries_requests_that_do_not_fit():
    cluster = serve(24, 0.7, specs=layout(1, 1, num_slots=2000, link=1e10, batch_limit=4))
    first_end = min(max(t for t, epoch, _ in cluster.workers["target-0"].depths if epoch == e) for e in range(1, 25))
    assert first_end > 0.7 * cluster.now, "all were served side by side"


def test_no_parked_request_starves_and_a_lower_rank_goes_first(cramped):
    frontend = Frontend(Policy(), num_pages=50_000)
    cluster = VirtualCluster(frontend, cramped, random.Random(0))
    for index in range(60):
        cluster.at(0.01 * index, lambda: frontend.admit([1] * 20, 40, cluster.now))
    large, urgent = [], []
    cluster.at(0.105, lambda: large.append(frontend.admit([2] * 800, 40, cluster.now)))
    cluster.at(
        0.6, lambda: urgent.append((frontend.core.num_parked, frontend.admit([3] * 20, 40, cluster.now, rank=-1)))
    )
    cluster.run()
    order, (num_parked, request) = list(frontend.outputs), urgent[0]
    assert order.index(large[0].epoch) < 20, "later and smaller requests passed it"
    assert num_parked > 30
    assert order.index(request.epoch) < 20
