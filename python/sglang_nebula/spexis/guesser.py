"""The work of a pipeline's stages before the last, whose own is a `Verifier`'s."""

from typing import Protocol

import torch

from sglang_nebula.core.messages import Outcome
from sglang_nebula.heads.adapter import Adapter
from sglang_nebula.kv.streams import upload
from sglang_nebula.heads.hints import LengthHints
from sglang_nebula.worker.model import Segment
from sglang_nebula.worker.sampling import Sampler
from sglang_nebula.worker.sequences import Job
from sglang_nebula.worker.verifier import split_passes


class Shard(Protocol):
    device: torch.device
    slot_table: torch.Tensor  # by a sequence's row and a position

    def pass_on(self, segments: list[Segment], *, is_prefill: bool) -> tuple[torch.Tensor, torch.Tensor]:
        """Run its layers, and start sending to the next stage. Returns each token's residual stream and slot."""

    def head(self, states: torch.Tensor) -> torch.Tensor:
        """Logits, by the model's final norm and head. Only the first stage has them."""


class Relay:
    def __init__(self, shard: Shard) -> None:
        self._shard = shard

    @torch.inference_mode()
    def __call__(self, jobs: list[Job]) -> list[Outcome]:
        for each, is_prefill in zip(split_passes(jobs), (True, False), strict=True):
            if each.jobs:
                self._shard.pass_on(each.segments, is_prefill=is_prefill)
        return []


class Guesser:
    """It samples as the last stage will, with the same noise. So a guess that is close is usually the same token."""

    def __init__(self, shard: Shard, num_slots: int, adapter: Adapter | None, hints: LengthHints | None) -> None:
        self._shard = shard
        self._adapter = adapter
        self._hints = hints
        if adapter:
            # By slot, so that it follows KV into the prefix cache.
            self._memory = adapter.key_value.weight.new_zeros(num_slots + 1, adapter.key_value.out_features)

    @torch.inference_mode()
    def __call__(self, jobs: list[Job]) -> list[Outcome]:
        prefills, rounds = split_passes(jobs)
        if prefills.jobs:
            self._pass_on(prefills.segments, is_prefill=True)
        outcomes = [Outcome(job.work.epoch, []) for job in rounds.jobs]
        if not outcomes:
            return []
        states = self._pass_on(rounds.segments, is_prefill=False)
        if rows := [row for row, job in enumerate(rounds.jobs) if job.work.depth]:
            guesses = self._guess([rounds.jobs[row] for row in rows], states[upload(rows, states.device)])
            for row, (token, confidence) in zip(rows, guesses, strict=True):
                outcomes[row].tokens, outcomes[row].confidences = [int(token)], [confidence]
        return self._hints.read(rounds.jobs, outcomes) if self._hints else outcomes

    def _pass_on(self, segments: list[Segment], *, is_prefill: bool) -> torch.Tensor:
        states, slots = self._shard.pass_on(segments, is_prefill=is_prefill)
        if self._adapter:
            self._memory[slots] = self._adapter.remember(states)
        if self._hints and not is_prefill:
            self._hints.write(states, slots)
        return states

    def _guess(self, jobs: list[Job], states: torch.Tensor) -> list[list[float]]:
        """A token for each, and its probability."""
        device = states.device
        logits = self._shard.head(self._adapt(self._adapter, jobs, states) if self._adapter else states)
        no_proposals = torch.empty((len(jobs), 0), dtype=torch.int64, device=device)
        tokens = Sampler(jobs, 1, logits.shape[-1], device).sample(logits[:, None], no_proposals)[:, :1]
        confidences = logits.softmax(-1).gather(1, tokens).nan_to_num()
        guesses: list[list[float]] = torch.cat((tokens.double(), confidences.double()), dim=1).tolist()
        return guesses

    def _adapt(self, adapter: Adapter, jobs: list[Job], states: torch.Tensor) -> torch.Tensor:
        device = states.device
        distances = torch.arange(min(adapter.shape.window, max(job.end for job in jobs)), device=device)
        positions = upload([job.end - 1 for job in jobs], device)[:, None] - distances
        slots = self._shard.slot_table[
            upload([job.sequence.row for job in jobs], device)[:, None], positions.clamp(min=0)
        ]
        seen = torch.where(positions < 0, -1, distances)
        adapted: torch.Tensor = adapter(states[:, None], self._memory[slots], seen[:, None])
        return adapted[:, 0].to(states.dtype)
