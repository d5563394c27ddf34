"""Proposals from a small model. A batch's steps are queued back to back, and only their end is waited for."""

from collections.abc import Callable, Iterable, Sequence
from functools import cached_property, partial
from itertools import islice, repeat
from typing import NamedTuple
from weakref import ref

import numpy as np
import torch

from sgl_kernel_nebula.kv_copy import KVPlanes, gather_kv, scatter_kv
from sglang_nebula.draft.chains import ChainDrafter
from sglang_nebula.draft.drafter import Pending
from sglang_nebula.kv.streams import Stopwatch, Stream, download, upload
from sglang_nebula.policy.settings import USUAL_LAG
from sglang_nebula.policy.worker.draft_request import Ask, DraftRequest
from sglang_nebula.policy.worker.drafter import Branch, Draft, Job
from sglang_nebula.policy.worker.slots import Row
from sglang_nebula.protocol.leases import HostKv
from sglang_nebula.protocol.sampling import Sampling
from sglang_nebula.protocol.tokens import Tokens, pack
from sglang_nebula.sampling.rows import SamplingRows
from sglang_nebula.sampling.sampler import Sampler
from sglang_nebula.sampling.transfer import Column, upload_array
from sglang_nebula.worker.model import Decodes, Model, Pass, RoundInputs, Segments
from sglang_nebula.worker.ranges import marked
from sglang_nebula.worker.transfers import Transfers


class _Chains(NamedTuple):
    """A round's chains, in the order of their jobs."""

    jobs: list[Job]
    rows: list[int]
    ends: list[int]  # the position of each one's first token
    sources: Column  # the row of the first pass whose logits choose that token
    ranks: list[int] | None


