"""Prompt logprobs of one prefill pass, from SGLang's logits processor, which works through them in chunks."""

from typing import Any

import torch

from sglang_nebula.protocol.sampling import LogprobQuery, Logprobs
from sglang_nebula.worker.model import Segment


class PromptScoring:
    def __init__(self, segments: list[Segment], *, enabled: bool) -> None:
        self._segments = segments
        self._queries: list[LogprobQuery] = []
        # By segment, the positions of the tokens scored. Each is one past the position whose logits score it.
        self._positions: list[range] = []
        for sequence, start, tokens in segments:
            query, end = sequence.sampling.logprobs, start + len(tokens)
            if enabled and query and query.prompt_from is not None and start < sequence.sampling.prompt_length:
                positions = range(min(max(query.prompt_from, start), end) + 1, end + 1)
            else:
                positions = range(0)
            self._queries.append(query if query and positions else LogprobQuery())
            self._positions.append(positions)

    def request(self, batch: Any) -> None:
        if not any(self._positions):
            return
        pairs = list(zip(self._segments, self._positions, strict=True))
        batch.return_logprob = True
        batch.top_logprobs_nums = [query.top for query in self._queries]
        batch.token_ids_logprobs = [list(query.token_ids) or None for query in self._queries]
        batch.extend_logprob_start_lens = [len(segment.tokens) - len(positions) for segment, positions in pairs]
        # SGLang scores through a segment's last position, even where no token follows it yet.
        batch.extend_input_logprob_token_ids = torch.tensor(
            [
                sequence.tokens[min(position, len(sequence.tokens) - 1)]
                for (sequence, _, _), positions in pairs
                for position in positions
            ]
        )

    def read(self, output: Any) -> list[dict[int, Logprobs]]:
        scores: list[dict[int, Logprobs]] = [{} for _ in self._segments]
        if not any(self._positions):
            return scores
        output.finalize_input_logprobs()
        values = iter(output.input_token_logprobs.tolist())
        for index, (query, positions) in enumerate(zip(self._queries, self._positions, strict=True)):
            for row, position in enumerate(positions):
                scores[index][position] = Logprobs(
                    next(values),
                    output.input_top_logprobs_val[index][row] if query.top else [],
                    output.input_top_logprobs_idx[index][row] if query.top else [],
                    output.input_token_ids_logprobs_val[index][row] if query.token_ids else [],
                )
        return scores
