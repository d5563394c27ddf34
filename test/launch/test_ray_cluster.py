"""How a launch is laid out on a cluster that has been surveyed."""

from types import SimpleNamespace

import pytest

from sglang_nebula.cluster import network
from sglang_nebula.cluster.budget import GIB, BudgetError, Footprint, split_memory
from sglang_nebula.cluster.on_ray.survey import Machine
from sglang_nebula.errors import LaunchError
from sglang_nebula.launch import ray_cluster
from sglang_nebula.protocol.stage import DRAFT, TARGET

LARGE = Machine("192.0.2.1", True, {"GPU": 4, "large": 1}, 80 * GIB)
SMALL = Machine("192.0.2.2", False, {"GPU": 3, "small": 1}, 24 * GIB)
APART = {"draft_resources": '{"small": 0.01}', "target_resources": {"large": 0.01}}


@pytest.fixture
def lay_out(monkeypatch):
    def lay_out(machines=(LARGE, SMALL), tp_size=2, own_rooms=(1,), reserve_bytes=0, **flags):
        monkeypatch.setattr(ray_cluster, "existing_cluster", lambda: "192.0.2.1:6379" if machines else None)
        monkeypatch.setattr(ray_cluster, "survey", lambda address, paths: machines)
        monkeypatch.setattr(ray_cluster, "interface_with", {"192.0.2.1": "eth0", "127.0.0.1": "lo"}.get)
        unset = dict.fromkeys(("draft_workers", "target_workers", "draft_resources", "target_resources"))
        flags = {f"nebula_{name}": value for name, value in (unset | {"host": "192.0.2.1"} | flags).items()}
        args, paths = SimpleNamespace(mem_fraction_static=0.5, **flags), {DRAFT: "org/draft", TARGET: "/target"}
        return ray_cluster.lay_out(
            args, {DRAFT: 1, TARGET: tp_size}, paths, own_rooms, reserve_bytes=reserve_bytes, wants_cpu=False
        )

    return lay_out


def test_pools_are_sized_for_the_smallest_gpu_that_a_worker_may_get(lay_out):
    assert lay_out().rooms == [12 * GIB] * 3
    assert lay_out(tp_size=4).rooms == [12 * GIB] + [40 * GIB] * 4
    layout = lay_out(draft_workers=2, target_workers=2, **APART)
    assert (layout.rooms, layout.ranks_elsewhere) == ([12 * GIB] * 2 + [40 * GIB] * 4, 2)
    assert layout.plan.resources == {DRAFT: {"small": 0.01, "GPU": 1}, TARGET: {"large": 0.01, "GPU": 2}}


def test_a_small_gpu_keeps_the_whole_reserve_and_is_named_by_its_node(lay_out):
    layout = lay_out(reserve_bytes=14 * GIB, **APART)
    assert layout.rooms == [10 * GIB, 40 * GIB, 40 * GIB]
    sizes = {"host_bytes": 99 * GIB, "arena_tokens": None, "cpu_pool_tokens": 0, "gpu_names": layout.gpu_names}
    footprints = dict.fromkeys((DRAFT, TARGET), Footprint(11 * GIB, 1))
    with pytest.raises(BudgetError, match=r"a GPU of 192\.0\.2\.2, which --nebula-draft-resources allows"):
        split_memory(layout.placements, footprints, gpu_bytes=dict(enumerate(layout.rooms)), **sizes)


def test_without_a_cluster_the_workers_get_this_machines_gpus(lay_out):
    layout = lay_out((), own_rooms=[9, 7, 8], host=None)
    assert (layout.plan.address, layout.plan.host, layout.rooms) == (None, "127.0.0.1", [7] * 3)


def test_a_node_that_no_worker_can_get_need_not_be_able_to_run_one(lay_out):
    bare = Machine("192.0.2.3", False, {"CPU": 8}, problem="has nothing")
    assert lay_out([LARGE, SMALL._replace(missing_paths=("/target",)), bare], **APART).plan.address


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tp_size": 8}, "room for 0 target workers"),
        ({"target_workers": 4}, "room for 3 target workers"),
        ({"draft_workers": 2, "target_workers": 3}, "need 8 of Ray's GPU, which they cannot share, and it has 7"),
        ({"draft_resources": '{"tiny": 1}'}, "room for 0 draft workers"),
        ({"machines": (), "tp_size": 1}, "need 2 of Ray's GPU"),
        ({"machines": (), **APART}, "none is running"),
        ({"host": None}, "draft on 192.0.2.2, which cannot reach loopback: add --nebula-host"),
        ({"host": "192.0.2.2"}, "one of this machine's IPv4 addresses"),
        ({"own_rooms": ()}, "has GPUs, but this process sees none"),
        ({"machines": [LARGE, SMALL._replace(problem="has no NIXL")]}, "192.0.2.2, which has no NIXL"),
        (
            {"machines": [LARGE, SMALL._replace(missing_paths=("/target",))]},
            "target on 192.0.2.2, which has no /target",
        ),
        *(
            ({"draft_resources": text}, "--nebula-draft-resources takes positive amounts")
            for text in ("small", "[]", "3", '"a"', '{"GPU": 1}', '{"small": 0}', '{"small": "1"}', '{"small": NaN}')
        ),
    ],
)
def test_a_layout_that_cannot_work_is_refused(lay_out, options, message):
    with pytest.raises(LaunchError, match=message):
        lay_out(**options)


def test_nixl_gets_rdma_ports_only_beyond_loopback_and_the_users_choice_wins(monkeypatch, tmp_path):
    (tmp_path / "mlx5_0" / "ports" / "1").mkdir(parents=True)
    monkeypatch.setattr(network, "_RDMA_DEVICES", tmp_path)
    assert network.ucx_settings("127.0.0.1", {})["UCX_NET_DEVICES"] == "lo"
    monkeypatch.setattr(network, "interface_with", {"192.0.2.1": "eth0"}.get)
    assert network.ucx_settings("192.0.2.1", {})["UCX_NET_DEVICES"] == "eth0,mlx5_0:1"
    assert network.ucx_settings("192.0.2.1", {"UCX_NET_DEVICES": "eth1"})["UCX_NET_DEVICES"] == "eth1"
