"""Proposals from a small model. A batch's steps are queued back to back, and only their end is waited for."""

from collections.abc import Callable, Iterable, Sequence
from functools import cached_property, partial
from itertools import islice, repeat
from typing import NamedTuple
from weakref import ref

import numpy as np
import torch
from msgspec.structs import replace

from sglang_nebula.draft.chains import ChainDrafter
from sglang_nebula.draft.drafter import Pending
from sglang_nebula.kv.records import Records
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
from sglang_nebula.worker.model import Decodes, Model, Pass, RoundInputs, RoundShifts, Segments, Verdicts
from sglang_nebula.worker.ranges import marked
from sglang_nebula.worker.transfers import Transfers


class Chains(NamedTuple):
    """A round's chains, in the order of their jobs."""

    jobs: list[Job]
    rows: list[int]
    ends: list[int]  # the position of each one's first token
    sources: Column  # the row of the first pass whose logits choose that token
    ranks: list[int] | None = None


class ModelProposer:
    _carry: Callable[[torch.Tensor], None] | None = None

    def __init__(self, model: Model, max_depth: int, target_vocab_size: int, *, confidences: bool = False) -> None:
        self._model, self._max_depth = model, max_depth
        # The two vocabularies may differ by padding, and a token that the target lacks must not be proposed.
        self._vocab_size = min(model.vocab_size, target_vocab_size)
        self._sampling = SamplingRows(model.decode_rows, self._vocab_size, model.device)
        self._draft = ChainDrafter(self._vocab_size, model.agree, confidences, self._carry)
        # By row: whose sampling state it holds, and how many of that request's tokens it has counted.
        self._owners: dict[int, tuple[ref[DraftRequest], int]] = {}
        self._replay = model.capture_rounds(self._captured_round)

    @marked("nebula.draft")
    def launch(self, jobs: list[Job]) -> Pending:
        """It catches up with each job's tokens, and then proposes."""
        stopwatch = Stopwatch(self._model.device)
        drafting = [job for job in jobs if job.ask]
        lags = self._lags(drafting)
        self._catch_up(jobs, drafting, lags)
        tables = list(map(download, self._propose(drafting, lags))) if drafting else []
        stopwatch.stop()
        return Pending(stopwatch.has_ended, partial(self._read, jobs, tables, stopwatch))

    @marked("nebula.draft")
    def launch_queued(self, jobs: list[Job], verdicts: Verdicts) -> tuple[Pending, torch.Tensor | None]:
        """Behind a verification on the same stream. It also returns the proposals, `[drafting jobs, passes]`."""
        stopwatch = Stopwatch(self._model.device)
        drafting = [job for job in jobs if job.ask]
        self._catch_up(jobs, drafting, [1] * len(drafting))
        tables = self._replay_queued(drafting, verdicts.on_device) if drafting else []
        if tables is None:  # the host prepares each pass, so it has to wait for the verdicts
            known = list(map(_after_verdict, drafting, _runs(drafting, verdicts)))
            tables = self._propose(known, self._lags(known))
        proposals, on_host = tables[0].clone() if tables else None, list(map(download, tables))
        stopwatch.stop()

        def read() -> tuple[list[Draft], float]:
            drafts, seconds = self._read(jobs, on_host, stopwatch)
            runs = iter(_runs(drafting, verdicts))
            pairs = zip(jobs, drafts, strict=True)
            return [(next(runs) + tokens if job.ask else [], chances) for job, (tokens, chances) in pairs], seconds

        return Pending(stopwatch.has_ended, read), proposals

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

    def _catch_up(self, jobs: list[Job], drafting: list[Job], lags: list[int]) -> None:
        """Prefill each job's tokens, but for so many at the end of those that draft."""
        self._model.map_slots([job.row for job in jobs])
        if not (parts := prefill_parts(jobs, drafting, lags)):
            return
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
        counts = np.array(lags)
        trunks = chains = Chains(jobs, rows, ends, counts.cumsum() - 1)
        steps = max([job.ask.depth + 1 if job.branches else job.ask.depth for job in jobs if job.ask])
        if any(job.branches for job in jobs):
            chains = self._branch(chains)
        decodes = _decodes(trunks, counts, chains, steps)
        tokens = self._column([job.tokens[-lag:] for job, lag in zip(jobs, lags, strict=True)])
        ranks = [] if chains.ranks is None else [np.array(chains.ranks)]
        shared = self._shared_pages(jobs) if ranks else None
        self._update_sampling(jobs)
        if self._replay and not shared and (noise := self._sampling.noise_columns(*_noise_places(chains), steps)):
            widths = np.array([len(job.branches) or 1 for job in jobs])
            groups = _groups(counts, decodes.positions[: decodes.sizes[0]]), _groups(widths, np.array(chains.ends))
            inputs = RoundInputs(tokens, chains.sources, ranks[0] if ranks else tokens[:0], *noise, *groups)
            if results := self._replay(decodes, inputs, None):
                return results
        passes, on_device = model.prepare(decodes, tokens, chains.sources, *ranks)
        if shared:
            passes[0] = partial(self._then_copy, passes[0], *shared)
        return self._draft(passes, self._sampler(chains), *on_device)

    def _replay_queued(self, jobs: list[Job], verdicts: torch.Tensor) -> list[torch.Tensor] | None:
        """The round is laid out as if no proposal had passed, and the device moves it on. None if no graph fits.

        The first pass has a row for the token before the target's own, which lacks KV if all proposals have passed.
        """
        if self._replay is None:
            return None
        counts, ends = np.full(len(jobs), USUAL_LAG), [len(job.request.tokens) + 1 for job in jobs]
        chains = Chains(jobs, [job.row.index for job in jobs], ends, counts.cumsum() - 1)
        steps, width = max([job.ask.depth for job in jobs if job.ask]), verdicts.shape[1] - 1
        self._update_sampling(jobs)
        if not (noise := self._sampling.noise_columns(*_noise_places(chains), steps + width - 1)):
            return None
        columns = np.array([(job.verdict, job.request.tokens[-1]) for job in jobs], np.int64)
        on_device = upload_array(self._model.device, np.concatenate((columns, noise[1].T), 1))
        own = verdicts.index_select(0, on_device[:, 0])
        places = own[:, -1:] + torch.arange(max(steps, USUAL_LAG), device=own.device)
        tokens = torch.cat((on_device[:, 1:2], own[:, :-1]), 1).gather(1, places[:, :USUAL_LAG]).flatten()
        keys = on_device[:, 2:].gather(1, places[:, :steps]).T
        shifts = RoundShifts(own[:, -1], tokens * (tokens < self._model.vocab_size), keys)
        decodes, nothing = _decodes(chains, counts, chains, steps), counts[:0]
        groups = _groups(counts, decodes.positions[: decodes.sizes[0]]), _groups(counts // USUAL_LAG, np.array(ends))
        inputs = RoundInputs(nothing, chains.sources, nothing, noise[0], noise[1][:0], *groups)
        return self._replay(decodes, inputs, shifts)

    def _captured_round(
        self, passes: Sequence[Pass], inputs: RoundInputs[torch.Tensor], is_ranked: bool
    ) -> list[torch.Tensor]:
        sampler = self._sampling.static_sampler(inputs.samplings, inputs.keys)
        return self._draft(passes, sampler, inputs.tokens, inputs.sources, inputs.ranks if is_ranked else None)

    def _branch(self, trunks: Chains) -> Chains:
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
        return Chains(jobs, rows, ends, np.array(sources), ranks)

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
        logits, records = run(tokens), self._records
        staging = torch.empty((len(source), records.num_bytes), dtype=torch.uint8, device=records.device)
        records.gather(records.locate(source), staging)
        records.scatter(records.locate(sink), staging)
        return logits

    @cached_property
    def _records(self) -> Records:
        return self._model.records().tokens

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

    def _sampler(self, chains: Chains) -> Sampler:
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


def prefill_parts(jobs: list[Job], drafting: list[Job], lags: list[int]) -> list[tuple[Job, int]]:
    """The jobs in a batch's prefill pass, each with the number of its last tokens that are left out."""
    parts = [(job, 0) for job in jobs if not job.ask] if len(drafting) < len(jobs) else []
    return parts + [(job, lag) for job, lag in zip(drafting, lags, strict=True) if lag < len(job.tokens)]


def _decodes(trunks: Chains, counts: Column, chains: Chains, steps: int) -> Decodes:
    """The first pass has so many of each trunk's last tokens, and each later one a row for each chain."""
    (rows, ends), (own_rows, own_ends) = (np.array((each.rows, each.ends)) for each in (trunks, chains))
    stops = counts.cumsum()
    first_positions = (ends - stops).repeat(counts) + np.arange(stops[-1])
    return Decodes(
        np.concatenate((rows.repeat(counts), *repeat(own_rows, steps - 1))),
        np.concatenate((first_positions, own_ends + np.arange(steps - 1)[:, None]), None),
        [len(first_positions), *repeat(len(own_rows), steps - 1)],
    )


def _runs(jobs: list[Job], verdicts: Verdicts) -> list[list[int]]:
    """The new tokens of each queued job's request. It waits for them."""
    table = verdicts.read()
    return [table[job.verdict][: table[job.verdict][-1] + 1] for job in jobs if job.verdict is not None]


def _after_verdict(job: Job, run: list[int]) -> Job:
    """A queued job as an ordinary one. Its row has the KV of all but the last of the tokens that it had assumed."""
    assert job.ask
    length, assumed = len(job.request.tokens), pack(run)
    start = min(length + len(run), job.start + len(job.tokens)) - 1
    tokens = (job.request.tokens[-1:] + assumed)[start - length + 1 :]
    return Job(job.request, job.row, start, tokens, replace(job.ask, assumed=assumed))


def _groups(sizes: Column, positions: Column) -> Column:
    """For runs of rows of these sizes, whose own tokens begin at `positions`."""
    firsts = sizes.cumsum() - sizes
    before = np.arange(len(positions)) - firsts.repeat(sizes)
    return np.array((before, sizes.repeat(sizes) - 1 - before, np.minimum.reduceat(positions, firsts).repeat(sizes)))


def _noise_places(chains: Chains) -> tuple[list[int], list[int]]:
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
