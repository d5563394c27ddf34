"""Makes a large batch decode quickly in `transformers`, which by default copies all of its KV twice at each step."""

from typing import Any

import torch
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.cache_utils import DynamicLayer
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

_ATTENTION = "sdpa_by_kv_head"
_SPARE_TOKENS = 32


def share_kv_heads(model: Any) -> None:
    if model.config._attn_implementation == "sdpa":
        AttentionInterface.register(_ATTENTION, _attend)
        AttentionMaskInterface.register(_ATTENTION, sdpa_mask)
        model.set_attn_implementation(_ATTENTION)


def grow_in_place(cache: Any) -> None:
    cache.layers = [_RoomyLayer(layer) if type(layer) is DynamicLayer else layer for layer in cache.layers]


def _attend(
    module: Any, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, mask: torch.Tensor | None, **options: Any
) -> tuple[torch.Tensor, None]:
    """With one token a row, the query heads of a KV head are just its queries."""
    rows, heads, tokens, size = query.shape
    if tokens > 1:
        return sdpa_attention_forward(module, query, key, value, mask, **options)[0], None
    queries = query.reshape(rows, key.shape[1], -1, size)
    attended = scaled_dot_product_attention(queries, key, value, mask, scale=options.get("scaling"))
    return attended.reshape(rows, 1, heads, -1), None


class _RoomyLayer(DynamicLayer):
    """Its keys and values are the start of a longer buffer."""

    keys: Any
    values: Any

    def __init__(self, layer: DynamicLayer) -> None:
        self.__dict__.update(vars(layer))
        self._buffers: list[torch.Tensor] = []

    def update(
        self, key_states: torch.Tensor, value_states: torch.Tensor, *args: Any, **kwargs: Any
    ) -> tuple[torch.Tensor, torch.Tensor]:
        start = self.keys.shape[2]
        end = start + key_states.shape[2]
        if not self._buffers or end > self._buffers[0].shape[2]:
            spare = (0, 0, 0, end - start + _SPARE_TOKENS)
            self._buffers = [torch.nn.functional.pad(each, spare) for each in (self.keys, self.values)]
        for buffer, states in zip(self._buffers, (key_states, value_states), strict=True):
            buffer[:, :, start:end] = states
        self.keys, self.values = (buffer[:, :, :end] for buffer in self._buffers)
        return self.keys, self.values

    def batch_select_indices(self, indices: torch.Tensor) -> None:
        self.keys, self.values, self._buffers = self.keys[indices], self.values[indices], []
