"""One stage of a pipeline on SGLang's ModelRunner. Hidden states travel as they do between SGLang's own stages."""

import warnings
from collections import deque
from typing import Any

import torch
from sglang.srt.layers.logits_processor import LogitsMetadata
from sglang.srt.model_executor.forward_batch_info import ForwardMode, PPProxyTensors
from sglang.srt.runtime_context import get_parallel

from sglang_nebula.compat.model import SrtModel
from sglang_nebula.kv.streams import upload
from sglang_nebula.worker.model import Segment


class SrtShard(SrtModel):
    """The last stage is a whole `Model` to its caller, and the others are `Shard`s."""

    def __init__(self, runner: Any, stages: int) -> None:
        super().__init__(runner, stages - 1)
        warnings.filterwarnings("ignore", "The given buffer is not writable")  # from SGLang's own send
        parallel = get_parallel()
        self._stages, self._peers = parallel.pp_group, parallel.attn_tp_group
        # A step has two passes at most, so anything older than these has arrived.
        self._sends: deque[list[Any]] = deque([] for _ in range(2 * stages))

    def pass_on(self, segments: list[Segment], *, is_prefill: bool) -> tuple[torch.Tensor, torch.Tensor]:
        if is_prefill:
            batch = self._extend_batch(segments)
        else:
            self._plan_buffers.rotate()
            tokens = upload([each.tokens[0] for each in segments], self.device)
            sequences, starts = [each.sequence for each in segments], [each.start for each in segments]
            batch = self._batch(ForwardMode.DECODE, sequences, starts, [1] * len(segments), tokens)
        slots = batch.out_cache_loc
        # A graph's output is padded, and its next replay would overwrite it under the send.
        tensors = {name: tensor[: len(slots)].clone() for name, tensor in self._forward(batch).tensors.items()}
        for send in self._sends.popleft():
            send.work.wait()
        self._sends.append(self._stages.send_tensor_dict(tensors, all_gather_group=self._peers, async_send=True))
        states = tensors["hidden_states"]
        return states + tensors["residual"] if "residual" in tensors else states, slots

    def head(self, states: torch.Tensor) -> torch.Tensor:
        model = self._runner.model
        output = model.logits_processor(
            None, model.model.norm(states), model.lm_head, LogitsMetadata(ForwardMode.DECODE)
        )
        logits: torch.Tensor = output.next_token_logits
        return logits

    def _from_previous_stage(self) -> Any:
        if self._stages.is_first_rank:
            return None
        return PPProxyTensors(self._stages.recv_tensor_dict(all_gather_group=self._peers))
