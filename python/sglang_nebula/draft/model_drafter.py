"""Drafting with a small model."""

from itertools import accumulate

import torch

from sglang_nebula.core.messages import Outcome
from sglang_nebula.kv.streams import upload
from sglang_nebula.worker.model import Model, Segment, decode_segments
from sglang_nebula.worker.sampling import Sampler
from sglang_nebula.worker.sequences import Job
from sglang_nebula.worker.verifier import Verifier

# After a fully accepted round, a drafter lacks its last proposal and the target's own token.
USUAL_LAG = 2


class ModelDrafter:
    """Catches up with the committed tokens, then proposes. It waits for the device once, at the end.

    A batch of the draft model's own requests is answered as a target would answer it.
    """

    def __init__(self, model: Model, max_depth: int, target_vocab_size: int, *, confidences: bool = False) -> None:
        self._confidences = confidences
        self._model = model
        self._answer = Verifier(model)
        self._max_depth = max_depth
        # The two vocabularies may differ by padding, and a token that the target lacks must not be proposed.
        self._vocab_size = min(model.vocab_size, target_vocab_size)

    @torch.inference_mode()
    def __call__(self, jobs: list[Job]) -> list[Outcome]:
        if jobs[0].sequence.sampling.is_own:
            return self._answer(jobs)
        drafting = [job for job in jobs if job.ends_turn]
        # A short lag goes through a decode pass, a row a token, because only that pass has a CUDA graph.
        longest_lag = self._max_depth + 1
        if sum(min(_lag(job), longest_lag) for job in drafting) > self._model.decode_rows:
            longest_lag = USUAL_LAG
        starts = [job.work.trusted if _lag(job) <= longest_lag else job.end - 1 for job in drafting]

        prefills = [self._segment(job, job.work.trusted, job.end) for job in jobs if not job.ends_turn]
        prefills += [
            self._segment(job, job.work.trusted, start)
            for job, start in zip(drafting, starts, strict=True)
            if start > job.work.trusted
        ]
        if prefills:
            self._model.extend(prefills, score=False)

        outcomes = {job.work.epoch: Outcome(job.work.epoch, []) for job in jobs}
        drafts = self._propose(drafting, starts).tolist() if drafting else []
        for job, (tokens, confidences) in zip(drafting, drafts, strict=True):
            outcome, depth = outcomes[job.work.epoch], job.work.depth
            outcome.tokens = [int(token) for token in tokens[:depth]]
            outcome.confidences = confidences[:depth] if self._confidences else []
        return list(outcomes.values())

    def _propose(self, jobs: list[Job], starts: list[int]) -> torch.Tensor:
        """`[jobs, 2, depth]`: proposals, then their probabilities. One tensor needs only one wait."""
        model, device = self._model, self._model.device
        depth = max(job.work.depth for job in jobs)
        sampler = Sampler(jobs, depth, self._vocab_size, device)

        segments = [self._segment(job, start, job.end) for job, start in zip(jobs, starts, strict=True)]
        last_rows = [end - 1 for end in accumulate(len(each.tokens) for each in segments)]
        logits = decode_segments(model, segments)[upload(last_rows, device)]

        sequences = [job.sequence for job in jobs]
        proposals = torch.empty((len(jobs), depth), dtype=torch.int64, device=device)
        confidences = torch.zeros((len(jobs), depth), dtype=torch.float64, device=device)
        for step in range(depth):
            if step:
                positions = [job.end + step - 1 for job in jobs]
                logits = model.decode(sequences, positions, proposals[:, step - 1].contiguous())
            logits = logits[:, : self._vocab_size]
            proposals[:, step] = sampler.sample(logits[:, None], proposals[:, :step])[:, 0]
            if self._confidences:
                confidences[:, step] = logits.softmax(-1).gather(1, proposals[:, step, None])[:, 0].nan_to_num()
        return torch.stack((proposals.double(), confidences), dim=1)

    def _segment(self, job: Job, start: int, end: int) -> Segment:
        # A padding token that only the target has is read as token 0. That can only cost acceptance.
        tokens = [token if token < self._model.vocab_size else 0 for token in job.tokens(start, end)]
        return Segment(job.sequence, start, tokens)


def _lag(job: Job) -> int:
    return job.end - job.work.trusted
