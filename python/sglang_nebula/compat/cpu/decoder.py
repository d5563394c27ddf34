"""Runs a decoder's layers, or a pipeline stage's, as one program. A small model's pass is otherwise mostly Python.

SGLang's model still loads and owns the weights, embeds the tokens and computes the logits. The program is built from
its modules, for the classes whose `forward` is known to be the usual one. Any other model or pass takes that `forward`.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from sglang.srt.mem_cache.memory_pool import MHATokenToKVPool
from sglang.srt.model_executor.forward_batch_info import PPProxyTensors
from sglang.srt.model_executor.forward_context import get_attn_backend
from sglang.srt.runtime_context import get_exec, get_parallel

from sglang_nebula.compat.cpu import kernels
from sglang_nebula.compat.cpu.attention import CpuAttentionBackend
from sglang_nebula.compat.cpu.elementwise import is_usual_norm, is_usual_rotation
from sglang_nebula.compat.cpu.linear import PackedWeight
from sglang_nebula.compat.cpu.llvm import compiled
from sglang_nebula.compat.cpu.program import Argument, Launch, Program

MAX_TOKENS = 512  # of a pass, which sizes the buffers
# A wide chunk of a long prompt is mostly attention, at which torch's matrix products are faster than our kernel.
WIDE_CHUNK, LONG_CONTEXT = 32, 1024
# Each decoder with its layers, by name, because importing a model takes a while. A subclass may compute anything.
_KNOWN = {
    (f"sglang.srt.models.{family.lower()}.{family}Model", f"sglang.srt.models.{family.lower()}.{family}DecoderLayer")
    for family in ("Llama", "Qwen2", "Qwen3")
}


class FusedDecoder:
    """Stands in for a decoder's `forward`."""

    def __init__(self, decoder: Any) -> None:
        self._decoder, self._stock = decoder, decoder.forward
        inner = [*decoder.layers.modules(), decoder.norm]
        self._hooks = [hooks for each in inner for hooks in (each._forward_hooks, each._forward_pre_hooks)]
        self._passes: dict[CpuAttentionBackend, _Pass | None] = {}

    def forget_weights(self) -> None:
        self._passes.clear()

    def __call__(
        self,
        input_ids: torch.Tensor,
        positions: torch.Tensor,
        forward_batch: Any,
        input_embeds: torch.Tensor | None = None,
        pp_proxy_tensors: Any = None,
    ) -> Any:
        backend, decoder = get_attn_backend(), self._decoder
        is_watched = decoder.layers_to_capture or any(self._hooks)
        if type(backend) is CpuAttentionBackend and not is_watched and _suits(backend, len(positions)):
            if backend not in self._passes:
                self._passes[backend] = _Pass(decoder, backend) if _can_attend(decoder, backend) else None
            if fused := self._passes[backend]:
                if decoder.pp_group.is_first_rank:
                    states, residual = decoder.embed_tokens(input_ids) if input_embeds is None else input_embeds, 0
                else:
                    states, residual = pp_proxy_tensors["hidden_states"], pp_proxy_tensors["residual"]
                return fused.run(states, residual, positions, forward_batch.out_cache_loc)
        return self._stock(input_ids, positions, forward_batch, input_embeds, pp_proxy_tensors)


def fuse_layers(model: Any) -> FusedDecoder | None:
    """Once the weights are packed."""
    decoder = getattr(model, "model", None)
    layers = _own_layers(decoder) if hasattr(decoder, "start_layer") else []
    if (
        not (decoder and layers)
        or get_parallel().tp_size > 1
        or get_exec().deterministic.rl_on_policy_target is not None
    ):
        return None
    if not all((_name(decoder), _name(layer)) in _KNOWN and _is_usual(layer, layers[0]) for layer in layers):
        return None
    decoder.forward = fused = FusedDecoder(decoder)
    return fused


def _own_layers(decoder: Any) -> list[Any]:
    return list(decoder.layers[decoder.start_layer : decoder.end_layer])


def _name(module: Any) -> str:
    return f"{type(module).__module__}.{type(module).__name__}"


def _is_usual(layer: Any, first: Any) -> bool:
    attention, mlp = layer.self_attn, layer.mlp
    matrices = [each.quant_method for each in (attention.qkv_proj, attention.o_proj, mlp.gate_up_proj, mlp.down_proj)]
    return (
        all(isinstance(each, PackedWeight) and not each.is_padded for each in matrices)
        and is_usual_norm(layer.input_layernorm)
        and is_usual_rotation(attention.rotary_emb)
        and attention.rotary_emb is first.self_attn.rotary_emb
        and attention.head_dim % (2 * kernels.LANES) == 0
    )


def _suits(backend: CpuAttentionBackend, tokens: int) -> bool:
    """A batch that SGLang has padded has more tokens than its runs."""
    is_mostly_attention = any(run.width > WIDE_CHUNK and run.end > LONG_CONTEXT for run in backend.runs)
    return 0 < tokens == backend.num_tokens <= MAX_TOKENS and not is_mostly_attention


