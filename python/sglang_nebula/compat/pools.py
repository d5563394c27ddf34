"""SGLang's pools as records that the DMA worker can move, and a drafter's recurrent state."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from sglang.srt.mem_cache import memory_pool as pools
from sglang.srt.mem_cache.swa_memory_pool import SWAKVPool

from sglang_nebula.errors import LaunchError
from sglang_nebula.kv.records import Locate, PoolRecords, Records, Rows, rows_of

_SCALE_BYTES = 4


def records_of(runner: Any, heads: Sequence[Any] = (), features: torch.Tensor | None = None) -> PoolRecords:
    """`heads` are further runners. Their KV for a token lies at the same slot, as does its row of `features`."""
    pool, rows, states = runner.token_to_kv_pool, runner.req_to_token_pool, None
    if type(pool) is pools.HybridLinearKVPool and not heads:  # with one, a moved request has a prefill anyway
        buffers = (buffer for _, buffer, _, _ in pool.mamba_pool._iter_transfer_state_entries())
        states = Records(rows_of(buffers, lambda own: rows.get_mamba_indices(own).long()))
    groups = [group for each in (runner, *heads) for group in _token_rows(each.token_to_kv_pool)]
    tokens = Records(groups + rows_of([] if features is None else [features]))
    if type(pool) is not SWAKVPool:
        return PoolRecords(tokens, states)
    translate = pool.translate_loc_from_full_to_swa  # to slot 0, the padding, once a row has been freed
    return PoolRecords(tokens, states, runner.sliding_window_size, lambda slots: translate(slots) == 0)


def _token_rows(pool: Any) -> list[Rows]:
    if type(pool) is SWAKVPool:
        return _rows(pool.full_kv_pool) + _rows(pool.swa_kv_pool, pool.translate_loc_from_full_to_swa)
    return _rows(pool.full_kv_pool if type(pool) is pools.HybridLinearKVPool else pool)


class RowStates:
    """For a pool that has two slots of state for each row, and no Scheduler to hand them out."""

    def __init__(self, runner: Any) -> None:
        table = runner.req_to_token_pool
        self._pool, self._num_rows = table.mamba_pool, table.size
        table.req_index_to_mamba_index_mapping.copy_(torch.arange(table.size + 1))

    def clear(self, rows: torch.Tensor) -> None:
        self._pool.clear_slots(rows)

    def save(self, rows: torch.Tensor) -> None:
        self._pool.copy_from(rows, rows + self._num_rows)

    def put_back(self, rows: torch.Tensor) -> None:
        self._pool.copy_from(rows + self._num_rows, rows)


def _rows(pool: Any, locate: Locate | None = None) -> list[Rows]:
    if type(pool) is pools.MHATokenToKVPool and pool.kv_cache_layout == "nhd" and not pool.is_quantized_kv_cache:
        return rows_of([*pool.k_buffer, *pool.v_buffer], locate)
    if type(pool) is pools.MLATokenToKVPool:
        return rows_of(pool.kv_buffer, locate)
    if type(pool) is pools.DSATokenToKVPool and pool.index_kpool == 1 and locate is None:
        return rows_of(pool.kv_buffer) + _index_rows(pool)
    raise LaunchError(f"unsupported KV layout: SGLang built a {type(pool).__name__}, whose rows cannot be moved singly")


def _index_rows(pool: Any) -> list[Rows]:
    """Sparse attention's index. Each of its pages has the keys of all its tokens, and then their scales."""
    size, key_bytes, groups = pool.page_size, pool.index_head_dim, []
    for row_bytes, offset in ((key_bytes, 0), (_SCALE_BYTES, size * key_bytes)):
        page_rows = size * (key_bytes + _SCALE_BYTES) // row_bytes
        buffers = (each.view(-1, row_bytes) for each in pool.index_k_with_scale_buffer)
        groups += rows_of(buffers, partial(_within_pages, size, page_rows, offset // row_bytes))
    return groups


def _within_pages(page_size: int, page_rows: int, first_row: int, slots: torch.Tensor) -> torch.Tensor:
    return slots // page_size * page_rows + first_row + slots % page_size
