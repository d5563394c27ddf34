"""Torch twins of the kernels of gated delta-rule layers, which Qwen3-Next and Qwen3.5 have.

They keep to SGLang's pools: a verification leaves a request's state as it is, and notes the state after each token.
"""

from collections.abc import Callable
from itertools import pairwise
from typing import Any

import torch
from torch.nn.functional import silu, softplus

_BACKEND = "layers.attention.linear.gdn_backend.GDNAttnBackend"
_NORM_EPSILON = 1e-6


def _forward(
    original: Any,
    backend: Any,
    *,
    layer: Any,
    forward_batch: Any,
    mixed_qkv: torch.Tensor,
    a: torch.Tensor,
    b: torch.Tensor,
    **unused: Any,
) -> torch.Tensor:
    cache, metadata = backend.req_to_token_pool.mamba2_layer_cache(layer.layer_id), backend.forward_metadata
    windows, states = cache.conv[0], cache.temporal
    decays, strengths = (-layer.A_log.float().exp() * softplus(a.float() + layer.dt_bias)).exp(), b.float().sigmoid()
    verifies = forward_batch.forward_mode.is_target_verify()
    checkpoints = _checkpoints(forward_batch) if metadata.has_mamba_track_mask else {}
    out = mixed_qkv.new_zeros((1, len(mixed_qkv), layer.num_v_heads, layer.head_v_dim))
    spans = pairwise(metadata.query_start_loc.tolist())
    for index, (slot, (first, end)) in enumerate(zip(metadata.mamba_cache_indices.tolist(), spans, strict=False)):
        window, state = windows[slot].to(mixed_qkv.dtype), states[slot].float()
        for step, token in enumerate(range(first, end)):
            recent = torch.cat((window, mixed_qkv[token, :, None]), 1)
            window = recent[:, 1:]
            out[0, token], state = _step(layer, recent, state, decays[token], strengths[token])
            if verifies:
                cache.intermediate_conv_window[0][index, step], cache.intermediate_ssm[index, step] = window, state
            elif copy := checkpoints.get((index, step + 1)):
                windows[copy], states[copy] = window, state
        if not verifies:
            windows[slot], states[slot] = window, state
    return out


def _checkpoints(batch: Any) -> dict[tuple[int, int], int]:
    """For the radix cache. By request and number of its tokens, the slot that gets a copy of its state."""
    columns = batch.mamba_track_mask, batch.mamba_track_aligned_lens(), batch.mamba_track_indices
    rows = enumerate(zip(*(each.tolist() for each in columns), strict=True))
    return {(index, count): slot for index, (is_wanted, count, slot) in rows if is_wanted}


def _step(
    layer: Any, recent: torch.Tensor, state: torch.Tensor, decay: torch.Tensor, strength: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    """One token's output and the state after it, `[heads, values, keys]`. `recent` are the convolution's inputs."""
    mixed = silu((recent * layer.conv_weights).sum(1) + (0 if layer.bias is None else layer.bias)).float()
    query, key, value = mixed.split((layer.q_dim, layer.k_dim, layer.v_dim))
    pair = torch.stack((query, key)).view(2, layer.num_k_heads, -1, 1)
    pair = pair * (pair.square().sum(2, keepdim=True) + _NORM_EPSILON).rsqrt()
    query, key = pair.repeat_interleave(len(state) // layer.num_k_heads, 1)
    state = state * decay[:, None, None]
    state = state + (value.view(len(state), -1, 1) - state @ key) * strength[:, None, None] * key.mT
    return (state @ query)[..., 0] * layer.head_k_dim**-0.5, state


def _keep_accepted(original: Any, cache: Any, slots: torch.Tensor, steps: torch.Tensor, *args: Any, **kw: Any) -> None:
    noted = cache.intermediate_ssm, *cache.intermediate_conv_window
    for kept, by_step in zip((cache.temporal, *cache.conv), noted, strict=True):
        kept[:, slots.long()] = by_step[:, torch.arange(len(steps)), steps]


def _gated_norm(original: Any, norm: Any, x: torch.Tensor, gate: torch.Tensor) -> torch.Tensor:
    opening = gate.sigmoid() if norm.activation == "sigmoid" else silu(gate)
    return torch.rms_norm(x, x.shape[-1:], norm.weight.to(x.dtype), norm.eps) * opening


def _split_by_head(
    original: Any, qkvz: torch.Tensor, ba: torch.Tensor, key_heads: int, value_heads: int, key_dim: int, value_dim: int
) -> tuple[torch.Tensor, ...]:
    """Of projections in which each key head's parts lie together: q, k and v in one, then z, b and a."""
    count, width = len(qkvz), value_heads // key_heads * value_dim
    *qkv, z = qkvz.view(count, key_heads, -1).split((key_dim, key_dim, width, width), 2)
    b, a = (each.flatten(1) for each in ba.view(count, key_heads, -1).chunk(2, 2))
    return torch.cat([each.flatten(1) for each in qkv], 1), z.reshape(count, value_heads, value_dim), b, a


def _add_shared_expert(
    original: Any, x: torch.Tensor, gate: torch.Tensor, own: torch.Tensor, out: torch.Tensor
) -> None:
    out += (x @ gate.flatten())[:, None].sigmoid() * own


HOOKS: dict[str, Callable[..., Any]] = {
    f"{_BACKEND}.forward_decode": _forward,
    f"{_BACKEND}.forward_extend": _forward,
    "layers.attention.hybrid_linear_attn_backend.scatter_mamba_states_after_mtp_verify": _keep_accepted,
    "models.qwen3_next.FusedRMSNormGated.forward": _gated_norm,
    "models.qwen3_next.RMSNormGated.forward": _gated_norm,
    "models.qwen3_next.fused_qkvzba_split_reshape_cat": _split_by_head,
    "models.qwen2_moe.fused_gate_sigmoid_mul_add": _add_shared_expert,
}
