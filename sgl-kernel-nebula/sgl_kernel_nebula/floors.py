"""Find the smallest logit that top-k, top-p and min-p keep, without sorting the vocabulary.

All three look at the unfiltered distribution, as in SGLang. A logit *passes* if fewer than k logits are greater, and
those have a probability of at most p in all. So ties pass together, and whatever is above a passing logit passes too.
The lowest one is found by a search over *keys*: a float's bits, rearranged into an integer of the same order.
"""

from math import isqrt
from typing import NamedTuple

import torch
import triton
import triton.language as tl

BLOCK = 4096
NUM_WARPS = 8
_COUNT_BITS = 21  # the twin sums a count and a probability in one int64: this many bits under the probability's
_MASS_ONE = 2.0**41


class Filters(NamedTuple):
    """Of the `n` requests of a batch that have any."""

    requests: torch.Tensor  # int64 [n]: distinct indices in the batch
    limits: torch.Tensor  # float32 [n, 4]: temperature (above 0), top-k (off if at least vocab), top-p, min-p
    max_kept: int  # the largest top-k, on or off, of a request with top-k or top-p; 0 if there is none


@triton.jit
def _reorder(bits: tl.tensor) -> tl.tensor:
    """From a float's bits to its key, or back."""
    return bits ^ ((bits >> 31) & 0x7FFFFFFF)


@triton.jit
def _key(values: tl.tensor) -> tl.tensor:
    return _reorder(values.to(tl.int32, bitcast=True))


@triton.jit
def _middle(low: tl.tensor, high: tl.tensor) -> tl.tensor:
    """Rounded down, and without overflow."""
    return (low & high) + ((low ^ high) >> 1)


@triton.jit
def _load(row: tl.tensor, tokens: tl.tensor, vocab: tl.tensor) -> tl.tensor:
    values = tl.load(row + tokens, mask=tokens < vocab, other=float("-inf"))
    return tl.where(values == values, values, float("-inf"))


@triton.jit
def _weight(values: tl.tensor, peak: tl.tensor, temperature: tl.tensor) -> tl.tensor:
    """A probability, times a factor that the row shares. An infinite peak weighs 1, as any other does."""
    return tl.exp(tl.where(values == peak, 0.0, values - peak) / temperature)


