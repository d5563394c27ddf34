"""Whether a launch puts drafters in a pool of their own, or inside the targets."""

import math

import msgspec
import pytest
import torch

from sglang_nebula.cluster.budget import SHARED_GPU_BYTES
from sglang_nebula.compat.flags import resolved
from sglang_nebula.errors import LaunchError
from sglang_nebula.launch import draft_placement, planning
from sglang_nebula.profiles.format import load_profile
from sglang_nebula.profiles.scaling import stage_costs
from sglang_nebula.protocol.stage import DRAFT, TARGET
from sglang_nebula.tools.sweep.servers import free_port
from support.planning import NGRAM, pretend_gpus, resolver

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="these plan for a machine without a GPU")
TOKEN_BYTES = 512  # of both tiny models
OF_A_POOL = [
    ({"nebula_draft_workers": 1}, "--nebula-draft-workers"),
    ({"nebula_draft_tp_size": 2}, "--nebula-draft-tp-size"),
    ({"nebula_draft_port": free_port()}, "--nebula-draft-port"),
    (NGRAM, "--nebula-drafter ngram"),
    ({"use_ray": True}, "--use-ray"),
    ({"nebula_lease_rounds": 3}, "--nebula-lease-rounds"),
    ({"nebula_kv_restore": "full"}, "--nebula-kv-restore full"),
]


@pytest.fixture
def resolve(models):
    return resolver(models)


@pytest.fixture
def plan_on_gpus(resolve, monkeypatch):
    def plan(count, room=64 << 30, tp_size=1, **flags):
        server_args = resolve()
        for name, value in flags.items():
            msgspec.structs.force_setattr(server_args, name, value)
        server_args._resolved_overrides.append(("test", flags))
        with monkeypatch.context() as patch:
            pretend_gpus(patch, server_args, count, "fa3")
            patch.setattr(planning, "gpu_room", lambda gpu, fraction: room)
            return planning.plan_deployment(server_args, 4, {DRAFT: 1, TARGET: tp_size})

    return plan


def layout(deployment):
    workers = (f"{each.stage[0].upper()}{each.environment['CUDA_VISIBLE_DEVICES']}" for each in deployment.workers)
    return deployment.policy.draft_placement, " ".join(workers)


@pytest.mark.parametrize(("stated", "placement"), [(None, "auto"), ("auto", "auto"), ("target", "target")])
def test_a_cpu_gets_one_worker_with_both_models_and_equal_pools(resolve, stated, placement):
    server_args = resolve(nebula_draft_placement=stated, nebula_overlap="off")
    deployment = server_args._deployment
    assert resolved(server_args).nebula_draft_placement == deployment.policy.draft_placement == placement
    assert [deployment.models_of(each.stage) for each in deployment.workers] == [(TARGET, DRAFT)]
    assert deployment.stages[DRAFT].pool_tokens == deployment.stages[TARGET].pool_tokens


@pytest.mark.parametrize("stated", [None, "auto"])
@pytest.mark.parametrize("flags", [flags for flags, _ in OF_A_POOL] + [{"nebula_draft_placement": "pool"}])
def test_a_flag_for_separate_drafters_makes_a_pool(resolve, flags, stated):
    deployment = resolve(**{"nebula_draft_placement": stated} | flags)._deployment
    assert deployment.policy.draft_placement == "pool"
    assert sorted(deployment.models_of(each.stage) for each in deployment.workers) == [(DRAFT,), (TARGET,)]


@pytest.mark.parametrize(
    ("flags", "named"),
    [
        *OF_A_POOL,
        ({"nebula_overlap": "on"}, "--nebula-overlap on"),
        ({"nebula_draft_devices": ["0"]}, "--nebula-draft-devices"),
        ({"nebula_draft_resources": "{}", "use_ray": True}, "--nebula-draft-resources"),
    ],
)
def test_drafting_inside_the_target_refuses_such_a_flag_by_name(resolve, flags, named):
    with pytest.raises(LaunchError, match=f"^{named} needs separate drafters"):
        resolve(nebula_draft_placement="target", **flags)


@pytest.mark.parametrize(
    ("count", "flags", "expected"),
    [
        (1, {}, ("auto", "T0")),
        (4, {}, ("auto", "T0 T1 T2 T3")),
        (4, {"tp_size": 2}, ("auto", "T0,1 T2,3")),
        (3, {"tp_size": 2}, ("pool", "D0 T1,2")),
        (4, {"nebula_target_workers": 4}, ("auto", "T0 T1 T2 T3")),
        (4, {"nebula_target_workers": 3}, ("pool", "D0 T1 T2 T3")),
        (3, {"nebula_target_devices": ["2,0"]}, ("pool", "D1 T2 T0")),
        (3, {"nebula_draft_devices": ["1"]}, ("pool", "D1 T0 T2")),
        (2, {"nebula_overlap": "on"}, ("pool", "D0 T1")),
        (4, {"nebula_draft_placement": "pool"}, ("pool", "D0 T1 T2 T3")),
        (4, {"nebula_draft_placement": "auto", "nebula_target_workers": 3}, ("auto", "T0 T1 T2")),
        (3, {"nebula_draft_placement": "target", "nebula_target_devices": ["2,0"]}, ("target", "T2 T0")),
    ],
)
def test_targets_take_all_gpus_unless_flags_leave_some_to_drafters(plan_on_gpus, count, flags, expected):
    assert layout(plan_on_gpus(count, **flags)) == expected


