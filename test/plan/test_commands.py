"""Each command that `plan` prints passes the launcher's checks, on the GPUs that it was planned for."""

import json
import shlex
import shutil
from functools import partial

import pytest
import torch
from sglang.srt.plugins import load_plugins
from sglang.srt.server_args import prepare_server_args

from sglang_nebula.compat.configs import check_split, load_config
from sglang_nebula.compat.flags import resolved
from sglang_nebula.launch import planning, startup
from sglang_nebula.profiles.hardware import DATA_SHEETS
from sglang_nebula.protocol.stage import DRAFT, TARGET
from sglang_nebula.spexis import launch as pipeline
from sglang_nebula.spexis.launch import plan_pipeline
from sglang_nebula.tools.cli.main import main
from sglang_nebula.tools.plan.candidates import KINDS
from support.models import add_tokenizer
from support.planning import pretend_gpus

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="these plan for GPUs that are not here")
LIGHT = "--clients 4 --requests 8 --new-tokens 16"


@pytest.fixture
def model(pytestconfig, tmp_path):
    def model(name):
        return add_tokenizer(shutil.copytree(pytestconfig.rootpath / "benchmark" / "configs" / name, tmp_path / name))

    return model


@pytest.fixture
def check(monkeypatch, capsys):
    def launch(command, cards):
        def on_gpus(module, plan, server_args, *args, **options):
            with monkeypatch.context() as patch:
                pretend_gpus(patch, server_args, len(cards), "fa3")
                patch.setattr(module, "gpu_room", lambda gpu, _: int(DATA_SHEETS[cards[gpu]].memory_gb * 0.88e9))
                patch.setattr(module, "host_room", lambda *_: 1 << 40)
                return plan(server_args, *args, **options)

        monkeypatch.setattr(startup, "plan_deployment", partial(on_gpus, planning, planning.plan_deployment))
        monkeypatch.setattr(pipeline, "plan_pipeline", partial(on_gpus, pipeline, plan_pipeline))
        server_args = prepare_server_args(shlex.split(command)[3:])
        server_args.resolve_once()
        return server_args

    def check(target, draft, fleet, load):
        devices = ",".join(f"{count}x{name}" for name, count in fleet.items())
        pair = ["--model-path", target, "--speculative-draft-model-path", draft]
        main(["plan", *pair, "--devices", devices, *load.split(), "--json"])
        result = json.loads(capsys.readouterr().out)
        cards = [name for name, count in fleet.items() for _ in range(count)]
        load_plugins()
        for kind, found in ((kind, result[kind]) for kind in KINDS if result[kind]):
            server_args = launch(found["command"], cards)
            args = resolved(server_args)
            if kind in ("auto", "pooled", "spexis"):
                for stage in (DRAFT, TARGET):
                    workers = [each for each in server_args._deployment.workers if each.stage is stage]
                    gpus = [int(gpu) for each in workers for gpu in each.environment["CUDA_VISIBLE_DEVICES"].split(",")]
                    assert sorted(gpus) == found[f"{stage}_devices"], found["command"]
            else:
                used = range(args.base_gpu_id, args.base_gpu_id + args.dp_size * args.pp_size * args.tp_size)
                assert list(used) == found["target_devices"]
                for path in (target, draft) if kind == "colocated" else (target,):
                    check_split(load_config({"model_path": path}), args.tp_size)
        return result

    return check


@pytest.mark.parametrize(
    ("target", "draft", "fleet", "load"),
    [
        ("qwen3-32b", "qwen3-0.6b", {"h100": 3}, LIGHT),
        ("qwen3-32b", "qwen3-0.6b", {"l4": 2, "h100": 4}, "--clients 32 --requests 64 --new-tokens 16"),
        ("qwen3-8b", "qwen3-0.6b", {"a10": 4}, "--rate 5 --requests 16 --new-tokens 16"),
        ("qwen3-30b-a3b", "qwen3-0.6b", {"l40s": 6}, LIGHT),
        ("llama-3-70b", "llama-3.2-1b", {"h200": 8}, LIGHT),
    ],
)
def test_every_command_launches_on_the_gpus_that_were_simulated(check, model, target, draft, fleet, load):
    result = check(model(target), model(draft), fleet, load)
    assert all(result[kind] for kind in ("plain", "colocated", "auto", "pooled"))
    if "--rate" in load:
        assert min(result[kind]["max_running"] for kind in KINDS if result[kind]) >= 256, "room for a burst"


@pytest.mark.parametrize("kind", ["eagle3", "dflash"])
def test_a_head_is_planned_in_both_places(check, heads, kind):
    result = check(*heads.pair(kind), {"h100": 2}, "--depth 3 --clients 2 --requests 4 --new-tokens 32")
    assert (result["auto"]["draft_devices"], result["pooled"]["draft_devices"]) == ([], [0])
    assert f"--speculative-algorithm {kind.upper()}" in result["colocated"]["command"]


def test_a_draft_of_another_family_is_refused(pytestconfig):
    configs = pytestconfig.rootpath / "benchmark" / "configs"
    pair = ["--model-path", configs / "llama-3-8b", "--speculative-draft-model-path", configs / "qwen3-0.6b"]
    with pytest.raises(SystemExit, match="choose a draft of the same family"):
        main(["plan", *map(str, pair), "--devices", "2xh100"])
