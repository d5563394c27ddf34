"""The rows of a pool that no server can run on a CPU."""

from types import SimpleNamespace

import torch
from sglang.srt.mem_cache.memory_pool import DSATokenToKVPool

from sglang_nebula.compat.pools import records_of

PAGE, KEY_BYTES = 64, 128


def sparse_pool():
    pool = DSATokenToKVPool(4 * PAGE, PAGE, 32, torch.bfloat16, 8, 2, "cpu", KEY_BYTES, False, 40)
    for buffer in (*pool.kv_buffer, *pool.index_k_with_scale_buffer):
        buffer.view(torch.uint8).random_(256)
    return pool, records_of(SimpleNamespace(token_to_kv_pool=pool, req_to_token_pool=None)).tokens


def contents(pool):
    """A row of bytes for each slot. A page of the index has the keys of all its tokens, and then their scales."""
    parts = [each.view(torch.uint8).flatten(1) for each in pool.kv_buffer]
    for index in pool.index_k_with_scale_buffer:
        parts += [index[:, : PAGE * KEY_BYTES].reshape(-1, KEY_BYTES), index[:, PAGE * KEY_BYTES :].reshape(-1, 4)]
    return torch.cat([each[: 5 * PAGE] for each in parts], 1)


def test_a_token_of_sparse_attention_moves_with_its_key_and_scale_in_the_index(runner):
    (source, old), (destination, new) = sparse_pool(), sparse_pool()
    old_slots, new_slots = (torch.randperm(5 * PAGE)[:90] for _ in range(2))
    expected = contents(destination)
    expected[new_slots] = contents(source)[old_slots]
    staging = torch.empty(90, old.num_bytes, dtype=torch.uint8)
    old.gather(old.locate(old_slots), staging)
    new.scatter(new.locate(new_slots), staging)
    assert torch.equal(contents(destination), expected)
