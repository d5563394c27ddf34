"""Overlap and shared drafters in the simulator, against the rates in `policy/worker/plans.py`."""

from dataclasses import replace
from statistics import fmean

import pytest
from msgspec import structs

from sglang_nebula.policy.worker.plans import tokens_per_round
from sglang_nebula.profiles.format import load_profile
from sglang_nebula.tools.sim.emulate import emulate
from sglang_nebula.tools.sim.host_time import HostCosts
from sglang_nebula.tools.sim.scenario import Layout, Scenario
from sglang_nebula.tools.sim.simulate import simulate
from sglang_nebula.tools.sim.workload import Workload

PROFILE, VERIFY_S = load_profile("rtx4090-qwen3"), 0.0228


def scenario(draft_over_verify=0.8, *, profile=PROFILE, workload, **layout):
    return Scenario(profile, Layout(draft_speeds=(0.086 / VERIFY_S / draft_over_verify,), **layout), workload)


def rate(overlap, *args, **options):
    return simulate(scenario(*args, overlap=overlap, **options))[0].tokens_per_s


@pytest.mark.parametrize("acceptance", [0.4, 0.9])
def test_a_lone_request_gets_the_derived_rate(acceptance, monkeypatch):
    profile = structs.replace(PROFILE, target=structs.replace(PROFILE.target, context_us_per_token=0.0))
    length, rollback = tokens_per_round(acceptance, 4), 1 - acceptance**5
    plain_share = rollback / (rollback + acceptance)
    if_plain = (plain_share + (1 - plain_share) * length) / VERIFY_S
    if_waiting = length / (VERIFY_S * (1 + rollback * 0.8))
    monkeypatch.setattr(Scenario, "host_costs", HostCosts())  # the rule counts only the devices' time
    measured = rate("on", profile=profile, workload=Workload(requests=1, new_tokens=6000, acceptance=acceptance))
    assert measured == pytest.approx(max(if_plain, if_waiting), rel=0.04)


def test_overlap_gains_a_quarter_for_a_few_requests():
    workload = Workload(requests=4, new_tokens=600, acceptance=0.9)
    assert rate("on", workload=workload) > 1.25 * rate("off", workload=workload)


@pytest.mark.parametrize(
    ("requests", "acceptance", "draft_over_verify", "better"),
    [(4, 0.9, 0.8, "on"), (4, 0.3, 0.8, "on"), (128, 0.9, 0.8, "off"), (4, 0.7, 0.2, "off")],
)
def test_auto_keeps_up_with_the_better_fixed_mode(requests, acceptance, draft_over_verify, better):
    workload = Workload(requests=requests, new_tokens=max(2400 // requests, 96), acceptance=acceptance)
    rates = {mode: rate(mode, draft_over_verify, workload=workload) for mode in ("off", "on", "auto")}
    assert max(("off", "on"), key=rates.get) == better
    assert rates["auto"] > 0.96 * rates[better]


@pytest.mark.parametrize(
    "case",
    [
        {"draft_batch": 4},
        {"target_workers": 3},
        {"draft_over_verify": 1.5},
        {"profile": structs.replace(PROFILE, parallel_workers=1)},
    ],
    ids=["the drafter's batches are full", "it feeds three targets", "it is slow", "the stages share a device"],
)
def test_even_forced_overlap_takes_nothing_from_certain_work(case):
    workload = Workload(requests=16, new_tokens=32, acceptance=1.0)
    on, off = (simulate(scenario(overlap=mode, workload=workload, **case))[1].passes for mode in ("on", "off"))
    assert on[: len(off) // 2] == off[: len(off) // 2]


BUSY = Workload(requests=48, clients=8, acceptance=0.8, draft_load=0.3)


def test_priority_shields_speculation_at_the_cost_of_own_requests():
    def run(workload, priority, seed):
        sharing = {"draft_priority": priority, "draft_share": 0.0}
        return simulate(scenario(workload=replace(workload, seed=seed), draft_batch=128, **sharing))[0]

    # The luck of the draws moves one run by more than the bound.
    first, alone = ([run(each, 10, seed) for seed in range(6)] for each in (BUSY, replace(BUSY, draft_load=0)))
    first_rate, alone_rate = (fmean(each.tokens_per_s for each in runs) for runs in (first, alone))
    fair = run(BUSY, 0, 0)
    assert first_rate > 0.98 * alone_rate > fair.tokens_per_s
    assert 0 < first[0].own.tokens_per_s < fair.own.tokens_per_s


def test_emulation_serves_both_kinds_of_client_as_simulated():
    case = scenario(workload=replace(BUSY, requests=8, clients=4, new_tokens=48), draft_batch=32, overlap="auto")
    emulated, simulated = emulate(case)[0], simulate(case)[0]
    assert emulated.own.tokens_per_s > 0.3 * simulated.own.tokens_per_s
    assert emulated.tokens_per_s > 0.3 * simulated.tokens_per_s
