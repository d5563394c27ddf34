"""Targets that hold drafters, loads that swing, and the host's time, in the simulator."""

import json
from dataclasses import replace
from itertools import pairwise

import msgspec
import pytest

from sglang_nebula.policy.costs import Load
from sglang_nebula.profiles.estimate import Shape, estimate_profile
from sglang_nebula.profiles.format import Architecture
from sglang_nebula.profiles.hardware import DATA_SHEETS
from sglang_nebula.protocol.stage import DRAFT, TARGET
from sglang_nebula.tools.cli.main import main
from sglang_nebula.tools.plan.candidates import default_layout
from sglang_nebula.tools.sim.emulate import emulate
from sglang_nebula.tools.sim.host_time import MEASURED
from sglang_nebula.tools.sim.pooled import PooledServer
from sglang_nebula.tools.sim.scenario import Layout, Scenario
from sglang_nebula.tools.sim.simulate import simulate
from sglang_nebula.tools.sim.workload import Workload

SHAPES = (
    Shape("0.6B", 12 * 10**8, 114_688, Architecture(layers=28, hidden=1024, parameters=6 * 10**8)),
    Shape("8B", 16 * 10**9, 147_456, Architecture(layers=36, hidden=4096, parameters=8 * 10**9)),
)
PROFILE = estimate_profile(*SHAPES, DATA_SHEETS["h100"], 4, 1)
LONE = Workload(requests=1, new_tokens=401, acceptance=1.0)


def with_rounds(draft_ms, verify_ms):
    """Whatever the batch."""
    draft, target = (
        msgspec.structs.replace(model, round_ms=[(1024, ms)], prefill_ms=[(1024, ms)], context_us_per_token=0.0)
        for model, ms in ((PROFILE.draft, draft_ms), (PROFILE.target, verify_ms))
    )
    return msgspec.structs.replace(PROFILE, draft=draft, target=target)


def ms_per_token(profile, **layout):
    return simulate(Scenario(profile, Layout(**layout), LONE))[0].time_per_token_ms


@pytest.mark.parametrize(
    ("layout", "cost"),
    [
        ({"policy": "plain"}, MEASURED.stock_step),
        ({"adaptive_depth": True, "draft_placement": "target"}, MEASURED.plain_step),
    ],
    ids=["SGLang's", "ours"],
)
@pytest.mark.parametrize("step_ms", [0.1, 10.0])
def test_a_plain_step_takes_the_longer_of_the_host_and_the_device(layout, cost, step_ms):
    expected_ms = max(step_ms, 1e3 * cost.seconds(Load(1)))
    assert ms_per_token(with_rounds(1000.0, step_ms), **layout) == pytest.approx(expected_ms, rel=0.01)


@pytest.mark.parametrize("placement", ["pool", "target"])
def test_a_round_that_waits_pays_for_both_hosts_where_stock_speculation_hides_them(placement):
    profile, hosts_ms = with_rounds(4.0, 6.0), 1e3 * sum(each.seconds(Load(1)) for each in MEASURED[2:4])
    hosts_ms += 2e3 * MEASURED.message_s * (placement == "pool")
    assert 5 * ms_per_token(profile, draft_placement=placement) == pytest.approx(10 + hosts_ms, rel=0.01)
    assert 5 * ms_per_token(profile, policy="colocated") == pytest.approx(10, rel=0.01)


def test_queued_drafts_hide_the_hosts_as_stock_speculation_does():
    assert 5 * ms_per_token(with_rounds(4.0, 6.0), draft_placement="target", overlap="auto") == pytest.approx(
        10, rel=0.01
    )


def test_requests_that_one_queued_batch_cannot_hold_still_speculate():
    layout = Layout(draft_placement="target", overlap="auto", draft_batch=8)
    totals = simulate(Scenario(PROFILE, layout, Workload(requests=32, new_tokens=200, acceptance=1.0)))[1].totals
    assert totals.plain_steps < 0.1 * totals.rounds


def roles_over_time(workload, placement="auto", profile=PROFILE):
    """The server after its run, and how many workers were set aside at each tenth of a second."""
    server, counts = (
        PooledServer(Scenario(profile, replace(default_layout(4), draft_placement=placement), workload)),
        [],
    )

    def look():
        counts.append(len(server.host.router.roles.aside))
        server.clock.at(server.clock.now + 0.1, look)

    server.clock.at(0.1, look)
    return server.run(), counts


def test_drafters_turn_targets_under_a_heavy_load_and_come_back_with_no_token_lost():
    workload = Workload(phases=(2, 256, 2), phase_seconds=3.0, prompt_tokens=512, new_tokens=64, acceptance=0.75)
    records, counts = roles_over_time(workload)
    assert (set(counts[:29]), set(counts[36:59]), set(counts[80:])) == ({2}, {0}, {2})
    assert {life.tokens for life in records.lives} == {64}
    busy = {each.worker for each in records.passes if each.stage is TARGET and 4 < each.start < 6}
    assert len(busy) == 4


def test_a_load_that_wavers_around_a_boundary_seldom_changes_the_roles():
    _, counts = roles_over_time(Workload(phases=(2, 12) * 20, phase_seconds=0.1, new_tokens=16, acceptance=0.75))
    assert sum(earlier != later for earlier, later in pairwise(counts)) <= 4


def test_no_worker_stays_aside_for_a_draft_that_turns_out_useless():
    workload = Workload(requests=128, clients=8, prompt_tokens=512, new_tokens=64)
    good, useless = (roles_over_time(replace(workload, acceptance=each))[1] for each in (0.9, 0.0))
    assert (good[len(good) // 2] > 0, set(useless[-20:-10])) == (True, {0})


@pytest.mark.parametrize(("placement", "cores"), [("target", None), ("auto", 1)])
def test_none_is_set_aside_if_that_is_not_allowed_or_would_free_no_device(placement, cores):
    records, counts = roles_over_time(LONE, placement, msgspec.structs.replace(PROFILE, parallel_workers=cores))
    assert set(counts) == {0}
    assert len({each.worker for each in records.passes}) == 1
    assert {each.stage for each in records.passes} == {DRAFT, TARGET}


@pytest.mark.parametrize("policy", ["plain", "pooled"])
def test_each_phase_has_the_rate_of_its_own_clients(policy, capsys):
    def run(*options):
        main(["simulate", "--policy", policy, "--new-tokens", "16", "--json", *options])
        return json.loads(capsys.readouterr().out)

    rates = [each["tokens_per_s"] for each in run("--phases", "2,8,2", "--phase-seconds", "20")["phases"]]
    steady = [run("--clients", each, "--requests", "200")["tokens_per_s"] for each in "282"]
    assert rates == pytest.approx(steady, rel=0.15)


@pytest.mark.parametrize(("placement", "num_busy"), [("auto", 2), ("target", 1)])
def test_emulation_drafts_where_the_simulation_does(placement, num_busy):
    layout = replace(default_layout(2), draft_placement=placement)
    records = emulate(Scenario(PROFILE, layout, replace(LONE, new_tokens=64)))[1]
    assert (len({each.worker for each in records.passes}), records.totals.accepted > 32) == (num_busy, True)
