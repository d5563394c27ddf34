import json
import subprocess
import sys
from pathlib import Path

import msgspec
import pytest
from sglang.srt.plugins import load_plugins

from sglang_nebula.compat.flags import NebulaServerArgs
from sglang_nebula.errors import LaunchError
from sglang_nebula.policy.settings import round_load
from sglang_nebula.profiles.format import ProfileError, load_profile, save_profile
from sglang_nebula.profiles.scaling import stage_costs
from sglang_nebula.protocol.stage import Stage
from sglang_nebula.tools.cli.main import main
from sglang_nebula.tools.sim.scenario import Layout, Scenario
from sglang_nebula.tools.sim.workload import Workload
from support.server import user_environment

# As version 1 was written. Never edit this file: it stands for the profiles that users have stored.
VERSION_1 = Path(__file__).with_name("profile_v1.json")
TEXT = VERSION_1.read_text()
RELEASED_COSTS = [0.0215, 0.0862452, 0.153776, 0.0222, 0.0279394, 0.603616, 0.017, 0.102795]  # `costs_of` it at 8147e0c


def costs_of(profile):
    loads = [(1, 1, 10), (20, 4, 9000), (300, 7, 500_000)]
    costs = {stage: Scenario(profile, Layout(), Workload()).costs(stage) for stage in Stage}
    rounds = [each.compute_s(round_load(stage, *load)) for stage, each in costs.items() for load in loads]
    return rounds + [each.prefill(1000) for each in costs.values()]


def load(tmp_path, content):
    (tmp_path / "profile.json").write_bytes(content.encode() if isinstance(content, str) else content)
    return load_profile(str(tmp_path / "profile.json"))


def test_version_1_opens_whole_and_survives_a_round_trip(tmp_path):
    profile = load_profile(str(VERSION_1))
    assert json.loads(msgspec.json.encode(profile)) == json.loads(TEXT)
    save_profile(profile, tmp_path / "again.json")
    assert load_profile(str(tmp_path / "again.json")) == profile


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_profile_saved_on_windows_just_works(tmp_path, encoding):
    assert load(tmp_path, TEXT.replace("\n", "\r\n").encode(encoding)) == load_profile(str(VERSION_1))


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (TEXT[:300], "damaged.*not valid JSON.*line"),
        ("", "not valid JSON"),
        (b"\x89PNG\x00\xff\xfe", "not valid JSON"),
        ("[]", "is not a profile"),
        (TEXT.replace('"version": 1', '"version": 3'), "version 3.*upgrade"),
        (TEXT.replace('"version": 1,', ""), "its version is None"),
        (TEXT.replace('"depth": 4', '"depth": 4, "depth": 2'), '"depth" is given twice'),
        (TEXT.replace('"kv_tokens"', '"kv_token"'), "unknown field `kv_token`"),
        (TEXT.replace('"depth": 4,', ""), "missing required field `depth`"),
        (TEXT.replace("86.4", "-86.4"), r"draft.round_ms\[1\]\[1\]"),
        (TEXT.replace("86.4", "NaN"), r"draft.round_ms\[1\]\[1\]"),
        (TEXT.replace("[128, 87.2]", "[8, 87.2]"), "sizes in round_ms must increase"),
    ],
    ids=lambda value: value if len(value) < 45 else "",
)
def test_a_damaged_or_newer_profile_names_the_cause(tmp_path, content, cause):
    with pytest.raises(ProfileError, match=cause):
        load(tmp_path, content)


def test_costs_scale_with_depth_and_context():
    profile = load_profile("rtx4090-qwen3")

    def round_s(stage, *load):
        return stage_costs(profile, stage).compute_s(round_load(stage, *load))

    assert round_s(Stage.DRAFT, 32, 2) == pytest.approx(0.0432)
    assert round_s(Stage.TARGET, 16, 9) == round_s(Stage.TARGET, 160, 0) == pytest.approx(0.0289)
    assert round_s(Stage.TARGET, 32, 4, 32 * 512) == pytest.approx(0.0367, rel=1e-3)


