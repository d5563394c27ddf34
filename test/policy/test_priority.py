"""Drafters that have clients of their own, that stall, or that see a compressed prompt."""

from itertools import groupby

import pytest

from sglang_nebula.draft_port.priority import Priority
from sglang_nebula.protocol.stage import DRAFT, TARGET
from support.modelled import TOKEN_BYTES, Server, layout, ready, serve


@pytest.mark.parametrize(
    ("own_since", "draft_since", "draft_expected_at", "serves_own"),
    [
        (None, None, None, False),
        (0.0, 0.9, None, False),
        (0.0, None, None, True),
        (0.0, None, 1.05, False),
        (0.0, None, 1.15, True),
    ],
    ids=["no own work", "a draft is ready", "none is coming", "one would be delayed", "none would be"],
)
def test_an_own_batch_runs_if_it_delays_no_draft(own_since, draft_since, draft_expected_at, serves_own):
    assert Priority(10, 0.0).serves_own(own_since, 0.1, draft_since, draft_expected_at, 1.0) is serves_own


def test_without_priority_the_side_that_has_waited_longest_goes_first():
    assert [Priority(0, 0.0).serves_own(0.5, 0.1, since, 1.01, 1.0) for since in (0.4, 0.6, None)] == [
        False,
        True,
        True,
    ]


@pytest.mark.parametrize("priority", [1, 3, 10])
def test_a_saturated_drafter_gives_own_requests_one_step_after_so_many_speculative_ones(priority):
    specs = {"d": ready(DRAFT, batch_limit=2), "t": ready(TARGET, batch_limit=16, round_s=0.001)}
    server = Server(specs, 8, acceptance=1.0, new_tokens=300, draft_load=0.01, draft_priority=priority, draft_share=0)
    rule, kinds = server.workers["d"].priority, []
    ran_own, ran_drafts = rule.ran_own, rule.ran_drafts
    rule.ran_own = lambda seconds: (kinds.append(True), ran_own(seconds))
    rule.ran_drafts = lambda: (kinds.append(False), ran_drafts())
    server.serve()
    runs = [(is_own, len(list(run))) for is_own, run in groupby(kinds)]
    assert set(runs[4:-2]) == {(True, 1), (False, priority)}
    assert server.counters.late_drafts == 0


def own_share(server):
    """Of the drafter's time. A draft round takes 10 ms, and an own step a quarter of that."""
    own = [each for each in server.passes("d") if not each.rounds or each.end - each.start < 0.009]
    return sum(each.end - each.start for each in own) / server.seconds


@pytest.mark.parametrize("share", [0.1, 0.3, 0.6])
@pytest.mark.parametrize("requests", [8, 1], ids=["the drafter is full", "its gaps are too short for a batch"])
def test_own_requests_get_their_share_of_a_drafters_time(requests, share):
    specs = {"d": ready(DRAFT, batch_limit=2), "t": ready(TARGET, batch_limit=16, round_s=0.001)}
    lengths = {"prompt_tokens": 1, "new_tokens": 2400 // requests}
    server = serve(specs, requests, acceptance=1.0, draft_load=1.0, draft_priority=10, draft_share=share, **lengths)
    assert own_share(server) == pytest.approx(share, abs=0.02)
    assert server.counters.late_drafts == 0


def test_a_share_that_went_unused_is_not_saved_up():
    rule = Priority(10, 0.5)
    assert not rule.serves_own(None, 0.1, 0.0, None, 0.0)
    assert not rule.serves_own(100.0, 0.1, 100.0, None, 100.0)
    assert rule.serves_own(100.0, 0.1, 100.0, None, 100.1)


def test_own_requests_fill_the_gaps_of_a_light_load_and_delay_no_draft():
    specs = {"d": ready(DRAFT, batch_limit=16), "t": ready(TARGET, round_s=0.02)}
    alone, shared = (
        serve(specs, 1, acceptance=1.0, prompt_tokens=4, new_tokens=200, draft_load=load, draft_priority=10)
        for load in (0.0, 1.0)
    )
    assert shared.seconds < 1.03 * alone.seconds
    own_steps = len(shared.passes("d")) - len(alone.passes("d"))
    assert own_steps > 5 * 40, "of the 8 that fit in each verification"


def test_a_stalled_drafter_costs_a_few_deadlines_and_is_asked_again_when_it_recovers():
    server = Server(layout(1, 1), 1, acceptance=1.0, new_tokens=1500)
    server.clock.at(0.2, lambda: server.devices["draft-0"].book(8.0, 0.2))
    server.serve()
    assert sum(0.2 < time < 8.2 for time, _, _ in server.depths) > 0.7 * 800, "of the plain steps that fit"
    assert {depth for time, _, depth in server.depths[:-1] if time > 13} == {4}
    assert server.counters.breaker_trips > 1


@pytest.mark.parametrize("lease_rounds", [None, 1])
def test_drafters_compute_only_the_head_and_tail_of_a_compressed_prompt(lease_rounds):
    lengths = {"prompt_tokens": 500, "new_tokens": 41, "draft_prompt": 40, "draft_context": 100}
    counters = serve(layout(2, 1), 1, acceptance=1.0, lease_rounds=lease_rounds, **lengths).counters
    assert counters.accepted == counters.proposed == 32
    assert counters.written_back_bytes <= (540 + 40 + 41) * TOKEN_BYTES
