"""What the launcher decides, and what it refuses, before any process starts."""

import argparse
import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import msgspec
import pytest
import tokenizers
import torch
import transformers
from sglang.srt.utils.server_args_config_parser import ConfigArgumentMerger

from sglang_nebula.cluster.budget import Placement
from sglang_nebula.compat import hooks
from sglang_nebula.compat.configs import footprint, load_config
from sglang_nebula.compat.cpu import detect
from sglang_nebula.compat.flags import NEBULA_FIELDS, NebulaServerArgs, flag_name, resolved
from sglang_nebula.errors import LaunchError
from sglang_nebula.heads.format import AdapterConfig, AdapterShape, Base
from sglang_nebula.launch import planning
from sglang_nebula.launch.devices import place_workers, plan_workers
from sglang_nebula.launch.refusals import REFUSALS
from sglang_nebula.protocol.stage import Stage
from sglang_nebula.spexis import launch as pipeline
from support.models import SMALL_VOCAB, smol
from support.planning import NGRAM, pretend_gpus, resolver
from support.server import LAUNCH_SERVER, user_environment

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="these plan for a machine without a GPU")
SPEXIS = {"spec_mode": "spexis", "pp_size": 2, "speculative_draft_model_path": None}


@pytest.fixture
def resolve(models):
    return resolver(models)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"speculative_draft_model_path": None}, "needs a draft model"),
        ({"speculative_draft_model_path": "/no/such/model"}, "/no/such/model does not exist"),
        ({"speculative_draft_model_path": os.path.dirname(__file__)}, "cannot use these flags or models"),
        ({"spec_mode": None, "nebula_draft_workers": 2}, "--nebula-draft-workers needs --spec-mode"),
        ({"spec_mode": "other"}, "--spec-mode must be one of nebula"),
        ({"nebula_target_workers": 0}, "--nebula-target-workers must be a positive integer"),
        ({"nebula_heartbeat_timeout": 0.1}, "--nebula-heartbeat-timeout must be at least 1 s"),
        ({"nebula_outage_timeout": float("nan")}, "--nebula-outage-timeout must be at least 1 s"),
        ({"watchdog_timeout": 0}, "--watchdog-timeout must be at least 1 s"),
        ({"nebula_kv_restore": "some"}, "--nebula-kv-restore must be one of missing, full"),
        ({"nebula_lease_rounds": 0}, "--nebula-lease-rounds must be auto or a positive integer"),
        ({"nebula_lease_rounds": 1.5}, "--nebula-lease-rounds must be auto or a positive integer"),
        ({"spec_mode": None, "nebula_lease_rounds": 1}, "--nebula-lease-rounds needs --spec-mode nebula"),
        ({"tokenizer_worker_num": 2, "api_key": "key"}, "no API key with a --tokenizer-worker-num above 1"),
        ({"tokenizer_worker_num": 2, "admin_api_key": "key"}, "no API key with a --tokenizer-worker-num above 1"),
        ({"nebula_target_devices": ["0"]}, "names GPU 0, but 0 GPUs are visible"),
        ({"nebula_target_kv_tokens": 10**12}, "too little memory on the host"),
        ({"max_total_tokens": 10**12}, "too little memory on the host"),
        ({"nebula_target_workers": 5000}, "too little memory on the host"),
        ({"max_total_tokens": 8}, "--max-total-tokens must be at least"),
        ({"nebula_draft_kv_tokens": 8}, "--nebula-draft-kv-tokens must be at least"),
        ({"nebula_target_kv_tokens": 100, "nebula_target_batch": 90}, "--nebula-target-batch can be 10 at most"),
        ({"speculative_num_steps": 0}, "--speculative-num-steps must be from 1"),
        ({"speculative_num_steps": 3, "speculative_num_draft_tokens": 9}, "plus 1"),
        (NGRAM | {"speculative_eagle_topk": 4}, "--speculative-eagle-topk must be 1"),
        (NGRAM | {"speculative_algorithm": "NEXTN"}, "--nebula-drafter is not supported with --speculative-algorithm"),
        ({"nebula_drafter": "model+ngram", "nebula_lease_rounds": 1}, "needs leases of more than one round"),
        ({"nebula_drafter": "ngram"}, "--speculative-draft-model-path is for a draft model"),
        (NGRAM | {"nebula_draft_port": 30001}, "--nebula-draft-port is for a draft model"),
        ({"nebula_draft_port": 30000}, "--nebula-draft-port 30000 is not a free port"),
        ({"nebula_draft_port": 70000}, "--nebula-draft-port 70000 is not a free port"),
        ({"nebula_draft_priority": 3}, "--nebula-draft-priority needs --nebula-draft-port"),
        (
            {"nebula_draft_priority": -1, "nebula_draft_port": 30001},
            "--nebula-draft-priority must be 0 or a positive integer",
        ),
        ({"nebula_draft_share": 0.5}, "--nebula-draft-share needs --nebula-draft-port"),
        ({"nebula_draft_share": 1.5, "nebula_draft_port": 30001}, "--nebula-draft-share must be from 0 to 1"),
        ({"nebula_draft_placement": "both"}, "--nebula-draft-placement must be one of auto, pool, target"),
        (SPEXIS | {"nebula_draft_placement": "auto"}, "--nebula-draft-placement is not supported"),
        ({"nebula_draft_prompt_tokens": 8192}, "--nebula-draft-prompt-tokens must leave room"),
        ({"tp_size": 3}, "4 heads and 2 KV heads: 3 ranks cannot split them"),
        ({"nebula_draft_tp_size": 8}, "8 ranks cannot split them"),
        ({"tp_size": 0}, "--tp-size must be a positive integer"),
        ({"nebula_host": "127.0.0.1"}, "--nebula-host needs --use-ray"),
        ({"use_ray": True, "nebula_target_devices": ["0"]}, "leave --nebula-target-devices out"),
        ({"use_ray": True, "nebula_host": "0.0.0.0"}, "--nebula-host must be one of this machine's"),
        ({"pp_size": 2}, "--pp-size is not supported with --spec-mode nebula; it is for --spec-mode spexis"),
        ({"spexis_drop_share": 0.1}, "--spexis-drop-share is not supported"),
        ({"nebula_length_aware": "off", "nebula_length_predictor": "x"}, "has no use with"),
        ({"nebula_length_predictor": "/no/such"}, "--nebula-length-predictor: cannot read /no/such"),
        (SPEXIS | {"pp_size": 1}, "needs a --pp-size of 2 or more"),
        (SPEXIS | {"pp_size": 3}, "--pp-size 3 is more than the 2 layers"),
        (SPEXIS | {"tp_size": 3}, "3 ranks cannot split them"),
        (SPEXIS | {"spexis_drop_share": 1.5}, "--spexis-drop-share must be from 0 to 1"),
        (SPEXIS | {"spexis_adapter": "/no/such"}, "--spexis-adapter: cannot read /no/such"),
        (SPEXIS | {"max_total_tokens": 8}, "--max-total-tokens must be at least"),
        (SPEXIS | {"max_total_tokens": 10**12}, "too little memory on the host"),
        (SPEXIS | {"speculative_num_steps": 2}, "--speculative-num-steps is not supported with --spec-mode spexis"),
        (SPEXIS | {"nebula_target_workers": 2}, "--nebula-target-workers is not supported"),
        (SPEXIS | {"nebula_lease_rounds": 1}, "--nebula-lease-rounds is not supported with --spec-mode spexis"),
        (SPEXIS | {"tokenizer_worker_num": 2}, "--tokenizer-worker-num is not supported with --spec-mode spexis"),
        (SPEXIS | {"use_ray": True}, "--use-ray is not supported"),
        ({"nnodes": 2}, "--nnodes is not supported with --spec-mode nebula; .* use --use-ray"),
        (SPEXIS | {"nnodes": 3}, "--nnodes must divide the 2 ranks"),
        (SPEXIS | {"nnodes": 2}, "--dist-init-addr and an --nnodes above 1 need each other"),
        (SPEXIS | {"node_rank": 1}, "--node-rank must be from 0 to 0"),
        (SPEXIS | {"nnodes": 2, "dist_init_addr": "127.0.0.1"}, "--dist-init-addr must be node 0's host:port"),
        (SPEXIS | {"nnodes": 2, "dist_init_addr": "192.0.2.77:5000"}, "this machine does not have 192.0.2.77"),
        (SPEXIS | {"enable_lora": True}, "--enable-lora is not supported with --spec-mode spexis; it is for"),
        (SPEXIS | {"enable_hierarchical_cache": True}, "--enable-hierarchical-cache is not supported"),
        (SPEXIS | {"enable_custom_logit_processor": True}, "--enable-custom-logit-processor is not supported"),
        (SPEXIS | {"enable_return_hidden_states": True}, "--enable-return-hidden-states is not supported"),
        ({"disaggregation_mode": "decode"}, "--disaggregation-mode is not supported .*; the router, not a second"),
        ({"enable_return_routed_experts": True}, "--enable-return-routed-experts is not supported .*; it is recorded"),
        ({"dp_size": 2, "nebula_target_workers": 3}, "both set the number of targets"),
        ({"dp_size": 2, "enable_dp_attention": True}, "cannot divide --tp-size 1 into 2 groups"),
        ({"enable_memory_saver": True}, "--enable-memory-saver needs a GPU"),
        ({"grammar_backend": "outlines"}, "--grammar-backend outlines"),
        ({"attention_backend": "torch_native"}, "--attention-backend torch_native is not supported"),
    ],
)
def test_a_bad_flag_is_refused_by_name_in_one_line(resolve, flags, message):
    with pytest.raises(LaunchError, match=message) as error:
        resolve(**flags)
    assert "\n" not in str(error.value)


