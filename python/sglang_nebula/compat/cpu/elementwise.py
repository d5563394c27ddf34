"""RMSNorm and rotary embeddings in few operators. A small model's step is mostly the cost of calling them."""

from types import MethodType
from typing import Any

import torch
from sglang.srt.layers.layernorm import RMSNorm
from sglang.srt.layers.rotary_embedding.base import RotaryEmbedding

_SIGNS = torch.tensor([[-1.0], [1.0]])


def shorten_layers(model: Any) -> None:
    """For the usual settings, in float32. Any other layer or call takes SGLang's own code."""
    for layer in model.modules():
        if is_usual_norm(layer):
            layer._forward_method = MethodType(_normalize, layer)
        elif is_usual_rotation(layer):
            layer._forward_method = MethodType(_rotate, layer)


def is_usual_norm(layer: Any) -> bool:
    is_rms = getattr(type(layer), "forward_native", None) is RMSNorm.forward_native
    return is_rms and layer.variance_size_override is None and not layer.override_orig_dtype


def is_usual_rotation(layer: Any) -> bool:
    is_rotary = getattr(type(layer), "forward_native", None) is RotaryEmbedding.forward_native
    return bool(is_rotary and layer.is_neox_style and layer.rotary_dim == layer.head_size)


def _is_usual(x: torch.Tensor, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    return x.dtype is torch.float32 and all(each is None for each in (*args, *kwargs.values()))


def _normalize(layer: Any, x: torch.Tensor, residual: torch.Tensor | None = None, *args: Any, **kwargs: Any) -> Any:
    kwargs.pop("quant_linear", None)  # only for fusing with a GPU's quantisation
    if not _is_usual(x, args, kwargs):
        return layer.forward_native(x, residual, *args, **kwargs)
    total = x if residual is None else x + residual
    normal = torch.rms_norm(total, (layer.hidden_size,), layer.weight, layer.variance_epsilon)
    return normal if residual is None else (normal, total)


def _rotate(
    layer: Any, positions: torch.Tensor, query: torch.Tensor, key: torch.Tensor, *args: Any, **kwargs: Any
) -> Any:
    if query.dim() != 2 or not _is_usual(query, args, kwargs):
        return layer.forward_native(positions, query, key, *args, **kwargs)
    tokens, width = query.shape
    cos, sin = layer.cos_sin_cache.index_select(0, positions).view(tokens, 2, 1, 1, -1).unbind(1)
    halves = torch.cat((query, key), 1).view(tokens, -1, 2, layer.head_size // 2)
    return (halves * cos).addcmul_(halves.flip(2), sin * _SIGNS).view(tokens, -1).tensor_split((width,), 1)
