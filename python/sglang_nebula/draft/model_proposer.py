"""Proposals from a small model. A batch's steps are queued back to back, and only their end is waited for."""

from collections.abc import Callable
from functools import partial
from itertools import accumulate
from weakref import ref

import numpy as np
import torch

from sglang_nebula.draft.drafter import Draft, Pending
from sglang_nebula.kv.streams import Stopwatch, Stream, download, upload
from sglang_nebula.policy.settings import USUAL_LAG
from sglang_nebula.policy.worker.draft_request import Ask, DraftRequest
from sglang_nebula.policy.worker.drafter import Job
from sglang_nebula.policy.worker.slots import Row
from sglang_nebula.protocol.leases import HostKv
from sglang_nebula.protocol.sampling import Sampling
from sglang_nebula.protocol.tokens import Tokens, pack
from sglang_nebula.sampling.rows import SamplingRows
from sglang_nebula.sampling.sampler import Sampler
from sglang_nebula.sampling.transfer import upload_arrays
from sglang_nebula.worker.model import Model, Segments
from sglang_nebula.worker.ranges import marked
from sglang_nebula.worker.transfers import Transfers


class ModelProposer:
    def __init__(self, model: Model, max_depth: int, target_vocab_size: int, *, confidences: bool = False) -> None:
        self._model, self._max_depth, self._confidences = model, max_depth, confidences
        # The two vocabularies may differ by padding, and a token that the target lacks must not be proposed.
        self._vocab_size = min(model.vocab_size, target_vocab_size)
        self._sampling = SamplingRows(model.decode_rows, self._vocab_size, model.device)
        # By row: whose sampling state it holds, and how many of that request's tokens it has counted.
        self._owners: dict[int, tuple[ref[DraftRequest], int]] = {}

    @marked("nebula.draft")
    def launch(self, jobs: list[Job]) -> Pending:
        """It catches up with each job's tokens, and then proposes."""
        stopwatch = Stopwatch(self._model.device)
        self._model.map_slots([job.row for job in jobs])
        drafting = [job for job in jobs if job.ask]
        # A short lag goes through a decode pass, a row a token, because only that pass has a CUDA graph.
        longest = self._max_depth + 2
        if sum(min(len(job.tokens), longest) for job in drafting) > self._model.decode_rows:
            longest = USUAL_LAG
        lags = [0 if not job.ask else len(job.tokens) if len(job.tokens) <= longest else 1 for job in jobs]
        pairs = list(zip(jobs, lags, strict=True))
        if prefills := [(job, 0, len(job.tokens) - lag) for job, lag in pairs if lag < len(job.tokens)]:
            self._model.extend(self._segments(prefills))
        tails = [(job, len(job.tokens) - lag, len(job.tokens)) for job, lag in pairs if lag]
        tables = [download(each) for each in self._propose(drafting, self._segments(tails))] if drafting else []
        stopwatch.stop()
        return Pending(stopwatch.has_ended, partial(self._read, jobs, tables, stopwatch))

    def rehearse_round(self, rows: list[Row], context: int, depth: int, sampling: Sampling) -> None:
        ask, jobs = Ask("", 0, 0, pack(), depth, 0.0), []
        for row in rows:
            request = DraftRequest(0, 0, pack([0] * context), HostKv([], 0), 1, sampling=sampling)
            jobs.append(Job(request, row, context - USUAL_LAG, request.tokens[-USUAL_LAG:], ask))
        self.launch(jobs).read()

    def rehearse_prefill(self, row: Row, num_tokens: int) -> None:
        self._model.map_slots([row])
        self._model.extend(Segments([row.index], [0], [num_tokens], upload([0] * num_tokens, self._model.device)))

    def _segments(self, parts: list[tuple[Job, int, int]]) -> Segments:
        tokens = pack()
        for job, first, end in parts:
            tokens += job.tokens[first:end]
        values = np.frombuffer(tokens, np.int64)
        # A padding token that only the target has is read as token 0. That can only cost acceptance.
        (on_device,) = upload_arrays(self._model.device, np.where(values < self._model.vocab_size, values, 0))
        rows, starts = [job.row.index for job, _, _ in parts], [job.start + first for job, first, _ in parts]
        return Segments(rows, starts, [end - first for _, first, end in parts], on_device)

    def _propose(self, jobs: list[Job], tails: Segments) -> list[torch.Tensor]:
        """`[jobs, depth]` each: the proposals, and their probabilities if those are wanted."""
        model, rows, ones = self._model, tails.rows, [1] * len(jobs)
        ends = [job.start + len(job.tokens) for job in jobs]
        depth, sampler = max(job.ask.depth for job in jobs if job.ask), self._sampler(jobs, rows, ends)
        logits = model.decode(tails)
        if len(logits) > len(jobs):
            logits = logits.index_select(0, upload([end - 1 for end in accumulate(tails.widths)], model.device))
        proposals = torch.empty((len(jobs), depth), dtype=torch.int64, device=model.device)
        confidences = []
        for step in range(depth):
            if self._vocab_size < model.vocab_size:
                logits = logits[:, : self._vocab_size]
            tokens = model.agree(sampler.sample(logits[:, None], proposals[:, :step])[:, 0].contiguous())
            proposals[:, step] = tokens
            if self._confidences:
                confidences.append(logits.softmax(-1).gather(1, tokens[:, None]))
            if step + 1 < depth:
                logits = model.decode(Segments(rows, [end + step for end in ends], ones, tokens))
        return [proposals, torch.cat(confidences, dim=1).nan_to_num_()] if confidences else [proposals]

    def _sampler(self, jobs: list[Job], rows: list[int], ends: list[int]) -> Sampler:
        """Penalties count the tokens that have been committed since each request's last draft."""
        new: list[tuple[int, Sampling, Tokens]] = []
        counted: dict[int, Tokens] = {}
        for job, row in zip(jobs, rows, strict=True):
            request, owner = job.request, self._owners.get(row)
            sampling = request.sampling
            if owner is None or owner[0]() is not request:
                new.append((row, sampling, request.tokens[sampling.prompt_length - sampling.skipped :]))
            elif sampling.has_penalties:
                counted[row] = request.tokens[owner[1] :]
            else:
                continue
            self._owners[row] = ref(request), len(request.tokens)
        if new:
            self._sampling.assign(*map(list, zip(*new, strict=True)))
        if counted:
            self._sampling.count(list(counted), list(counted.values()))
        positions = [end + job.request.sampling.skipped for job, end in zip(jobs, ends, strict=True)]
        return self._sampling.sampler(rows, positions, None, [job.ask.assumed for job in jobs if job.ask])

    def _read(self, jobs: list[Job], tables: list[torch.Tensor], stopwatch: Stopwatch) -> tuple[list[Draft], float]:
        seconds = stopwatch.seconds()
        proposals, confidences, *_ = [*(iter(each.tolist()) for each in tables), iter(()), iter(())]
        drafts: list[Draft] = [
            (next(proposals)[: job.ask.depth], next(confidences, [])[: job.ask.depth]) if job.ask else ([], [])
            for job in jobs
        ]
        return drafts, seconds


class PoolCopier:
    """Copies to and from slots that are kept on the host. The model's passes must run on `stream`."""

    def __init__(self, transfers: Transfers, device: torch.device, stream: Stream) -> None:
        self.collect = transfers.collect
        self._transfers, self._device, self._stream = transfers, device, stream

    @property
    def room(self) -> int:
        return self._transfers.room

    def restore(self, pages: list[int], slots: list[int], on_end: Callable[[float], None]) -> None:
        self._transfers.restore(pages, upload(slots, self._device), self._stream, on_end)

    def write_back(self, slots: list[int], pages: list[int], on_end: Callable[[float], None]) -> None:
        self._transfers.write_back(upload(slots, self._device), pages, self._stream, on_end)
