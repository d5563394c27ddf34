"""The host's free memory, as a container's cgroups limit it."""

from types import SimpleNamespace

import psutil
import pytest

from sglang_nebula.cluster.host_memory import free_host_bytes

MACHINE = 1000


def version_2(folder, limit, used=90, cache=0):
    stat = f"anon 5\nshmem 7\nactive_file {cache // 2}\ninactive_file {cache // 2}"
    files = {"memory.max": limit, "memory.current": used, "memory.stat": stat}
    return {f"sys/fs/cgroup/{folder}/{name}": value for name, value in files.items()}


def version_1(folder, limit, used=90, cache=0):
    stat = f"active_file 1\ntotal_active_file {cache // 2}\ntotal_inactive_file {cache // 2}"
    files = {"memory.limit_in_bytes": limit, "memory.usage_in_bytes": used, "memory.stat": stat}
    return {f"sys/fs/cgroup/memory/{folder}/{name}": value for name, value in files.items()}


@pytest.mark.parametrize(
    ("membership", "files", "free"),
    [
        (None, {}, MACHINE),
        ("0::/", version_2("", "max"), MACHINE),
        ("0::/", version_2("", 100), 10),
        ("0::/", version_2("", 100, cache=80), 90),
        ("0::/", version_2("", 80), 0),
        ("0::/pod/own", version_2("pod/own", 500) | version_2("pod", 300, used=200), 100),
        ("4:cpu,cpuacct:/x\n3:memory:/docker/own", version_1("docker/own", 100, cache=80), 90),
        ("3:memory:/docker/unmounted", version_1("", 100), 10),
        ("3:memory:/", version_1("", (1 << 63) - 4096), MACHINE),
    ],
)
def test_it_is_the_least_that_any_group_leaves_and_the_page_cache_is_free(
    tmp_path, monkeypatch, membership, files, free
):
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=MACHINE))
    for name, value in (files | ({"proc/self/cgroup": membership} if membership else {})).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{value}\n")
    assert free_host_bytes(tmp_path) == free
