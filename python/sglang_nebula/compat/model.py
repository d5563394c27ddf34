"""The worker's Model, on SGLang's ModelRunner. CPU and CUDA take the same path."""

from contextlib import nullcontext
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from sglang.srt.distributed import get_tp_group
from sglang.srt.managers.schedule_batch import ScheduleBatch
from sglang.srt.mem_cache.memory_pool import MHATokenToKVPool
from sglang.srt.model_executor.forward_batch_info import CaptureHiddenMode, ForwardBatch, ForwardMode

from sgl_kernel_nebula.kv_copy import KVPlanes
from sglang_nebula.compat.graphs import PlainDecoding, PlanBuffers, verify_input
from sglang_nebula.errors import LaunchError
from sglang_nebula.policy.worker.slots import Row
from sglang_nebula.worker.model import Segments

Column = NDArray[np.int64]


class SrtModel:
    def __init__(self, runner: Any, depth: int, *, verifies: bool | None = None) -> None:
        """A runner that SGLang has set up to verify is given a second set of graphs, for decode passes."""
        self._runner = runner
        self._verifies = runner.spec_algorithm.is_speculative() if verifies is None else verifies
        self.slot_table: torch.Tensor = runner.req_to_token_pool.req_to_token
        self._row_cells: int = self.slot_table.shape[1]
        self._empty_batch = vars(ScheduleBatch(reqs=[]))
        self.device: torch.device = self.slot_table.device
        self.vocab_size: int = runner.model_config.vocab_size
        self.context_length: int = runner.model_config.context_len
        self.page_size: int = runner.page_size
        self.decode_rows: int = runner.max_running_requests
        self.verify_width = depth + 1
        self.used_graph = False  # in the latest pass
        plain = PlainDecoding(runner, depth + 1) if self._verifies else None
        self._decoding = plain.selected if plain else nullcontext
        # The overlap loop has two passes in flight, and a lookahead has one step more than the depth.
        self._verify_plan_buffers = PlanBuffers(runner.attn_backend, 2, verifies=True)
        with self._decoding():
            self._plan_buffers = PlanBuffers(runner.attn_backend, depth + 2)

    def kv_planes(self) -> KVPlanes:
        pool = self._runner.token_to_kv_pool
        if type(pool) is not MHATokenToKVPool or pool.kv_cache_layout != "nhd" or pool.is_quantized_kv_cache:
            raise LaunchError(f"unsupported KV layout: SGLang built a {type(pool).__name__}")
        return KVPlanes([*pool.k_buffer, *pool.v_buffer])

    def map_slots(self, rows: list[Row]) -> None:
        width = self._row_cells
        cells: list[int] = []
        slots: list[int] = []
        for row in rows:
            if row.num_mapped < len(row.slots):
                new, first = row.slots[row.num_mapped : width], row.index * width + row.num_mapped
                cells += range(first, first + len(new))
                slots += new
                row.num_mapped = len(row.slots)
        if cells:
            places, values = self._upload(np.array([cells, slots]))
            self.slot_table.view(-1).index_copy_(0, places, values.to(self.slot_table.dtype))

    def slots(self, rows: list[int], starts: list[int], widths: list[int]) -> torch.Tensor:
        """Of these positions, as the device's table has them at this point of the current stream."""
        token_rows, positions = _by_token(rows, starts, widths)
        return self._slots_at(self._upload(token_rows * self._row_cells + positions))

    def extend(self, segments: Segments) -> torch.Tensor:
        logits: torch.Tensor = self._forward(self._extend_batch(segments)).next_token_logits
        return logits

    def decode(self, segments: Segments) -> torch.Tensor:
        with self._decoding():
            logits: torch.Tensor = self._forward(self._decode_batch(segments)).next_token_logits
        return logits

    def verify(self, segments: Segments) -> torch.Tensor:
        rows, starts, widths, tokens = segments
        width = self.verify_width
        self._verify_plan_buffers.rotate()
        batch = self._batch(ForwardMode.TARGET_VERIFY, np.array(rows), np.array(starts) + width, tokens)
        # On the device this counts the prefix alone, while the host's lengths include the new tokens.
        batch.seq_lens = batch.seq_lens - width
        token_rows, positions = _by_token(rows, starts, widths)
        cells, positions_on_device = self._upload(np.stack((token_rows * self._row_cells + positions, positions)))
        batch.out_cache_loc, batch.spec_info = self._slots_at(cells), verify_input(width, tokens, positions_on_device)
        logits: torch.Tensor = self._forward(batch).next_token_logits
        return logits.view(len(rows), width, -1)

    def agree(self, values: torch.Tensor) -> torch.Tensor:
        agreed: torch.Tensor = get_tp_group().broadcast(values.contiguous())
        return agreed

    def _forward(self, batch: Any, **options: Any) -> Any:
        forward_batch = ForwardBatch.init_new(
            batch, self._runner, capture_hidden_mode=CaptureHiddenMode.NULL, return_hidden_states_before_norm=False
        )
        output = self._runner.forward(forward_batch, **options)
        self.used_graph = output.can_run_graph
        return output.logits_output

    def _decode_batch(self, segments: Segments) -> Any:
        """A row for each token. Every backend stores a layer's KV for all rows first, so each sees those before it."""
        self._plan_buffers.rotate()
        rows, positions = _by_token(*segments[:3])
        return self._batch(ForwardMode.DECODE, rows, positions + 1, segments.tokens, writes_last=True)

    def _extend_batch(self, segments: Segments) -> Any:
        rows, starts, widths, tokens = segments
        batch = self._batch(ForwardMode.EXTEND, np.array(rows), np.add(starts, widths), tokens)
        batch.out_cache_loc = self.slots(rows, starts, widths)
        batch.prefix_lens, batch.extend_lens, batch.extend_num_tokens = starts, widths, len(tokens)
        batch.extend_logprob_start_lens = widths
        return batch

    def _batch(self, mode: Any, rows: Column, ends: Column, tokens: torch.Tensor, *, writes_last: bool = False) -> Any:
        batch = object.__new__(ScheduleBatch)  # its constructor, of a hundred fields, costs more than all the rest
        batch.__dict__.update(self._empty_batch, forward_mode=mode, spec_algorithm=self._runner.spec_algorithm)
        columns = np.array((rows, ends, rows * self._row_cells + (ends - 1)))
        batch.req_pool_indices, batch.seq_lens, last_cells = self._upload(columns).unbind()
        batch.req_pool_indices_cpu, batch.seq_lens_cpu = torch.from_numpy(rows), torch.from_numpy(ends)
        batch.input_ids, batch.orig_seq_lens, batch.seq_lens_sum = tokens, batch.seq_lens, int(ends.sum())
        if writes_last:
            batch.out_cache_loc = self._slots_at(last_cells)
        return batch

    def _slots_at(self, cells: torch.Tensor) -> torch.Tensor:
        return self.slot_table.take(cells).long()

    def _upload(self, columns: Column) -> torch.Tensor:
        host = torch.from_numpy(columns)
        return host if self.device.type == "cpu" else host.pin_memory().to(self.device, non_blocking=True)


def _by_token(rows: list[int], starts: list[int], widths: list[int]) -> tuple[Column, Column]:
    """Each token's row and position."""
    if (total := sum(widths)) == len(widths) and min(widths):
        return np.array(rows), np.array(starts)
    counts = np.array(widths)
    return np.repeat(rows, counts), np.repeat(np.array(starts) - counts.cumsum() + counts, counts) + np.arange(total)