def estimate(request, tmp_path, *options):
    configs = request.config.rootpath / "benchmark" / "configs"
    pair = ["--model-path", configs / "llama-3-70b", "--speculative-draft-model-path", configs / "llama-3.2-1b"]
    main(["profile", *map(str, [*pair, "--output", tmp_path / "estimate.json", *options])])
    return str(tmp_path / "estimate.json")


def test_an_estimate_follows_the_data_sheet_and_says_what_it_is(request, tmp_path, capsys):
    path = estimate(request, tmp_path, "--estimate", "h100", "--target-devices", 4)
    target = load_profile(path).target
    assert (target.weight_bytes, target.kv_bytes_per_token) == (pytest.approx(141.1e9, rel=0.01), 327_680)
    assert 141.1 / (4 * 3.35) < target.round_ms[0][1] < 20, "a step cannot beat one read of the weights"
    assert "ESTIMATED" in capsys.readouterr().out
    main(["simulate", "--profile", path, "--requests", "4"])
    assert "on 5 devices, simulated from the ESTIMATED profile" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--estimate", "h100"], "no room for KV on 1 x H100"),
        (["--estimate", "mi300x", "--gpu-memory-gb", 180], "needs --gpu-memory-gb-per-s, --gpu-tflops"),
        (["--estimate", "h100", "--target-devices", 3], "cannot be split over 3 devices"),
        (["--gpu-tflops", 2], "need --estimate"),
    ],
)
def test_an_estimate_that_cannot_be_made_says_why(request, tmp_path, options, message):
    with pytest.raises(SystemExit, match=message):
        estimate(request, tmp_path, *options)
    assert not list(tmp_path.iterdir())


def test_a_profile_of_version_1_gives_the_costs_that_it_was_released_with():
    assert costs_of(load_profile(str(VERSION_1))) == pytest.approx(RELEASED_COSTS, rel=1e-5)


def test_a_measured_profile_serves_its_own_models_and_no_others(models, tmp_path):
    path = str(tmp_path / "measured.json")
    pair = {"model_path": models.llama, "speculative_draft_model_path": models.llama_draft}
    flags = [word for name, value in pair.items() for word in (f"--{name.replace('_', '-')}", value)]
    command = [Path(sys.executable).with_name("sglang-nebula"), "profile", *flags, "--output", path, "--json"]
    result = subprocess.run(command, capture_output=True, text=True, env=user_environment(), check=False)
    assert result.returncode == 0, result.stderr
    assert "Timing the target: 100%" in result.stderr
    profile = load_profile(path)
    assert msgspec.json.decode(result.stdout, type=type(profile)) == profile
    assert (profile.origin, profile.target.round_ms[0][0]) == ("measured", 1)

    def resolve(**changes):
        server_args = NebulaServerArgs(**{"spec_mode": "nebula", "nebula_profile": path} | pair | changes)
        server_args.resolve_once()
        return server_args._deployment

    load_plugins()
    assert resolve().stages[Stage.TARGET].costs == stage_costs(profile, Stage.TARGET)
    with pytest.raises(LaunchError, match=r"does not match: its draft.*the model or its dtype differs"):
        resolve(nebula_draft_dtype="bfloat16" if profile.device == "cpu" else "float32")
    with pytest.raises(LaunchError, match="does not match"):
        resolve(nebula_profile="rtx4090-qwen3")
    with pytest.raises(LaunchError, match="not valid JSON"):
        resolve(nebula_profile=__file__)


@pytest.mark.long
def test_a_worker_of_two_ranks_is_measured_as_one(models, tmp_path):
    pair = ["--model-path", models.small, "--speculative-draft-model-path", models.small_draft]
    command = [Path(sys.executable).with_name("sglang-nebula"), "profile", *pair, "--tp-size", "2"]
    subprocess.run([*command, "--output", tmp_path / "split.json"], env=user_environment(), check=True)
    profile = load_profile(str(tmp_path / "split.json"))
    assert (profile.origin, profile.draft.devices, profile.target.devices) == ("measured", 1, 2)
