"""A NIXL agent that moves memory through UCX: between two GPUs of a machine, over RDMA, or else over TCP."""

import math
import time
import uuid
from collections.abc import Sequence

# The Python class around these gives each agent a thread that spins on a core, busy or not.
from nixl_cu13 import _bindings as nixl

# The progress thread sleeps until the network has something for it, but for no longer than this.
_IDLE_US = 100_000
_LONGEST_NAP_S = 1e-3
Region = tuple[int, int]  # an address and a length


class Agent:
    """For one thread at a time. It listens wherever `UCX_NET_DEVICES` says."""

    def __init__(self, regions: Sequence[Region], gpu: int | None = None) -> None:
        """Whoever has its metadata can read and write `regions`, which must outlive it. They may be on a `gpu`."""
        self._gpu = gpu
        config = nixl.nixlAgentConfig()
        config.useProgThread, config.pthrDelay, config.useListenThread = True, _IDLE_US, False
        self._agent = nixl.nixlAgent(uuid.uuid4().hex, config)
        self._agent.createBackend("UCX", {})
        self._agent.registerMem(nixl.nixlRegDList(_segment(gpu), [(*region, gpu or 0, "") for region in regions]))

    def metadata(self) -> bytes:
        return bytes(self._agent.getLocalMD())

    def meet(self, metadata: bytes) -> str:
        """Returns the peer's name."""
        return bytes(self._agent.loadRemoteMD(metadata)).decode()

    def forget(self, peer: str) -> None:
        self._agent.invalidateRemoteMD(peer)

    def read(
        self,
        peer: str,
        own: Sequence[Region],
        theirs: Sequence[Region],
        their_gpu: int | None = None,
        timeout_s: float = math.inf,
    ) -> None:
        self._transfer(nixl.NIXL_READ, peer, _listed(own, self._gpu), _listed(theirs, their_gpu), timeout_s)

    def write(self, peer: str, own: Sequence[Region], theirs: Sequence[Region]) -> None:
        """It returns once the bytes are in the peer's host memory."""
        self._transfer(nixl.NIXL_WRITE, peer, _listed(own, self._gpu), _listed(theirs, None), math.inf)

    def _transfer(self, operation: object, peer: str, own: object, theirs: object, timeout_s: float) -> None:
        began, request = time.monotonic(), self._agent.createXferReq(operation, own, theirs, peer)
        try:
            status = self._agent.postXferReq(request)
            # NIXL has nothing to block on. A failure, such as a lost peer, is raised.
            while status == nixl.NIXL_IN_PROG and (waited_s := time.monotonic() - began) < timeout_s:
                time.sleep(min(waited_s / 2, _LONGEST_NAP_S))
                status = self._agent.getXferStatus(request)
        finally:
            self._agent.releaseXferReq(request)
        if status != nixl.NIXL_SUCCESS:
            raise OSError(f"a NIXL transfer ended in {status}")


def _segment(gpu: int | None) -> object:
    return nixl.DRAM_SEG if gpu is None else nixl.VRAM_SEG


def _listed(regions: Sequence[Region], gpu: int | None) -> object:
    return nixl.nixlXferDList(_segment(gpu), [(*region, gpu or 0) for region in regions])