@pytest.fixture
def room(plan_on_gpus):
    """A GPU's bytes for both models and so many tokens of each."""
    weights = sum(each.weight_bytes for each in plan_on_gpus(1).stages.values())
    return lambda tokens: SHARED_GPU_BYTES + weights + 2 * tokens * TOKEN_BYTES


def test_a_drafter_inside_a_target_gets_a_quarter_of_the_kv_unless_a_size_is_stated(plan_on_gpus, room):
    def sizes(**flags):
        return [plan_on_gpus(1, room(9000), **flags).stages[each].pool_tokens for each in (DRAFT, TARGET)]

    assert sizes() == [4500, 13_500]
    assert sizes(nebula_draft_kv_tokens=8000) == [8000, 10_000]
    assert sizes(nebula_target_kv_tokens=8000) == [10_000, 8000]


def test_auto_makes_a_pool_where_the_other_targets_would_then_hold_far_more(plan_on_gpus, room):
    assert layout(plan_on_gpus(4, room(8_000_000))) == ("auto", "T0 T1 T2 T3")
    assert layout(plan_on_gpus(4, room(400_000))) == ("pool", "D0 T1 T2 T3")


def test_auto_makes_a_pool_where_only_that_gives_a_request_useful_room(plan_on_gpus, room, monkeypatch):
    monkeypatch.setattr(draft_placement, "POOL_KV_GAIN", math.inf)
    assert layout(plan_on_gpus(2, room(9000))) == ("auto", "T0 T1")
    assert layout(plan_on_gpus(2, room(1000))) == layout(plan_on_gpus(2, room(0))) == ("pool", "D0 T1")
    assert layout(plan_on_gpus(2, room(1000), context_length=512)) == ("auto", "T0 T1")
    assert layout(plan_on_gpus(2, room(1000), nebula_draft_placement="target")) == ("target", "T0 T1")
    assert layout(plan_on_gpus(1, room(1000))) == ("auto", "T0")
    assert layout(plan_on_gpus(2, room(9000), nebula_target_kv_tokens=1000)) == ("auto", "T0 T1")
    for count, flags in [(1, {}), (2, {"nebula_draft_placement": "target"})]:
        with pytest.raises(LaunchError, match="too little memory on GPU 0"):
            plan_on_gpus(count, room(0), **flags)


def test_the_draft_is_split_as_the_target_is_or_else_is_whole_on_each_rank(models, resolve):
    def draft_plan(draft):
        plan = resolve(model_path=models.small, speculative_draft_model_path=draft, tp_size=2)._deployment.stages[DRAFT]
        return plan.ranks, plan.server_args["tp_size"], plan.token_bytes

    assert draft_plan(models.small_draft) == (2, 2, TOKEN_BYTES // 2)
    assert draft_plan(models.unsplittable_draft) == (1, 1, TOKEN_BYTES // 2)


def test_a_profile_gives_the_costs_of_each_model_that_it_has_split_alike(resolve, tmp_path):
    sizes, base = resolve()._deployment.stages[TARGET], load_profile("rtx4090-qwen3")

    def costs(target_devices):
        model = msgspec.structs.replace(base.draft, weight_bytes=sizes.weight_bytes, kv_bytes_per_token=TOKEN_BYTES)
        target = msgspec.structs.replace(model, devices=target_devices)
        profile = msgspec.structs.replace(base, device="cpu", draft=model, target=target)
        (tmp_path / "profile.json").write_bytes(msgspec.json.encode(profile))
        stages = resolve(nebula_profile=str(tmp_path / "profile.json"), tp_size=target_devices)._deployment.stages
        return [each.costs and each.costs == stage_costs(profile, stage) for stage, each in stages.items()]

    assert costs(1) == [True, True]
    assert costs(2) == [None, True]  # the draft measures itself


@pytest.mark.parametrize(
    "flags", [{}, {"nebula_overlap": "off"}, {"nebula_selective": "on"}, {"disable_overlap_schedule": True}]
)
def test_drafts_are_queued_unless_a_flag_rules_that_out(resolve, flags):
    assert resolve(**flags)._deployment.policy.may_queue == (not flags)


def test_the_draft_ports_share_reaches_the_policy(resolve):
    assert resolve(nebula_draft_port=free_port(), nebula_draft_share=0.0)._deployment.policy.draft_share == 0
