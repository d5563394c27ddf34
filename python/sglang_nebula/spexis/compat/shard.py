"""One stage's share of the model, on SGLang's ModelRunner."""

from collections.abc import Callable
from typing import Any

import torch
from sglang.srt.layers.logits_processor import LogitsMetadata
from sglang.srt.model_executor.forward_batch_info import ForwardMode, PPProxyTensors

from sglang_nebula.compat.model import SrtModel
from sglang_nebula.spexis.compat.link import Link
from sglang_nebula.spexis.stage import Passed
from sglang_nebula.worker.model import Segments


class SrtShard(SrtModel):
    def __init__(self, runner: Any, stages: int) -> None:
        super().__init__(runner, stages - 1, verifies=False)
        self._link = Link()

    def pass_on(self, segments: Segments, *, is_prefill: bool) -> Passed:
        if not is_prefill:
            self._plan_buffers.rotate()
        batch = self._batches.convert(self._extend_batch(segments)) if is_prefill else self._decode_batch(segments)
        batch.input_ids = segments.tokens
        return self.between_stages(batch, lambda received: self._forward(batch, pp_proxy_tensors=received))

    def between_stages(self, batch: Any, forward: Callable[[Any], Any]) -> Passed:
        """`forward` takes the hidden states of the stage before."""
        tokens, slots = batch.input_ids, batch.out_cache_loc
        output = forward(self._link.receive(len(slots)))
        is_early = isinstance(output, PPProxyTensors)
        return Passed(self._link.send(output, len(slots)) if is_early else output.next_token_logits, tokens, slots)

    def skip(self, num_tokens: int) -> None:
        self._link.receive(num_tokens)

    def head(self, states: torch.Tensor) -> torch.Tensor:
        model = self._runner.model
        output = model.logits_processor(
            None, model.model.norm(states), model.lm_head, LogitsMetadata(ForwardMode.DECODE)
        )
        logits: torch.Tensor = output.next_token_logits
        return logits
