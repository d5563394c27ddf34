"""Move KV between a paged pool and a dense staging buffer, all layers in one launch.

KV is copied as bytes, so one kernel serves every dtype. A *plane* is one layer's K or V buffer, and a
*slot* is a row of it. A staging buffer is `[tokens, planes, row_bytes]`: all of a token's KV lies together.
Its tokens may be further apart than that, so that planes of several shapes can share one buffer.
"""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl

VECTOR_BYTES = 16
_MAX_BLOCK_BYTES = 4096


class KVPlanes:
    """A pool's K and V buffers, each `[slots, ...]`, and the table of addresses that the kernel reads."""

    def __init__(self, buffers: Sequence[torch.Tensor]) -> None:
        if len({(buffer.shape, buffer.dtype, buffer.device) for buffer in buffers}) != 1:
            raise ValueError("K and V buffers must share one shape, dtype and device")
        if not all(buffer.is_contiguous() for buffer in buffers):
            raise ValueError("K and V buffers must be contiguous")
        self.rows = [buffer.flatten(1).view(torch.uint8) for buffer in buffers]
        self.device = buffers[0].device
        self.row_bytes = self.rows[0].shape[1]
        self.token_shape = (len(buffers), self.row_bytes)
        self.token_bytes = len(buffers) * self.row_bytes
        addresses = [buffer.data_ptr() for buffer in buffers]
        self.addresses = torch.tensor(addresses, dtype=torch.int64, device=self.device)
        self.alignment = VECTOR_BYTES if all(address % VECTOR_BYTES == 0 for address in addresses) else 1


def page_slots(pages: Sequence[int], page_size: int) -> list[int]:
    """The slots of these pages, in order. A request's KV suffix is a slice of its pages' slots."""
    return [page * page_size + offset for page in pages for offset in range(page_size)]


@triton.jit
def copy_kv_kernel(
    addresses: tl.tensor,  # int64 [planes]
    slots: tl.tensor,  # int64 [tokens]
    staging: tl.tensor,  # uint8 [tokens, planes, ROW_BYTES]
    ROW_BYTES: tl.constexpr,
    BLOCK: tl.constexpr,
    ALIGNMENT: tl.constexpr,
    GATHER: tl.constexpr,
    GAP: tl.constexpr = 0,  # the bytes between one token's KV and the next's in `staging`
) -> None:
    token = tl.program_id(0).to(tl.int64)
    plane = tl.program_id(1)
    # The compiler cannot see the alignment of an address loaded from memory, and would copy byte by byte.
    base = tl.multiple_of(tl.load(addresses + plane).to(tl.pointer_type(tl.uint8)), ALIGNMENT)
    paged = base + tl.load(slots + token).to(tl.int64) * ROW_BYTES
    dense = staging + (token * tl.num_programs(1) + plane) * ROW_BYTES + token * GAP
    for block in range(tl.program_id(2), tl.cdiv(ROW_BYTES, BLOCK), tl.num_programs(2)):
        offsets = block * BLOCK + tl.arange(0, BLOCK)
        inside = offsets < ROW_BYTES
        if GATHER:
            tl.store(dense + offsets, tl.load(paged + offsets, mask=inside), mask=inside)
        else:
            tl.store(paged + offsets, tl.load(dense + offsets, mask=inside), mask=inside)


def launch_shape(row_bytes: int) -> tuple[int, int]:
    """The block size in bytes and the number of warps that give each thread at least one whole vector."""
    warp_bytes = 32 * VECTOR_BYTES
    block = min(max(triton.next_power_of_2(row_bytes), warp_bytes), _MAX_BLOCK_BYTES)
    return block, min(block // warp_bytes, 4)


def copy_kv_triton(planes: KVPlanes, slots: torch.Tensor, staging: torch.Tensor, *, gather: bool) -> None:
    if len(slots) == 0:
        return
    block, warps = launch_shape(planes.row_bytes)
    gap = staging.stride(0) - planes.token_bytes
    # A row of recurrent state has megabytes, which one program would copy too slowly.
    copy_kv_kernel[(len(slots), len(planes.rows), triton.cdiv(planes.row_bytes, block))](
        planes.addresses, slots, staging, planes.row_bytes, block, planes.alignment, gather, gap, num_warps=warps
    )


def copy_kv_torch(planes: KVPlanes, slots: torch.Tensor, staging: torch.Tensor, *, gather: bool) -> None:
    for plane, rows in enumerate(planes.rows):
        if gather:
            staging[:, plane] = rows.index_select(0, slots)
        else:
            rows.index_copy_(0, slots, staging[:, plane])


def gather_kv(planes: KVPlanes, slots: torch.Tensor, staging: torch.Tensor) -> None:
    """Copy the KV at `slots` into `staging`, on the current stream."""
    _copy_kv(planes, slots, staging, gather=True)


def scatter_kv(planes: KVPlanes, slots: torch.Tensor, staging: torch.Tensor) -> None:
    """Copy `staging` to `slots`, which must be distinct, on the current stream."""
    _copy_kv(planes, slots, staging, gather=False)


def _copy_kv(planes: KVPlanes, slots: torch.Tensor, staging: torch.Tensor, *, gather: bool) -> None:
    shape = (len(slots), *planes.token_shape)
    if staging.shape != shape or staging.dtype != torch.uint8 or not staging[:1].is_contiguous():
        raise ValueError(f"the staging buffer must be uint8 of shape {shape}, and contiguous in each token")
    copy = copy_kv_triton if staging.is_cuda else copy_kv_torch
    copy(planes, slots.contiguous(), staging, gather=gather)
