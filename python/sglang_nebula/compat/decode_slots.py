"""Slots for the tokens to come. SGLang takes them for two rounds, and each time costs as much as a commit."""

from collections.abc import Callable
from typing import Any

import torch
from sglang.srt.mem_cache.allocation import alloc_for_spec_decode
from sglang.srt.mem_cache.allocation_sizing import get_alloc_reserve_per_decode, page_aligned_decode_alloc_lens

from sglang_nebula.kv.streams import upload

_TOKENS_AHEAD = 64  # beyond SGLang's own
_MOST_OF_FREE = 0.25  # that may go to them, so that they do not keep a request from being admitted

HOOKS: dict[str, Callable[..., Any]] = {
    # A row of the table needs room for them, past the longest context.
    "mem_cache.allocation_sizing.get_req_to_token_extra_context_len": lambda original: original() + _reserve(),
}


def _reserve() -> int:
    return int(get_alloc_reserve_per_decode()) + _TOKENS_AHEAD


def slide_windows(batch: Any, *, spares_unwritten: bool) -> None:
    """Free the rows of sliding-window layers that no later token of these requests will see."""
    cache = batch.tree_cache
    if not (batch.reqs and cache.supports_swa()):
        return
    for reply in batch.reqs:
        request = reply.request
        is_spared = spares_unwritten and request.kv.blocks
        written = request.num_queued_tokens + cache.swa_retain_window if is_spared else request.num_kv_tokens
        cache.evict_sliding_windows(reply, min(request.num_kv_tokens, written))


def take_many(batch: Any, num_free_slots: float) -> bool:
    """For each request of SGLang's running batch. Returns False, and takes none, unless there is plenty of room."""
    page_size = batch.token_to_kv_pool_allocator.page_size if batch.reqs else 1
    starts, ends, count = page_aligned_decode_alloc_lens(batch.reqs, reserve=_reserve(), page_size=page_size)
    if not 0 < count <= _MOST_OF_FREE * num_free_slots:
        return False
    on_device = upload([starts, ends], batch.req_pool_indices.device, torch.int32)
    alloc_for_spec_decode(
        batch.tree_cache,
        batch.req_to_token_pool,
        reqs=batch.reqs,
        req_pool_indices=batch.req_pool_indices,
        cur_kv_lens=on_device[0],
        cur_kv_lens_cpu=torch.tensor(starts, dtype=torch.int32),
        nxt_kv_lens=on_device[1],
        nxt_kv_lens_cpu=torch.tensor(ends, dtype=torch.int32),
        num_needed_tokens=count,
        batch=batch,
    )
    return True
