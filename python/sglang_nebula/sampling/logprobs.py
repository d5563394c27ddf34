"""The logprobs that a batch's requests ask for, from the device to the host.

As in SGLang, they follow penalties, masks and temperature, but not top-k, top-p or min-p.
"""

from typing import NamedTuple

import numpy as np
import torch

from sglang_nebula.kv.streams import download
from sglang_nebula.protocol.sampling import LogprobQuery, Logprobs
from sglang_nebula.sampling.adjustments import pad
from sglang_nebula.sampling.transfer import upload_arrays

_LOWEST = torch.finfo(torch.float32).min  # JSON has no infinity


class Question(NamedTuple):
    request: int  # its index in the batch
    query: LogprobQuery
    temperature: float


class LogprobTables:
    """Computed on the device as it is made. Call `to_host`, wait for the stream, then `read`."""

    def __init__(self, questions: list[Question], logits: torch.Tensor, tokens: torch.Tensor) -> None:
        """`tokens`, `[requests, width]`, were chosen from `logits`."""
        _, width, vocab_size = logits.shape
        self._questions = questions
        requests, temperatures, queried = upload_arrays(
            logits.device,
            np.array([each.request for each in questions], np.int64),
            np.array([(each.query.tempered and each.temperature) or 1.0 for each in questions], np.float32),
            pad([each.query.token_ids for each in questions], 0),
        )
        table = logits.index_select(0, requests).div_(temperatures[:, None, None]).log_softmax(-1)
        ids = torch.cat([tokens.index_select(0, requests)[..., None], queried[:, None].expand(-1, width, -1)], dim=2)
        known_ids = ids.clamp(0, vocab_size - 1)
        values = table.gather(2, known_ids).masked_fill_(known_ids != ids, _LOWEST)
        self._top_start = values.shape[2]
        self._top_ids = ids[..., :0]
        if num_top := min(max(each.query.top for each in questions), vocab_size):
            top_values, self._top_ids = table.clamp_(min=_LOWEST).topk(num_top)
            values = torch.cat([values, top_values], dim=2)
        # `[questions, width, any]`: the chosen token's, then the queried tokens', then the top ones.
        self._values = values.clamp_(min=_LOWEST)

    def to_host(self) -> None:
        """Start the copies on the current stream."""
        self._values, self._top_ids = download(self._values), download(self._top_ids)

    def read(self) -> dict[int, list[Logprobs]]:
        """By index in the batch, one for each offset, accepted or not."""
        answers = {}
        tables = zip(self._questions, self._values.tolist(), self._top_ids.tolist(), strict=True)
        for (request, query, _), all_values, all_ids in tables:
            queried, top = slice(1, 1 + len(query.token_ids)), slice(self._top_start, self._top_start + query.top)
            answers[request] = [
                Logprobs(values[0], values[top], ids[: query.top], values[queried])
                for values, ids in zip(all_values, all_ids, strict=True)
            ]
        return answers
