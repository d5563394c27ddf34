"""The worker's Model, on SGLang's ModelRunner. CPU and CUDA take the same path."""

from array import array
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from itertools import accumulate, repeat
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from sglang.srt.model_executor.runner.decode_cuda_graph_runner import BreakableCudaGraphBackend, DecodeCudaGraphRunner
from sglang.srt.runtime_context import get_observability, get_parallel

from sglang_nebula.compat.batches import Batches
from sglang_nebula.compat.graphs import GraphSet, PlanBuffers, verify_input
from sglang_nebula.compat.layouts import is_recurrent
from sglang_nebula.compat.pools import RowStates, records_of
from sglang_nebula.compat.round_graphs import RoundGraphs, has_plain_attention
from sglang_nebula.kv.records import PoolRecords
from sglang_nebula.policy.costs import verify_widths
from sglang_nebula.policy.worker.slots import Row
from sglang_nebula.sampling.transfer import Column, upload_array
from sglang_nebula.worker.model import Decodes, Pass, RoundProgram, RoundReplay, Segments, by_token


class SrtModel:
    def __init__(
        self,
        runner: Any,
        depth: int,
        *,
        verifies: bool | None = None,
        heads: Sequence[Any] = (),
        features: torch.Tensor | None = None,
        is_head: bool = False,
    ) -> None:
        """A runner that SGLang has set up to verify is given further graphs, unless it `is_head`.

        The KV of `heads`, the runners of one of SGLang's own drafters, moves with this one's. So do `features`.
        """
        self._runner, self._heads, self._features = runner, heads, features
        self._verifies = runner.spec_algorithm.is_speculative() if verifies is None else verifies
        self.slot_table: torch.Tensor = runner.req_to_token_pool.req_to_token
        self._row_cells: int = self.slot_table.shape[1]
        self._batches, self._ranks = Batches(runner), get_parallel().attn_tp_group
        self.device: torch.device = self.slot_table.device
        self.vocab_size: int = runner.model_config.vocab_size
        self.context_length: int = runner.model_config.context_len
        self.page_size: int = runner.page_size
        self.decode_rows: int = runner.max_running_requests
        self.num_slots: int = runner.max_total_num_tokens
        self.has_state = is_recurrent(runner.model_config)
        self.hidden_states: torch.Tensor | None = None
        self.describe_row, self.plan_across_ranks = self._batches.describe_row, self._batches.plan_across_ranks
        self.verify_width = depth + 1
        self._offsets = np.arange(depth + 1)
        self.has_round_graphs = False
        self.used_graph = False  # in the latest pass
        self._decoding = GraphSet(runner, 1, depth + 1) if self._verifies and not is_head else nullcontext()
        # Two batches may be in flight. A lookahead has one step more than the depth, and a head's has twice as many.
        with self._decoding:
            self._plan_buffers = PlanBuffers(runner.attn_backend, 2 * (depth + 1) * (1 + is_head))
        self._verifying: dict[int, tuple[AbstractContextManager[None], PlanBuffers]] = {}
        widths = [depth + 1] if self.has_state or is_head else verify_widths(depth + 1)
        for width in widths if self._verifies else ():
            with (graphs := GraphSet(runner, width, depth + 1) if width <= depth else nullcontext()):
                self._verifying[width] = graphs, PlanBuffers(runner.attn_backend, 2, verifies=True)

    def records(self) -> PoolRecords:
        return records_of(self._runner, self._heads, self._features)

    def row_states(self) -> RowStates:
        return RowStates(self._runner)

    def map_slots(self, rows: list[Row]) -> None:
        width, indices, starts, counts, slots = self._row_cells, [], [], [], array("q")
        for row in rows:
            if row.num_mapped < len(row.slots):
                new = row.slots[row.num_mapped : width - row.start]
                indices.append(row.index)
                starts.append(row.start + row.num_mapped)
                counts.append(len(new))
                slots.fromlist(new)
                row.num_mapped = len(row.slots)
        if slots:
            token_rows, positions = by_token(indices, starts, counts)
            values = upload_array(self.device, np.frombuffer(slots, np.int64).astype(np.int32))
            self.slot_table.put_(upload_array(self.device, token_rows * width + positions), values)

    def fork(self, forks: list[Row], parents: list[int]) -> None:
        rows, sources = upload_array(self.device, np.array(([each.index for each in forks], parents))).unbind()
        prefixes = self.slot_table[:, : max(each.start for each in forks)]
        prefixes.index_copy_(0, rows, prefixes.index_select(0, sources))
        self.map_slots(forks)

    def slots(self, rows: list[int], starts: list[int], widths: list[int]) -> torch.Tensor:
        """Of these positions, as the device's table has them at this point of the current stream."""
        token_rows, positions = by_token(rows, starts, widths)
        return self._slots_at(upload_array(self.device, token_rows * self._row_cells + positions))

    def extend(self, segments: Segments) -> torch.Tensor:
        logits: torch.Tensor = self._forward(self._batches.convert(self._extend_batch(segments))).next_token_logits
        return logits

    def decode(self, segments: Segments) -> torch.Tensor:
        with self._decoding:
            return self._decode(self._decode_batch(segments), segments.tokens)

    def prepare(self, decodes: Decodes, *others: Column) -> tuple[list[Pass], Sequence[torch.Tensor]]:
        with self._decoding:
            batches, on_device = self._decode_batches(decodes, *others)
        run = self._decode_between_verifications if self._verifies else self._decode
        return [partial(run, batch) for batch in batches], on_device

    def capture_rounds(self, program: RoundProgram) -> RoundReplay | None:
        """Not with a user's hooks, which must not be captured."""
        graphs = self._runner.decode_cuda_graph_runner
        if not isinstance(graphs, DecodeCudaGraphRunner) or graphs.enable_torch_compile or self._verifies:
            return None
        if isinstance(graphs.backend, BreakableCudaGraphBackend):
            return None
        if get_observability().forward_hooks or not has_plain_attention(self._runner):
            return None
        padding = np.zeros(1, np.int64)
        self._decode_batches(Decodes(padding, padding, [1]))
        if not self._batches.are_simple:  # a graph would go on reading the further tensors of its capture
            return None
        self.has_round_graphs = True
        return RoundGraphs(self._runner, self._batches, self.verify_width - 1, program).replay

    def verify(self, segments: Segments, shifts: torch.Tensor | None = None) -> torch.Tensor:
        graphs, plan_buffers = self._verifying[segments.widths[0]]
        plan_buffers.rotate()
        with graphs, self._within_reach_of_graphs(max(segments.starts) + 2 * self.verify_width):
            self._verified_by = self._runner.attn_backend
            return self._verify(segments, shifts)

    def take_part(self, width: int) -> None:
        nothing = torch.empty(0, dtype=torch.int64, device=self.device)
        graphs, plan_buffers = self._verifying[width] if width > 1 else (self._decoding, self._plan_buffers)
        plan_buffers.rotate()
        with graphs, self._within_reach_of_graphs(0) if width > 1 else nullcontext():
            self._runner.forward(
                self._batches.for_idle_replica(verify_input(width, nothing, nothing) if width > 1 else None)
            )

    def keep_accepted(self, accepted: torch.Tensor) -> None:
        self._verified_by.update_mamba_state_after_mtp_verify(accepted.contiguous(), None, None, self._runner.model)

    def agree(self, values: torch.Tensor) -> torch.Tensor:
        agreed: torch.Tensor = self._ranks.broadcast(values.contiguous()) if self._ranks.world_size > 1 else values
        return agreed

    def _within_reach_of_graphs(self, end: int) -> AbstractContextManager[object]:
        """SGLang's verify graphs ignore the chunks of chunked attention. Replicas must all use a graph, or none."""
        chunk = self._runner.attention_chunk_size
        if chunk and (end > chunk or get_parallel().attn_dp_size > 1):
            return patch.object(self._runner, "decode_cuda_graph_runner", None)
        return nullcontext()

    def _verify(self, segments: Segments, shifts: torch.Tensor | None) -> torch.Tensor:
        width, size, tokens = segments.widths[0], len(segments.rows), segments.tokens
        rows, starts = np.array(segments.rows), np.array(segments.starts)
        if shifts is not None and self._runner.attn_backend.needs_cpu_seq_lens:
            starts, shifts = starts + shifts.tolist(), None
        positions = starts[:, None] + self._offsets[:width]
        columns = np.concatenate((rows, starts, positions, positions + (rows * self._row_cells)[:, None]), None)
        own_rows, prefixes, own_positions, cells = upload_array(self.device, columns).split_with_sizes(
            (size, size, size * width, size * width)
        )
        if shifts is not None:
            by_tokens = shifts[:, None].expand(-1, width).flatten()
            prefixes, own_positions, cells = prefixes + shifts, own_positions + by_tokens, cells + by_tokens
        # On the device the lengths count the prefix alone. The host's include the new tokens, and may be too large.
        ends = starts + (width if shifts is None else width + self.verify_width - 1)
        lengths = prefixes, torch.from_numpy(ends), sum(ends.tolist())
        spec_info = verify_input(width, tokens, own_positions)
        batch = self._batches.for_round(own_rows, *lengths, own_positions, self._slots_at(cells), rows, spec_info)
        batch.input_ids = tokens
        logits: torch.Tensor = self._forward(batch).next_token_logits
        return logits.view(size, width, -1)

    def _forward(self, batch: Any, **options: Any) -> Any:
        output = self._runner.forward(batch, **options)
        self.used_graph = output.can_run_graph
        self.hidden_states = getattr(output.logits_output, "hidden_states", None)  # not of a pipeline's early stage
        return output.logits_output

    def _decode(self, batch: Any, tokens: torch.Tensor) -> torch.Tensor:
        self._plan_buffers.rotate()
        batch.input_ids = tokens
        logits: torch.Tensor = self._forward(batch).next_token_logits
        return logits

    def _decode_between_verifications(self, batch: Any, tokens: torch.Tensor) -> torch.Tensor:
        with self._decoding:
            return self._decode(batch, tokens)

    def _decode_batch(self, segments: Segments) -> Any:
        rows, positions = by_token(*segments[:3])
        return self._decode_batches(Decodes(rows, positions, [len(rows)]))[0][0]

    def _decode_batches(self, decodes: Decodes, *others: Column) -> tuple[list[Any], Sequence[torch.Tensor]]:
        """A row for each token. Every backend stores a layer's KV for all rows first, so each sees those before it."""
        rows, positions, sizes = decodes
        count, lengths = len(sizes), positions + 1
        columns = np.concatenate((rows, lengths, positions, rows * self._row_cells + positions, *others))
        parts = upload_array(self.device, columns).split_with_sizes([*sizes * 3, len(rows), *map(len, others)])
        slots = self._slots_at(parts[3 * count]).split_with_sizes(sizes)
        own_lengths = parts[count : 2 * count]
        host_lengths = own_lengths if self.device.type == "cpu" else torch.from_numpy(lengths).split_with_sizes(sizes)
        totals = np.add.reduceat(lengths, [0, *accumulate(sizes[:-1])]).tolist()
        host_rows = np.split(rows, np.cumsum(sizes[:-1], dtype=int)) if self._batches.tell_rows_apart else repeat(None)
        columns_by_pass = parts, own_lengths, host_lengths, totals, parts[2 * count :], slots, host_rows
        batches = map(self._batches.for_round, *columns_by_pass)
        return list(batches), parts[3 * count + 1 :]

    def _extend_batch(self, segments: Segments) -> Any:
        rows, starts, widths, tokens = segments
        columns = np.array((rows, np.add(starts, widths)))
        own_rows, ends = upload_array(self.device, columns).unbind()
        batch = self._batches.for_prefill(own_rows, ends, columns[0], starts, widths)
        batch.input_ids, batch.out_cache_loc = tokens, self.slots(rows, starts, widths)
        return batch

    def _slots_at(self, cells: torch.Tensor) -> torch.Tensor:
        return self.slot_table.take(cells).long()
