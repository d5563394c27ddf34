"""Runs SGLang's real graph runner and GPU attention backends on a CPU.

Only the lowest layer is replaced. A graph is replayed by calling the captured function again on its static
buffers, and the FA3 and FlashInfer kernels become plain torch that reads the metadata they would be given.
Triton's kernels run in its interpreter.
"""

import contextlib
import functools
import sys
from types import SimpleNamespace

import torch
from sglang.srt.layers.attention import flashinfer_backend
from sglang.srt.model_executor.runner import decode_cuda_graph_runner

from sglang_nebula.compat.cpu.interpreter import interpret_kernels

BACKENDS = {
    "fa3": "sglang.srt.layers.attention.flashattention_backend:FlashAttentionBackend",
    "flashinfer": "sglang.srt.layers.attention.flashinfer_backend:FlashInferAttnBackend",
    "triton": "sglang.srt.layers.attention.triton_backend:TritonAttnBackend",
}


def causal_attention(queries, keys, values, scale):
    """`[tokens, heads, dim]` each, with the queries at the end of the context."""
    visible = torch.ones(len(queries), len(keys), dtype=torch.bool).tril(len(keys) - len(queries))
    heads_first = (each.transpose(0, 1) for each in (queries, keys, values))
    attend = torch.nn.functional.scaled_dot_product_attention
    return attend(*heads_first, visible, scale=scale, enable_gqa=True).transpose(0, 1)


def paged_attention(queries, query_bounds, keys, values, slot_lists, scale):
    keys, values = (each.reshape(-1, *each.shape[-2:]) for each in (keys, values))
    spans = zip(query_bounds[:-1], query_bounds[1:], slot_lists, strict=True)
    return torch.cat([causal_attention(queries[a:b], keys[slots], values[slots], scale) for a, b, slots in spans])


def flash_attn_with_kvcache(*, q, k_cache, v_cache, page_table, cache_seqlens, cu_seqlens_q, **options):
    assert options["causal"]
    assert options["max_seqlen_q"] >= int(cu_seqlens_q.diff().max())
    assert page_table.shape[1] >= int(cache_seqlens.max())
    slot_lists = [row[:length].long() for row, length in zip(page_table, cache_seqlens, strict=True)]
    return paged_attention(q, cu_seqlens_q.tolist(), k_cache, v_cache, slot_lists, options["softmax_scale"])


class FlashInferWrapper:
    """Both the prefill and the decode wrapper."""

    _custom_mask_buf = None

    def __init__(self, *args, use_cuda_graph=False, paged_kv_indices_buffer=None, **options):
        self.is_cuda_graph_enabled = use_cuda_graph
        self._paged_kv_indices_buf = paged_kv_indices_buffer
        self._pin_memory_int_workspace_buffer = torch.empty(8, dtype=torch.uint8)
        self.host_bounds = None
        self.plan_buffers = []

    def begin_forward(self, *args, custom_mask=None, **options):
        assert custom_mask is None
        is_prefill = isinstance(args[3], torch.Tensor)
        query_bounds, bounds, slots = args[:3] if is_prefill else (torch.arange(len(args[0])), *args[:2])
        self.query_bounds, self.bounds = query_bounds.tolist(), bounds.tolist()
        self.slot_lists = list(slots[: self.bounds[-1]].long().split(bounds.diff().tolist()))
        # A replayed graph plans from the host's lengths, and runs on the device's.
        self.host_bounds = options.get("kv_indptr_host", options.get("global_override_indptr_cpu"))
        self.plan_buffers.append(self._pin_memory_int_workspace_buffer.data_ptr())

    def forward(self, queries, kv, sm_scale, causal=True, **options):
        assert causal
        return paged_attention(queries, self.query_bounds, *kv, self.slot_lists, sm_scale)


class ReplayByCalling:
    """A graph goes on reading the attention metadata that it was captured with."""

    def __init__(self, owner):
        self.graphs, self.replays, self._attention = {}, 0, owner.model_runner.attn_backend

    def capture_session(self, stream=None):
        return contextlib.nullcontext()

    replay_session = capture_session

    def capture_one(self, key, forward, **options):
        self.graphs[key] = forward, self._attention.forward_metadata

    def replay(self, key, forward_batch):
        self.replays += 1
        forward, self._attention.forward_metadata = self.graphs[key]
        return forward()


def install(monkeypatch):
    interpret_kernels()
    kernels = SimpleNamespace(
        flash_attn_with_kvcache=flash_attn_with_kvcache, flash_attn_varlen_func=None, get_scheduler_metadata=None
    )
    monkeypatch.setitem(sys.modules, "sgl_kernel", SimpleNamespace(merge_state_v2=None))
    monkeypatch.setitem(sys.modules, "sgl_kernel.flash_attn", kernels)
    fa3 = "sglang.srt.layers.attention.flashattention_backend"
    monkeypatch.setattr(f"{fa3}.flash_attn_with_kvcache", flash_attn_with_kvcache)
    for kind in ("PrefillWithRagged", "PrefillWithPaged", "DecodeWithPaged"):
        monkeypatch.setattr(flashinfer_backend, f"Batch{kind}KVCacheWrapper", FlashInferWrapper, raising=False)
    for name in ("fast_prefill_plan", "fast_decode_plan"):
        plan = lambda *args, **options: FlashInferWrapper.begin_forward(*args, **options)  # noqa: E731
        monkeypatch.setattr(flashinfer_backend, name, plan, raising=False)

    capture = contextlib.nullcontext(SimpleNamespace(stream=None))
    monkeypatch.setattr(decode_cuda_graph_runner, "resolve_decode_backend", ReplayByCalling)
    monkeypatch.setattr(decode_cuda_graph_runner, "freeze_gc", contextlib.nullcontext)  # seconds for each capture
    monkeypatch.setattr(decode_cuda_graph_runner, "graph_capture", lambda stream: capture)
    monkeypatch.setattr(decode_cuda_graph_runner, "get_or_create_global_graph_capture_stream", lambda: None)
    monkeypatch.setattr(torch.cpu, "is_current_stream_capturing", lambda: False, raising=False)
    monkeypatch.setattr(torch.cpu, "Event", lambda: SimpleNamespace(record=lambda: None))
    for name in ("empty", "zeros", "ones", "full"):
        monkeypatch.setattr(torch, name, functools.partial(_on_cpu, getattr(torch, name)))


def _on_cpu(factory, *args, **options):
    return factory(*args, **{name: value for name, value in options.items() if (name, value) != ("device", "cuda")})
