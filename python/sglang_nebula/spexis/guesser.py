"""The work of the stages before the last."""

import torch

from sglang_nebula.heads.adapter import Adapter
from sglang_nebula.heads.hints import LengthHints
from sglang_nebula.kv.streams import upload
from sglang_nebula.sampling.rows import SamplingRows
from sglang_nebula.spexis.messages import Guess
from sglang_nebula.spexis.sequences import Job, sampler_for, split_passes
from sglang_nebula.spexis.shard import Shard


class MiddleStage:
    def __init__(self, shard: Shard) -> None:
        self._shard = shard

    @torch.inference_mode()
    def __call__(self, jobs: list[Job]) -> None:
        for each, is_prefill in zip(split_passes(jobs), (True, False), strict=True):
            if each:
                self._shard.pass_on(each, is_prefill=is_prefill)


class Guesser:
    """It samples as the last stage will, with the same noise. So a guess that is close is usually the same token."""

    def __init__(
        self, shard: Shard, sampling: SamplingRows, num_slots: int, adapter: Adapter | None, hints: LengthHints | None
    ) -> None:
        self._shard = shard
        self._sampling = sampling
        self._adapter = adapter
        self._hints = hints
        if adapter:
            # By slot, so that it follows KV into the prefix cache.
            self._memory = adapter.key_value.weight.new_zeros(num_slots + 1, adapter.key_value.out_features)

    @torch.inference_mode()
    def __call__(self, jobs: list[Job]) -> list[Guess]:
        prefills, rounds = split_passes(jobs)
        if prefills:
            self._pass_on(prefills, is_prefill=True)
        if not rounds:
            return []
        states, slots = self._pass_on(rounds, is_prefill=False)
        guesses = [Guess(job.work.epoch) for job in rounds]
        if rows := [row for row, job in enumerate(rounds) if job.work.wants_guess]:
            chosen = self._guess([rounds[row] for row in rows], states[upload(rows, states.device)])
            for row, (token, confidence) in zip(rows, chosen, strict=True):
                guesses[row].token, guesses[row].confidence = int(token), confidence
        if self._hints:
            self._hints.write(states, slots)
            for guess, hint in zip(guesses, self._hints.at(slots).tolist(), strict=True):
                guess.ends_within = hint
        return guesses

    def _pass_on(self, jobs: list[Job], *, is_prefill: bool) -> tuple[torch.Tensor, torch.Tensor]:
        states, slots = self._shard.pass_on(jobs, is_prefill=is_prefill)
        if self._adapter:
            self._memory[slots] = self._adapter.remember(states)
        return states, slots

    def _guess(self, jobs: list[Job], states: torch.Tensor) -> list[list[float]]:
        """A token for each, and its probability."""
        logits = self._shard.head(self._adapt(self._adapter, jobs, states) if self._adapter else states)
        no_proposals = torch.empty((len(jobs), 0), dtype=torch.int64, device=states.device)
        tokens = sampler_for(jobs, self._sampling).sample(logits[:, None], no_proposals)[:, :1]
        confidences = logits.softmax(-1).gather(1, tokens).nan_to_num()
        guesses: list[list[float]] = torch.cat((tokens.double(), confidences.double()), dim=1).tolist()
        return guesses

    def _adapt(self, adapter: Adapter, jobs: list[Job], states: torch.Tensor) -> torch.Tensor:
        device = states.device
        distances = torch.arange(min(adapter.shape.window, max(job.work.end for job in jobs)), device=device)
        positions = upload([job.work.end - 1 for job in jobs], device)[:, None] - distances
        rows = upload([job.sequence.row.index for job in jobs], device)
        slots = self._shard.slot_table[rows[:, None], positions.clamp(min=0)]
        seen = torch.where(positions < 0, -1, distances)
        adapted: torch.Tensor = adapter(states[:, None], self._memory[slots], seen[:, None])
        return adapted[:, 0].to(states.dtype)
