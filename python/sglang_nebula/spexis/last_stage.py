"""The work of the last stage, which chooses the true tokens."""

import torch

from sglang_nebula.kv.streams import upload
from sglang_nebula.sampling.rows import SamplingRows
from sglang_nebula.spexis.messages import Outcome
from sglang_nebula.spexis.sequences import Job, sampler_for, split_passes
from sglang_nebula.spexis.shard import LastShard


class LastStage:
    def __init__(self, shard: LastShard, sampling: SamplingRows) -> None:
        self._shard = shard
        self._sampling = sampling

    @torch.inference_mode()
    def __call__(self, jobs: list[Job]) -> list[Outcome]:
        outcomes = {job.work.epoch: Outcome(job.work.epoch) for job in jobs}
        prefills, rounds = split_passes(jobs)
        if prefills:
            logits, scores = self._shard.finish_prefills(prefills)
            for job, scored in zip(prefills, scores, strict=True):
                outcomes[job.work.epoch].prompt_logprobs = scored
            if rows := [row for row, job in enumerate(prefills) if job.yields_token]:
                self._choose([prefills[row] for row in rows], logits[upload(rows, logits.device)], outcomes)
        if rounds:
            self._choose(rounds, self._shard.finish_rounds(rounds), outcomes)
        return list(outcomes.values())

    def _choose(self, jobs: list[Job], logits: torch.Tensor, outcomes: dict[int, Outcome]) -> None:
        sampler, logits = sampler_for(jobs, self._sampling), logits[:, None]
        no_proposals = torch.empty((len(jobs), 0), dtype=torch.int64, device=logits.device)
        verdicts = self._shard.agree(sampler.sample(logits, no_proposals))
        if tables := sampler.logprobs(logits, verdicts):
            tables.to_host()
        # Reading the tokens waits for the stream, and so for the tables too.
        for job, (token, _) in zip(jobs, verdicts.tolist(), strict=True):
            outcomes[job.work.epoch].token = token
        for index, (logprobs,) in tables.read().items() if tables else ():
            outcomes[jobs[index].work.epoch].logprobs = logprobs