@pytest.mark.parametrize(
    ("kind", "reason"),
    [("qwen3_next", "its recurrent state"), ("gemma3_text", "cannot split it"), ("qwen2_vl", "cannot split it")],
)
def test_a_pipeline_says_why_it_refuses_a_model(families, resolve, kind, reason):
    with pytest.raises(LaunchError, match=f"not supported with --spec-mode spexis: .*{reason}"):
        resolve(**SPEXIS, model_path=families.pair(kind)[0])


def test_a_foreign_tokenizer_is_refused_even_at_the_same_size(models, resolve):
    draft = models.config_only("foreign", transformers.AutoConfig.from_pretrained(models.llama_draft))
    own = tokenizers.Tokenizer.from_file(f"{draft}/tokenizer.json").to_str()
    swapped = own.replace('"Ġt":252,', '"Ġt":253,').replace('"Ġa":253,', '"Ġa":252,')
    assert swapped != own
    tokenizers.Tokenizer.from_str(swapped).save(f"{draft}/tokenizer.json")
    with pytest.raises(LaunchError, match="different tokenizer"):
        resolve(speculative_draft_model_path=draft)


@pytest.mark.parametrize(
    ("model", "stages", "message"),
    [
        ("deep", 4, "output of layer 2, but the first stage ends at layer 1: train one with --exit-layer 1"),
        ("small", 2, r"trained for theirs \(llama, 4 layers.*not .*small \(llama, 2 layers"),
        ("deep", 2, "has no model.safetensors"),
    ],
)
def test_an_adapter_for_another_model_or_exit_is_refused(models, resolve, tmp_path, model, stages, message):
    config = AdapterConfig(base=Base("theirs", "llama", 64, 4, SMALL_VOCAB, 2), shape=AdapterShape(1))
    (tmp_path / "config.json").write_bytes(msgspec.json.encode(config))
    with pytest.raises(LaunchError, match=f"--spexis-adapter: .*{message}"):
        resolve(**SPEXIS | {"pp_size": stages}, model_path=getattr(models, model), spexis_adapter=str(tmp_path))