class ModelProposer:
    def __init__(self, model: Model, max_depth: int, target_vocab_size: int, *, confidences: bool = False) -> None:
        self._model, self._max_depth = model, max_depth
        # The two vocabularies may differ by padding, and a token that the target lacks must not be proposed.
        self._vocab_size = min(model.vocab_size, target_vocab_size)
        self._sampling = SamplingRows(model.decode_rows, self._vocab_size, model.device)
        self._draft = ChainDrafter(self._vocab_size, model.agree, confidences)
        # By row: whose sampling state it holds, and how many of that request's tokens it has counted.
        self._owners: dict[int, tuple[ref[DraftRequest], int]] = {}
        self._replay = model.capture_rounds(self._captured_round)

    @marked("nebula.draft")
    def launch(self, jobs: list[Job]) -> Pending:
        """It catches up with each job's tokens, and then proposes."""
        stopwatch = Stopwatch(self._model.device)
        self._model.map_slots([job.row for job in jobs])
        drafting = [job for job in jobs if job.ask]
        lags = self._lags(drafting)
        prefills = [(job, 0) for job in jobs if not job.ask] if len(drafting) < len(jobs) else []
        prefills += [(job, lag) for job, lag in zip(drafting, lags, strict=True) if lag < len(job.tokens)]
        if prefills:
            self._prefill(prefills)
        tables = list(map(download, self._propose(drafting, lags))) if drafting else []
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

    def _lags(self, jobs: list[Job]) -> list[int]:
        """Each job's last tokens that go through the first decode pass. Only that pass has a CUDA graph."""
        lengths = [len(job.tokens) for job in jobs]
        longest = self._max_depth + 2
        if max(lengths, default=0) <= longest and sum(lengths) <= self._model.decode_rows:
            return lengths
        # A branch needs the logits after its last accepted token.
        needed = [
            1 + len(job.ask.assumed) - min(each.accepted for each in job.branches) if job.ask and job.branches else 1
            for job in jobs
        ]
        for most in (longest, USUAL_LAG):
            lags = [length if length <= most else least for length, least in zip(lengths, needed, strict=True)]
            if sum(lags) <= self._model.decode_rows:
                break
        return lags

    def _prefill(self, parts: list[tuple[Job, int]]) -> None:
        """Each job's tokens, but for so many at their end."""
        runs = [job.tokens[: len(job.tokens) - lag] for job, lag in parts]
        rows, starts = [job.row.index for job, _ in parts], [job.start for job, _ in parts]
        tokens = upload_array(self._model.device, self._column(runs))
        self._model.extend(Segments(rows, starts, list(map(len, runs)), tokens))

    def _column(self, runs: Sequence[Tokens]) -> Column:
        values = np.frombuffer(b"".join(runs), np.int64)
        # A padding token that only the target has is read as token 0. That can only cost acceptance.
        return values * (values < self._model.vocab_size)

    def _propose(self, jobs: list[Job], lags: list[int]) -> list[torch.Tensor]:
        model, rows, ends = self._model, [job.row.index for job in jobs], [job.start + len(job.tokens) for job in jobs]
        own_rows, own_ends, counts = np.array((rows, ends, lags))
        stops = counts.cumsum()
        first_rows, first_positions = own_rows.repeat(counts), (own_ends - stops).repeat(counts) + np.arange(stops[-1])
        chains = _Chains(jobs, rows, ends, stops - 1, None)
        steps = max([job.ask.depth + 1 if job.branches else job.ask.depth for job in jobs if job.ask])
        if any(job.branches for job in jobs):
            chains = self._branch(chains)
            own_rows, own_ends = np.array((chains.rows, chains.ends))
        later = np.arange(steps - 1)[:, None]
        decodes = Decodes(
            np.concatenate((first_rows, *repeat(own_rows, steps - 1))),
            np.concatenate((first_positions, own_ends + later), None),
            [len(first_rows), *repeat(len(own_rows), steps - 1)],
        )
        tokens = self._column([job.tokens[-lag:] for job, lag in zip(jobs, lags, strict=True)])
        ranks = [] if chains.ranks is None else [np.array(chains.ranks)]
        shared = self._shared_pages(jobs) if ranks else None
        self._update_sampling(jobs)
        if self._replay and not shared and (noise := self._sampling.noise_columns(*_noise_places(chains), steps)):
            widths = np.array([len(job.branches) or 1 for job in jobs])
            groups = _groups(counts, first_positions), _groups(widths, own_ends)
            inputs = RoundInputs(tokens, chains.sources, ranks[0] if ranks else tokens[:0], *noise, *groups)
            if results := self._replay(decodes, inputs):
                return results
        passes, on_device = model.prepare(decodes, tokens, chains.sources, *ranks)
        if shared:
            passes[0] = partial(self._then_copy, passes[0], *shared)
        return self._draft(passes, self._sampler(chains), *on_device)

    def _captured_round(
        self, passes: Sequence[Pass], inputs: RoundInputs[torch.Tensor], is_ranked: bool
    ) -> list[torch.Tensor]:
        sampler = self._sampling.static_sampler(inputs.samplings, inputs.keys)
        return self._draft(passes, sampler, inputs.tokens, inputs.sources, inputs.ranks if is_ranked else None)

    def _branch(self, trunks: _Chains) -> _Chains:
        """Give each branch of a lookahead its row. It shares the slots of its request's context."""
        jobs, rows, ends, sources, ranks, forks, parents = [], [], [], [], [], [], []
        for job, row, end, source in zip(trunks.jobs, trunks.rows, trunks.ends, trunks.sources.tolist(), strict=True):
            num_assumed = len(job.ask.assumed) if job.ask else 0
            for accepted, rank, fork in job.branches or [Branch(num_assumed, 0, None)]:
                jobs.append(job)
                rows.append(fork.index if fork else row)
                ends.append(end - num_assumed + accepted)
                sources.append(source - num_assumed + accepted)
                ranks.append(rank)
                if fork:
                    forks.append(fork)
                    parents.append(row)
        if forks:
            self._model.fork(forks, parents)
        return _Chains(jobs, rows, ends, np.array(sources), ranks)

    def _shared_pages(self, jobs: list[Job]) -> tuple[torch.Tensor, torch.Tensor] | None:
        """A fork that parts from its request inside a page needs a copy of that page. Returns both sets of slots."""
        spans = [
            (job.row.index, fork.index, fork.start, width)
            for job in jobs
            for accepted, _, fork in job.branches
            if fork and (width := len(job.request.tokens) + accepted - fork.start)
        ]
        if not spans:
            return None
        parents, rows, starts, widths = map(list, zip(*spans, strict=True))
        return self._model.slots(parents, starts, widths), self._model.slots(rows, starts, widths)

    def _then_copy(self, run: Pass, source: torch.Tensor, sink: torch.Tensor, tokens: torch.Tensor) -> torch.Tensor:
        logits, planes = run(tokens), self._planes
        staging = torch.empty((len(source), *planes.token_shape), dtype=torch.uint8, device=planes.device)
        gather_kv(planes, source, staging)
        scatter_kv(planes, sink, staging)
        return logits

    @cached_property
    def _planes(self) -> KVPlanes:
        return self._model.kv_planes()

    def _update_sampling(self, jobs: list[Job]) -> None:
        """Penalties count the tokens that have been committed since each request's last draft."""
        new: list[tuple[int, Sampling, Tokens]] = []
        counted: dict[int, Tokens] = {}
        has_penalties = self._sampling.has_penalties
        for job in jobs:
            request, owner = job.request, self._owners.get(row := job.row.index)
            sampling = request.sampling
            if owner is None or owner[0]() is not request:
                new.append((row, sampling, request.tokens[sampling.prompt_length - sampling.skipped :]))
            elif has_penalties and sampling.has_penalties:
                counted[row] = request.tokens[owner[1] :]
            else:
                continue
            self._owners[row] = ref(request), len(request.tokens)
        if new:
            self._sampling.assign(*map(list, zip(*new, strict=True)))
        if counted:
            self._sampling.count(list(counted), list(counted.values()))

    def _sampler(self, chains: _Chains) -> Sampler:
        if self._sampling.are_all_greedy:
            return Sampler()
        pairs = zip(chains.jobs, chains.ends, strict=True)
        assumed = [job.ask.assumed[: end - len(job.request.tokens)] for job, end in pairs if job.ask]
        return self._sampling.sampler(*_noise_places(chains), None, assumed)

    def _read(self, jobs: list[Job], tables: list[torch.Tensor], stopwatch: Stopwatch) -> tuple[list[Draft], float]:
        seconds = stopwatch.seconds()
        chains = tables[0].tolist() if tables else []
        confidences = tables[1].tolist() if tables[1:] else [[] for _ in chains]
        found, steps = zip(chains, confidences, strict=True), len(chains[0]) if chains else 0
        if all(job.ask and job.ask.depth == steps for job in jobs):
            return list(found), seconds
        drafts: list[Draft] = []
        for job in jobs:
            depth = job.ask.depth + bool(job.branches) if job.ask else 0
            own: Iterable[Draft] = islice(found, len(job.branches) or 1) if job.ask else [([], [])]
            drafts += [(tokens[:depth], chances[:depth]) for tokens, chances in own]
        return drafts, seconds


def _groups(sizes: Column, positions: Column) -> Column:
    """For runs of rows of these sizes, whose own tokens begin at `positions`."""
    firsts = sizes.cumsum() - sizes
    before = np.arange(len(positions)) - firsts.repeat(sizes)
    return np.array((before, sizes.repeat(sizes) - 1 - before, np.minimum.reduceat(positions, firsts).repeat(sizes)))


def _noise_places(chains: _Chains) -> tuple[list[int], list[int]]:
    """Each chain's row of the sampling state, and the position of its first token as the target counts it."""
    positions = [end + job.request.sampling.skipped for job, end in zip(chains.jobs, chains.ends, strict=True)]
    return [job.row.index for job in chains.jobs], positions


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
