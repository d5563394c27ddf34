"""Choose a token at each position of each request, and count the proposals that match, in one launch.

The token is the argmax of `logit / temperature + gumbel(key, token_id)` over the logits that reach a floor,
which is an exact draw from their softmax. The noise is a pure function of its key, so a drafter that is
given the target's keys tends to make the target's choices.
"""

from math import isnan
from typing import NamedTuple

import torch
import triton
import triton.language as tl

NO_PROPOSAL = -1
BLOCK = 4096
_MASK_64 = (1 << 64) - 1


class Noise(NamedTuple):
    """How to sample. A batch in which every request is greedy needs none."""

    temperatures: torch.Tensor  # float32 [requests]; 0 is greedy
    keys: torch.Tensor  # int64 [requests, width], from `noise_key`
    floors: torch.Tensor  # float32 [requests, width]; smaller logits are never chosen


def noise_key(seed: int, position: int) -> int:
    """A signed 64-bit key that shares no visible structure with those of nearby seeds and positions."""
    key = _split_mix(_split_mix(seed) + position)
    return key - (1 << 64) if key >> 63 else key


def _split_mix(value: int) -> int:
    value = (value + 0x9E3779B97F4A7C15) & _MASK_64
    value = ((value ^ (value >> 30)) * 0xBF58476D1CE4E5B9) & _MASK_64
    value = ((value ^ (value >> 27)) * 0x94D049BB133111EB) & _MASK_64
    return value ^ (value >> 31)


@triton.jit
def _scramble(bits: tl.tensor) -> tl.tensor:
    bits = (bits ^ (bits >> 16)) * 0x21F0AAAD
    bits = (bits ^ (bits >> 15)) * 0x735A2D97
    return bits ^ (bits >> 15)


@triton.jit
def _gumbel(key: tl.tensor, tokens: tl.tensor) -> tl.tensor:
    bits = _scramble(_scramble(tokens.to(tl.uint32) ^ key.to(tl.uint32)) ^ (key >> 32).to(tl.uint32))
    # Rare tokens win through the noise's upper tail. Drawing 1 - u, where float32 is dense, and taking
    # -log(u) by its series keeps 31 bits there, where u itself would keep 24.
    tail = tl.minimum(((bits >> 1).to(tl.float32) + 0.5) * (2.0**-31), 1.0 - 2.0**-24)
    series = tail * (1.0 + tail * (1.0 / 2 + tail * (1.0 / 3 + tail * (1.0 / 4 + tail / 5))))
    return -tl.log(tl.where(tail < 1.0 / 32, series, -tl.log(1.0 - tail)))


@triton.jit
def sample_kernel(
    logits: tl.tensor,  # float32 [requests, WIDTH, vocab]
    temperatures: tl.tensor,  # float32 [requests]
    keys: tl.tensor,  # int64 [requests, WIDTH]
    floors: tl.tensor,  # float32 [requests, WIDTH]
    proposals: tl.tensor,  # int64 [requests, WIDTH - 1]
    scratch: tl.tensor,  # int64 [requests, WIDTH + 1], zeroed: each position's best so far, then a counter
    out: tl.tensor,  # int64 [requests, WIDTH + 1]: each position's token, then the number accepted
    request_stride: tl.tensor,
    position_stride: tl.tensor,
    vocab: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    NOISY: tl.constexpr,
) -> None:
    request = tl.program_id(0).to(tl.int64)
    position = tl.program_id(1)
    tokens = tl.program_id(2) * BLOCK + tl.arange(0, BLOCK)
    row = logits + request * request_stride + position * position_stride
    scores = tl.load(row + tokens, mask=tokens < vocab, other=float("-inf"))
    scores = tl.where(scores == scores, scores, float("-inf"))
    if NOISY:
        temperature = tl.load(temperatures + request)
        if temperature > 0:
            noisy = scores / temperature + _gumbel(tl.load(keys + request * WIDTH + position), tokens)
            scores = tl.where(scores >= tl.load(floors + request * WIDTH + position), noisy, float("-inf"))

    # Pack the block's best into an integer that orders by score, then by lower token id: 32 bits over 31.
    score, index = tl.max(scores, axis=0, return_indices=True, return_indices_tie_break_left=True)
    bits = tl.where(score == 0, 0, score.to(tl.int32, bitcast=True)).to(tl.int64)
    rank = tl.where(bits < 0, -1 - bits, bits + 0x7FFFFFFF + 1)
    state = scratch + request * (WIDTH + 1)
    tl.atomic_max(state + position, (rank << 31) | (0x7FFFFFFF - (tl.program_id(2) * BLOCK + index)))

    # The request's last program to arrive sees every block's best, and does the scan.
    if tl.atomic_add(state + WIDTH, 1) == WIDTH * tl.num_programs(2) - 1:
        accepted = request * 0
        for column in tl.static_range(WIDTH):
            token = 0x7FFFFFFF - (tl.atomic_max(state + column, 0) & 0x7FFFFFFF)
            tl.store(out + request * (WIDTH + 1) + column, token)
            if column < WIDTH - 1:
                proposal = tl.load(proposals + request * (WIDTH - 1) + column)
                accepted += ((accepted == column) & (proposal == token)).to(tl.int64)
        tl.store(out + request * (WIDTH + 1) + WIDTH, accepted)


