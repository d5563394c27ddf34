"""CUDA graphs that each hold a whole round of drafting: every pass, and the sampling between them.

Their attention is our own kernel. It needs no plan from the host, and reads a context once for all of its chains.
"""

from functools import partial
from itertools import product
from typing import Any

import numpy as np
import torch
from sglang.srt.layers.attention.base_attn_backend import AttentionBackend
from sglang.srt.layers.radix_attention import RadixAttention
from sglang.srt.mem_cache.memory_pool import KVWriteLoc, MHATokenToKVPool
from sglang.srt.model_executor.forward_context import ForwardContext, forward_context
from sglang.srt.model_executor.runner import decode_cuda_graph_runner as sglang_graphs

from sgl_kernel_nebula.shared_attention import BLOCK_QUERIES, Contexts, attend
from sglang_nebula.compat.batches import Batches
from sglang_nebula.policy.settings import USUAL_LAG
from sglang_nebula.sampling.transfer import Column, upload_array
from sglang_nebula.worker.model import Decodes, RoundInputs, RoundProgram, RoundShifts

SIZES = (4, 16, 32, 64, 128, 256)  # in chains. A pass of a small model takes hardly longer for 16 rows than for one.


def has_plain_attention(runner: Any) -> bool:
    """Whether the kernel computes this model's attention."""
    layers = [each for each in runner.model.modules() if isinstance(each, RadixAttention)]
    pool, config = runner.token_to_kv_pool, runner.model_config
    if type(pool) is not MHATokenToKVPool or runner.kv_cache_dtype != runner.dtype or config.has_attention_sinks:
        return False
    return all(
        not (each.logit_cap or each.use_irope)
        and (each.sliding_window_size or -1) < 0
        and each.qk_head_dim == each.v_head_dim
        and each.tp_q_head_num <= BLOCK_QUERIES * each.tp_k_head_num
        for each in layers
    )


class _SharedContextBackend(AttentionBackend):
    """For one decode pass."""

    def __init__(self, runner: Any, contexts: Contexts) -> None:
        self.token_to_kv_pool, self.req_to_token_pool = runner.token_to_kv_pool, runner.req_to_token_pool
        self.kv_index_translator, self._contexts = runner.kv_index_translator, contexts

    def forward_decode(
        self,
        q: torch.Tensor,
        k: Any,
        v: Any,
        layer: Any,
        forward_batch: Any,
        save_kv_cache: bool = True,
        **options: Any,
    ) -> torch.Tensor:
        pool = self.token_to_kv_pool
        if save_kv_cache:
            pool.set_kv_buffer(layer, KVWriteLoc(forward_batch.out_cache_loc, None), k, v)
        queries = q.reshape(len(q), layer.tp_q_head_num, layer.qk_head_dim)
        keys, values = pool.get_kv_buffer(layer.layer_id)
        return attend(queries, keys, values, self._contexts, layer.scaling).flatten(1)