def test_a_gpu_pipeline_is_one_worker_with_a_gpu_for_each_rank_of_each_stage(resolve, monkeypatch):
    server_args = resolve(**SPEXIS, tp_size=2)
    pretend_gpus(monkeypatch, server_args, 5, "fa3")
    monkeypatch.setattr(pipeline, "gpu_room", lambda gpu, fraction: 1 << 30)
    deployment = pipeline.plan_pipeline(server_args, 2, 2)
    assert [each.environment["CUDA_VISIBLE_DEVICES"] for each in deployment.workers] == ["0,1,2,3"]
    flags = deployment.stages[Stage.TARGET].server_args
    assert (flags["pp_size"], flags["tp_size"], flags["speculative_num_steps"]) == (2, 2, 1)
    with pytest.raises(LaunchError, match="need 8 GPUs, but 5"):
        pipeline.plan_pipeline(server_args, 2, 4)


def test_all_faults_are_named_at_once_each_with_what_to_use_instead(resolve):
    remedies = {
        ("nnodes", 2): "use --use-ray",
        ("disaggregation_mode", "decode"): "Add targets with --nebula-target-workers",
        ("enable_deterministic_inference", True): "give each request a seed",
        ("enable_two_batch_overlap", True): "Tune them with --nebula-target-batch",
        ("pp_size", 2): "it is for --spec-mode spexis",
        ("nebula_target_workers", 0): "must be a positive integer",
        ("speculative_num_steps", 99): "must be from 1 to 32",
    }
    with pytest.raises(LaunchError) as error:
        resolve(**dict(remedies.keys()))
    heading, *lines = str(error.value).splitlines()
    assert heading == "the flags have 7 faults:"
    for (name, _), remedy in remedies.items():
        assert [remedy in line for line in lines if line.startswith(f"  {flag_name(name)} ")] == [True]


