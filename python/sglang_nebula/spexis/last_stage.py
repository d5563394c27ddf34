"""The work of the last stage, which chooses the true tokens."""

import torch

from sglang_nebula.spexis.messages import Judged
from sglang_nebula.spexis.stage import Choices, Passed, SamplingStage


class LastStage(SamplingStage):
    is_last = True

    def finish(self, passed: Passed, choices: Choices) -> Judged:
        sampler, logits = self._sampling.sampler(*choices), passed.values[:, None]
        no_proposals = torch.empty((len(logits), 0), dtype=torch.int64, device=logits.device)
        verdicts = self.shard.agree(sampler.sample(logits, no_proposals))
        if tables := sampler.logprobs(logits, verdicts):
            tables.to_host()
        tokens = verdicts[:, 0].tolist()  # which waits for the stream, and so for the tables too
        return Judged(tokens, tables.read() if tables else {})