class _Inputs:
    """The static tensors of one size of round. Padding is token 0 at position 0 of row 0, which no request has."""

    def __init__(self, size: int, max_steps: int, device: torch.device) -> None:
        self.size, self.pass_sizes = size, [USUAL_LAG * size, *[size] * (max_steps - 1)]
        self._firsts = np.cumsum([0, *self.pass_sizes])
        total, first = int(self._firsts[-1]), self.pass_sizes[0]
        self._shapes = [(3, total), (first,), (size,), (size,), (size,), (max_steps, size), (3, first), (3, size)]
        self._ends = np.cumsum([np.prod(each) for each in self._shapes])
        self._columns = torch.zeros(int(self._ends[-1]), dtype=torch.int64, device=device)
        parts = self._columns.tensor_split(self._ends[:-1].tolist())
        by_token, *others = map(torch.Tensor.view, parts, self._shapes)
        self.rows, self.positions, self.lengths = by_token.unbind()
        self.lengths.fill_(1)
        self.on_device = RoundInputs(*others)

    def load(self, decodes: Decodes, inputs: RoundInputs[Column]) -> None:
        host = np.zeros(len(self._columns), np.int64)
        (rows, positions, lengths), *others = map(np.reshape, np.split(host, self._ends[:-1]), self._shapes)
        counts = np.array(decodes.sizes)
        places = (self._firsts[: len(counts)] - counts.cumsum() + counts).repeat(counts) + np.arange(counts.sum())
        rows[places], positions[places] = decodes.rows, decodes.positions
        lengths[:] = positions + 1
        for column, values in zip(others, inputs, strict=True):
            column[tuple(map(slice, values.shape))] = values
        self._columns.copy_(upload_array(self._columns.device, host))

    def shift(self, shifts: RoundShifts) -> None:
        count, first, inputs = len(shifts.accepted), self.pass_sizes[0], self.on_device
        twice = shifts.accepted[:, None].expand(-1, USUAL_LAG).flatten()
        self.positions[: len(twice)] += twice
        self.positions[first:].view(-1, self.size)[:, :count] += shifts.accepted
        torch.add(self.positions, 1, out=self.lengths)
        inputs.first_groups[-1, : len(twice)] += twice
        inputs.chain_groups[-1, :count] += shifts.accepted
        inputs.tokens[: len(twice)] = shifts.tokens
        inputs.keys[: len(shifts.keys), :count] = shifts.keys


class RoundGraphs:
    """For each size, number of passes, and whether the first tokens are chosen by rank."""

    def __init__(self, runner: Any, batches: Batches, depth: int, program: RoundProgram) -> None:
        self._runner, self._batches, self._table = runner, batches, runner.req_to_token_pool.req_to_token
        self._inputs = [_Inputs(size, depth + 1, self._table.device) for size in SIZES]
        owner = runner.decode_cuda_graph_runner
        self._graphs = sglang_graphs.resolve_decode_backend(owner)
        with (
            sglang_graphs.model_capture_mode(),
            owner.model_context(),
            sglang_graphs.graph_capture(stream=sglang_graphs.get_or_create_global_graph_capture_stream()) as capture,
            self._graphs.capture_session(capture.stream),
        ):
            # The smaller ones reuse the memory of the largest. A lookahead has one pass more than its depth.
            for inputs, steps, is_ranked in product(reversed(self._inputs), range(depth, 0, -1), (True, False)):
                passes = [partial(self._run, inputs, step) for step in range(steps + is_ranked)]
                run = partial(program, passes, inputs.on_device, is_ranked)
                self._graphs.capture_one((inputs.size, len(passes), is_ranked), run)

    def replay(
        self, decodes: Decodes, columns: RoundInputs[Column], shifts: RoundShifts | None
    ) -> list[torch.Tensor] | None:
        """None if the round is too large. The results last until the next graph is replayed."""
        count = len(columns.sources)
        fitting = (each for each in self._inputs if each.size >= max(count, decodes.sizes[0] / USUAL_LAG))
        if (inputs := next(fitting, None)) is None:
            return None
        inputs.load(decodes, columns)
        if shifts:
            inputs.shift(shifts)
        with self._graphs.replay_session():
            results = self._graphs.replay((inputs.size, len(decodes.sizes), len(columns.ranks) > 0), None)
        return [each[:count] for each in results]

    def _run(self, inputs: _Inputs, step: int, tokens: torch.Tensor) -> torch.Tensor:
        columns = inputs.rows, inputs.positions, inputs.lengths
        rows, positions, lengths = (each.split(inputs.pass_sizes)[step] for each in columns)
        batch = self._batches.for_round(rows, lengths, None, None, positions, self._table[rows, positions].long())
        batch.input_ids = tokens
        groups = inputs.on_device.chain_groups if step else inputs.on_device.first_groups
        backend = _SharedContextBackend(self._runner, Contexts(self._table, rows, lengths, *groups))
        with forward_context(ForwardContext(attn_backend=backend), forward_batch=batch):
            logits: torch.Tensor = self._runner.model.forward(tokens, positions, batch).next_token_logits
        return logits
