"""The worker's Model, on SGLang's ModelRunner. CPU and CUDA take the same path."""

from contextlib import nullcontext
from typing import Any

import torch
from sglang.srt.distributed import get_tp_group
from sglang.srt.managers.schedule_batch import ScheduleBatch
from sglang.srt.mem_cache.memory_pool import MHATokenToKVPool
from sglang.srt.model_executor.forward_batch_info import CaptureHiddenMode, ForwardBatch, ForwardMode

from sgl_kernel_nebula.kv_copy import KVPlanes
from sglang_nebula.compat.graphs import PlainDecoding, PlanBuffers, verify_input
from sglang_nebula.errors import LaunchError
from sglang_nebula.kv.streams import upload
from sglang_nebula.protocol.sampling import Logprobs
from sglang_nebula.srt.runner.prompt_logprobs import PromptScoring
from sglang_nebula.worker.model import Segment
from sglang_nebula.worker.sequences import Sequence


class SrtModel:
    def __init__(self, runner: Any, depth: int) -> None:
        self._runner = runner
        self.slot_table: torch.Tensor = runner.req_to_token_pool.req_to_token
        is_target = runner.spec_algorithm.is_speculative()
        self._decoding = PlainDecoding(runner, depth + 1).selected if is_target else nullcontext
        self._plan_buffers = PlanBuffers(runner.attn_backend, depth + 1)  # a lookahead has one step more
        self.device: torch.device = self.slot_table.device
        self.vocab_size: int = runner.model_config.vocab_size
        self.context_length: int = runner.model_config.context_len
        self.decode_rows: int = runner.max_running_requests
        self.verify_width = depth + 1

    def kv_planes(self) -> KVPlanes:
        pool = self._runner.token_to_kv_pool
        if type(pool) is not MHATokenToKVPool or pool.kv_cache_layout != "nhd" or pool.is_quantized_kv_cache:
            raise LaunchError(f"unsupported KV layout: SGLang built a {type(pool).__name__}")
        return KVPlanes([*pool.k_buffer, *pool.v_buffer])

    def extend(self, segments: list[Segment], *, score: bool) -> tuple[torch.Tensor, list[dict[int, Logprobs]]]:
        batch = self._extend_batch(segments)
        scoring = PromptScoring(segments, enabled=score)
        scoring.request(batch)
        output = self._forward(batch)
        return output.next_token_logits, scoring.read(output)

    def decode(self, sequences: list[Sequence], positions: list[int], tokens: torch.Tensor) -> torch.Tensor:
        # Every backend stores a layer's KV for all rows before it attends, so a row sees the rows before it.
        self._plan_buffers.rotate()
        with self._decoding():
            batch = self._batch(ForwardMode.DECODE, sequences, positions, [1] * len(sequences), tokens)
            logits: torch.Tensor = self._forward(batch).next_token_logits
        return logits

    def verify(self, segments: list[Segment]) -> torch.Tensor:
        width, starts = self.verify_width, [each.start for each in segments]
        # Padding writes KV into the request's own spare slots, past anything that is trusted.
        padded = [token for each in segments for token in each.tokens + [0] * (width - len(each.tokens))]
        tokens = upload(padded, self.device)
        sequences = [each.sequence for each in segments]
        batch = self._batch(ForwardMode.TARGET_VERIFY, sequences, starts, [width] * len(segments), tokens)
        # On the device this counts the prefix alone, while the host's lengths include the new tokens.
        batch.seq_lens = upload(starts, self.device)
        positions = [start + offset for start in starts for offset in range(width)]
        batch.spec_info = verify_input(width, tokens, upload(positions, self.device))
        logits: torch.Tensor = self._forward(batch).next_token_logits
        return logits.view(len(segments), width, -1)

    def agree(self, values: torch.Tensor) -> torch.Tensor:
        agreed: torch.Tensor = get_tp_group().broadcast(values.contiguous())
        return agreed

    def _forward(self, batch: Any) -> Any:
        forward_batch = ForwardBatch.init_new(
            batch, self._runner, capture_hidden_mode=CaptureHiddenMode.NULL, return_hidden_states_before_norm=False
        )
        return self._runner.forward(forward_batch, pp_proxy_tensors=self._from_previous_stage()).logits_output

    def _from_previous_stage(self) -> Any:
        return None

    def _extend_batch(self, segments: list[Segment]) -> Any:
        starts, widths = [each.start for each in segments], [len(each.tokens) for each in segments]
        tokens = upload([token for each in segments for token in each.tokens], self.device)
        batch = self._batch(ForwardMode.EXTEND, [each.sequence for each in segments], starts, widths, tokens)
        batch.prefix_lens, batch.extend_lens, batch.extend_num_tokens = starts, widths, sum(widths)
        batch.extend_logprob_start_lens = widths
        return batch

    def _batch(
        self, mode: Any, sequences: list[Sequence], starts: list[int], widths: list[int], tokens: torch.Tensor
    ) -> Any:
        self._map_new_slots(sequences)
        ends = [start + width for start, width in zip(starts, widths, strict=True)]
        rows = [each.row for each in sequences]
        slots = [
            slot for each, start, end in zip(sequences, starts, ends, strict=True) for slot in each.slots[start:end]
        ]
        batch = ScheduleBatch(reqs=[], forward_mode=mode, spec_algorithm=self._runner.spec_algorithm)
        batch.input_ids = tokens
        batch.req_pool_indices, batch.req_pool_indices_cpu = upload(rows, self.device), torch.tensor(rows)
        batch.out_cache_loc = upload(slots, self.device)
        batch.seq_lens = batch.orig_seq_lens = upload(ends, self.device)
        batch.seq_lens_cpu, batch.seq_lens_sum = torch.tensor(ends), sum(ends)
        return batch

    def _map_new_slots(self, sequences: list[Sequence]) -> None:
        """Bring the device's table of slots by position up to date, in one scatter."""
        width = self.slot_table.shape[1]
        cells: list[int] = []
        slots: list[int] = []
        for sequence in sequences:
            new = sequence.slots[sequence.num_mapped : width]
            first = sequence.row * width + sequence.num_mapped
            cells += range(first, first + len(new))
            slots += new
            sequence.num_mapped += len(new)
        if cells:
            self.slot_table.view(-1).index_copy_(
                0, upload(cells, self.device), upload(slots, self.device, self.slot_table.dtype)
            )
