"""The target's work: prefill, and the verification of proposals."""

from itertools import accumulate, pairwise
from typing import NamedTuple

import torch

from sgl_kernel_nebula.sampling import NO_PROPOSAL
from sglang_nebula.core.messages import Outcome
from sglang_nebula.kv.streams import upload
from sglang_nebula.policy.costs import Load, Profile
from sglang_nebula.protocol.sampling import LogprobQuery, Logprobs
from sglang_nebula.heads.hints import LengthHints
from sglang_nebula.worker.model import Model, Segment, decode_segments
from sglang_nebula.worker.sampling import Sampler
from sglang_nebula.worker.sequences import Job


class Pass(NamedTuple):
    jobs: list[Job]
    segments: list[Segment]


def split_passes(jobs: list[Job]) -> tuple[Pass, Pass]:
    """A batch's prefill pass, and that of its rounds. A round's last known token is left to the second."""
    prefills, rounds = Pass([], []), Pass([], [])
    for job in jobs:
        work, end = job.work, job.end
        if job.ends_turn and (work.proposals or end - work.trusted == 1):
            end -= 1
            rounds.jobs.append(job)
            rounds.segments.append(Segment(job.sequence, end, job.tokens(end, end + 1) + work.proposals))
        if end > work.trusted:
            prefills.jobs.append(job)
            prefills.segments.append(Segment(job.sequence, work.trusted, job.tokens(work.trusted, end)))
    return prefills, rounds


class Verifier:
    def __init__(self, model: Model, hints: LengthHints | None = None) -> None:
        """The model's passes write the `hints`."""
        self._model = model
        self._hints = hints
        self._costs: Profile | None = None
        self._max_padded = 0

    def pad_when_cheaper(self, costs: Profile, max_padded: int) -> None:
        """From now on, a batch of up to `max_padded` short chains is padded if `costs` say that this pays."""
        self._costs, self._max_padded = costs, max_padded

    @torch.inference_mode()
    def __call__(self, jobs: list[Job]) -> list[Outcome]:
        outcomes = {job.work.epoch: Outcome(job.work.epoch, []) for job in jobs}
        prefills, rounds = split_passes(jobs)
        if prefills.jobs:
            self._prefill(*prefills, outcomes)
        if rounds.jobs:
            self._judge(rounds.jobs, self._logits(rounds.segments), outcomes)
        results = list(outcomes.values())
        return self._hints.read(jobs, results) if self._hints else results

    def _logits(self, segments: list[Segment]) -> torch.Tensor:
        """`[segments, width, vocab]`, where `width` is at least the longest segment's."""
        if self._suits_verify_pass(segments):
            return self._model.verify(segments)
        logits = decode_segments(self._model, segments)
        width = max(len(each.tokens) for each in segments)
        if len(logits) < width * len(segments):
            bounds = pairwise(accumulate((len(each.tokens) for each in segments), initial=0))
            rows = [min(first + offset, end - 1) for first, end in bounds for offset in range(width)]
            logits = logits[upload(rows, logits.device)]
        return logits.view(len(segments), width, -1)

    def _suits_verify_pass(self, segments: list[Segment]) -> bool:
        """A verify pass pays for padding, and a decode pass for reading a context once a row."""
        width, rows = self._model.verify_width, sum(len(each.tokens) for each in segments)
        if rows == width * len(segments):
            return True
        if self._costs is None or len(segments) > self._max_padded:
            return False
        if any(each.start + width > self._model.context_length for each in segments):
            return False
        padded = Load(len(segments), sum(each.start for each in segments), proposals=(width - 1) * len(segments))
        by_rows = Load(rows, sum(each.start * len(each.tokens) for each in segments))
        return self._costs.compute_s(padded) < self._costs.compute_s(by_rows)

    def _prefill(self, jobs: list[Job], segments: list[Segment], outcomes: dict[int, Outcome]) -> None:
        logits, scores = self._model.extend(segments, score=True)
        for job, scored in zip(jobs, scores, strict=True):
            outcomes[job.work.epoch].prompt_logprobs = scored
        if rows := [row for row, job in enumerate(jobs) if job.ends_turn and not job.work.proposals]:
            self._judge([jobs[row] for row in rows], logits[upload(rows, logits.device)].unsqueeze(1), outcomes)

    def _judge(self, jobs: list[Job], logits: torch.Tensor, outcomes: dict[int, Outcome]) -> None:
        _, width, vocab_size = logits.shape
        padded = [job.work.proposals + [NO_PROPOSAL] * (width - 1 - len(job.work.proposals)) for job in jobs]
        sampler = Sampler(jobs, width, vocab_size, logits.device)
        # Ranks that broke a near-tie differently would write back different positions.
        verdicts = self._model.agree(sampler.sample(logits, upload(padded, logits.device)))
        logprobs = _logprobs(jobs, logits, verdicts[:, :width])
        for row, (job, (*tokens, accepted)) in enumerate(zip(jobs, verdicts.tolist(), strict=True)):
            outcome = outcomes[job.work.epoch]
            outcome.tokens, outcome.accepted = tokens[: accepted + 1], accepted
            outcome.logprobs = logprobs.get(row, [])[: accepted + 1]


def _logprobs(jobs: list[Job], logits: torch.Tensor, tokens: torch.Tensor) -> dict[int, list[Logprobs]]:
    """By row. As in SGLang, they follow penalties, masks and temperature, but not top-k, top-p or min-p."""
    queries: dict[int, LogprobQuery] = {
        row: query for row, job in enumerate(jobs) if (query := job.sequence.sampling.logprobs) is not None
    }
    if not queries:
        return {}
    device = logits.device
    rows = upload(list(queries), device)
    temperatures = [
        (query.tempered and jobs[row].sequence.sampling.temperature) or 1.0 for row, query in queries.items()
    ]
    table = (logits[rows] / upload(temperatures, device, torch.float32)[:, None, None]).log_softmax(-1)
    table.clamp_(min=torch.finfo(table.dtype).min)  # JSON has no infinity

    num_queried = max(len(query.token_ids) for query in queries.values())
    queried_ids = [[*query.token_ids, *[0] * (num_queried - len(query.token_ids))] for query in queries.values()]
    queried = table.gather(2, upload(queried_ids, device).unsqueeze(1).expand(-1, table.shape[1], -1))
    chosen = table.gather(2, tokens[rows].unsqueeze(-1)).squeeze(-1)
    top = table.topk(max(query.top for query in queries.values()))
    by_request = zip(chosen.tolist(), top.values.tolist(), top.indices.tolist(), queried.tolist(), strict=True)
    return {
        row: [
            Logprobs(value, top_values[: query.top], top_ids[: query.top], values[: len(query.token_ids)])
            for value, top_values, top_ids, values in zip(*columns, strict=True)
        ]
        for (row, query), columns in zip(queries.items(), by_request, strict=True)
    }
