"""Estimates follow a model's experts and its kind of attention."""

import pytest
import transformers

from sglang_nebula.launch.shapes import read_shapes
from sglang_nebula.profiles.estimate import estimate_profile
from sglang_nebula.profiles.hardware import DATA_SHEETS
from sglang_nebula.protocol.stage import DRAFT, TARGET
from sglang_nebula.tools.sim.scenario import Layout, Scenario
from sglang_nebula.tools.sim.workload import Workload


@pytest.fixture
def estimate(pytestconfig):
    def estimate(name, gpu="h200", ranks=1):
        path = str(pytestconfig.rootpath / "benchmark" / "configs" / name)
        flags = {"model_path": path, "speculative_draft_model_path": path}
        shapes = read_shapes(flags | {"dtype": "bfloat16", "trust_remote_code": False})
        return estimate_profile(shapes[DRAFT], shapes[TARGET], DATA_SHEETS[gpu], 1, ranks, ranks)

    return estimate


def read_s(profile, context):
    """The time that one request's context adds to a step."""
    scenario = Scenario(profile, Layout(), Workload(prompt_tokens=context, new_tokens=1))
    return context * scenario.costs(TARGET).seconds_per_context_token


def test_a_small_batch_reads_few_experts_and_a_large_one_reads_them_all(estimate):
    sparse, dense = (dict(estimate(name).draft.round_ms) for name in ("qwen3-30b-a3b", "qwen3-32b"))
    assert sparse[1] < 0.2 * dense[1]
    assert 0.8 * dense[64] < sparse[64] < dense[64]
    assert sparse[1024] < 0.25 * dense[1024]


def test_a_window_bounds_what_a_step_reads(estimate, families):
    profile = estimate(families.pair("gemma3_text")[0])  # one layer of two has a window
    assert read_s(profile, 960) == pytest.approx((960 + 24) / 2 * read_s(profile, 1), rel=1e-3)


def test_a_recurrent_layer_costs_its_state_at_any_length(estimate, families):
    profile = estimate(families.pair("qwen3_next")[0])
    assert profile.target.kv_bytes_per_token == 2 * 2 * 16 * 2, "the keys and values of one layer"
    assert read_s(profile, 1) > 50 * (read_s(profile, 2) - read_s(profile, 1)) > 0


def test_every_rank_holds_all_of_a_latent(estimate, families):
    path = families.pair("deepseek_v3")[0]
    config, one, two = transformers.AutoConfig.from_pretrained(path), estimate(path), estimate(path, ranks=2)
    assert one.target.kv_bytes_per_token == 2 * (config.kv_lora_rank + config.qk_rope_head_dim) * 2
    assert two.target.kv_tokens == pytest.approx(one.target.kv_tokens, rel=0.01)


def test_ranks_gain_less_over_pcie_than_over_nvlink(estimate):
    def gain(gpu):
        one, four = (estimate("qwen3-8b", gpu, ranks).target.prefill_ms[-1][1] for ranks in (1, 4))
        return one / four

    assert gain("l40s") < 1 < 2 < gain("h100")