def test_every_choice_of_our_flags_works_unquoted_in_a_config_file(tmp_path):
    parser, path = argparse.ArgumentParser(), tmp_path / "flags.yaml"
    NebulaServerArgs.add_cli_args(parser)
    choices = [
        (each.dest, value) for each in parser._actions if each.dest in NEBULA_FIELDS for value in each.choices or ()
    ]
    assert ("nebula_overlap", "off") in choices
    for name, value in [*choices, ("nebula_lease_rounds", "auto"), ("nebula_host", "127.0.0.1")]:
        path.write_text(f"model-path: m\n{flag_name(name)[2:]}: {value}\n")
        words = ConfigArgumentMerger(parser).merge_config_with_args(["--config", str(path)])
        assert getattr(parser.parse_args(words), name) == value


@pytest.mark.parametrize(
    "command", ["--admin-api sesame --api-key=key", "Engine(admin_api_key='sesame', api_key='key')"]
)
def test_the_flags_are_shown_without_their_secrets(command):
    storage = {"model_loader_extra_config": '{"secret_access_key": "sesame"}', "ssl_keyfile_password": "sesame"}
    server_args = NebulaServerArgs(model_path="m", spec_mode="nebula", api_key="key", admin_api_key="sesame", **storage)
    server_args._launch_command = command
    flags = server_args.resolved_dict()
    assert "sesame" not in f"{flags} {server_args.launch_command}"
    assert (flags["api_key"], flags["model_path"], server_args.launch_command.count("<redacted>")) == (
        "<redacted>",
        "m",
        2,
    )


def test_a_hook_that_does_not_apply_stops_the_launch(resolve, monkeypatch):
    monkeypatch.setattr(hooks, "_installed", set())
    monkeypatch.delattr("sglang.srt.entrypoints.engine.Engine._launch_scheduler_processes")
    with pytest.raises(LaunchError, match=r"hook on .*_launch_scheduler_processes did not apply"):
        resolve()


@pytest.mark.parametrize("program", [LAUNCH_SERVER, (Path(sys.executable).with_name("sglang"), "serve")])
def test_the_command_line_ends_in_that_line_and_a_failure_code(models, program):
    command = [*program, "--spec-mode", "nebula", "--model-path", models.llama]
    result = subprocess.run(command, capture_output=True, text=True, env=user_environment(), check=False)
    assert result.returncode == 1
    assert "Traceback" not in result.stderr
    assert result.stderr.splitlines()[-1].startswith("sglang-nebula: error: --spec-mode nebula needs a draft")


def test_only_use_ray_needs_the_ray_extra(resolve, monkeypatch):
    for name in ("ray", "nixl_cu13"):
        monkeypatch.setitem(sys.modules, name, None)  # as if it were not installed
    assert resolve()._deployment.ray is None
    with pytest.raises(LaunchError, match=r"needs ray and nixl_cu13: pip install 'sglang-nebula\[ray\]'"):
        resolve(use_ray=True)


def test_a_gpu_plan_for_ray_leaves_the_gpus_to_it(resolve, monkeypatch):
    server_args = resolve(use_ray=True, nebula_target_workers=2, nebula_overlap="on")
    pretend_gpus(monkeypatch, server_args, 5, "fa3")
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda gpu: SimpleNamespace(total_memory=2 << 30))
    deployment = planning.plan_deployment(server_args, depth=4, ranks={Stage.DRAFT: 1, Stage.TARGET: 2})
    assert [(each.stage, each.devices) for each in deployment.workers] == [("draft", ()), *[("target", ())] * 2]
    assert deployment.ray.resources == {Stage.DRAFT: {"GPU": 1}, Stage.TARGET: {"GPU": 2}}
    # The cluster's GPUs may not be this machine's: a target lets SGLang choose, and a draft's runs on all.
    assert [deployment.stages[each].server_args.get("attention_backend") for each in Stage] == ["flashinfer", None]


