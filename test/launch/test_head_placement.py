"""Where a head runs, what its workers are told, and what is refused in each place."""

import pytest
import torch

from sglang_nebula.compat.flags import NebulaServerArgs
from sglang_nebula.errors import LaunchError
from sglang_nebula.launch import head_placement
from sglang_nebula.profiles.estimate import Shape, estimate_profile
from sglang_nebula.profiles.format import Architecture, HeadProfile, save_profile
from sglang_nebula.profiles.hardware import INTERCONNECTS, DataSheet
from sglang_nebula.protocol.stage import DRAFT, TARGET
from support.planning import resolver

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="these plan for a machine without a GPU")
POOL = {"nebula_draft_placement": "pool"}


@pytest.fixture
def plan(models, heads):
    def plan(kind="eagle3", **flags):
        target, head = heads.pair(kind)
        paths = {"model_path": target, "speculative_draft_model_path": None if head == target else head}
        return resolver(models)(**paths | flags)._deployment

    return plan


@pytest.mark.parametrize(("kind", "algorithm"), [("eagle3", "EAGLE3"), ("dflash", "DFLASH"), ("dspark", "DSPARK")])
def test_a_head_is_recognised_and_runs_inside_the_targets(plan, kind, algorithm):
    deployment = plan(kind)
    assert list(deployment.stages) == [TARGET]
    assert deployment.stages[TARGET].server_args["speculative_algorithm"] == algorithm


def test_an_ordinary_draft_takes_our_drafter_for_a_chain_and_sglangs_for_a_tree(plan):
    chain = {"speculative_algorithm": "STANDALONE", "speculative_num_steps": 2}
    tree = {"speculative_eagle_topk": 2, "speculative_num_draft_tokens": 5}
    assert DRAFT in plan("standalone", **chain).stages
    assert plan("standalone", **chain | tree).policy.stock_proposals == 4


@pytest.mark.parametrize(
    ("kind", "flags", "layers", "depth"),
    [
        ("eagle3", {"nebula_draft_workers": 2}, None, 8),
        ("eagle3", {"nebula_drafter": "model+ngram", "speculative_num_steps": 3}, None, 3),
        ("deepseek_v3_mtp", POOL | {"speculative_algorithm": "EAGLE", "speculative_num_steps": 1}, (), 1),
        ("dflash", POOL, (1, 5), 3),
        ("dflash", POOL | {"speculative_dflash_block_size": 8}, (1, 5), 7),
    ],
)
def test_a_head_on_the_drafters_says_which_hidden_states_it_needs(plan, kind, flags, layers, depth):
    deployment = plan(kind, **flags)
    assert (deployment.head.layers, deployment.head.width, deployment.policy.depth) == (layers, 64, depth)


def test_ranks_split_the_features_unless_they_share_an_arena(plan):
    kv_bytes = plan("standalone", **POOL, tp_size=2).stages[TARGET].token_bytes
    assert plan(**POOL, tp_size=2).stages[TARGET].token_bytes == kv_bytes + 64 * 4 // 2
    assert plan("deepseek_v3_mtp", **POOL, tp_size=2, speculative_algorithm="NEXTN").head.parts == 1


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"nebula_draft_placement": "target", "nebula_draft_workers": 1}, "--nebula-draft-workers is not supported"),
        ({"nebula_depth": "fixed"}, "chooses its own batches and depth"),
        ({"speculative_accept_threshold_acc": 0.5}, "our sampler chooses the tokens"),
        ({"enable_custom_logit_processor": True}, "it needs plain steps"),
        ({"nebula_lease_rounds": 1}, "each lease begins with a prefill"),
        ({"kind": "dspark"} | POOL, "--nebula-draft-placement pool is not supported with .* DSPARK"),
        (POOL | {"speculative_eagle_topk": 4}, "a tree is not supported with EAGLE3 on the drafters"),
        (POOL | {"nebula_kv_restore": "full"}, "a lease of one round"),
        (POOL | {"nebula_draft_port": 30001}, "a head is no whole model"),
        (POOL | {"enable_hierarchical_cache": True}, "without the hidden states"),
        (POOL | {"kind": "dflash", "nebula_overlap": "on"}, "not supported with DFlash"),
        (POOL | {"kind": "dflash", "speculative_dflash_block_size": 8, "speculative_num_draft_tokens": 4}, "be equal"),
    ],
)
def test_what_a_place_cannot_honour_is_refused(plan, flags, message):
    with pytest.raises(LaunchError, match=message):
        plan(**flags)


def test_a_head_for_another_model_is_named_as_that(plan, models):
    with pytest.raises(LaunchError, match="is a head for another model"):
        plan(**POOL, model_path=models.llama)


@pytest.mark.parametrize(("gpus", "in_pool"), [(8, False), (5, True), (4, False)])
def test_a_profile_puts_a_head_on_a_gpu_that_no_target_can_use(monkeypatch, tmp_path, gpus, in_pool):
    head = Shape(
        "head",
        2 << 30,
        4096,
        Architecture(layers=1, hidden=4096, parameters=1 << 30),
        HeadProfile(algorithm="EAGLE3", feature_bytes=8192),
    )
    target = Shape("target", 240 << 30, 147_456, Architecture(layers=126, hidden=8192, parameters=120 << 30))
    save_profile(
        estimate_profile(head, target, DataSheet("slow", 80, 600, 100, 32, INTERCONNECTS["nvlink"]), 3, 4),
        path := tmp_path / "pair.json",
    )
    monkeypatch.setattr(head_placement, "visible_gpus", lambda: list(range(gpus)))
    args = NebulaServerArgs(model_path="", tp_size=4, speculative_num_steps=3, nebula_profile=str(path))
    assert head_placement.runs_in_pool(args, "EAGLE3") is in_pool
