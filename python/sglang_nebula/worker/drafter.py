"""Drafting with a small model."""

import torch

from sglang_nebula.core.messages import Outcome
from sglang_nebula.kv.streams import upload
from sglang_nebula.worker.model import Model, Segment
from sglang_nebula.worker.sampling import Sampler
from sglang_nebula.worker.sequences import Job

# After a fully accepted round, a drafter lacks its last proposal and the target's own token.
USUAL_LAG = 2


class ModelDrafter:
    """Catches up with the committed tokens, then proposes. It waits for the device once, at the end."""

    def __init__(self, model: Model, max_depth: int, target_vocab_size: int) -> None:
        self._model = model
        self._max_depth = max_depth
        # The two vocabularies may differ by padding, and a token that the target lacks must not be proposed.
        self._vocab_size = min(model.vocab_size, target_vocab_size)

    def __call__(self, jobs: list[Job]) -> list[Outcome]:
        drafting = [job for job in jobs if job.ends_turn]
        # A short lag goes through a decode pass, a row a token, because only that pass has a CUDA graph.
        longest_lag = self._max_depth + 1
        if sum(min(_lag(job), longest_lag) for job in drafting) > self._model.decode_rows:
            longest_lag = USUAL_LAG
        starts = [job.work.trusted if _lag(job) <= longest_lag else job.work.end - 1 for job in drafting]

        prefills = [self._segment(job, job.work.trusted, job.work.end) for job in jobs if not job.ends_turn]
        prefills += [
            self._segment(job, job.work.trusted, start)
            for job, start in zip(drafting, starts, strict=True)
            if start > job.work.trusted
        ]
        if prefills:
            self._model.extend(prefills, score=False)

        drafts = iter(self._propose(drafting, starts).tolist() if drafting else [])
        return [Outcome(job.work.epoch, next(drafts)[: job.work.depth] if job.ends_turn else []) for job in jobs]

    def _propose(self, jobs: list[Job], starts: list[int]) -> torch.Tensor:
        model, device = self._model, self._model.device
        depth = max(job.work.depth for job in jobs)
        sampler = Sampler(jobs, depth, self._vocab_size, device)

        segments = [self._segment(job, start, job.work.end) for job, start in zip(jobs, starts, strict=True)]
        rows = [(each, index) for each in segments for index in range(len(each.tokens))]
        last_rows = [row for row, (each, index) in enumerate(rows) if index == len(each.tokens) - 1]
        logits = model.decode(
            [each.sequence for each, _ in rows],
            [each.start + index for each, index in rows],
            upload([each.tokens[index] for each, index in rows], device),
        )[upload(last_rows, device)]

        sequences = [job.sequence for job in jobs]
        proposals = torch.empty((len(jobs), depth), dtype=torch.int64, device=device)
        for step in range(depth):
            if step:
                positions = [job.work.end + step - 1 for job in jobs]
                logits = model.decode(sequences, positions, proposals[:, step - 1].contiguous())
            proposals[:, step] = sampler.sample(logits[:, None, : self._vocab_size], proposals[:, :step])[:, 0]
        return proposals

    def _segment(self, job: Job, start: int, end: int) -> Segment:
        # A padding token that only the target has is read as token 0. That can only cost acceptance.
        tokens = [token if token < self._model.vocab_size else 0 for token in job.sequence.tokens[start:end]]
        return Segment(job.sequence, start, tokens)


def _lag(job: Job) -> int:
    return job.work.end - job.work.trusted
