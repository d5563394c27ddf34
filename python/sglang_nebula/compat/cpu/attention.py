"""Batched causal attention over SGLang's paged KV, in plain torch.

SGLang's torch backend cannot verify, loops over requests, and pads queries to the whole context.
"""

from collections import defaultdict
from itertools import groupby
from operator import itemgetter
from typing import Any, NamedTuple

import torch
from sglang.srt.layers.attention.torch_native_backend import TorchNativeAttnBackend
from sglang.srt.layers.radix_attention import AttentionType
from sglang.srt.mem_cache.memory_pool import KVWriteLoc
from torch.nn.functional import scaled_dot_product_attention

# A group's keys are gathered into a copy, which should still be in the cache when it is read.
_GROUP_BYTES = 2 << 20


class Run(NamedTuple):
    """The consecutive tokens that a pass has of one row of the slot table."""

    row: int
    first: int  # among the pass's tokens
    width: int
    end: int  # the context of the last, which includes itself


class _Group(NamedTuple):
    """Requests with equally many queries and contexts within a factor of two, so that padding stays small."""

    queries: torch.Tensor  # [requests * width] rows of the batch's tokens
    slots: torch.Tensor  # [requests * context]
    mask: torch.Tensor  # [requests, 1, width, context], added to the scores


class CpuAttentionBackend(TorchNativeAttnBackend):
    def __init__(self, model_runner: Any) -> None:
        super().__init__(model_runner)
        self._dtype = model_runner.dtype
        self.runs: list[Run] = []
        self.num_tokens = 0
        self._groups: list[_Group] | None = None  # made when a layer first needs them
        config = model_runner.model_config
        token_bytes = config.get_total_num_kv_heads() * config.head_dim * self._dtype.itemsize
        self._group_tokens = _GROUP_BYTES // token_bytes

    def init_forward_metadata(self, forward_batch: Any) -> None:
        super().init_forward_metadata(forward_batch)
        mode, lengths = forward_batch.forward_mode, forward_batch.seq_lens.tolist()
        if mode.is_target_verify():
            widths = [forward_batch.spec_info.draft_token_num] * len(lengths)
            lengths = [length + width for length, width in zip(lengths, widths, strict=True)]
        else:
            widths = forward_batch.extend_seq_lens_cpu if mode.is_extend() else [1] * len(lengths)

        # A decode pass may give a request several rows. Together, they read its context once.
        self.runs, self.num_tokens, self._groups = [], 0, None
        entries = zip(forward_batch.req_pool_indices.tolist(), widths, lengths, strict=True)
        for row, own in groupby(entries, key=itemgetter(0)):
            _, own_widths, own_lengths = zip(*own, strict=True)
            self.runs.append(Run(row, self.num_tokens, sum(own_widths), own_lengths[-1]))
            self.num_tokens += sum(own_widths)

    def _make_groups(self) -> list[_Group]:
        members, groups = defaultdict(list), []
        for row, first, width, end in self.runs:
            members[width, max(end, 64).bit_length()].append((row, first, end))
        for (width, _), alike in members.items():
            size = max(self._group_tokens // max(end for _, _, end in alike), 1)
            groups += [self._group(*each.T, width=width) for each in torch.tensor(alike).split(size)]
        return groups

    def _group(self, rows: torch.Tensor, firsts: torch.Tensor, ends: torch.Tensor, *, width: int) -> _Group:
        context = torch.arange(int(ends.max()))
        offsets = torch.arange(width)
        slots = self.req_to_token_pool.req_to_token[rows, : len(context)].long()
        hidden = context > (ends[:, None] - width + offsets)[:, None, :, None]
        mask = torch.zeros(hidden.shape, dtype=self._dtype).masked_fill_(hidden, -torch.inf)
        # Stale slots past a request's end may hold anything, and a masked NaN would still spread.
        slots = torch.where(context < ends[:, None], slots, slots[:, :1])
        return _Group((firsts[:, None] + offsets).flatten(), slots.flatten(), mask)

    def forward_extend(
        self, q: torch.Tensor, k: Any, v: Any, layer: Any, forward_batch: Any, save_kv_cache: bool = True
    ) -> Any:
        attend = self._attend if self.is_plain(layer) else super().forward_extend
        return attend(q, k, v, layer, forward_batch, save_kv_cache)

    def forward_decode(
        self, q: torch.Tensor, k: Any, v: Any, layer: Any, forward_batch: Any, save_kv_cache: bool = True
    ) -> Any:
        attend = self._attend if self.is_plain(layer) else super().forward_decode
        return attend(q, k, v, layer, forward_batch, save_kv_cache)

    def is_plain(self, layer: Any) -> bool:
        is_causal = layer.attn_type == AttentionType.DECODER and not layer.is_cross_attention
        return is_causal and (layer.sliding_window_size or -1) < 0 and not self.use_sliding_window_kv_pool

    def _attend(
        self, q: torch.Tensor, k: Any, v: Any, layer: Any, forward_batch: Any, save_kv_cache: bool
    ) -> torch.Tensor:
        pool = self.token_to_kv_pool
        if save_kv_cache and k is not None:
            pool.set_kv_buffer(layer, KVWriteLoc(forward_batch.out_cache_loc, None), k, v)
        buffers = pool.get_key_buffer(layer.layer_id), pool.get_value_buffer(layer.layer_id)
        q = q.reshape(len(q), -1)
        if self._groups is None:
            self._groups = self._make_groups()
        if len(self._groups) == 1:
            return _attend_group(q, buffers, self._groups[0], layer)
        out = q.new_empty((len(q), layer.tp_q_head_num * layer.v_head_dim))
        for group in self._groups:
            out.index_copy_(0, group.queries, _attend_group(q.index_select(0, group.queries), buffers, group, layer))
        return out


def _attend_group(q: torch.Tensor, buffers: tuple[torch.Tensor, ...], group: _Group, layer: Any) -> torch.Tensor:
    requests, _, width, context = group.mask.shape
    keys, values = [
        buffer.index_select(0, group.slots).view(requests, context, *buffer.shape[1:]).transpose(1, 2)
        for buffer in buffers
    ]
    if keys.dtype is not q.dtype:
        keys, values = keys.to(q.dtype), values.to(q.dtype)
    queries = q.view(requests, width, -1, layer.qk_head_dim).transpose(1, 2)
    out = scaled_dot_product_attention(queries, keys, values, group.mask, scale=layer.scaling, enable_gqa=True)
    return out.transpose(1, 2).reshape(len(q), -1)
