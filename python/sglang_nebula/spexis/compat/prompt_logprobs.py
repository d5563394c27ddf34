"""Prompt logprobs of one prefill pass, from SGLang's logits processor, which works through them in chunks."""

from typing import Any

import torch

from sglang_nebula.protocol.sampling import LogprobQuery, Logprobs
from sglang_nebula.spexis.sequences import Job


class PromptScoring:
    def __init__(self, jobs: list[Job]) -> None:
        self._jobs = jobs
        self._queries: list[LogprobQuery] = []
        # By job, the positions of the tokens scored. Each is one past the position whose logits score it.
        self._positions: list[range] = []
        for sequence, work in jobs:
            query, start, end = sequence.sampling.logprobs, work.start, work.end
            if query and query.prompt_from is not None and start < sequence.sampling.prompt_length:
                positions = range(min(max(query.prompt_from, start), end) + 1, end + 1)
            else:
                positions = range(0)
            self._queries.append(query if query and positions else LogprobQuery())
            self._positions.append(positions)

    def request(self, batch: Any) -> None:
        if not any(self._positions):
            return
        pairs = list(zip(self._jobs, self._positions, strict=True))
        batch.return_logprob = True
        batch.top_logprobs_nums = [query.top for query in self._queries]
        batch.token_ids_logprobs = [list(query.token_ids) or None for query in self._queries]
        batch.extend_logprob_start_lens = [work.end - work.start - len(positions) for (_, work), positions in pairs]
        # SGLang scores through a job's last position, even where no token follows it yet.
        batch.extend_input_logprob_token_ids = torch.tensor(
            [
                sequence.tokens[min(position, len(sequence.tokens) - 1)]
                for (sequence, _), positions in pairs
                for position in positions
            ]
        )

    def read(self, output: Any) -> list[dict[int, Logprobs]]:
        scores: list[dict[int, Logprobs]] = [{} for _ in self._jobs]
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
