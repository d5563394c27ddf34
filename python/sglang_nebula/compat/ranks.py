"""A worker's ranks, on SGLang's tensor-parallel group. They meet on the host, and so never wait for a device."""

from typing import Any, TypeVar

import torch
from sglang.srt.runtime_context import get_parallel

from sglang_nebula.worker.ranks import OneRank, Ranks

T = TypeVar("T")


class _GroupRanks:
    def __init__(self, group: Any, replica: Ranks | None = None) -> None:
        self.index: int = group.rank_in_group
        self.count: int = group.world_size
        self.replica: Ranks = replica or self
        self._group = group

    def gather(self, value: T) -> list[T]:
        values: list[T] = self._group.all_gather_object(None if self.replica.index else value)
        return values[:: self.replica.count]

    def share(self, value: T) -> T:
        shared: T = self._group.broadcast_object(value)
        return shared

    def least(self, values: list[int]) -> list[int]:
        tensor = torch.tensor(values, device="cpu")
        torch.distributed.all_reduce(tensor, torch.distributed.ReduceOp.MIN, self._group.cpu_group)
        return tensor.tolist()


def own_ranks() -> Ranks:
    whole, replica = get_parallel().tp_group, get_parallel().attn_tp_group
    if whole.world_size == 1:
        return OneRank()
    return _GroupRanks(whole, _GroupRanks(replica) if replica.world_size > 1 else OneRank())


def all_ranks() -> Ranks:
    """Of all stages of a pipeline."""
    return _GroupRanks(get_parallel().world_group)
