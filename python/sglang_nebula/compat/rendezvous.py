"""Every SGLang process sets up torch.distributed, even alone. By default that listens on the network."""

import os

from sglang.srt.environ import envs

from sglang_nebula.cluster.sites import new_meeting_place


def keep_local(place: int | None = None) -> None:
    """Meet in a file in place of a TCP store, and have Gloo and NCCL use loopback."""
    envs.SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE.set(f"file:///proc/self/fd/{place or new_meeting_place()}")
    # It is for SGLang's own scheduler loop, and would leave a file in /dev/shm when a worker is killed.
    envs.SGLANG_USE_MESSAGE_QUEUE_BROADCASTER.set(False)
    os.environ["GLOO_SOCKET_IFNAME"] = os.environ["NCCL_SOCKET_IFNAME"] = "lo"
