"""A worker's ranks, on SGLang's tensor-parallel group. They meet on the host, and so never wait for a device."""

from typing import Any, TypeVar

import torch
from sglang.srt.distributed import get_tp_group

from sglang_nebula.worker.ranks import OneRank, Ranks

T = TypeVar("T")


class _GroupRanks:
    def __init__(self, group: Any) -> None:
        self.index: int = group.rank_in_group
        self.count: int = group.world_size
        self._group = group

    def share(self, value: T) -> T:
        shared: T = self._group.broadcast_object(value)
        return shared

    def least(self, values: list[int]) -> list[int]:
        tensor = torch.tensor(values, device="cpu")
        torch.distributed.all_reduce(tensor, torch.distributed.ReduceOp.MIN, self._group.cpu_group)
        return tensor.tolist()


def own_ranks() -> Ranks:
    group = get_tp_group()
    return _GroupRanks(group) if group.world_size > 1 else OneRank()
