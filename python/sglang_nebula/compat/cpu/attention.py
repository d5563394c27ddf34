"""Batched causal attention over SGLang's paged KV, in plain torch: full, latent, sliding-window or chunked.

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


class Reach(NamedTuple):
    """What a layer's queries see of the positions before them. 0 is no limit."""

    window: int = 0
    chunk: int = 0
    is_causal: bool = True  # False: they see all of their own pass too, as in a block of DFlash


class Group(NamedTuple):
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
        self._groups: dict[Reach, list[Group]] = {}  # made when a layer first needs them
        config = model_runner.model_config
        self._chunk: int = config.attention_chunk_size or 0
        self.kv_index_translator = model_runner.kv_index_translator
        token_bytes = config.get_total_num_kv_heads() * config.head_dim * self._dtype.itemsize
        self._group_tokens = _GROUP_BYTES // token_bytes

    def init_forward_metadata(self, forward_batch: Any) -> None:
        super().init_forward_metadata(forward_batch)
        mode, lengths = forward_batch.forward_mode, forward_batch.seq_lens.tolist()
        self._tree = getattr(forward_batch.spec_info, "custom_mask", None) if mode.is_target_verify() else None
        if mode.is_target_verify():
            widths = [forward_batch.spec_info.draft_token_num] * len(lengths)
            lengths = [length + width for length, width in zip(lengths, widths, strict=True)]
        else:
            widths = [1] * len(lengths) if mode.is_decode_or_idle() else forward_batch.extend_seq_lens.tolist()

        # A decode pass may give a request several rows. Together, they read its context once.
        self.runs, self.num_tokens, self._groups = [], 0, {}
        entries = zip(forward_batch.req_pool_indices.tolist(), widths, lengths, strict=True)
        for row, own in groupby(entries, key=itemgetter(0)):
            _, own_widths, own_lengths = zip(*own, strict=True)
            self.runs.append(Run(row, self.num_tokens, sum(own_widths), max(own_lengths[-1], sum(own_widths))))
            self.num_tokens += sum(own_widths)

    def _make_groups(self, reach: Reach) -> list[Group]:
        members, groups = defaultdict(list), []
        if self._tree is not None:  # for each request in turn, whether each node sees each position
            sizes = [each.width * each.end for each in self.runs]
            masks = zip(self.runs, self._tree[: sum(sizes)].split(sizes), strict=True)
            return [self._group(torch.tensor([(*run[:2], run.end)]), run.width, reach, mask) for run, mask in masks]
        for row, first, width, end in self.runs:
            members[width, max(end, 64).bit_length()].append((row, first, end))
        for (width, _), alike in members.items():
            size = max(self._group_tokens // max(end for _, _, end in alike), 1)
            groups += [self._group(each, width, reach) for each in torch.tensor(alike).split(size)]
        return groups

    def _group(self, members: torch.Tensor, width: int, reach: Reach, tree: torch.Tensor | None = None) -> Group:
        rows, firsts, ends = members.T
        context, offsets = torch.arange(int(ends.max())), torch.arange(width)
        positions = (ends[:, None] - width + offsets)[:, None, :, None]
        hidden = context > (positions if reach.is_causal else positions[:, :, -1:].expand_as(positions))
        if tree is not None:
            hidden = ~tree.view_as(hidden).bool()
            positions = (~hidden).sum(3, keepdim=True) - 1
        if reach.window:
            hidden |= context < positions - reach.window
        if reach.chunk:
            hidden |= context < positions - positions % reach.chunk
        mask = torch.zeros(hidden.shape, dtype=self._dtype).masked_fill_(hidden, -torch.inf)
        # Slots that no query sees may hold anything, and a masked NaN would still spread.
        seen = torch.where(hidden.all(2)[:, 0], ends[:, None] - 1, context)
        slots = self.req_to_token_pool.req_to_token[rows[:, None], seen].long()
        return Group((firsts[:, None] + offsets).flatten(), slots.flatten(), mask)

    def forward_extend(
        self, q: torch.Tensor, k: Any, v: Any, layer: Any, forward_batch: Any, save_kv_cache: bool = True, **extra: Any
    ) -> Any:
        is_ours = _is_causal(layer) or forward_batch.forward_mode.is_target_verify()
        attend = self._attend if is_ours else super().forward_extend
        return attend(q, k, v, layer, forward_batch, save_kv_cache, **extra)

    def forward_decode(
        self, q: torch.Tensor, k: Any, v: Any, layer: Any, forward_batch: Any, save_kv_cache: bool = True, **extra: Any
    ) -> Any:
        attend = self._attend if _is_causal(layer) else super().forward_decode
        return attend(q, k, v, layer, forward_batch, save_kv_cache, **extra)

    def get_cpu_graph_seq_len_fill_value(self) -> int:
        """The length of a request that only pads a batch, as those of data-parallel attention are."""
        return 1

    def is_plain(self, layer: Any) -> bool:
        return _is_causal(layer) and not (
            any(self._reach(layer)[:2]) or layer.logit_cap or self.use_sliding_window_kv_pool
        )

    def _reach(self, layer: Any) -> Reach:
        return Reach(max(layer.sliding_window_size or 0, 0), self._chunk if layer.use_irope else 0, _is_causal(layer))

    def _attend(
        self,
        q: torch.Tensor,
        k: Any,
        v: Any,
        layer: Any,
        forward_batch: Any,
        save_kv_cache: bool,
        sinks: torch.Tensor | None = None,
    ) -> torch.Tensor:
        pool, reach = self.token_to_kv_pool, self._reach(layer)
        if save_kv_cache and k is not None:
            pool.set_kv_buffer(layer, KVWriteLoc.for_batch(forward_batch, swa_loc=self.swa_out_cache_loc), k, v)
        buffers = pool.get_key_buffer(layer.layer_id), pool.get_value_buffer(layer.layer_id)
        q = q.reshape(len(q), -1)
        if (groups := self._groups.get(reach)) is None:
            groups = self._groups[reach] = self._make_groups(reach)
        if self.use_sliding_window_kv_pool and pool.layers_mapping[layer.layer_id][1]:
            groups = [each._replace(slots=pool.translate_loc_from_full_to_swa(each.slots)) for each in groups]
        if len(groups) == 1 and len(groups[0].queries) == len(q):
            return _attend_group(q, buffers, groups[0], layer, sinks)
        out = q.new_zeros((len(q), layer.tp_q_head_num * layer.v_head_dim))
        for group in groups:
            own = _attend_group(q.index_select(0, group.queries), buffers, group, layer, sinks)
            out.index_copy_(0, group.queries, own)
        return out


def _is_causal(layer: Any) -> bool:
    return layer.attn_type != AttentionType.ENCODER_ONLY and not layer.is_cross_attention


def _attend_group(
    q: torch.Tensor, buffers: tuple[torch.Tensor, ...], group: Group, layer: Any, sinks: torch.Tensor | None
) -> torch.Tensor:
    requests, _, width, context = group.mask.shape
    keys, values = [
        buffer.index_select(0, group.slots).view(requests, context, *buffer.shape[1:]).transpose(1, 2)
        for buffer in buffers
    ]
    if keys.dtype is not q.dtype:
        keys, values = keys.to(q.dtype), values.to(q.dtype)
    queries = q.view(requests, width, -1, layer.qk_head_dim).transpose(1, 2)
    if sinks is None and not layer.logit_cap:
        out = scaled_dot_product_attention(queries, keys, values, group.mask, scale=layer.scaling, enable_gqa=True)
    else:
        keys, values = (each.repeat_interleave(queries.shape[1] // each.shape[1], 1) for each in (keys, values))
        out = _weights(queries @ keys.mT * layer.scaling, group.mask, layer.logit_cap, sinks) @ values
    return out.transpose(1, 2).reshape(len(q), -1)


def _weights(scores: torch.Tensor, mask: torch.Tensor, cap: float, sinks: torch.Tensor | None) -> torch.Tensor:
    """A *sink* is one more score for each head, which takes its share of the softmax and has no value."""
    scores = (cap * (scores / cap).tanh() if cap else scores) + mask
    total = scores.logsumexp(-1, keepdim=True)
    return (scores - (total if sinks is None else total.logaddexp(sinks.to(total.dtype)[:, None, None]))).exp()
