"""The simulated pipeline against the Spexis paper, and the cost model against the simulation."""

import json
import shlex
from dataclasses import replace

import msgspec
import pytest
from sglang.srt.plugins import load_plugins
from sglang.srt.server_args import prepare_server_args

from sglang_nebula.heads.format import AdapterConfig, AdapterShape, Base
from sglang_nebula.profiles.estimate import Shape, estimate_profile
from sglang_nebula.profiles.format import Architecture, save_profile
from sglang_nebula.profiles.hardware import DATA_SHEETS
from sglang_nebula.tools.cli.main import main
from sglang_nebula.tools.plan.splits import compare_splits
from sglang_nebula.tools.sim.scenario import Layout, Scenario
from sglang_nebula.tools.sim.simulate import simulate
from sglang_nebula.tools.sim.workload import Workload

TARGET = Shape("70B", 141_200_000_000, 327_680, Architecture(layers=80, hidden=8192, parameters=70_600_000_000))
DRAFT = Shape("1B", 2_480_000_000, 32_768, Architecture(layers=16, hidden=2048, parameters=1_240_000_000))
PROFILE = estimate_profile(DRAFT, TARGET, DATA_SHEETS["h100"], depth=1, target_devices=4)
STEADY = Workload(requests=64, prompt_tokens=100, new_tokens=400, acceptance=0.78)
TIGHT = Workload(requests=500, clients=200, prompt_tokens=300, new_tokens=100, length_spread=0.7, acceptance=0.78)


def run(workload, policy="spexis", **layout):
    return simulate(Scenario(PROFILE, Layout(policy=policy, **{"tp_size": 2} | layout), workload))[0]


@pytest.mark.parametrize("stages", [2, 4])
@pytest.mark.parametrize("accuracy", [0.3, 0.6, 0.9])
@pytest.mark.parametrize("share", [0.0, 0.2])
def test_the_effective_batch_is_that_of_equations_2_and_4(stages, accuracy, share):
    result = run(replace(STEADY, acceptance=accuracy), pp_size=stages, drop_share=share).pipeline
    kept = result.acceptance if share else accuracy
    expected = 64 / (1 + share * (stages - 1)) * (share + (1 - share) / (stages - kept * (stages - 1)))
    assert result.effective_batch == pytest.approx(expected, rel=0.03)
    assert not share or kept > accuracy


def test_speculation_beats_plain_pipelining_under_a_kv_limit_and_gives_way_when_guesses_are_useless():
    def rate(policy, accuracy):
        return run(replace(TIGHT, requests=200, acceptance=accuracy), policy, kv_tokens=10_000).tokens_per_s

    plain = rate("pipelined", 0.78)
    assert rate("spexis", 0.78) > 1.1 * plain
    assert rate("spexis", 0.0) > 0.97 * plain


def test_length_aware_admission_halves_recomputation_without_lowering_throughput():
    off, *aware = (
        run(TIGHT, kv_tokens=10_000, reserve_tokens=1, length_aware=each) for each in ("off", "observed", "predictor")
    )
    for each in aware:
        assert each.pipeline.recomputed_tokens < off.pipeline.recomputed_tokens / 2
        assert each.tokens_per_s >= off.tokens_per_s


@pytest.mark.parametrize(("interconnect", "tp_wins"), [("nvlink", True), ("pcie", False)])
def test_the_cost_model_agrees_with_the_simulation_on_when_tensor_parallelism_wins(interconnect, tp_wins):
    estimates = compare_splits(PROFILE, 4, [1, 2, 4], STEADY, interconnect, 0.78)
    assert (estimates[0].method == "TP") == tp_wins
    for each in estimates:
        if each.stages <= 2:
            policy = {"policy": "spexis", "drop_share": each.drop_share} if "SP" in each.method else {}
            layout = {"policy": "pipelined", "pp_size": each.stages, "tp_size": each.tp_size} | policy
            simulated = run(STEADY, interconnect=interconnect, **layout).rounds_per_s
            assert simulated == pytest.approx(each.tokens_per_s, rel=0.05), each


def test_plan_recommends_a_command_that_the_server_takes(capsys, tmp_path):
    save_profile(PROFILE, tmp_path / "profile.json")
    options = ["--profile", str(tmp_path / "profile.json"), "--devices", "8", "--requests", "16", "--new-tokens", "24"]
    options += ["--interconnect", "pcie"]
    main(["plan", *options, "--depth", "2", "--json"])
    assert "spexis" not in json.loads(capsys.readouterr().out)["split"]["command"], "its guesses need an adapter"
    adapter = AdapterConfig(base=Base("70B", "llama", 8192, 80, 128_256, exit_layer=40), shape=AdapterShape(1))
    (tmp_path / "config.json").write_bytes(msgspec.json.encode(adapter))
    main(["plan", *options, "--depth", "2", "--spexis-adapter", str(tmp_path), "--json"])
    split = json.loads(capsys.readouterr().out)["split"]
    assert {each["method"] for each in split["options"]} == {"TP", "PP", "SP", "selective SP"}
    load_plugins()
    flags = prepare_server_args(shlex.split(split["command"])[3:])
    assert (flags.spec_mode, flags.pp_size * flags.tp_size) == ("spexis", 8)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--pp-size 4", "--pp-size has no use with --policy pooled"),
        ("--policy spexis --depth 2", "--depth has no use"),
        ("--policy pipelined --drop-share 0.1", "--drop-share has no use"),
        ("--policy spexis --pp-size 1", "2 or more"),
        ("--policy spexis --kv-tokens 20", "needs KV for 144 tokens"),
    ],
)
def test_options_that_do_not_go_together_are_named(options, message):
    with pytest.raises(SystemExit, match=message):
        main(["simulate", *options.split()])
