"""The host memory that this process could still take, in a container or outside one."""

from collections.abc import Iterator
from pathlib import Path

import psutil

# For each version of cgroups: where its memory controller is mounted, its limit, its use, and its page cache.
_VERSION_2 = "", "memory.max", "memory.current", ("active_file", "inactive_file")
_VERSION_1 = "memory", "memory.limit_in_bytes", "memory.usage_in_bytes", ("total_active_file", "total_inactive_file")


def free_host_bytes(root: Path = Path("/")) -> int:
    """The page cache counts as free, since the kernel drops it before it refuses memory."""
    return min(int(psutil.virtual_memory().available), *_cgroup_rooms(root), 1 << 62)


def _cgroup_rooms(root: Path) -> Iterator[int]:
    """Of this process's group and of each above it. In a container, the top of the mount is often its own."""
    membership = root / "proc/self/cgroup"
    for line in membership.read_text().splitlines() if membership.exists() else ():
        _, controllers, path = line.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        mount, limit_file, use_file, cache_fields = _VERSION_1 if controllers else _VERSION_2
        own = Path(path.lstrip("/"))
        for group in (root / "sys/fs/cgroup" / mount / each for each in (own, *own.parents)):
            if (group / limit_file).exists() and (limit := (group / limit_file).read_text().strip()) != "max":
                stats = dict(each.split() for each in (group / "memory.stat").read_text().splitlines())
                cache = sum(int(stats.get(field, 0)) for field in cache_fields)
                yield max(int(limit) - int((group / use_file).read_text()) + cache, 0)
