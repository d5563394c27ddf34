"""Apply frequency, presence and repetition penalties to every position of a batch, in place and in one launch."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

BLOCK = 2048


class Penalties(NamedTuple):
    """Of the `n` requests of a batch that have any."""

    requests: torch.Tensor  # int64 [n]: distinct indices in the batch
    slots: torch.Tensor  # int64 [n]: each one's row in the table of counts
    strengths: torch.Tensor  # float32 [n, 3]: frequency, presence, repetition


@triton.jit(do_not_specialize=["num_recent"])
def penalize_kernel(
    logits: tl.tensor,  # float32 [requests, WIDTH, vocab]
    requests: tl.tensor,  # int64 [n]
    slots: tl.tensor,  # int64 [n]
    strengths: tl.tensor,  # float32 [n, 3]
    counts: tl.tensor,  # float32 [slots, at least vocab]
    recent: tl.tensor,  # int64 [n, num_recent]
    request_stride: tl.tensor,
    position_stride: tl.tensor,
    slot_stride: tl.tensor,
    num_recent: tl.tensor,
    vocab: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    index = tl.program_id(0)
    tokens = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = tokens < vocab
    frequency = tl.load(strengths + 3 * index)
    presence = tl.load(strengths + 3 * index + 1)
    repetition = tl.load(strengths + 3 * index + 2)
    times = tl.load(counts + tl.load(slots + index) * slot_stride + tokens, mask=inside, other=0.0)
    own_recent = recent + index * num_recent
    num_before = num_recent - (WIDTH - 1)
    for at in range(num_before):
        times += (tokens == tl.load(own_recent + at)).to(tl.float32)

    row = logits + tl.load(requests + index) * request_stride
    for column in tl.static_range(WIDTH):
        # Most tokens have never been seen, and their logits are neither read nor written.
        seen = inside & (times > 0)
        cells = row + column * position_stride + tokens
        values = tl.load(cells, mask=seen, other=0.0) - frequency * times - presence
        tl.store(cells, tl.where(values < 0, values * repetition, tl.div_rn(values, repetition)), mask=seen)
        if column < WIDTH - 1:
            times += (tokens == tl.load(own_recent + num_before + column)).to(tl.float32)


def penalize_triton(logits: torch.Tensor, penalties: Penalties, counts: torch.Tensor, recent: torch.Tensor) -> None:
    _, width, vocab = logits.shape
    requests, slots, strengths = (part.contiguous() for part in penalties)
    penalize_kernel[(len(requests), triton.cdiv(vocab, BLOCK))](
        logits,
        requests,
        slots,
        strengths,
        counts,
        recent.contiguous() if recent.numel() else requests,  # even an unread argument has to be a pointer
        logits.stride(0),
        logits.stride(1),
        counts.stride(0),
        recent.shape[1],
        vocab,
        width,
        BLOCK,
        enable_fp_fusion=False,  # so that it rounds as its twin does
    )


def penalize_torch(logits: torch.Tensor, penalties: Penalties, counts: torch.Tensor, recent: torch.Tensor) -> None:
    _, width, vocab = logits.shape
    frequency, presence, repetition = penalties.strengths.unsqueeze(-1).unbind(1)
    times = counts[:, :vocab].index_select(0, penalties.slots)
    tokens = recent.clamp(0, vocab - 1)
    weights = (tokens == recent).float()
    num_counted = 0
    for column, num_before in enumerate(range(recent.shape[1] + 1 - width, recent.shape[1] + 1)):
        times.scatter_add_(1, tokens[:, num_counted:num_before], weights[:, num_counted:num_before])
        num_counted = num_before
        plain = logits[:, column].index_select(0, penalties.requests)
        values = plain - frequency * times - presence
        values = torch.where(values < 0, values * repetition, values / repetition)
        logits[:, column].index_copy_(0, penalties.requests, torch.where(times > 0, values, plain))


def penalize(logits: torch.Tensor, penalties: Penalties, counts: torch.Tensor, recent: torch.Tensor) -> None:
    """Penalise `logits`, float32 `[requests, width, vocab]`, for the tokens in `counts` and in `recent`.

    `counts` is float32 `[slots, at least vocab]`, and `recent` is int64 `[n, at least width - 1]`. The last position
    follows all of `recent`, and each earlier one follows one token fewer. Ids outside the vocabulary are ignored.
    """
    _, width, vocab = logits.shape
    if logits.dtype != torch.float32 or logits.stride(2) != 1 or counts.shape[1] < vocab or recent.shape[1] < width - 1:
        raise ValueError("expected float32 logits with dense rows, a count for each token, and a token for each step")
    (penalize_triton if logits.is_cuda else penalize_torch)(logits, penalties, counts, recent)
