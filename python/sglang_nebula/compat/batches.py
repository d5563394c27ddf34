"""SGLang's ForwardBatch for each of our passes, from columns of rows and positions."""

from typing import Any

import numpy as np
import torch
from sglang.srt.managers.schedule_batch import ScheduleBatch
from sglang.srt.model_executor.forward_batch_info import CaptureHiddenMode, ForwardBatch, ForwardMode

from sglang_nebula.sampling.transfer import Column

_DECODE = ForwardMode.DECODE


class Batches:
    """SGLang's constructors fill in hundreds of fields. A round's batch is a copy of the first, with new columns."""

    def __init__(self, runner: Any) -> None:
        self._runner = runner
        self._templates: dict[Any, dict[str, Any] | None] = {}

    def for_prefill(
        self, rows: torch.Tensor, ends: torch.Tensor, host_rows: Column, starts: list[int], widths: list[int]
    ) -> Any:
        """A ScheduleBatch that lacks its tokens and their slots. Pass it to `convert`."""
        host_ends = np.add(starts, widths)
        return ScheduleBatch(
            reqs=[],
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

    def convert(self, batch: Any) -> Any:
        return ForwardBatch.init_new(
            batch, self._runner, capture_hidden_mode=CaptureHiddenMode.NULL, return_hidden_states_before_norm=False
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
        spec_info: Any = None,
    ) -> Any:
        """A decode pass, or with `spec_info` a verification. The caller sets its `input_ids`."""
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
            algorithm = self._runner.spec_algorithm
            batch = self.convert(ScheduleBatch(reqs=[], forward_mode=mode, spec_algorithm=algorithm, **fields))
            batch.positions = positions
            tensors = {name for name, value in vars(batch).items() if isinstance(value, torch.Tensor)}
            # Some models get further tensors, which only SGLang's constructor can make.
            self._templates[mode] = dict(vars(batch)) if tensors <= {*fields, "positions"} else None
            return batch
        batch = object.__new__(ForwardBatch)
        batch.__dict__ = template | fields
        batch.batch_size, batch.positions = rows.shape[0], positions
        batch.global_num_token_non_padded_cpu = positions.shape[0]
        translator = self._runner.kv_index_translator
        translator.own_plan(batch).bind(batch, translator)
        return batch
