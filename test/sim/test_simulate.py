"""The simulator, against NebulaSD's figures and against cases that can be worked out by hand."""

import json
from dataclasses import replace
from functools import cache
from itertools import pairwise

import msgspec
import pytest

from sglang_nebula.profiles.format import load_profile
from sglang_nebula.tools.cli.main import main
from sglang_nebula.tools.sim.emulate import emulate
from sglang_nebula.tools.sim.host_time import MEASURED, HostCosts
from sglang_nebula.tools.sim.scenario import Layout, Scenario
from sglang_nebula.tools.sim.simulate import simulate
from sglang_nebula.tools.sim.workload import Workload

PROFILE = load_profile("rtx4090-qwen3")
PAPER = Layout(draft_workers=2, target_workers=2, draft_batch=128, target_batch=32)
DRAFT_MS, VERIFY_MS = 86.0, 22.8  # of one request


def run(layout=PAPER, *, ideal=False, profile=PROFILE, **workload):
    return simulate(Scenario(profile, layout, Workload(**workload), ideal))[0]


@cache
def run_ideal(layout, requests):
    return run(layout, ideal=True, requests=requests)


@pytest.mark.parametrize(
    ("layout", "requests", "published"),
    [
        (replace(PAPER, policy="colocated"), 512, 1109),
        (replace(PAPER, policy="paired"), 512, 1273),
        (PAPER, 512, 2219),
        (Layout(draft_workers=3, target_workers=16, draft_batch=512, target_batch=32), 2048, 17_408),
    ],
    ids=["colocated", "paired", "2D+2T", "3D+16T"],
)
def test_ideal_rates_are_within_three_percent_of_the_paper(layout, requests, published):
    assert run_ideal(layout, requests).rounds_per_s == pytest.approx(published, rel=0.03)


def test_ideal_batches_utilisation_and_service_match_the_paper():
    summary = run_ideal(PAPER, 512)
    figures = summary.draft.mean_batch, summary.target.mean_batch, summary.sm_utilization, summary.service_fraction
    assert figures == pytest.approx((96, 32, 0.541, 0.5), rel=0.03)


def test_full_restore_exposes_more_waiting_as_the_context_grows():
    class WithoutHosts(Scenario):
        host_costs = HostCosts()  # their time would cover some of the wait

    layout = replace(PAPER, restore_full=True)
    short, long = (simulate(WithoutHosts(PROFILE, layout, Workload(new_tokens=size)))[0] for size in (32, 256))
    assert short.target.exposed_kv_wait_ms < 0.1 < 1 < long.target.exposed_kv_wait_ms
    # The bound on a request's delay turns most of the wait into smaller batches.
    assert long.target.mean_batch < 0.75 * short.target.mean_batch
    assert long.rounds_per_s < 0.75 * short.rounds_per_s


@pytest.mark.parametrize("policy", ["pooled", "colocated", "paired"])
@pytest.mark.parametrize(("acceptance", "depth", "rounds"), [(1.0, 4, 20), (1.0, 1, 50)])
def test_a_lone_request_takes_a_draft_and_a_verification_a_round(policy, acceptance, depth, rounds):
    summary = run(Layout(policy=policy, depth=depth), ideal=True, requests=1, new_tokens=101, acceptance=acceptance)
    assert summary.time_per_token_ms == pytest.approx(rounds * (DRAFT_MS * depth / 4 + VERIFY_MS) / 100, rel=1e-3)


def test_plain_decoding_takes_a_prefill_and_then_a_step_a_token():
    summary = run(Layout(policy="plain"), requests=1, prompt_tokens=512, new_tokens=2)
    # The host's time for the step hides behind the prefill.
    assert summary.time_to_first_token_ms == pytest.approx(56.6 + 1e3 * MEASURED.stock_step.batch_s)
    assert summary.time_per_token_ms == pytest.approx(VERIFY_MS + (513 - 128) * 0.635e-3)
    assert summary.draft is None


@pytest.mark.parametrize("policy", ["pooled", "plain", "colocated"])
def test_poisson_arrivals_below_capacity_set_the_rate(policy):
    summary = run(replace(PAPER, policy=policy), requests=600, new_tokens=16, rate=20.0)
    assert summary.tokens_per_s == pytest.approx(20 * 16, rel=0.12)


