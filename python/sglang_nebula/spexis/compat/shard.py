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
from sglang_nebula.protocol.sampling import Logprobs
from sglang_nebula.spexis.compat.prompt_logprobs import PromptScoring
from sglang_nebula.spexis.sequences import Job
from sglang_nebula.worker.model import Segments


class SrtShard(SrtModel):
    """It is a `LastShard` on the last stage, and a `Shard` on the others."""

    def __init__(self, runner: Any, stages: int) -> None:
        super().__init__(runner, stages - 1, verifies=False)
        warnings.filterwarnings("ignore", "The given buffer is not writable")  # from SGLang's own send
        parallel = get_parallel()
        self._stages, self._peers = parallel.pp_group, parallel.attn_tp_group
        # A step has two passes at most, so anything older than these has arrived.
        self._sends: deque[list[Any]] = deque([] for _ in range(2 * stages))

    def pass_on(self, jobs: list[Job], *, is_prefill: bool) -> tuple[torch.Tensor, torch.Tensor]:
        segments = self._segments(jobs)
        if not is_prefill:
            self._plan_buffers.rotate()
        batch = self._batches.convert(self._extend_batch(segments)) if is_prefill else self._decode_batch(segments)
        batch.input_ids, slots = segments.tokens, batch.out_cache_loc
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

    def finish_prefills(self, jobs: list[Job]) -> tuple[torch.Tensor, list[dict[int, Logprobs]]]:
        batch, scoring = self._extend_batch(self._segments(jobs)), PromptScoring(jobs)
        scoring.request(batch)
        output = self._forward(self._batches.convert(batch))
        return output.next_token_logits, scoring.read(output)

    def finish_rounds(self, jobs: list[Job]) -> torch.Tensor:
        return self.decode(self._segments(jobs))

    def _segments(self, jobs: list[Job]) -> Segments:
        rows = [job.sequence.row for job in jobs]
        self.map_slots(rows)
        return Segments(
            [row.index for row in rows],
            [job.work.start for job in jobs],
            [job.work.end - job.work.start for job in jobs],
            upload([token for job in jobs for token in job.tokens], self.device),
        )

    def _forward(self, batch: Any, **options: Any) -> Any:
        if not self._stages.is_first_rank:
            options["pp_proxy_tensors"] = PPProxyTensors(self._stages.recv_tensor_dict(all_gather_group=self._peers))
        return super()._forward(batch, **options)
