"""Every SGLang process sets up torch.distributed, even alone. By default that listens on the network."""

import os
from functools import cache
from typing import Any
from unittest.mock import patch

from sglang.srt.environ import envs
from torch import distributed

from sglang_nebula.cluster.sites import new_meeting_place
from sglang_nebula.compat.hooks import install_hooks


def prepare(place: int | None, address: str | None) -> None:
    """Unless the ranks meet at an `address`, they do in a file, and Gloo and NCCL use loopback."""
    method = f"tcp://{address}" if address else f"file:///proc/self/fd/{place or new_meeting_place()}"
    envs.SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE.set(method)
    # It is for SGLang's own scheduler loop, and would leave a file in /dev/shm when a worker is killed.
    envs.SGLANG_USE_MESSAGE_QUEUE_BROADCASTER.set(False)
    if not address:
        os.environ["GLOO_SOCKET_IFNAME"] = os.environ["NCCL_SOCKET_IFNAME"] = "lo"
    install_hooks({"distributed.parallel_state.GroupCoordinator.__init__": _with_one_gloo_group})


def _with_one_gloo_group(original: Any, *args: Any, **kwargs: Any) -> None:
    """Each Gloo group has a thread that wakes 100 times a second. A process that is alone can do with one group."""
    new_group = distributed.new_group

    def share(ranks: list[int], backend: str, **options: Any) -> Any:
        if backend == "gloo" and distributed.get_world_size() == 1:
            return _gloo_group(distributed.group.WORLD, new_group)
        return new_group(ranks, backend=backend, **options)

    with patch.object(distributed, "new_group", share):
        original(*args, **kwargs)


@cache
def _gloo_group(world: Any, new_group: Any) -> Any:
    return world if distributed.get_backend() == "gloo" else new_group(backend="gloo")