def sample_triton(logits: torch.Tensor, proposals: torch.Tensor, noise: Noise | None) -> torch.Tensor:
    requests, width, vocab = logits.shape
    scratch = torch.zeros((requests, width + 1), dtype=torch.int64, device=logits.device)
    out = torch.empty_like(scratch)
    # An argument that the kernel will not read still has to be a pointer.
    temperatures, keys, floors = (part.contiguous() for part in noise) if noise else (logits, out, logits)
    sample_kernel[(requests, width, triton.cdiv(vocab, BLOCK))](
        logits,
        temperatures,
        keys,
        floors,
        proposals.contiguous() if width > 1 else out,
        scratch,
        out,
        logits.stride(0),
        logits.stride(1),
        vocab,
        width,
        BLOCK,
        noise is not None,
    )
    return out


def _scramble_torch(bits: torch.Tensor) -> torch.Tensor:
    # int32 products wrap as uint32 ones do, and the masks make the shifts logical.
    bits = (bits ^ ((bits >> 16) & 0xFFFF)) * 0x21F0AAAD
    bits = (bits ^ ((bits >> 15) & 0x1FFFF)) * 0x735A2D97
    return bits ^ ((bits >> 15) & 0x1FFFF)


def gumbel_torch(keys: torch.Tensor, vocab: int) -> torch.Tensor:
    """The noise of every token under each key, as `[*keys.shape, vocab]`."""
    tokens = torch.arange(vocab, dtype=torch.int32, device=keys.device)
    low, high = keys.int().unsqueeze(-1), (keys >> 32).int().unsqueeze(-1)
    bits = _scramble_torch(_scramble_torch(tokens ^ low) ^ high)
    tail = ((((bits >> 1) & 0x7FFFFFFF).float() + 0.5) * 2.0**-31).clamp_(max=1.0 - 2.0**-24)
    return -torch.log(-torch.log1p(-tail))


def sample_torch(logits: torch.Tensor, proposals: torch.Tensor, noise: Noise | None) -> torch.Tensor:
    scores = logits.nan_to_num(nan=-torch.inf, posinf=torch.inf, neginf=-torch.inf)
    if noise is not None:
        temperatures = noise.temperatures[:, None, None]
        noisy = scores / temperatures + gumbel_torch(noise.keys, logits.shape[-1])
        noisy.masked_fill_(~(scores >= noise.floors.unsqueeze(-1)), -torch.inf)
        scores = torch.where(temperatures > 0, noisy, scores)
    tokens = scores.argmax(-1)
    accepted = (tokens[:, :-1] == proposals).cumprod(-1).sum(-1, keepdim=True)
    return torch.cat([tokens, accepted], dim=1)


def greedy_on_cpu(logits: torch.Tensor, proposals: torch.Tensor | None = None) -> torch.Tensor | None:
    """The tokens, or with `proposals` the verdicts. NumPy's argmax is ten times as fast as torch's.

    None if there is a NaN, which it would choose.
    """
    values = logits.detach().numpy() if logits.requires_grad else logits.numpy()
    if isnan(values.flat[values.argmax()]):
        return None
    tokens = values.argmax(-1)
    if proposals is None:
        return torch.from_numpy(tokens)
    verdicts = tokens.take(range(tokens.shape[1] + 1), 1, mode="clip")
    verdicts[:, -1] = (tokens[:, :-1] == proposals.numpy()).cumprod(1).sum(1) if proposals.shape[1] else 0
    return torch.from_numpy(verdicts)


def choose(logits: torch.Tensor, noise: Noise | None) -> torch.Tensor:
    """`[requests]`: the token that `sample_and_accept` would give for `logits`, `[requests, vocab]`."""
    if noise is None and logits.is_cpu and (tokens := greedy_on_cpu(logits)) is not None:
        return tokens
    no_proposals = logits.new_empty((logits.shape[0], 0), dtype=torch.int64)
    return sample_and_accept(logits[:, None], no_proposals, noise)[:, 0].contiguous()


def sample_and_accept(logits: torch.Tensor, proposals: torch.Tensor, noise: Noise | None) -> torch.Tensor:
    """Return `[requests, width + 1]`: the token at each position, then how many proposals lead up unbroken.

    `logits` is float32 `[requests, width, vocab]`, and `proposals` is int64 `[requests, width - 1]`, padded
    with NO_PROPOSAL. Ties go to the lower token id, and NaN counts as minus infinity.
    """
    requests, width, _ = logits.shape
    if logits.dtype != torch.float32 or logits.stride(2) != 1 or proposals.shape != (requests, width - 1):
        raise ValueError("expected float32 logits with dense rows, and one proposal fewer than positions")
    if noise is None and logits.is_cpu and requests and (verdicts := greedy_on_cpu(logits, proposals)) is not None:
        return verdicts
    return (sample_triton if logits.is_cuda else sample_torch)(logits, proposals, noise)
