"""Decode attention for rows that share a context, which is read once for a whole group of them.

A *group* is consecutive rows whose first `shared` positions have the same KV slots. One launch attends to those for the
whole group, in a few stretches. A second joins the stretches, and adds each row's own remaining positions.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

SPLITS = 8  # stretches of a context, so that a few requests still keep many SMs busy
BLOCK_QUERIES, BLOCK_KEYS, BLOCK_OWN = 64, 64, 16


class Contexts(NamedTuple):
    """Each but the table is int64 `[rows]`. With all zeros and a length of 1, a row stands alone."""

    table: torch.Tensor  # [any, positions], of slots
    rows: torch.Tensor  # of the table
    lengths: torch.Tensor
    before: torch.Tensor  # the number of rows before this one in its group
    after: torch.Tensor
    shared: torch.Tensor  # less than the length of every row of the group


@triton.jit
def shared_kernel(
    queries: tl.tensor,  # [rows, heads, DIM]
    keys: tl.tensor,  # [slots, kv heads, DIM]
    values: tl.tensor,
    table: tl.tensor,
    rows: tl.tensor,
    before: tl.tensor,
    after: tl.tensor,
    shared: tl.tensor,
    parts: tl.tensor,  # float32 [rows, heads, splits, DIM + 2]: weighted values, then the peak score and the weight
    table_stride: tl.tensor,
    scale: tl.tensor,
    DIM: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
    HEADS_PER_KV: tl.constexpr,
    BLOCK_QUERIES: tl.constexpr,
    BLOCK_KEYS: tl.constexpr,
) -> None:
    first, kv_head, split = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    members: tl.constexpr = BLOCK_QUERIES // HEADS_PER_KV
    if tl.load(before + first) % members == 0:  # the other rows are served by this one's program
        lanes, dims = tl.arange(0, BLOCK_QUERIES), tl.arange(0, BLOCK_DIM)
        member, in_dim = lanes // HEADS_PER_KV, dims[None, :] < DIM
        is_query = (member < members) & (member <= tl.load(after + first))
        query = ((first + member) * tl.num_programs(1) + kv_head) * HEADS_PER_KV + lanes % HEADS_PER_KV
        q = tl.load(queries + query[:, None] * DIM + dims[None, :], mask=is_query[:, None] & in_dim, other=0.0)

        length = tl.load(shared + first).to(tl.int32)
        stretch = tl.cdiv(length, tl.num_programs(2) * BLOCK_KEYS) * BLOCK_KEYS
        end, slots = tl.minimum((split + 1) * stretch, length), table + tl.load(rows + first) * table_stride
        peak, weight = tl.full([BLOCK_QUERIES], float("-inf"), tl.float32), tl.zeros([BLOCK_QUERIES], tl.float32)
        total = tl.zeros([BLOCK_QUERIES, BLOCK_DIM], tl.float32)
        for start in range(split * stretch, end, BLOCK_KEYS):
            positions = start + tl.arange(0, BLOCK_KEYS)
            inside = positions < end
            slot = tl.load(slots + positions, mask=inside, other=0).to(tl.int64)
            cells = (slot * tl.num_programs(1) + kv_head)[:, None] * DIM + dims[None, :]
            k = tl.load(keys + cells, mask=inside[:, None] & in_dim, other=0.0)
            scores = tl.where(inside[None, :], tl.dot(q, tl.trans(k)) * scale, float("-inf"))
            new_peak = tl.maximum(peak, tl.max(scores, axis=1))
            kept, weights = tl.exp(peak - new_peak), tl.exp(scores - new_peak[:, None])
            v = tl.load(values + cells, mask=inside[:, None] & in_dim, other=0.0)
            total = total * kept[:, None] + tl.dot(weights.to(v.dtype), v)
            peak, weight = new_peak, weight * kept + tl.sum(weights, axis=1)

        part = parts + (query * tl.num_programs(2) + split) * (DIM + 2)
        tl.store(part[:, None] + dims[None, :], total, mask=is_query[:, None] & in_dim)
        tl.store(part + DIM, peak, mask=is_query)
        tl.store(part + DIM + 1, weight, mask=is_query)


@triton.jit
def own_kernel(
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    table: tl.tensor,
    rows: tl.tensor,
    lengths: tl.tensor,
    shared: tl.tensor,
    parts: tl.tensor,
    out: tl.tensor,  # like `queries`
    table_stride: tl.tensor,
    scale: tl.tensor,
    DIM: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
    HEADS_PER_KV: tl.constexpr,
    SPLITS: tl.constexpr,
    BLOCK_OWN: tl.constexpr,
) -> None:
    row, head, dims = tl.program_id(0), tl.program_id(1), tl.arange(0, BLOCK_DIM)
    query, in_dim = row * tl.num_programs(1) + head, dims < DIM
    q = tl.load(queries + query * DIM + dims, mask=in_dim, other=0.0).to(tl.float32)
    part = parts + (query * SPLITS + tl.arange(0, SPLITS)) * (DIM + 2)
    peaks = tl.load(part + DIM)
    peak = tl.maximum(tl.max(peaks, axis=0), -1e30)  # it is finite even if nothing is shared
    shares = tl.exp(peaks - peak)
    weight = tl.sum(tl.load(part + DIM + 1) * shares, axis=0)
    total = tl.sum(tl.load(part[:, None] + dims[None, :], mask=in_dim[None, :], other=0.0) * shares[:, None], axis=0)

    end, slots = tl.load(lengths + row).to(tl.int32), table + tl.load(rows + row) * table_stride
    for start in range(tl.load(shared + row).to(tl.int32), end, BLOCK_OWN):
        positions = start + tl.arange(0, BLOCK_OWN)
        inside = positions < end
        slot = tl.load(slots + positions, mask=inside, other=0).to(tl.int64)
        cells = (slot * (tl.num_programs(1) // HEADS_PER_KV) + head // HEADS_PER_KV)[:, None] * DIM + dims[None, :]
        k = tl.load(keys + cells, mask=inside[:, None] & in_dim[None, :], other=0.0).to(tl.float32)
        scores = tl.where(inside, tl.sum(k * q[None, :], axis=1) * scale, float("-inf"))
        new_peak = tl.maximum(peak, tl.max(scores, axis=0))
        kept, weights = tl.exp(peak - new_peak), tl.exp(scores - new_peak)
        v = tl.load(values + cells, mask=inside[:, None] & in_dim[None, :], other=0.0).to(tl.float32)
        total = total * kept + tl.sum(v * weights[:, None], axis=0)
        peak, weight = new_peak, weight * kept + tl.sum(weights, axis=0)
    tl.store(out + query * DIM + dims, total / weight, mask=in_dim)


def attend_triton(
    queries: torch.Tensor, keys: torch.Tensor, values: torch.Tensor, contexts: Contexts, scale: float
) -> torch.Tensor:
    (size, heads, dim), kv_heads = queries.shape, keys.shape[1]
    table, rows, lengths, before, after, shared = contexts
    parts = torch.empty((size, heads, SPLITS, dim + 2), dtype=torch.float32, device=queries.device)
    out, sources = torch.empty_like(queries), (queries, keys, values, table, rows)
    shape = table.stride(0), scale, dim, max(triton.next_power_of_2(dim), 16), heads // kv_heads
    shared_kernel[(size, kv_heads, SPLITS)](
        *sources, before, after, shared, parts, *shape, BLOCK_QUERIES, BLOCK_KEYS, num_stages=2
    )
    own_kernel[(size, heads)](*sources, lengths, shared, parts, out, *shape, SPLITS, BLOCK_OWN)
    return out


def attend_torch(
    queries: torch.Tensor, keys: torch.Tensor, values: torch.Tensor, contexts: Contexts, scale: float
) -> torch.Tensor:
    """It too takes the shared slots from the first row of each group."""
    table, rows, lengths, before, _, shared = contexts
    positions = torch.arange(int(lengths.max()), device=queries.device)
    firsts = rows[torch.arange(len(rows), device=rows.device) - before]
    is_seen = positions < lengths[:, None]
    slots = table[torch.where(positions < shared[:, None], firsts[:, None], rows[:, None]), positions].long()
    k, v = (each[torch.where(is_seen, slots, slots[:, :1])].transpose(1, 2) for each in (keys, values))
    attend = torch.nn.functional.scaled_dot_product_attention
    return attend(queries[:, :, None], k, v, is_seen[:, None, None], scale=scale, enable_gqa=True)[:, :, 0]


def attend(
    queries: torch.Tensor, keys: torch.Tensor, values: torch.Tensor, contexts: Contexts, scale: float
) -> torch.Tensor:
    """`[rows, heads, dim]`, like `queries`. `keys` and `values` are a pool's, `[slots, kv heads, dim]`."""
    if not (keys.is_contiguous() and values.is_contiguous() and queries.dtype == keys.dtype == values.dtype):
        raise ValueError("expected dense keys and values of the queries' dtype")
    return (attend_triton if queries.is_cuda else attend_torch)(queries.contiguous(), keys, values, contexts, scale)
