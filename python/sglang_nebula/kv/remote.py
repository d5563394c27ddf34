"""An arena on another machine, reached through its proxy."""

from collections.abc import Sequence

import torch

from sglang_nebula.kv.agent import Agent, Region
from sglang_nebula.kv.arena import Window, check_size, find_runs
from sglang_nebula.kv.proxy import Permit


class RemoteArena:
    pages, part_pages = None, 1

    def __init__(self, permit: Permit, pages: int, token_bytes: int) -> None:
        check_size(permit.size, pages, token_bytes)
        self._permit = permit

    def window(self, buffer: torch.Tensor) -> Window:
        return _RemoteWindow(self._permit, buffer)


class _RemoteWindow:
    """It has an agent and so a connection of its own, and never queues behind another window."""

    def __init__(self, permit: Permit, buffer: torch.Tensor) -> None:
        self._arena_address = permit.address
        self._buffer = buffer
        self._agent = Agent([(buffer.data_ptr(), buffer.nbytes)])
        self._proxy = self._agent.meet(permit.metadata)

    def read(self, pages: Sequence[int]) -> None:
        self._agent.read(self._proxy, *self._regions(pages))

    def write(self, pages: Sequence[int]) -> None:
        self._agent.write(self._proxy, *self._regions(pages))

    def _regions(self, pages: Sequence[int]) -> tuple[list[Region], list[Region]]:
        runs, token_bytes = find_runs(pages), self._buffer[0].nbytes

        def region(base: int, tokens: slice) -> Region:
            return base + tokens.start * token_bytes, (tokens.stop - tokens.start) * token_bytes

        own = [region(self._buffer.data_ptr(), run.staged) for run in runs]
        return own, [region(self._arena_address, run.pages) for run in runs]
