import json
import shlex

import msgspec
import pytest
from sglang.srt.plugins import load_plugins
from sglang.srt.server_args import prepare_server_args

from sglang_nebula.profiles.format import load_profile, save_profile
from sglang_nebula.tools.cli.main import main

SMALL = ["--requests", "16", "--new-tokens", "24"]


def plan(capsys, *options):
    main(["plan", *map(str, options)])
    return capsys.readouterr().out


def test_on_the_papers_gpus_a_better_pool_exists_but_plain_decoding_wins(capsys):
    result = json.loads(plan(capsys, "--devices", 4, "--depth", 4, "--json"))
    assert result["pooled"]["rounds_per_s"] >= 2800
    assert result["winner"] == "plain"
    assert result["auto"]["tokens_per_s"] > 2 * result["pooled"]["tokens_per_s"]
    assert result["plain"]["tokens_per_s"] > 2 * result["pooled"]["tokens_per_s"]

    load_plugins()
    commands = {
        policy: shlex.split(result[policy]["command"])[3:] for policy in ("pooled", "colocated", "plain", "auto")
    }
    pooled, colocated, plain, auto = map(prepare_server_args, commands.values())
    assert (auto.nebula_draft_placement, auto.nebula_target_workers) == (
        "pool",
        3,
    )  # a drafter inside would take most of their KV
    assert (pooled.spec_mode, pooled.nebula_draft_workers + pooled.nebula_target_workers) == ("nebula", 4)
    assert (colocated.speculative_algorithm, plain.speculative_algorithm, plain.dp_size) == ("STANDALONE", None, 4)


def test_the_verdict_comes_first_and_a_plot_is_written(capsys, tmp_path):
    text = plan(capsys, "--devices", 2, *SMALL, "--plot", tmp_path / "plan.svg")
    assert text.startswith("Plain decoding wins")
    assert "--spec-mode nebula" in text
    assert (tmp_path / "plan.svg").stat().st_size > 0


def test_only_a_pool_serves_a_draft_load_without_setting_a_device_aside(capsys):
    result = json.loads(plan(capsys, "--devices", 2, *SMALL, "--depth", 2, "--draft-load", 0.02, "--json"))
    assert "--nebula-draft-port" in result["pooled"]["command"]
    assert "--dp-size 1" in result["plain"]["command"]


@pytest.fixture
def fast_draft(tmp_path):
    profile = load_profile("rtx4090-qwen3")
    draft = msgspec.structs.replace(profile.draft, round_ms=[(1, 4.0), (512, 5.0)])
    save_profile(msgspec.structs.replace(profile, draft=draft, origin="estimated"), tmp_path / "profile.json")
    return tmp_path / "profile.json"


def test_a_limit_on_time_per_token_is_kept_and_can_rule_plain_decoding_out(capsys, fast_draft):
    options = ["--profile", fast_draft, "--devices", 2, *SMALL, "--max-time-per-token", 15]
    result = json.loads(plan(capsys, *options, "--json"))
    assert result["plain"] is None
    assert result["pooled"]["time_per_token_ms"] <= 15
    text = plan(capsys, *options)
    assert "Plain decoding: none keeps to 15 ms" in text
    assert "ESTIMATED" in text
    assert "ESTIMATED" in result["profile"]


def test_a_limit_that_nothing_meets_is_reported_with_the_best_there_is(capsys):
    assert plan(capsys, "--devices", 2, *SMALL, "--max-time-per-token", 1).startswith("No deployment keeps to 1 ms")


@pytest.mark.parametrize("load", [["--rate", 2], ["--max-time-per-token", 12]])
def test_printed_figures_are_those_of_the_whole_workload(capsys, fast_draft, load):
    common = ["--profile", fast_draft, "--requests", 64, "--new-tokens", 24, "--depth", 4, "--json"]
    pooled = json.loads(plan(capsys, *common, "--devices", 2, *load))["pooled"]
    names = "draft_batch", "target_batch", "max_running", "overlap"
    layout = [f"--{name.replace('_', '-')}={pooled[name]}" for name in names]
    main(["simulate", *map(str, common + (load if "--rate" in load else [])), *layout])
    alone = json.loads(capsys.readouterr().out)
    assert (pooled["max_running"] == 64) == ("--rate" in load)
    assert [pooled[name] - alone[name] for name in ("tokens_per_s", "time_to_first_token_ms")] == [0, 0]


def test_one_device_has_no_room_for_two_pools(capsys):
    assert "Pooled speculation: none fits" in plan(capsys, "--devices", 1, *SMALL)


@pytest.mark.parametrize("kind", ["eagle3", "dflash"])
def test_a_head_is_planned_in_both_places_and_each_command_launches(capsys, heads, tmp_path, kind):
    (target, head), path = heads.pair(kind), str(tmp_path / "head.json")
    models = "--model-path", target, "--speculative-draft-model-path", head
    main(["profile", *models, "--estimate", "h100", "--depth", "3", "--output", path])
    assert (load_profile(path).version, load_profile(path).head.algorithm) == (2, kind.upper())
    capsys.readouterr()
    load = "--clients", 2, "--requests", 4, "--new-tokens", 32
    result = json.loads(plan(capsys, "--profile", path, "--devices", 2, *load, "--json"))
    load_plugins()
    for option, is_pooled in (("auto", False), ("pooled", True)):
        server_args = prepare_server_args(shlex.split(result[option]["command"])[3:])
        server_args.resolve_once()
        assert (server_args._deployment.head is not None) is is_pooled
