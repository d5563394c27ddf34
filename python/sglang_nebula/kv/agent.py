"""A NIXL agent that moves host memory through UCX: over RDMA where there is any, and otherwise over TCP."""

import time
import uuid
from collections.abc import Sequence

# The Python class around these gives each agent a thread that spins on a core, busy or not.
from nixl_cu13 import _bindings as nixl

# The progress thread sleeps until the network has something for it, but for no longer than this.
_IDLE_US = 100_000
_FIRST_NAP_S, _LONGEST_NAP_S = 20e-6, 1e-3
Region = tuple[int, int]  # an address and a length


class Agent:
    """For one thread at a time. It listens wherever `UCX_NET_DEVICES` says."""

    def __init__(self, regions: Sequence[Region]) -> None:
        """Whoever has its metadata can read and write `regions`, which must outlive it."""
        config = nixl.nixlAgentConfig()
        config.useProgThread, config.pthrDelay, config.useListenThread = True, _IDLE_US, False
        self._agent = nixl.nixlAgent(uuid.uuid4().hex, config)
        self._agent.createBackend("UCX", {})
        self._agent.registerMem(nixl.nixlRegDList(nixl.DRAM_SEG, [(*region, 0, "") for region in regions]))

    def metadata(self) -> bytes:
        return bytes(self._agent.getLocalMD())

    def meet(self, metadata: bytes) -> str:
        """Returns the peer's name."""
        return bytes(self._agent.loadRemoteMD(metadata)).decode()

    def read(self, peer: str, own: Sequence[Region], theirs: Sequence[Region]) -> None:
        self._transfer(nixl.NIXL_READ, peer, own, theirs)

    def write(self, peer: str, own: Sequence[Region], theirs: Sequence[Region]) -> None:
        """It returns once the bytes are in the peer's memory."""
        self._transfer(nixl.NIXL_WRITE, peer, own, theirs)

    def _transfer(self, operation: object, peer: str, own: Sequence[Region], theirs: Sequence[Region]) -> None:
        lists = (nixl.nixlXferDList(nixl.DRAM_SEG, [(*region, 0) for region in each]) for each in (own, theirs))
        request = self._agent.createXferReq(operation, *lists, peer)
        status, nap_s = self._agent.postXferReq(request), _FIRST_NAP_S
        # NIXL has nothing to block on. A failure, such as a lost peer, is raised.
        while status == nixl.NIXL_IN_PROG:
            time.sleep(nap_s)
            status, nap_s = self._agent.getXferStatus(request), min(nap_s * 1.5, _LONGEST_NAP_S)
        self._agent.releaseXferReq(request)
        if status != nixl.NIXL_SUCCESS:
            raise OSError(f"a NIXL transfer ended in {status}")
