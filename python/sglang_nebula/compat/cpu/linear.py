"""Matrix products for few rows, on float32 models.

A step of a few rows is bound by reading the weights, and `F.linear` also repacks them on every call. So each weight
is packed once, in place of the original. One that came from a 16-bit checkpoint goes back to 16 bits, for FBGEMM,
whose arithmetic is float32. Any other is packed for oneDNN as it is.
"""

import functools
import math
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from sglang.srt.layers.quantization.unquant import UnquantizedEmbeddingMethod, UnquantizedLinearMethod
from sglang.srt.layers.vocab_parallel_embedding import VocabParallelEmbedding

# A power of two takes the largest weight just below 2**15. Then float16 holds every bfloat16 down to 2**-32 of
# that one exactly, and is off by half of its smallest step below, which is far less than float32 rounds away.
_TOP_EXPONENT, _HALF_STEP = 15, 2.0**-25
_ROW_BITS = 4
# The bare operator. Its wrapper searches the arguments in Python on every call.
_HALF_PRODUCT = torch.ops.quantized.linear_dynamic_fp16.default._op


class PackedWeight:
    """Stands in for a layer's `quant_method`."""

    def __init__(self, layer: Any, *, is_head: bool, is_table: bool) -> None:
        weight = layer.weight.data
        self.original_method = layer.quant_method
        largest = max(abs(float(each)) for each in weight.aminmax())
        self._unscale = torch.tensor(2.0 ** (math.frexp(largest)[1] - _TOP_EXPONENT))
        scaled = weight / self._unscale
        self._in_16_bits = all((rows.half() - rows).abs_().max() <= _HALF_STEP for rows in scaled.split(64))
        # Rows cannot be looked up in a packed matrix, so tied embeddings are held in both forms.
        self._table: Any = (scaled.half() if self._in_16_bits else scaled) if is_table else None
        self._matrix: Any = None
        if is_head or not is_table:
            pack = (
                torch.ops.quantized.linear_prepack_fp16 if self._in_16_bits else torch.ops.mkldnn._reorder_linear_weight
            )
            self._matrix = pack(scaled, None)

    def apply(self, layer: Any, x: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
        if self._in_16_bits:
            product: torch.Tensor = _HALF_PRODUCT(x, self._matrix)
        else:
            # oneDNN keeps half a megabyte for each shape that it has seen, so let it see few.
            spare_rows = -len(x) % (1 << max(len(x).bit_length() - _ROW_BITS, 0))
            padded = torch.cat((x, x[:spare_rows])) if spare_rows else x
            product = torch.ops.mkldnn._linear_pointwise.default(padded, self._matrix, None, "none", [], "")[: len(x)]
        product.mul_(self._unscale)
        return product if bias is None else product.add_(bias)

    def embedding(self, layer: Any, tokens: torch.Tensor) -> torch.Tensor:
        return torch.mul(self._table[tokens].float(), self._unscale)

    def process_weights_after_loading(self, layer: Any) -> None:
        """SGLang calls this after an update, which has been packed by then."""

    def unpack(self) -> torch.Tensor:
        if self._table is not None:
            return torch.mul(self._table.float(), self._unscale)
        dense = torch.ops.quantized.linear_unpack_fp16(self._matrix)[0] if self._in_16_bits else self._matrix.to_dense()
        return torch.mul(dense, self._unscale)


def pack_weights(model: Any) -> None:
    """Calls that read or update the weights go on working: they see them unpacked."""
    if "fbgemm" not in torch.backends.quantized.supported_engines:
        return
    _pack(model)
    for name in ("load_weights", "get_weights_by_name", "state_dict"):
        if hasattr(model, name):
            setattr(model, name, functools.partial(_while_unpacked, model, getattr(model, name)))


def _pack(model: Any) -> None:
    by_weight: dict[int, list[Any]] = {}
    for layer in model.modules():
        is_plain = type(getattr(layer, "quant_method", None)) in (UnquantizedLinearMethod, UnquantizedEmbeddingMethod)
        if is_plain and layer.weight.dtype == torch.float32:
            by_weight.setdefault(id(layer.weight), []).append(layer)
    head = getattr(model, "lm_head", None)  # a model without one multiplies by its embeddings

    def pack(layers: list[Any]) -> None:
        is_table = any(type(each) is VocabParallelEmbedding for each in layers)
        packed = PackedWeight(layers[0], is_head=head is None or head in layers, is_table=is_table)
        for layer in layers:
            layer.quant_method = packed
        layers[0].weight.data = torch.empty(0)

    # Packing is single-threaded, and each thread holds one more matrix meanwhile.
    with ThreadPoolExecutor(min(torch.get_num_threads(), 4)) as threads:
        list(threads.map(pack, by_weight.values()))


def _while_unpacked(model: Any, call: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    for layer in model.modules():
        if isinstance(packed := getattr(layer, "quant_method", None), PackedWeight):
            layer.weight.data, layer.quant_method = packed.unpack(), packed.original_method
    try:
        return call(*args, **kwargs)
    finally:
        _pack(model)
