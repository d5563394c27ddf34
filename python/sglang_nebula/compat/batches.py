"""SGLang's ForwardBatch for each of our passes, from columns of rows and positions."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from sglang.srt.managers.schedule_batch import ScheduleBatch
from sglang.srt.model_executor.forward_batch_info import ForwardBatch, ForwardMode, get_server_return_hidden_states_mode
from sglang.srt.runtime_context import get_exec

from sglang_nebula.sampling.transfer import Column, upload_array

_DECODE = ForwardMode.DECODE


class _Member(NamedTuple):
    """What SGLang's constructors read of a request."""

    lora_id: str | None = None
    rid: str = ""
    token_type_ids: None = None
    extend_end: int = 0
    full_untruncated_fill_ids: tuple[()] = ()


class Batches:
    """SGLang's constructors fill in hundreds of fields. A round's batch is a copy of the first, with new columns."""

    def __init__(self, runner: Any) -> None:
        self._runner = runner
        self._templates: dict[Any, dict[str, Any] | None] = {}
        self._agree: Callable[[Any], Any] = lambda batch: batch
        self._hidden_mode = get_server_return_hidden_states_mode()
        # By row: its request's LoRA adapter, and by how much images have shifted its rotary positions.
        num_rows = len(runner.req_to_token_pool.req_to_token)
        self._members, self._offsets = [_Member()] * num_rows, np.zeros(num_rows, np.int64)
        self.tell_rows_apart: bool = runner.lora_manager is not None or runner.model_config.model_is_mrope

    def plan_across_ranks(self, agree: Callable[[Any], Any]) -> None:
        """From now on each ScheduleBatch goes through `agree`, as it must if ranks gather tokens for experts."""
        self._agree, self.tell_rows_apart = agree, True

    def for_idle_replica(self, spec_info: Any) -> Any:
        """The pass with which it takes part in the others' round."""
        batch = self._agree(None)
        batch.spec_algorithm, batch.spec_info = self._runner.spec_algorithm, spec_info
        idle = self.convert(batch)
        # It has no result to cut the padding from, and SGLang would look for a drafter's hidden states.
        idle.post_forward_mlp_sync_batch = lambda output: None
        return idle

    def describe_row(self, row: int, adapter: str | None, position_offset: int) -> None:
        self._members[row], self._offsets[row] = _Member(adapter), position_offset

    def for_prefill(
        self, rows: torch.Tensor, ends: torch.Tensor, host_rows: Column, starts: list[int], widths: list[int]
    ) -> Any:
        """A ScheduleBatch that lacks its tokens and their slots. Pass it to `convert`."""
        host_ends = np.add(starts, widths)
        batch = ScheduleBatch(
            reqs=[self._members[row] for row in host_rows],
            multimodal_inputs=[None] * len(starts),
            forward_mode=ForwardMode.EXTEND,
            spec_algorithm=self._runner.spec_algorithm,
            req_pool_indices=rows,
            req_pool_indices_cpu=torch.from_numpy(host_rows),
            seq_lens=ends,
            orig_seq_lens=ends,
            seq_lens_cpu=torch.from_numpy(host_ends),
            seq_lens_sum=int(host_ends.sum()),
            prefix_lens=starts,
            extend_lens=widths,
            extend_num_tokens=sum(widths),
            extend_logprob_start_lens=widths,
        )
        return self._agree(batch)

    def convert(self, batch: Any, **options: Any) -> Any:
        return ForwardBatch.init_new(
            batch,
            self._runner,
            capture_hidden_mode=self._hidden_mode,
            return_hidden_states_before_norm=False,
            **options,
        )

    @property
    def are_simple(self) -> bool:
        """Whether the rounds so far have had no tensors but those that `for_round` is given."""
        return all(self._templates.values())

    def for_round(
        self,
        rows: torch.Tensor,
        lengths: torch.Tensor,
        host_lengths: torch.Tensor | None,
        total_length: int | None,
        positions: torch.Tensor,
        slots: torch.Tensor,
        host_rows: Column | None = None,
        spec_info: Any = None,
    ) -> Any:
        """A decode pass, or with `spec_info` a verification. The caller sets its `input_ids`.

        It needs `host_rows` only if it must `tell_rows_apart`.
        """
        mode = _DECODE if spec_info is None else ForwardMode.TARGET_VERIFY
        fields = {
            "input_ids": positions,
            "req_pool_indices": rows,
            "seq_lens": lengths,
            "orig_seq_lens": lengths,
            "seq_lens_cpu": host_lengths,
            "seq_lens_sum": total_length,
            "out_cache_loc": slots,
            "spec_info": spec_info,
        }
        if (template := self._templates.get(mode)) is None:
            batch = self._construct(mode, fields, host_rows)
            batch.positions = positions
            tensors = {name for name, value in vars(batch).items() if isinstance(value, torch.Tensor)}
            # Some models get further tensors, which only SGLang's constructor can make.
            is_simple = tensors <= {*fields, "positions"} and not self.tell_rows_apart
            self._templates[mode] = dict(vars(batch)) if is_simple else None
            return batch
        batch = object.__new__(ForwardBatch)
        batch.__dict__ = template | fields
        batch.batch_size, batch.positions = rows.shape[0], positions
        batch.global_num_token_non_padded_cpu = positions.shape[0]
        translator = self._runner.kv_index_translator
        translator.own_plan(batch).bind(batch, translator)
        return batch

    def _construct(self, mode: Any, fields: dict[str, Any], host_rows: Column | None) -> Any:
        rows, positions, options = fields["req_pool_indices"], fields["input_ids"], {}
        members = [] if host_rows is None else [self._members[row] for row in host_rows.tolist()]
        batch = ScheduleBatch(reqs=members, forward_mode=_DECODE, spec_algorithm=self._runner.spec_algorithm, **fields)
        self._agree(batch).forward_mode = mode  # SGLang counts a verification's requests, and later their tokens
        if host_rows is not None and self._runner.model_config.model_is_mrope:
            offsets = self._offsets[host_rows].repeat(len(positions) // max(len(host_rows), 1))
            options["spec_mrope_positions"] = (positions + upload_array(rows.device, offsets)).repeat(3, 1)
        if mode is _DECODE and get_exec().mamba.enable_mamba_extra_buffer:
            # No state is copied for the radix cache. A graph would otherwise read the mask that a prefill has left.
            batch.mamba_track_indices, batch.mamba_track_mask = torch.zeros_like(rows), torch.zeros_like(rows).bool()
        return self.convert(batch, **options)
