"""Proposals from a head. Its position `i` has the target's feature `i`, and the token after that one."""

from collections.abc import Callable
from functools import partial

import numpy as np
import torch

from sglang_nebula.draft.drafter import Pending
from sglang_nebula.draft.model_proposer import Chains, ModelProposer, prefill_parts
from sglang_nebula.kv.streams import Stopwatch, download
from sglang_nebula.launch.deployment import Deployment
from sglang_nebula.policy.worker.drafter import Job
from sglang_nebula.policy.worker.slots import Row
from sglang_nebula.pooled_heads.features import FeatureReader, Wanted
from sglang_nebula.sampling.transfer import upload_array
from sglang_nebula.worker.model import Model, Segments, by_token
from sglang_nebula.worker.ranges import marked

# It computes and stores a block head's KV, from features, their positions and their slots.
WriteKv = Callable[[torch.Tensor, torch.Tensor, torch.Tensor], None]


class _HeadProposer(ModelProposer):
    def __init__(self, model: Model, reader: FeatureReader, deployment: Deployment) -> None:
        policy, self._reader = deployment.policy, reader
        super().__init__(model, policy.depth, deployment.target_vocab_size, confidences=policy.selective)


class ChainProposer(_HeadProposer):
    """For EAGLE and MTP. A pass reads a row of `states` for each token, and leaves its own hidden state there."""

    def __init__(self, model: Model, reader: FeatureReader, deployment: Deployment, states: torch.Tensor) -> None:
        self._states, self._carry = states, self._keep_rows
        super().__init__(model, reader, deployment)

    def _keep_rows(self, rows: torch.Tensor) -> None:
        self._states[: len(rows)] = self._states.index_select(0, rows)

    def _lags(self, jobs: list[Job]) -> list[int]:
        """Assumed tokens have no features, and so cannot be in a prefill."""
        least = [1 + _num_assumed(job) for job in jobs]
        pairs = zip((len(job.tokens) for job in jobs), least, strict=True)
        lags = [length if length <= each + self._max_depth else each for length, each in pairs]
        return lags if sum(lags) <= self._model.decode_rows else least

    def _catch_up(self, jobs: list[Job], drafting: list[Job], lags: list[int]) -> None:
        """It also leaves the inputs of the first decode pass in `states`."""
        early = [Wanted(job, job.start, _end(job) - lag) for job, lag in prefill_parts(jobs, drafting, lags)]
        pairs = zip(drafting, lags, strict=True)
        late = [Wanted(job, _end(job) - lag, _end(job) - _num_assumed(job)) for job, lag in pairs]
        features, count = self._reader.read(early + late), sum(end - start for _, start, end in early)
        self._states[:count] = features[:count]
        super()._catch_up(jobs, drafting, lags)
        if any(map(_num_assumed, drafting)):
            self._stand_in(late, lags, features[count:])
        else:
            self._states[: sum(lags)] = features[count:]

    def _stand_in(self, known: list[Wanted], lags: list[int], features: torch.Tensor) -> None:
        """An assumed token reads the head's own hidden state of the position before. Each pass settles one more."""
        device, states, jobs = self._model.device, self._states[: sum(lags)], [each.job for each in known]
        firsts, counts = (np.cumsum(lags) - lags).tolist(), [end - start for _, start, end in known]
        places = upload_array(device, by_token(firsts, firsts, counts)[1])
        tokens = upload_array(device, self._column([job.tokens[-lag:] for job, lag in zip(jobs, lags, strict=True)]))
        segments = Segments([job.row.index for job in jobs], [each.start for each in known], lags, tokens)
        states[places] = features
        for _ in range(max(map(_num_assumed, jobs))):
            self._model.decode(segments)
            states.copy_(states.roll(1, 0))
            states[places] = features


class BlockProposer(_HeadProposer):
    """For DFlash. Its KV is projected from the features, and one pass fills in a block of masks."""

    def __init__(self, model: Model, reader: FeatureReader, deployment: Deployment, write_kv: WriteKv) -> None:
        super().__init__(model, reader, deployment)
        assert deployment.head
        self._write_kv, self._mask_token = write_kv, deployment.head.mask_token

    @marked("nebula.draft")
    def launch(self, jobs: list[Job]) -> Pending:
        stopwatch = Stopwatch(self._model.device)
        features = self._reader.read([Wanted(job, job.start, _end(job)) for job in jobs])
        self._store([job.row for job in jobs], [job.start for job in jobs], [len(job.tokens) for job in jobs], features)
        drafting = [job for job in jobs if job.ask]
        tables = list(map(download, self._fill_blocks(drafting))) if drafting else []
        stopwatch.stop()
        return Pending(stopwatch.has_ended, partial(self._read, jobs, tables, stopwatch))

    def rehearse_prefill(self, row: Row, num_tokens: int) -> None:
        self._store([row], [0], [num_tokens], self._reader.zeros(num_tokens))

    def _store(self, rows: list[Row], starts: list[int], widths: list[int], features: torch.Tensor) -> None:
        model, indices = self._model, [row.index for row in rows]
        model.map_slots(rows)
        positions = upload_array(model.device, by_token(indices, starts, widths)[1])
        self._write_kv(features, positions, model.slots(indices, starts, widths))

    def _fill_blocks(self, jobs: list[Job]) -> list[torch.Tensor]:
        model, width = self._model, self._model.verify_width
        chains = Chains(jobs, [job.row.index for job in jobs], list(map(_end, jobs)), np.arange(len(jobs)))
        blocks = np.full((len(jobs), width), self._mask_token)
        blocks[:, 0] = self._column([job.tokens[-1:] for job in jobs])
        tokens, sources = upload_array(model.device, blocks), upload_array(model.device, chains.sources)
        logits = model.verify(Segments(chains.rows, chains.ends, [width] * len(jobs), tokens.view(-1)))
        depth = max(job.ask.depth for job in jobs if job.ask)
        self._update_sampling(jobs)
        columns = [partial(_column_of, logits, index) for index in range(1, 1 + depth)]
        return self._draft(columns, self._sampler(chains), tokens, sources)


def _column_of(logits: torch.Tensor, index: int, tokens: torch.Tensor) -> torch.Tensor:
    return logits[:, index].contiguous()


def _end(job: Job) -> int:
    return job.start + len(job.tokens)


def _num_assumed(job: Job) -> int:
    return len(job.ask.assumed) if job.ask else 0