@pytest.mark.parametrize("policy", ["pooled", "plain"])
def test_clients_and_a_running_limit_bound_the_batch(policy):
    layout, workload = Layout(policy=policy), {"requests": 24, "new_tokens": 20}
    assert run(layout, clients=4, **workload).target.mean_batch <= 4
    queued = run(replace(layout, max_running=4), **workload)
    assert queued.target.mean_batch <= 4
    assert queued.time_to_first_token_ms > 5 * run(layout, clients=4, **workload).time_to_first_token_ms


def test_a_faster_worker_does_more_of_the_work():
    layout = Layout(target_workers=2, draft_batch=512, target_batch=8, target_speeds=(1.0, 2.0))
    _, records = simulate(Scenario(PROFILE, layout, Workload(requests=400, new_tokens=30), ideal=True))
    slow, fast = (sum(each.rounds for each in records.passes if each.worker == f"target-{i}") for i in range(2))
    assert fast / slow == pytest.approx(2, rel=0.1)


def test_unequal_targets_reach_nine_tenths_of_their_summed_rates():
    def rounds_per_s(clients, *speeds):
        layout = replace(PAPER, draft_speeds=(10,), target_workers=len(speeds), target_speeds=speeds)
        return run(layout, requests=3 * clients, clients=clients, new_tokens=64).rounds_per_s

    assert rounds_per_s(256, 1, 2) >= 0.9 * (rounds_per_s(128, 1) + rounds_per_s(128, 2))


def test_a_millisecond_each_way_costs_a_loaded_pool_under_five_percent():
    near, far = (simulate(Scenario(PROFILE, PAPER, Workload(), round_trip_s=each))[0] for each in (0.0, 0.002))
    assert far.rounds_per_s >= 0.95 * near.rounds_per_s


@pytest.mark.parametrize("method", [simulate, emulate])
@pytest.mark.parametrize(("lease_rounds", "round_trips"), [("auto", 1), (1, 3)])
def test_a_lone_request_pays_a_round_trip_to_its_drafter_unless_leases_are_short(method, lease_rounds, round_trips):
    """With leases of one round, the verdict waits for its write-back, and both ways lead through the router."""
    workload, round_trip_ms = Workload(requests=1, new_tokens=21, acceptance=1.0), 100
    layout = Layout(lease_rounds=lease_rounds)
    summary, records = method(Scenario(PROFILE, layout, workload, round_trip_s=round_trip_ms / 1e3))
    assert [life.tokens for life in records.lives] == [21]
    round_ms = DRAFT_MS + VERIFY_MS + round_trips * round_trip_ms
    assert 5 * summary.time_per_token_ms == pytest.approx(round_ms, rel=0.25)


def test_small_device_memory_forces_restores_and_shrinks_a_baselines_batch():
    target = msgspec.structs.replace(PROFILE.target, kv_tokens=2000)
    small, workload = msgspec.structs.replace(PROFILE, target=target), {"requests": 64, "new_tokens": 75}
    assert run(Layout(), **workload).restored_bytes == 0 < run(Layout(), profile=small, **workload).restored_bytes
    assert run(Layout(policy="plain"), profile=small, **workload).target.mean_batch <= 2000 // (16 + 75)


def test_cpu_workers_beyond_the_cores_slow_each_other():
    one_core = msgspec.structs.replace(PROFILE, parallel_workers=1)
    workload = {"requests": 128, "new_tokens": 30}
    assert run(profile=one_core, **workload).tokens_per_s < 0.6 * run(**workload).tokens_per_s


def test_adaptive_depth_gives_up_on_a_slow_draft_and_selection_trims_a_full_target():
    workload = {"requests": 16, "new_tokens": 60}
    adaptive, plain = (
        run(Layout(adaptive_depth=True), **workload),
        run(Layout(policy="plain", draft_workers=0), **workload),
    )
    assert adaptive.tokens_per_s == pytest.approx(plain.tokens_per_s, rel=0.05)
    full = Layout(target_batch=128, draft_speeds=(20.0,))
    assert run(replace(full, selective=True), new_tokens=30).tokens_per_s > 1.2 * run(full, new_tokens=30).tokens_per_s


