"""Every SGLang process sets up torch.distributed, even alone. By default that listens on the network."""

import os

from sglang.srt.environ import envs


def keep_local() -> None:
    """Meet in an anonymous file in place of a TCP store, and have Gloo use loopback."""
    envs.SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE.set(f"file:///proc/self/fd/{os.memfd_create('nebula-rendezvous')}")
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
