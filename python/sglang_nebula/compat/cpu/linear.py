"""Matrix products for few rows, on float32 models.

A step of a few rows is bound by reading the weights, and `F.linear` also repacks them on every call. So each weight
is packed once, in place of the original, in the order in which our kernel reads it. One that came from a 16-bit
checkpoint goes back to 16 bits, while the arithmetic stays in float32.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from sglang.srt.layers.quantization.unquant import UnquantizedEmbeddingMethod, UnquantizedLinearMethod
from torch.nn.functional import pad

from sglang_nebula.compat.cpu.kernels import Panel, product
from sglang_nebula.compat.cpu.llvm import compiled, cpu_features
from sglang_nebula.compat.cpu.program import Argument, Launch, Program

# A power of two takes the largest weight just below 2**15. Then float16 holds every bfloat16 down to 2**-32 of
# that one exactly, and is off by half of its smallest step below, which is far less than float32 rounds away.
_TOP_EXPONENT, _HALF_STEP = 15, 2.0**-25
_PACKED_AT_ONCE = 1 << 18  # weights, few enough to stay in the cache
PANEL = Panel(lanes=16, vectors=4) if "avx512f" in cpu_features() else Panel(lanes=8, vectors=2)


class PackedWeight:
    """Stands in for a layer's `quant_method`. Tied embeddings look their rows up in the head's panels."""

    def __init__(self, layer: Any, panel: Panel = PANEL) -> None:
        weight = layer.weight.data
        self.original_method = layer.quant_method
        self.shape = self._outputs, self._inputs = weight.shape
        self.is_padded = self._outputs % panel.width != 0
        largest = max(abs(float(each)) for each in weight.aminmax())
        self._unscale = 2.0 ** (math.frexp(largest)[1] - _TOP_EXPONENT)
        self._panels = torch.empty(-(-self._outputs // panel.width), self._inputs, panel.width, dtype=torch.float16)
        if not self._fill(weight):
            self._panels = torch.empty_like(self._panels, dtype=torch.float32)
            self._fill(weight)
        element = "half" if self._panels.dtype is torch.float16 else "float"
        self._kernel = compiled(product, panel, element, 2 - self._inputs % 2)

    def _fill(self, weight: torch.Tensor) -> bool:
        """Whether the panels' type could hold it."""
        _, inputs, width = self._panels.shape
        count = max(_PACKED_AT_ONCE // (inputs * width), 1)
        for panels, rows in zip(self._panels.split(count), weight.split(count * width), strict=True):
            scaled = pad(rows, (0, 0, 0, -len(rows) % width)).div_(self._unscale)
            stored = scaled.to(panels.dtype)
            panels.copy_(stored.view(-1, width, inputs).mT)
            if stored is not scaled and not scaled.sub_(stored).abs_().max() <= _HALF_STEP:
                return False
        return True

    def launch(self, x: torch.Tensor, out: torch.Tensor, bias: torch.Tensor | None) -> Launch:
        """`out` and `bias` are as wide as the panels."""
        arguments: dict[str, Argument] = {"x": x, "inputs": self._inputs, "out": out, "panels": len(self._panels)}
        arguments |= {"weights": self._panels, "scale": self._unscale, "bias": bias, "has_bias": bias is not None}
        return Launch(self._kernel, arguments)

    def apply(self, layer: Any, x: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
        if x.dtype is not torch.float32 or x.shape[-1] != self._inputs:
            raise ValueError(f"a packed weight takes {self._inputs} float32 inputs, not {x.shape[-1]} of {x.dtype}")
        panels, inputs, width = self._panels.shape
        out = x.new_empty((*x.shape[:-1], panels * width))
        Program([self.launch(x.contiguous(), out, None)]).run(x.numel() // inputs)
        if self.is_padded:
            out = out[..., : self._outputs].contiguous()
        return out if bias is None else out.add_(bias)

    def embedding(self, layer: Any, tokens: torch.Tensor) -> torch.Tensor:
        width = self._panels.shape[2]
        return self._panels[tokens // width, :, tokens % width].float().mul_(self._unscale)

    def process_weights_after_loading(self, layer: Any) -> None:
        """SGLang calls this after an update, which has been packed by then."""

    def unpack(self) -> torch.Tensor:
        return self._panels.mT.flatten(0, 1)[: self._outputs].float() * self._unscale


def pack_weights(model: Any) -> list[Callable[[], None]]:
    """Calls that read or update the weights go on working: they see them unpacked.

    The weights are then packed anew. Whoever holds on to them adds to the returned list, to be called before that.
    """
    _pack(model)
    holders: list[Callable[[], None]] = []
    for name in ("load_weights", "get_weights_by_name", "state_dict"):
        if hasattr(model, name):
            setattr(model, name, functools.partial(_while_unpacked, model, holders, getattr(model, name)))
    return holders


def _pack(model: Any) -> None:
    by_weight: dict[int, list[Any]] = {}
    for layer in model.modules():
        is_plain = type(getattr(layer, "quant_method", None)) in (UnquantizedLinearMethod, UnquantizedEmbeddingMethod)
        # A convolution's weight has three axes, and models read that of a gate with one output themselves.
        if is_plain and layer.weight.dtype == torch.float32 and layer.weight.dim() == 2 and len(layer.weight) > 1:
            by_weight.setdefault(id(layer.weight), []).append(layer)
    for layers in by_weight.values():
        packed = PackedWeight(layers[0])
        for layer in layers:
            layer.quant_method = packed
        layers[0].weight.data = torch.empty(0)


def _while_unpacked(
    model: Any, holders: list[Callable[[], None]], call: Callable[..., Any], *args: Any, **kwargs: Any
) -> Any:
    for let_go in holders:
        let_go()
    for layer in model.modules():
        if isinstance(packed := getattr(layer, "quant_method", None), PackedWeight):
            layer.weight.data, layer.quant_method = packed.unpack(), packed.original_method
    try:
        return call(*args, **kwargs)
    finally:
        _pack(model)