@triton.jit
def floors_kernel(
    logits: tl.tensor,  # float32 [requests, width, vocab]
    requests: tl.tensor,  # int64 [n]
    limits: tl.tensor,  # float32 [n, 4]
    floors: tl.tensor,  # float32 [requests, width]
    request_stride: tl.tensor,
    position_stride: tl.tensor,
    vocab: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    request = tl.load(requests + tl.program_id(0))
    row = logits + request * request_stride + tl.program_id(1) * position_stride
    own_limits = limits + 4 * tl.program_id(0)
    temperature, top_k = tl.load(own_limits), tl.load(own_limits + 1)
    top_p, min_p = tl.load(own_limits + 2), tl.load(own_limits + 3)
    lanes = tl.arange(0, BLOCK)

    maxima = tl.full([BLOCK], float("-inf"), tl.float32)
    for start in range(0, vocab, BLOCK):
        maxima = tl.maximum(maxima, _load(row, start + lanes, vocab))
    peak = tl.max(maxima, axis=0)
    floor = tl.where(min_p > 0, peak + temperature * tl.log(min_p), float("-inf"))

    if (top_k < vocab) | (top_p < 1):
        max_mass = tl.full([], float("inf"), tl.float32)
        if top_p < 1:
            masses = tl.zeros([BLOCK], tl.float32)
            for start in range(0, vocab, BLOCK):
                masses += _weight(_load(row, start + lanes, vocab), peak, temperature)
            max_mass = top_p * tl.sum(masses, axis=0)

        # First search the lanes' maxima, which are in registers. The answer there is a lower bound, and is the
        # true one unless two kept tokens share a lane.
        lane_keys, lane_weights = _key(maxima), _weight(maxima, peak, temperature)
        low, high = _key(floor), _key(peak)
        bound = high
        while low < bound:
            pivot = _middle(low, bound)
            count = tl.sum((lane_keys > pivot).to(tl.int32), axis=0)
            mass = tl.sum(tl.where(lane_keys > pivot, lane_weights, 0.0), axis=0)
            passes = (count < top_k) & (mass <= max_mass)
            low, bound = tl.where(passes, low, pivot + 1), tl.where(passes, pivot, bound)

        # Then search the whole row, starting at that bound. Each pass moves an end of the range onto a logit, so the
        # number of passes follows the number of logits in the range, not the 32 bits of a key.
        pivot = low
        while low < high:
            counts, masses = tl.zeros([BLOCK], tl.int32), tl.zeros([BLOCK], tl.float32)
            next_up, next_down = tl.zeros([BLOCK], tl.int32) + high, tl.zeros([BLOCK], tl.int32) + low
            for start in range(0, vocab, BLOCK):
                values = _load(row, start + lanes, vocab)
                keys = _key(values)
                above = keys > pivot
                counts += above.to(tl.int32)
                masses += tl.where(above, _weight(values, peak, temperature), 0.0)
                next_up = tl.where(above, tl.minimum(next_up, keys), next_up)
                next_down = tl.where(above, next_down, tl.maximum(next_down, keys))
            if (tl.sum(counts, axis=0) < top_k) & (tl.sum(masses, axis=0) <= max_mass):
                high = tl.max(next_down, axis=0)
            else:
                low = tl.min(next_up, axis=0)
            pivot = _middle(low, high)
        floor = _reorder(high).to(tl.float32, bitcast=True)
    tl.store(floors + request * tl.num_programs(1) + tl.program_id(1), floor)


def floors_triton(logits: torch.Tensor, filters: Filters, floors: torch.Tensor) -> None:
    _, width, vocab = logits.shape
    floors_kernel[(len(filters.requests), width)](
        logits,
        filters.requests.contiguous(),
        filters.limits.contiguous(),
        floors,
        logits.stride(0),
        logits.stride(1),
        vocab,
        BLOCK,
        num_warps=NUM_WARPS,
    )


def floors_torch(logits: torch.Tensor, filters: Filters, floors: torch.Tensor) -> None:
    vocab = logits.shape[-1]
    temperature, top_k, top_p, min_p = filters.limits[:, :, None, None].unbind(1)
    values = logits.index_select(0, filters.requests).nan_to_num_(nan=-torch.inf, posinf=torch.inf, neginf=-torch.inf)
    peak = values.amax(-1, keepdim=True)
    floor = torch.where(min_p > 0, peak + temperature * min_p.log(), -torch.inf)
    if filters.max_kept:
        weights = _weight_torch(values, peak, temperature)
        total, mass_limit = weights.sum(-1, keepdim=True), torch.where(top_p < 1, top_p, 2.0)
        if 4 * filters.max_kept <= vocab:
            ranked = _largest(values, filters.max_kept)
            probs = _weight_torch(ranked, peak, temperature).div_(total)
            ranks = torch.arange(filters.max_kept, device=logits.device)
            passes = (ranks < top_k) & (probs.cumsum(-1) - probs <= mass_limit)
            lowest = torch.where(passes, ranked, peak).amin(-1, keepdim=True)
        else:
            lowest = _lowest_passing(values, weights.div_(total), top_k, mass_limit)
        floor = torch.where((top_k < vocab) | (top_p < 1), torch.maximum(floor, lowest), floor)
    floors.index_copy_(0, filters.requests, floor.squeeze(-1))


def _weight_torch(values: torch.Tensor, peak: torch.Tensor, temperature: torch.Tensor) -> torch.Tensor:
    return (values - peak).div_(temperature).exp_().nan_to_num_(nan=1.0)


def _largest(values: torch.Tensor, count: int) -> torch.Tensor:
    """Each row's `count` largest, in order. Only the `count` groups with the largest maxima can hold them."""
    group_size = isqrt(values.shape[-1] // count)
    num_groups = values.shape[-1] // group_size
    groups = values[..., : group_size * num_groups].unflatten(-1, (group_size, num_groups))
    best = groups.amax(-2, keepdim=True).topk(count, sorted=False).indices
    shortlist = groups.gather(-1, best.expand(-1, -1, group_size, -1)).flatten(-2)
    return torch.cat([shortlist, values[..., group_size * num_groups :]], dim=-1).topk(count).values


def _lowest_passing(
    values: torch.Tensor, probs: torch.Tensor, top_k: torch.Tensor, top_p: torch.Tensor
) -> torch.Tensor:
    """A radix select: each histogram fixes the next digit of the answer. Minus infinity if every value passes."""
    weights = probs.mul_(_MASS_ONE).long().bitwise_left_shift_(_COUNT_BITS).add_(1)
    max_mass = (top_p * _MASS_ONE).long()
    depths = _reorder_torch(values.view(torch.int32)).bitwise_not_()  # keys, with the largest value's first
    digits = torch.empty_like(weights)
    found = weights.new_zeros((*values.shape[:-1], 1))
    shift = 32
    for num_bits in (11, 11, 10) if values.shape[-1] > 4096 else (8, 8, 8, 8):
        # Keys are signed, so the first digit starts below zero.
        first = found << num_bits if shift < 32 else found - (1 << num_bits - 1)
        shift -= num_bits
        # Bin 0 takes the values that come before this digit's range, and the last bin those after it.
        digits.copy_(depths).bitwise_right_shift_(shift).sub_(first - 1).clamp_(0, (1 << num_bits) + 1)
        histogram = weights.new_zeros((*values.shape[:-1], (1 << num_bits) + 2)).scatter_add_(-1, digits, weights)
        before = histogram[..., :-2].cumsum(-1)
        passes = ((before & (1 << _COUNT_BITS) - 1) < top_k) & (before >> _COUNT_BITS <= max_mass)
        found = first + passes.sum(-1, keepdim=True) - 1
    lowest = _reorder_torch(~found.int()).view(torch.float32)
    return lowest.nan_to_num(nan=-torch.inf, posinf=torch.inf, neginf=-torch.inf)


def _reorder_torch(bits: torch.Tensor) -> torch.Tensor:
    return (bits >> 31).bitwise_and_(0x7FFFFFFF).bitwise_xor_(bits)


def find_floors(logits: torch.Tensor, filters: Filters | None) -> torch.Tensor:
    """Return float32 `[requests, width]`: a logit is kept if it is at least its position's floor.

    `logits` is float32 `[requests, width, vocab]`, in which NaN counts as minus infinity.
    """
    if logits.dtype != torch.float32 or logits.stride(2) != 1:
        raise ValueError("expected float32 logits with dense rows")
    floors = logits.new_full(logits.shape[:2], -torch.inf)
    if filters is not None:
        (floors_triton if logits.is_cuda else floors_torch)(logits, filters, floors)
    return floors
