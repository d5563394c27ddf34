"""Where an added worker goes."""

from functools import partial
from types import SimpleNamespace

import pytest

from sglang_nebula.cluster.budget import GIB, Placement
from sglang_nebula.launch.deployment import Deployment
from sglang_nebula.launch.devices import plan_workers
from sglang_nebula.policy.router.supervisor import ResizeError
from sglang_nebula.policy.settings import Policy
from sglang_nebula.protocol.stage import DRAFT, TARGET, Stage
from sglang_nebula.router import resizing


def add(monkeypatch, gpus, used, gpu=None, loading=(), free_gib=100, gpu_gib=11, ranks=1, placement="pool", role=DRAFT):
    monkeypatch.setattr(resizing, "free_host_bytes", lambda: free_gib * GIB)
    stages = list(Stage) if placement == "pool" else [TARGET]
    workers = plan_workers(
        [Placement(stage, each) for stage in stages for each in used], gpus, dict.fromkeys(stages, 1)
    )
    plan = SimpleNamespace(ranks=ranks, weight_bytes=3 * GIB, pool_bytes=GIB)
    deployment = SimpleNamespace(
        gpus=dict.fromkeys(gpus, gpu_gib * GIB), workers=workers, stages=dict.fromkeys(Stage, plan), ray=None
    )
    deployment.avoided_gpus = frozenset()
    deployment.policy, deployment.models_of = (
        Policy(draft_placement=placement),
        partial(Deployment.models_of, deployment),
    )
    return resizing.plan_new_worker(deployment, role, gpu, workers[-len(used) :], loading)


@pytest.mark.parametrize(("gpu", "name"), [(None, "6"), (0, "4")])
def test_it_gets_the_first_free_gpu_or_the_one_named(monkeypatch, gpu, name):
    plan = add(monkeypatch, ["4", "6", "7"], [0, 2], gpu)
    assert (plan.devices, plan.environment["CUDA_VISIBLE_DEVICES"]) == ((f"cuda:{name}",), name)


def test_each_rank_needs_a_gpu(monkeypatch):
    assert add(monkeypatch, ["0", "1", "2"], [1], ranks=2).environment["CUDA_VISIBLE_DEVICES"] == "0,2"
    with pytest.raises(ResizeError, match="needs 2 of the GPUs, and there are 1"):
        add(monkeypatch, ["0", "1", "2"], [1], gpu=2, ranks=2)


def test_a_gpu_is_shared_only_when_it_is_named_and_has_room(monkeypatch):
    with pytest.raises(ResizeError, match="needs 1 of the GPUs, and there are 0"):
        add(monkeypatch, ["0"], [0])
    with pytest.raises(ResizeError, match=r"GPU 0: its workers would need 10.50 GiB of 9.00"):
        add(monkeypatch, ["0"], [0], gpu=0, gpu_gib=9)


def test_on_a_cpu_it_needs_memory_beside_those_that_are_still_loading(monkeypatch):
    assert add(monkeypatch, [], [None], free_gib=6).devices == ("cpu:0",)
    with pytest.raises(ResizeError, match=r"10.50 GiB needed, 6.00 GiB free"):
        add(monkeypatch, [], [None], loading=[Stage.TARGET], free_gib=6)


def test_a_target_that_holds_a_drafter_needs_room_for_both_models(monkeypatch):
    with pytest.raises(ResizeError, match=r"9.25 GiB needed, 6.00 GiB free"):
        add(monkeypatch, [], [None], free_gib=6, placement="target", role=TARGET)
    with pytest.raises(ResizeError, match=r"GPU 0: its workers would need 17.00 GiB of 11.00"):
        add(monkeypatch, ["0"], [0], gpu=0, placement="auto")


def test_a_separate_drafter_can_join_such_targets_unless_each_must_draft_for_itself(monkeypatch):
    plan = add(monkeypatch, ["0", "1"], [0], placement="auto")
    assert (plan.stage, plan.devices) == (DRAFT, ("cuda:1",))
    with pytest.raises(ResizeError, match="each target drafts for itself"):
        add(monkeypatch, ["0", "1"], [0], placement="target")
