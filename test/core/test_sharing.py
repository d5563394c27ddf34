"""Shared drafters and compressed prompts, in virtual time."""

import random
from itertools import groupby

import pytest

from sglang_nebula.policy.settings import Policy
from sglang_nebula.protocol.stage import Stage
from support.frontend import Frontend, layout, ready
from support.virtual import VirtualCluster, plain_decode


def start(specs, **policy):
    frontend = Frontend(Policy(**policy), num_pages=20_000, share_prompts=True)
    return frontend, VirtualCluster(frontend, specs, random.Random(0), acceptance=lambda epoch: 1.0)


@pytest.mark.parametrize("priority", [1, 3, 10])
def test_a_saturated_drafter_gives_own_requests_one_step_after_so_many_speculative_ones(priority):
    specs = {"d": ready(Stage.DRAFT, batch_limit=2), "t": ready(Stage.TARGET, batch_limit=16, round_s=0.001)}
    frontend, cluster = start(specs, draft_priority=priority)
    for index in range(8):
        frontend.admit([index] * 4, 300)
    own = frontend.admit([1] * 4, 12, author=Stage.DRAFT)
    cluster.run()
    assert frontend.outputs[own.epoch] == plain_decode([1] * 4, 12)
    kinds = [own.epoch in epochs for _, epochs in cluster.workers["d"].history]
    runs = [(is_own, len(list(run))) for is_own, run in groupby(kinds)]
    assert set(runs[4:-1]) == {(True, 1), (False, priority)}
    assert frontend.core.counters.late_drafts == 0


def test_own_requests_fill_the_gaps_of_a_light_load_and_delay_no_draft():
    def finish_s(num_own):
        specs = {"d": ready(Stage.DRAFT), "t": ready(Stage.TARGET, round_s=0.02)}
        frontend, cluster = start(specs, draft_priority=10)
        frontend.admit([0] * 4, 200)
        for index in range(num_own):
            frontend.admit([index] * 4, 1000, author=Stage.DRAFT)
        cluster.run()
        end = cluster.workers["t"].history[-1][0]
        return end, sum(time < end and 1 not in epochs for time, epochs in cluster.workers["d"].history)

    (alone_s, _), (shared_s, own_steps) = finish_s(0), finish_s(3)
    assert shared_s < 1.03 * alone_s
    assert own_steps > 5 * 40, "of the 8 that fit in each verification"


def test_a_stalled_drafter_costs_a_few_deadlines_and_is_asked_again_when_it_recovers():
    frontend, cluster = start(layout(1, 1), draft_priority=10)
    drafter, held = cluster.workers["draft-0"], []

    def recover():
        del drafter.act
        for action in held:
            action()

    cluster.at(0.2, lambda: setattr(drafter, "act", held.append))
    cluster.at(2.2, recover)
    request = frontend.admit([1] * 4, 600)
    cluster.run()
    assert frontend.outputs[request.epoch] == plain_decode([1] * 4, 600)
    depths = cluster.workers["target-0"].depths
    assert sum(0.2 < time < 2.2 for time, _, _ in depths) > 0.8 * 200, "of the plain steps that fit"
    assert {depth for time, _, depth in depths[:-1] if time > 2.8} == {4}
    assert frontend.core.counters.breaker_trips > 1
    frontend.assert_idle()


@pytest.mark.parametrize("restore_full", [False, True])
def test_drafters_compute_only_the_head_and_tail_once_and_leave_the_rest_uncached(restore_full):
    frontend, cluster = start(layout(2, 1), draft_prompt=40, draft_context=100, restore_full=restore_full)
    request = frontend.admit(list(range(500)), 41)
    cluster.run()
    assert frontend.outputs[request.epoch] == plain_decode(range(500), 41)
    assert frontend.accepted == frontend.proposed == 32
    assert sum(worker.recomputed for name, worker in cluster.workers.items() if "draft" in name) <= 40 + 41
    follower = frontend.admit(list(range(500)), 2, speculate=False)
    assert (follower.lanes[Stage.DRAFT].on_host, follower.lanes[Stage.TARGET].on_host) == (10, 499)
