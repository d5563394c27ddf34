"""SGLang's own flags reach the workers that they are for, and the budget allows for them."""

import json
from pathlib import Path

import pytest
import torch
import transformers

from sglang_nebula.cluster.budget import GIB
from sglang_nebula.compat import configs, layouts
from sglang_nebula.errors import LaunchError
from sglang_nebula.launch import planning
from sglang_nebula.protocol.stage import DRAFT, TARGET, Stage
from support.planning import pretend_gpus, resolver

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="these plan for a machine without a GPU")


@pytest.fixture
def on_gpus(models, monkeypatch):
    def plan(count, late=None, backend="fa3", **flags):
        """`late` has the flags that a CPU would refuse."""
        with monkeypatch.context() as patch:
            server_args = resolver(models)(**flags)
            server_args._resolved_overrides.append(("test", late or {}))
            pretend_gpus(patch, server_args, count, backend)
            return planning.plan_deployment(server_args, 4, {DRAFT: 1, TARGET: flags.get("tp_size", 1)})

    return plan


def of_stages(deployment, name):
    return [deployment.stages[stage].server_args.get(name) for stage in Stage]


def gpus_of(deployment):
    return [each.environment["CUDA_VISIBLE_DEVICES"] for each in deployment.workers if each.stage is TARGET]


def test_dp_size_is_a_number_of_targets_unless_attention_is_data_parallel(on_gpus):
    copies = on_gpus(5, dp_size=2, tp_size=2)
    assert (gpus_of(copies), of_stages(copies, "attn_dp_size")) == (["1,2", "3,4"], [None, None])
    replicas = on_gpus(3, dp_size=2, tp_size=2, enable_dp_attention=True, nebula_draft_workers=1)
    assert (gpus_of(replicas), of_stages(replicas, "attn_dp_size")) == (["1,2"], [None, 2])


def test_the_flags_for_experts_are_only_the_targets(on_gpus, families):
    target, draft = families.pair("qwen3_moe")
    flags = {"model_path": target, "speculative_draft_model_path": draft, "tp_size": 2, "nebula_draft_workers": 1}
    deployment = on_gpus(3, **flags, ep_size=2, moe_a2a_backend="deepep")
    assert [of_stages(deployment, name) for name in ("ep_size", "moe_a2a_backend")] == [[None, 2], [None, "deepep"]]
    # DeepEP takes 128 tokens from each rank, in a pass of plain steps or of chains.
    plan = deployment.stages[TARGET]
    assert (plan.server_args["max_running_requests"], plan.max_batch) == (2 * 128, 2 * 128 // 5)


@pytest.mark.parametrize(("chosen", "used"), [("flashinfer", "triton"), ("fa3", None)])
def test_a_sliding_window_is_never_verified_by_flashinfer(on_gpus, families, chosen, used):
    flags = dict(zip(("model_path", "speculative_draft_model_path"), families.pair("gemma3_text"), strict=True))
    assert of_stages(on_gpus(2, backend=chosen, nebula_draft_workers=1, **flags), "attention_backend")[1] == used


def test_base_gpu_id_and_numa_nodes_count_within_the_visible_gpus(on_gpus):
    late = {"base_gpu_id": 1, "gpu_id_step": 2, "numa_node": [0, 0, 0, 1, 1, 2]}
    deployment = on_gpus(6, late, nebula_draft_workers=1)
    assert (gpus_of(deployment), deployment.avoided_gpus) == (["3", "5"], set("024"))
    assert [deployment.numa_nodes[each.devices[0]] for each in deployment.workers] == [0, 1, 2]
    with pytest.raises(LaunchError, match="leave none of the 2"):
        on_gpus(2, {"base_gpu_id": 2})


def test_offloaded_weights_leave_room_for_kv_and_the_draft_keeps_its_own(on_gpus):
    stock, offloaded = (on_gpus(2, nebula_draft_workers=1, cpu_offload_gb=size) for size in (0, 1))
    assert of_stages(offloaded, "cpu_offload_gb") == [None, 1]
    assert offloaded.stages[DRAFT].pool_tokens == stock.stages[DRAFT].pool_tokens
    assert offloaded.stages[TARGET].pool_tokens == GIB // stock.stages[TARGET].token_bytes
    assert offloaded.stages[TARGET].pool_tokens > stock.stages[TARGET].pool_tokens


def test_a_targets_pool_takes_up_what_its_weights_really_leave_unless_its_size_is_stated(on_gpus):
    plan = on_gpus(2, nebula_draft_workers=1).stages[TARGET]
    for tokens in (-100, 0, 100):
        assert plan.fitting_tokens(plan.weight_bytes - tokens * plan.token_bytes) == plan.pool_tokens + tokens
    assert on_gpus(2, nebula_draft_workers=1, nebula_target_kv_tokens=999).stages[TARGET].fitting_tokens(0) == 999


@pytest.mark.parametrize(("own", "expected"), [(None, "w8a8_int8"), ({"quant_method": "fp8"}, None)])
def test_a_draft_gets_the_targets_quantisation_only_if_it_has_no_method_of_its_own(models, own, expected):
    config = transformers.AutoConfig.from_pretrained(models.llama_draft)
    config.update({"quantization_config": own} if own else {})
    draft = models.config_only(f"quantised-{expected}", config)
    deployment = resolver(models)(speculative_draft_model_path=draft, quantization="w8a8_int8")._deployment
    assert of_stages(deployment, "quantization") == [expected, "w8a8_int8"]


@pytest.mark.parametrize(("method", "element_bytes"), [(None, 2), ("FP8", 1)])
def test_kv_is_counted_in_8_bits_if_the_checkpoint_asks_for_that(models, method, element_bytes):
    path = models.config_only(f"modelopt-{method}", transformers.AutoConfig.from_pretrained(models.llama))
    settings = {"quant_algo": "FP8", "kv_cache_quant_algo": method, "exclude_modules": []}
    Path(path, "hf_quant_config.json").write_text(json.dumps({"quantization": settings}))
    flags = {"model_path": path, "dtype": "bfloat16"}
    assert layouts.layout_of(configs.load_config(flags), flags).token_bytes == 2 * 2 * 2 * 16 * element_bytes
