import json
import re
import shlex
from itertools import combinations

import msgspec
import pytest
from matplotlib.figure import Figure
from sglang.srt.plugins import load_plugins
from sglang.srt.server_args import prepare_server_args

from sglang_nebula.profiles.format import load_profile, save_profile
from sglang_nebula.tools.cli.main import main
from sglang_nebula.tools.labels import Label, add_labels
from sglang_nebula.tools.plan.candidates import Space
from sglang_nebula.tools.plan.fleet import Cards, Fleet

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
    target = msgspec.structs.replace(profile.target, architecture=None)  # so that it is never split
    save_profile(
        msgspec.structs.replace(profile, draft=draft, target=target, origin="estimated"), tmp_path / "profile.json"
    )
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
    assert (pooled["max_running"] >= 64) == ("--rate" in load)
    assert [pooled[name] - alone[name] for name in ("tokens_per_s", "time_to_first_token_ms")] == [0, 0]


def test_one_device_has_no_room_for_two_pools(capsys):
    assert "Pooled speculation: none fits" in plan(capsys, "--devices", 1, *SMALL)


def test_spare_small_cards_draft_and_prices_give_tokens_a_dollar(capsys):
    options = "--devices", "2xh100,1xl4", "--prices", "h100=2.5,l4=0.4", "--clients", 4, *SMALL, "--json"
    result = json.loads(plan(capsys, *options))
    dollars = {0: 2.5, 1: 2.5, 2: 0.4}
    for found in (result["plain"], result["pooled"]):
        cost = sum(dollars[gpu] for gpu in found["target_devices"] + found["draft_devices"])
        assert found["tokens_per_dollar"] == pytest.approx(3600 * found["tokens_per_s"] / cost)
    fleet = Fleet(load_profile("rtx4090-qwen3"), (Cards("h100", range(2)), Cards("l4", range(2, 3))))
    assert (range(2), range(2, 3)) in {
        (each.target_gpus, each.draft_gpus) for each in Space(fleet).candidates("pooled")
    }


def write_trace(path, times, lengths):
    records = zip(times, lengths, strict=True)
    path.write_text(
        "\n".join(json.dumps({"timestamp": at, "input_length": size, "output_length": 4}) for at, size in records)
    )
    return path


def test_a_log_that_starts_quietly_is_planned_for_its_peak(capsys, tmp_path):
    path = write_trace(tmp_path / "log", [*range(0, 100_000, 1000), *range(100_000, 105_000, 100)], [16] * 150)
    result = json.loads(plan(capsys, "--devices", 1, "--depth", 1, "--dataset", path, "--requests", 32, "--json"))
    assert [result[kind]["requests_per_s"] for kind in ("plain", "colocated")] == pytest.approx([10, 10])


def test_times_in_another_unit_are_refused(tmp_path):
    with pytest.raises(SystemExit, match="a timestamp must be in milliseconds"):
        main(["simulate", "--dataset", str(write_trace(tmp_path / "log", [1.7e18, 1.7e18 + 2e9], [16] * 2))])


def test_a_card_that_is_too_small_for_one_request_only_rules_itself_out(capsys, tmp_path):
    path = write_trace(tmp_path / "log", [None] * 16, [39_000] + [16] * 15)
    options = "--devices", "1xh100,1xl4", "--depth", 1, "--dataset", path, "--requests", 2, "--rate", 50, "--json"
    assert json.loads(plan(capsys, *options))["plain"]["target_devices"] == [0]


def test_one_new_token_gives_no_negative_time(capsys):
    assert "-0.0" not in plan(capsys, "--devices", 2, "--new-tokens", 1, "--requests", 16)


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("simulate --requests 1000000000", "--requests.*1,000,000"),
        ("simulate --new-tokens 1000000000", "--new-tokens.*16,777,216"),
        ("simulate --requests 1000000 --new-tokens 1000", "in all, and the limit is 100,000,000"),
        ("simulate --rate 1e-300", "--rate.*0.001"),
        ("simulate --target-speeds 1e308", "--target-speeds.*100"),
        ("plan --devices 1000000", "--devices.*1,024"),
        ("plan --devices 8xh100,2xv100", "b200.*not '2xv100'"),
        ("plan --devices 8xh100,2xl4 --prices 2", "a price for each kind"),
        ("plan --devices 1 --prompt-tokens 40000 --requests 2", "has room for a request of 40,128 tokens"),
        ("plan --devices 8 --prompt-tokens 50000 --requests 2", "the context of .* is 40,960"),
        ("plan --devices 8 --clients 1000000", "in all, and the limit is 100,000,000"),
        ("plan --devices 2 --new-tokens 1 --max-p99-time-per-token 30", "no time per token"),
    ],
)
def test_a_size_past_a_limit_gets_one_line(capsys, command, message):
    with pytest.raises(SystemExit) as stop:
        main(command.split())
    assert re.search(message, stop.value.code if isinstance(stop.value.code, str) else capsys.readouterr().err)
    assert "\n" not in str(stop.value.code)


def test_no_label_of_a_plot_covers_another():
    axes = Figure().subplots()
    points = [(1 + index / 200, 1 + index / 300) for index in range(30)]
    axes.set(xlim=(0, 2), ylim=(0, 2))
    add_labels(axes, [Label("1024", point, "black") for point in [*points, (0.3, 0.3)]])
    boxes = [each.get_window_extent() for each in axes.texts]
    assert 2 < len(boxes) < len(points)
    assert not any(first.overlaps(second) for first, second in combinations(boxes, 2))