def test_overlap_is_not_forced_on_stages_that_share_a_device(resolve, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: {0})
    with pytest.raises(LaunchError, match="--nebula-overlap on needs the stages on separate devices"):
        resolve(nebula_overlap="on")


def test_ngram_drafters_leave_every_gpu_to_the_targets():
    args = NebulaServerArgs(model_path="")
    assert place_workers(args, 4, {Stage.TARGET: 1}) == [Placement(Stage.TARGET, gpu) for gpu in range(4)]


@pytest.mark.parametrize(
    ("flags", "rounds"),
    [
        ({}, None),
        ({"nebula_lease_rounds": 1}, 1),
        ({"nebula_kv_restore": "full"}, 1),
        ({"nebula_kv_restore": "full", "nebula_lease_rounds": 8}, 8),
    ],
)
def test_a_lease_lasts_until_a_move_pays_unless_a_flag_says_otherwise(resolve, flags, rounds):
    assert resolve(**flags)._deployment.policy.lease_rounds == rounds


def test_several_http_processes_are_accepted_and_mean_nothing_to_a_worker(resolve):
    server_args = resolve(tokenizer_worker_num=2)
    assert resolved(server_args).tokenizer_worker_num == 2
    assert not any("tokenizer_worker_num" in each.server_args for each in server_args._deployment.stages.values())


def test_no_worker_is_told_an_api_key(resolve):
    assert "sesame" not in repr(resolve(api_key="sesame-1", admin_api_key="sesame-2")._deployment)


@pytest.mark.parametrize("is_off", [False, True])
def test_a_target_runs_the_overlap_loop_unless_the_user_turns_it_off(resolve, is_off):
    target = resolve(disable_overlap_schedule=is_off)._deployment.stages[Stage.TARGET]
    assert target.server_args["disable_overlap_schedule"] is is_off


def test_each_model_gets_its_own_flags(resolve):
    stages = resolve(
        nebula_draft_dtype="bfloat16",
        speculative_num_steps=2,
        speculative_draft_model_quantization="w8a8_int8",
        enable_fp32_lm_head=True,
    )._deployment.stages
    draft, target = stages[Stage.DRAFT].server_args, stages[Stage.TARGET].server_args
    assert (draft["dtype"], draft["quantization"], draft.get("speculative_algorithm")) == (
        "bfloat16",
        "w8a8_int8",
        None,
    )
    assert (target["dtype"], target.get("quantization"), target["speculative_num_draft_tokens"]) == ("float32", None, 3)
    assert draft["enable_fp32_lm_head"]
    assert target["enable_fp32_lm_head"]
    assert stages[Stage.TARGET].token_bytes == 2 * stages[Stage.DRAFT].token_bytes == 2 * 2 * 2 * 16 * 4


def test_a_gpu_plan_captures_graphs_for_whole_batches_on_the_right_devices(resolve, monkeypatch):
    server_args = resolve(nebula_target_batch=24, nebula_draft_workers=1)
    pretend_gpus(monkeypatch, server_args, 4, "trtllm_mha")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "7,5,GPU-abc,1")
    deployment = planning.plan_deployment(server_args, depth=4, ranks=dict.fromkeys(Stage, 1))
    devices = [(worker.stage, worker.environment["CUDA_VISIBLE_DEVICES"]) for worker in deployment.workers]
    assert devices == [("draft", "7"), ("target", "5"), ("target", "GPU-abc"), ("target", "1")]
    for stage, backend, rows in [(Stage.DRAFT, "flashinfer", 2 * 256), (Stage.TARGET, None, 24)]:
        flags = deployment.stages[stage].server_args
        assert (flags.get("attention_backend"), flags["cuda_graph_max_bs_decode"]) == (backend, rows)
        assert flags["max_running_requests"] >= max(rows, 5 * 24)


def test_weights_are_estimated_closely_from_the_config():
    flags = {"model_path": smol("135M"), "dtype": "float32"}
    assert footprint(load_config(flags), flags, None).weight_bytes == pytest.approx(134_515_008 * 4, rel=0.01)