def test_shorter_leases_move_more_requests(capsys):
    def migrations(*options):
        common = "--requests 60 --new-tokens 40 --target-workers 2 --target-batch 8 --json"
        main(["simulate", *common.split(), *options])
        return json.loads(capsys.readouterr().out)["migrations"]

    assert migrations() == migrations("--lease-rounds=auto") == 0 < migrations("--lease-rounds=1")


def test_a_seed_repeats_a_run():
    workload = {"requests": 20, "new_tokens": 30, "rate": 50.0}
    assert run(**workload) == run(**workload) != run(seed=1, **workload)


def test_emulation_serves_the_simulated_workload_through_real_processes():
    layout = replace(PAPER, draft_batch=16, target_batch=4, restore_full=True)
    scenario = Scenario(PROFILE, layout, Workload(requests=32, new_tokens=21, acceptance=1.0))
    (emulated, records), (simulated, expected) = emulate(scenario), simulate(scenario)
    assert emulated.method == "emulated"
    assert [life.tokens for life in records.lives] == [21] * 32
    assert sum(each.rounds for each in records.passes) == sum(each.rounds for each in expected.passes)
    # Timing decides whether a drafter has restored a request's 31 tokens by the time its last verification ends it.
    spared, rest = divmod(simulated.restored_bytes - emulated.restored_bytes, 31 * PROFILE.draft.kv_bytes_per_token)
    assert (rest, 0 <= spared <= 32) == (0, True)
    assert len({each.worker for each in records.passes}) == 4


def test_the_command_prints_json_and_writes_a_plot_and_a_trace(tmp_path, capsys):
    plot, trace = tmp_path / "run.png", tmp_path / "run.json"
    options = "--requests 40 --new-tokens 20 --target-workers 2 --kv-restore full --json"
    main(["simulate", *options.split(), "--plot", str(plot), "--trace", str(trace)])
    result = json.loads(capsys.readouterr().out)
    assert (result["method"], result["devices"]) == ("simulated", 3)
    assert result["rounds_per_s"] > 0 < result["tokens_per_s"]
    assert plot.read_bytes().startswith(b"\x89PNG")

    slices = [event for event in json.loads(trace.read_text())["traceEvents"] if event["ph"] == "X"]
    assert {event["name"] for event in slices} == {"prefill", "round", "restore", "write-back"}
    for track in {event["tid"] for event in slices}:
        spans = sorted((event["ts"], event["ts"] + event["dur"]) for event in slices if event["tid"] == track)
        assert all(earlier[1] <= later[0] for earlier, later in pairwise(spans))


@pytest.mark.parametrize("policy", ["pooled", "plain", "colocated"])
def test_a_single_token_needs_no_round(policy, tmp_path, capsys):
    main(["simulate", "--policy", policy, "--requests", "3", "--new-tokens", "1", "--plot", str(tmp_path / "a.svg")])
    assert "simulated from the published profile" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--requests 0", "a whole number above 0"),
        ("--acceptance 1.5", "from 0 to 1"),
        ("--target-speeds 1,0", "a number from 0.01 to 100"),
        ("--plot run.txt", "must end in"),
        ("--trace no/such/folder/t.json", "a folder that exists"),
        ("--prompt-tokens 40000", "a device has room for 36864"),
        ("--policy paired --target-workers 2", "as many draft workers"),
        ("--policy colocated --adaptive-depth", "need --policy pooled"),
        ("--lease-rounds 0", "auto or a whole number above 0"),
        ("--kv-restore full --lease-rounds auto", "needs --lease-rounds 1"),
        ("--policy plain --lease-rounds 2", "needs --policy pooled"),
        ("--ideal --new-tokens 1", "2 or more"),
        ("--policy plain --draft-placement auto", "needs --policy pooled"),
        ("--draft-placement auto --draft-workers 2", "needs --draft-placement pool"),
        ("--draft-placement target --ideal", "need --draft-placement pool"),
        ("--draft-share 0.5", "needs --draft-load"),
        ("--phases 2,8 --requests 4", "without --phases"),
        ("--phases 2,0", "a whole number above 0"),
        ("--profile missing.json", "built in: rtx4090-qwen3"),
    ],
)
def test_a_bad_option_is_named(options, message, capsys):
    with pytest.raises(SystemExit) as stop:
        main(["simulate", *options.split()])
    assert stop.value.code
    assert message in f"{stop.value.code} {capsys.readouterr().err}"
