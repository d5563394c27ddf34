"""Proposals from a model with recurrent layers. Their state cannot be cut back to the tokens that were accepted.

So each round saves it after the committed tokens and puts it back after the proposals, and the next computes the
accepted ones again. Such a drafter drafts neither ahead nor queued.
"""

from functools import partial
from itertools import repeat
from typing import Protocol

import numpy as np
import torch

from sglang_nebula.draft.drafter import Pending
from sglang_nebula.draft.model_proposer import Chains, ModelProposer
from sglang_nebula.kv.streams import Stopwatch, download
from sglang_nebula.policy.worker.drafter import Job
from sglang_nebula.sampling.transfer import upload_array
from sglang_nebula.worker.model import Decodes, Model, Segments
from sglang_nebula.worker.ranges import marked


class States(Protocol):
    """The recurrent state of each row, and a spare copy of it."""

    def clear(self, rows: torch.Tensor) -> None: ...
    def save(self, rows: torch.Tensor) -> None: ...
    def put_back(self, rows: torch.Tensor) -> None: ...


class RecurrentProposer(ModelProposer):
    def __init__(
        self, model: Model, states: States, max_depth: int, target_vocab_size: int, *, confidences: bool = False
    ) -> None:
        super().__init__(model, max_depth, target_vocab_size, confidences=confidences)
        self._states = states

    @marked("nebula.draft")
    def launch(self, jobs: list[Job]) -> Pending:
        model, stopwatch = self._model, Stopwatch(self._model.device)
        model.map_slots([job.row for job in jobs])
        if fresh := [job.row.index for job in jobs if not job.start]:
            self._states.clear(upload_array(model.device, np.array(fresh)))
        runs = [job.tokens for job in jobs]
        rows, starts = [job.row.index for job in jobs], [job.start for job in jobs]
        logits = model.extend(
            Segments(rows, starts, list(map(len, runs)), upload_array(model.device, self._column(runs)))
        )
        tables = list(map(download, self._continue(jobs, logits))) if any(job.ask for job in jobs) else []
        stopwatch.stop()
        return Pending(stopwatch.has_ended, partial(self._read, jobs, tables, stopwatch))

    def _continue(self, batch: list[Job], logits: torch.Tensor) -> list[torch.Tensor]:
        """From the `logits` after each job's tokens, for those that draft."""
        jobs, sources = [job for job in batch if job.ask], np.flatnonzero([job.ask is not None for job in batch])
        chains = Chains(jobs, [job.row.index for job in jobs], [job.start + len(job.tokens) for job in jobs], sources)
        rows, later = np.array(chains.rows), max(job.ask.depth for job in jobs if job.ask) - 1
        positions = (np.array(chains.ends) + np.arange(later)[:, None]).ravel()
        decodes = Decodes(np.tile(rows, later), positions, list(repeat(len(jobs), later)))
        passes = self._model.prepare(decodes)[0] if later else []
        own_rows, own_sources = upload_array(self._model.device, np.array((rows, sources))).unbind()
        self._update_sampling(jobs)
        self._states.save(own_rows)
        tables = self._draft([lambda tokens: logits, *passes], self._sampler(chains), own_rows, own_sources)
        self._states.put_back(own_rows)
        return tables