def place(num_gpus, ranks=(1, 1), **flags):
    args = NebulaServerArgs(model_path="", **{f"nebula_{name}": value for name, value in flags.items()})
    placements = place_workers(args, num_gpus, dict(zip(Stage, ranks, strict=True)))
    return [[each.gpu for each in placements if each.stage is stage] for stage in Stage]


@pytest.mark.parametrize(
    ("num_gpus", "flags", "expected"),
    [
        (0, {}, [[None], [None]]),
        (1, {}, [[0], [0]]),
        (2, {}, [[0], [1]]),
        (8, {}, [[0, 1], [2, 3, 4, 5, 6, 7]]),
        (4, {"target_workers": 2}, [[0, 1], [2, 3]]),
        (4, {"draft_workers": 1, "target_workers": 1}, [[0], [1]]),
        (3, {"draft_devices": ["1"]}, [[1], [0, 2]]),
        (2, {"draft_devices": ["0,1"], "target_devices": [1, 0]}, [[0, 1], [1, 0]]),
        (0, {"ranks": (1, 2)}, [[None], [None, None]]),
        (2, {"ranks": (1, 2)}, [[0], [0, 1]]),
        (8, {"ranks": (1, 2)}, [[0, 1], [2, 3, 4, 5, 6, 7]]),
        (8, {"ranks": (2, 4)}, [[0, 1, 2, 3], [4, 5, 6, 7]]),
        (5, {"ranks": (1, 2), "target_devices": ["0,1", "3,4"]}, [[2], [0, 1, 3, 4]]),
    ],
)
def test_workers_take_devices_in_order_unless_told(num_gpus, flags, expected):
    assert place(num_gpus, **flags) == expected


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"draft_workers": 2, "target_workers": 2}, "need 4 GPUs, but 2"),
        ({"ranks": (1, 4)}, "need 5 GPUs, but 2"),
        ({"ranks": (1, 2), "target_devices": ["0,0"]}, "2 different GPUs for each of the 1"),
        ({"ranks": (1, 2), "target_devices": ["0,1,0"]}, "2 different GPUs for each of the 2"),
        ({"target_devices": ["2"]}, "names GPU 2, but 2 GPUs"),
        ({"target_devices": ["cuda:0"]}, "takes GPU numbers"),
        ({"target_workers": 2, "target_devices": ["0"]}, "a GPU for each of the 2"),
    ],
)
def test_more_devices_than_exist_are_refused(flags, message):
    with pytest.raises(LaunchError, match=message):
        place(2, **flags)


@pytest.mark.parametrize(
    ("cores", "targets", "devices", "threads"), [(9, 1, "000", "9"), (9, 2, "0101", "4"), (2, 3, "01010", "1")]
)
def test_drafters_take_turns_on_the_targets_cores(monkeypatch, cores, targets, devices, threads):
    monkeypatch.setattr("os.sched_getaffinity", lambda pid: range(cores))
    monkeypatch.setattr(torch, "get_num_threads", lambda: 64)
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    workers = plan_workers(
        [Placement(Stage.DRAFT, None)] * 2 + [Placement(Stage.TARGET, None)] * targets, [], dict.fromkeys(Stage, 1)
    )
    assert [worker.devices for worker in workers] == [(f"cpu:{share}",) for share in devices]
    assert {worker.environment["OMP_NUM_THREADS"] for worker in workers} == {threads}


def test_the_cpu_platform_stands_back_for_anything_else_unless_named(monkeypatch):
    assert detect.activate()
    with monkeypatch.context() as patch:
        patch.setenv("SGLANG_USE_CPU_ENGINE", "1")
        assert detect.activate() is None
    monkeypatch.setattr(torch.accelerator, "is_available", lambda: True)
    assert detect.activate() is None
    monkeypatch.setenv("SGLANG_PLATFORM", detect.NAME)
    assert detect.activate()


def test_our_tables_name_real_flags_and_the_docs_name_ours(request):
    known = [*NebulaServerArgs.__struct_fields__, *(f"{group}:" for group in NebulaServerArgs._NS_BY_FIELD.values())]
    listed = [name for refusal in REFUSALS for name in refusal.names]
    assert [name for name in listed if not any(each.startswith(name) for each in known)] == []
    reference = (request.config.rootpath / "docs" / "flags.md").read_text()
    assert [name for name in NEBULA_FIELDS if flag_name(name) not in reference] == []
