"""Torch twins of the Triton kernels with which SGLang gives slots to requests that speculate."""

from collections.abc import Callable
from typing import Any

import torch


def _assign(
    original: Any,
    rows: torch.Tensor,
    table: torch.Tensor,
    starts: torch.Tensor,
    ends: torch.Tensor,
    slots: torch.Tensor,
    batch_size: int,
) -> None:
    counts = (ends - starts).long()
    firsts = rows * table.shape[1] + starts - (counts.cumsum(0) - counts)
    table.view(-1)[firsts.repeat_interleave(counts) + torch.arange(len(slots))] = slots.to(table.dtype)


def _last_slots(original: Any, table: torch.Tensor, rows: torch.Tensor, lengths: torch.Tensor) -> torch.Tensor:
    return torch.where(lengths > 0, table[rows, lengths - 1], -1).long()


HOOKS: dict[str, Callable[..., Any]] = {
    "mem_cache.allocation.assign_req_to_token_pool_func": _assign,
    "mem_cache.allocation.get_last_loc": _last_slots,
}