def _can_attend(decoder: Any, backend: CpuAttentionBackend) -> bool:
    pool = backend.token_to_kv_pool
    return (
        type(pool) is MHATokenToKVPool
        and pool.kv_cache_layout == "nhd"
        and all(each.dtype is torch.float32 and each.is_contiguous() for each in (*pool.k_buffer, *pool.v_buffer))
        and backend.req_to_token_pool.req_to_token.dtype is torch.int32
        and all(backend.is_plain(layer.self_attn.attn) for layer in _own_layers(decoder))
    )


class _Pass:
    """The program, with the buffers that all its layers use in turn."""

    def __init__(self, decoder: Any, backend: CpuAttentionBackend) -> None:
        self._backend, self._is_last, first = backend, decoder.pp_group.is_last_rank, _own_layers(decoder)[0]
        self._rotation, attention = first.self_attn.rotary_emb, first.self_attn
        hidden, inner = first.input_layernorm.hidden_size, first.mlp.down_proj.input_size
        self._residual, self._update, self._normal = (_buffer(hidden) for _ in range(3))
        self._qkv, self._attended = _buffer(attention.q_size + 2 * attention.kv_size), _buffer(attention.q_size)
        self._gate_up, self._activated = _buffer(2 * inner), _buffer(inner)
        self._angles, self._slots = _buffer(attention.head_dim), torch.empty(MAX_TOKENS, dtype=torch.int64)
        self._tiles = np.empty(1 + 4 * MAX_TOKENS, np.int64)
        launches = [launch for layer in _own_layers(decoder) for launch in self._layer(layer)]
        self._program = Program([*launches, self._add_and_normalize(decoder.norm)] if self._is_last else launches)

    def run(
        self, states: torch.Tensor, residual: torch.Tensor | int, positions: torch.Tensor, slots: torch.Tensor
    ) -> Any:
        """Returns the final states, or what the next stage starts from."""
        tokens = len(positions)
        tiles: list[int] = []
        for row, first, width, end in self._backend.runs:
            for start in range(0, width, kernels.TILE_QUERIES):
                stop = min(start + kernels.TILE_QUERIES, width)
                tiles += row, first + start, stop - start, end - width + stop
        self._tiles[: 1 + len(tiles)] = len(tiles) // 4, *tiles
        self._residual[:tokens], self._update[:tokens], self._slots[:tokens] = residual, states, slots
        torch.index_select(self._rotation.cos_sin_cache, 0, positions, out=self._angles[:tokens])
        self._program.run(tokens)
        if self._is_last:
            return self._normal[:tokens].clone()
        return PPProxyTensors(
            {"hidden_states": self._update[:tokens].clone(), "residual": self._residual[:tokens].clone()}
        )

    def _layer(self, layer: Any) -> Iterator[Launch]:
        yield self._add_and_normalize(layer.input_layernorm)
        yield _product(layer.self_attn.qkv_proj, self._normal, self._qkv)
        yield from self._attention(layer.self_attn)
        yield _product(layer.self_attn.o_proj, self._attended, self._update)
        yield self._add_and_normalize(layer.post_attention_layernorm)
        yield _product(layer.mlp.gate_up_proj, self._normal, self._gate_up)
        activation: dict[str, Argument] = {"x": self._gate_up, "out": self._activated}
        yield Launch(compiled(kernels.silu_and_multiply), activation | {"width": self._activated.shape[1]})
        yield _product(layer.mlp.down_proj, self._activated, self._update)

    def _attention(self, attention: Any) -> Iterator[Launch]:
        heads, kv_heads, head_size = attention.num_heads, attention.num_kv_heads, attention.head_dim
        stride = self._qkv.shape[1]
        for name, offset, count in (("q_norm", 0, heads), ("k_norm", attention.q_size, kv_heads)):
            if norm := getattr(attention, name, None):
                place: dict[str, Argument] = {"x": self._qkv, "stride": stride, "offset": offset, "heads": count}
                yield Launch(compiled(kernels.normalize_heads), place | _norm_arguments(norm))
        keys, values = self._backend.token_to_kv_pool.get_kv_buffer(attention.attn.layer_id)
        shared = {"qkv": self._qkv, "keys": keys, "values": values, "heads": heads, "kv_heads": kv_heads}
        new = {"angles": self._angles, "slots": self._slots}
        yield Launch(compiled(kernels.rotate_and_store, head_size), shared | new)
        table = self._backend.req_to_token_pool.req_to_token
        context = {"table": table, "table_width": table.stride(0), "tiles": torch.from_numpy(self._tiles)}
        result: dict[str, Argument] = {"out": self._attended, "scale": float(attention.attn.scaling)}
        yield Launch(compiled(kernels.attend, heads, kv_heads, head_size), shared | context | result)

    def _add_and_normalize(self, norm: Any) -> Launch:
        buffers = {"residual": self._residual, "update": self._update, "out": self._normal}
        return Launch(compiled(kernels.add_and_normalize), buffers | _norm_arguments(norm))


def _buffer(width: int) -> torch.Tensor:
    return torch.empty(MAX_TOKENS, width, dtype=torch.float32)


def _norm_arguments(norm: Any) -> dict[str, Argument]:
    return {"weight": norm.weight.data, "width": norm.hidden_size, "epsilon": float(norm.variance_epsilon)}


def _product(linear: Any, x: torch.Tensor, out: torch.Tensor) -> Launch:
    launch: Launch = linear.quant_method.launch(x, out, linear.bias)
    return launch
