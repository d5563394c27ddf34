"""Set the logits of forbidden tokens to minus infinity, in place and in one launch.

A *bitmask* is a row of bytes in which bit `token % 8` of byte `token // 8` is set if the token is allowed.
A *span* is four integers: a request's index in the batch, the row of its bitmask for offset 0, the number of rows
from one offset's bitmask to the next (0 if one serves them all), and the number of offsets that are masked.
"""

import torch
import triton
import triton.language as tl

BLOCK = 4096


@triton.jit(do_not_specialize=["first_offset"])
def mask_kernel(
    logits: tl.tensor,  # float32 [requests, width, vocab]
    spans: tl.tensor,  # int64 [n, 4]
    bitmasks: tl.tensor,  # uint8 [any, at least vocab / 8]
    request_stride: tl.tensor,
    position_stride: tl.tensor,
    bitmask_stride: tl.tensor,
    first_offset: tl.tensor,
    vocab: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    span = spans + 4 * tl.program_id(0)
    column = tl.program_id(1)
    offset = first_offset + column
    if offset < tl.load(span + 3):
        tokens = tl.program_id(2) * BLOCK + tl.arange(0, BLOCK)
        bitmask = bitmasks + (tl.load(span + 1) + offset * tl.load(span + 2)) * bitmask_stride
        packed = tl.load(bitmask + (tokens >> 3), mask=tokens < vocab, other=0xFF).to(tl.int32)
        row = logits + tl.load(span) * request_stride + column * position_stride
        tl.store(row + tokens, float("-inf"), mask=((packed >> (tokens & 7)) & 1) == 0)


def mask_triton(logits: torch.Tensor, spans: torch.Tensor, bitmasks: torch.Tensor, first_offset: int) -> None:
    _, width, vocab = logits.shape
    mask_kernel[(len(spans), width, triton.cdiv(vocab, BLOCK))](
        logits,
        spans.contiguous(),
        bitmasks,
        logits.stride(0),
        logits.stride(1),
        bitmasks.stride(0),
        first_offset,
        vocab,
        BLOCK,
    )


def mask_torch(logits: torch.Tensor, spans: torch.Tensor, bitmasks: torch.Tensor, first_offset: int) -> None:
    _, width, vocab = logits.shape
    requests, first_rows, steps, lengths = spans.unsqueeze(-1).unbind(1)
    offsets = torch.arange(first_offset, first_offset + width, device=logits.device)
    is_masked = offsets < lengths
    packed = ~bitmasks[first_rows + steps * offsets * is_masked] * is_masked.unsqueeze(-1)
    shifts = torch.arange(8, dtype=torch.uint8, device=logits.device)
    forbidden = ((packed.unsqueeze(-1) >> shifts) & 1).view(torch.bool).flatten(2)[..., :vocab]
    logits.index_copy_(0, requests[:, 0], logits.index_select(0, requests[:, 0]).masked_fill_(forbidden, -torch.inf))


def apply_masks(logits: torch.Tensor, spans: torch.Tensor, bitmasks: torch.Tensor, first_offset: int) -> None:
    """Mask `logits`, float32 `[requests, width, vocab]`, whose first position is at `first_offset`.

    `spans` is int64 `[n, 4]`, with at most one for a request, and `bitmasks` is uint8 `[any, at least vocab / 8]`.
    """
    if logits.dtype != torch.float32 or logits.stride(2) != 1 or 8 * bitmasks.shape[1] < logits.shape[2]:
        raise ValueError("expected float32 logits with dense rows, and a bit for each token")
    (mask_triton if logits.is_cuda else mask_torch)(logits, spans, bitmasks, first_offset)
