"""CUDA graphs that each hold a whole round of drafting: every pass, and the sampling between them.

A backend plans its attention outside the graph, for one pass at a time. So each pass of a round has a backend of its
own, and all of them plan before the one replay.
"""

from functools import partial
from itertools import product
from typing import Any

import numpy as np
import torch
from sglang.srt.model_executor.forward_context import ForwardContext, forward_context
from sglang.srt.model_executor.runner import decode_cuda_graph_runner as sglang_graphs

from sglang_nebula.compat.batches import Batches
from sglang_nebula.compat.graphs import PlanBuffers
from sglang_nebula.policy.settings import USUAL_LAG
from sglang_nebula.sampling.transfer import Column, upload_array
from sglang_nebula.worker.model import Decodes, RoundInputs, RoundProgram

# Chains. A larger round takes SGLang's graph for each pass, whose launches its device time hides.
SIZES = (2, 4, 8, 16, 32, 64)


class _Inputs:
    """The static tensors of one size of round. Padding is token 0 at position 0 of row 0, which no request has."""

    def __init__(self, size: int, max_steps: int, table: torch.Tensor, batches: Batches) -> None:
        self.size, self._table, self._batches = size, table, batches
        self._sizes = [USUAL_LAG * size, *[size] * (max_steps - 1)]
        self._firsts = np.cumsum([0, *self._sizes])
        total = int(self._firsts[-1])
        # Rows, lengths, positions and cells of the table, and then the fields of `RoundInputs`.
        self._ends = np.cumsum([total] * 4 + [USUAL_LAG * size, size, size, size, max_steps * size])
        self._columns = torch.zeros(int(self._ends[-1]), dtype=torch.int64, device=table.device)
        *by_token, self._cells, tokens, sources, ranks, samplings, keys = self._columns.tensor_split(
            self._ends[:-1].tolist()
        )
        self.on_device = RoundInputs(tokens, sources, ranks, samplings, keys.view(max_steps, size))
        self._slots = torch.zeros_like(self._cells)
        self._rows, self._lengths, self._positions, self._own_slots = (
            each.split(self._sizes) for each in (*by_token, self._slots)
        )

    def load(self, decodes: Decodes, inputs: RoundInputs[Column]) -> list[Any]:
        """Returns a ForwardBatch for each pass, on the static tensors."""
        host = np.zeros(len(self._columns), np.int64)
        rows, lengths, positions, cells, *others, keys = np.split(host, self._ends[:-1])
        counts = np.array(decodes.sizes, np.int64)
        places = (self._firsts[: len(counts)] - counts.cumsum() + counts).repeat(counts) + np.arange(counts.sum())
        rows[places], positions[places] = decodes.rows, decodes.positions
        lengths[:], cells[:] = positions + 1, rows * self._table.shape[1] + positions
        for column, values in zip(others, inputs[:-1], strict=True):
            column[: len(values)] = values
        keys.reshape(-1, self.size)[: len(inputs.keys), : inputs.keys.shape[1]] = inputs.keys
        self._columns.copy_(upload_array(self._table.device, host))
        self._slots.copy_(self._table.take(self._cells))
        host_lengths, totals = torch.from_numpy(lengths).split(self._sizes), np.add.reduceat(lengths, self._firsts[:-1])
        columns = self._rows, self._lengths, host_lengths, totals[: len(counts)].tolist(), self._positions
        return list(map(self._batches.for_round, *columns, self._own_slots))


class RoundGraphs:
    """For each size, number of passes, and whether the first tokens are chosen by rank."""

    def __init__(self, runner: Any, batches: Batches, depth: int, program: RoundProgram) -> None:
        self._runner, table = runner, runner.req_to_token_pool.req_to_token
        sizes = [size for size in SIZES if USUAL_LAG * size <= runner.max_running_requests]
        self._inputs = [_Inputs(size, depth + 1, table, batches) for size in sizes]
        self._backends = [runner._get_attention_backend() for _ in range(depth + 1)] if sizes else []
        runner.kv_index_translator.bind_and_verify_backends(self._backends)
        for step, backend in enumerate(self._backends):
            most = sizes[-1] * (1 if step else USUAL_LAG)
            backend.init_cuda_graph_state(most, most)
        owner = runner.decode_cuda_graph_runner
        self._graphs = sglang_graphs.resolve_decode_backend(owner)
        with (
            sglang_graphs.model_capture_mode(),
            owner.model_context(),
            sglang_graphs.graph_capture(stream=sglang_graphs.get_or_create_global_graph_capture_stream()) as capture,
            self._graphs.capture_session(capture.stream),
        ):
            for inputs in reversed(self._inputs):  # the smaller ones reuse the memory of the largest
                self._capture(inputs, program)
        self._plan_buffers = [PlanBuffers(each, 2) for each in self._backends]

    def replay(self, decodes: Decodes, columns: RoundInputs[Column]) -> list[torch.Tensor] | None:
        """None if the round is too large. The results last until the next graph is replayed."""
        count, steps = len(columns.sources), len(decodes.sizes)
        fitting = (each for each in self._inputs if each.size >= max(count, decodes.sizes[0] / USUAL_LAG))
        if (inputs := next(fitting, None)) is None:
            return None
        with self._graphs.replay_session():
            for backend, buffers, batch in zip(
                self._backends, self._plan_buffers, inputs.load(decodes, columns), strict=False
            ):
                buffers.rotate()
                backend.init_forward_metadata_out_graph(batch)
            results = self._graphs.replay((inputs.size, steps, len(columns.ranks) > 0), None)
        return [each[:count] for each in results]

    def _capture(self, inputs: _Inputs, program: RoundProgram) -> None:
        none, most = np.zeros(0, np.int64), len(self._backends)
        batches = inputs.load(Decodes(none, none, [0] * most), RoundInputs(none, none, none, none, none[:, None]))
        passes = [partial(self._run, backend, batch) for backend, batch in zip(self._backends, batches, strict=True)]
        for backend, batch in zip(self._backends, batches, strict=True):
            self._runner.kv_index_translator.bind_runner_slots(batch)
            with forward_context(ForwardContext(attn_backend=backend), forward_batch=batch):
                backend.init_forward_metadata_out_graph(batch, in_capture=True)
        # A lookahead has one pass more than its depth.
        for depth, is_ranked in product(range(most - 1, 0, -1), (True, False)):
            steps = depth + is_ranked
            run = partial(program, passes[:steps], inputs.on_device, is_ranked)
            self._graphs.capture_one((inputs.size, steps, is_ranked), run, post_warmup_hook=self._after_warm_up)

    def _run(self, backend: Any, batch: Any, tokens: torch.Tensor) -> torch.Tensor:
        batch.input_ids = tokens
        with forward_context(ForwardContext(attn_backend=backend), forward_batch=batch):
            backend.init_forward_metadata_in_graph(batch)
            logits: torch.Tensor = self._runner.model.forward(tokens, batch.positions, batch).next_token_logits
        return logits

    def _after_warm_up(self) -> None:
        for backend in self._backends:
            backend.on_after_cuda_graph_warmup()
