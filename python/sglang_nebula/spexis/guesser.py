"""The work of the first stage, which guesses the next tokens."""

import torch

from sglang_nebula.heads.adapter import Adapter
from sglang_nebula.heads.copying import CopyingAdapter
from sglang_nebula.heads.length import LengthPredictor
from sglang_nebula.kv.streams import upload
from sglang_nebula.spexis.messages import Guessed
from sglang_nebula.spexis.stage import Choices, Passed, SamplingStage, Shard


class Guesser(SamplingStage):
    """It samples as the last stage will, with the same noise. So a guess that is close is usually the same token."""

    is_first = True

    def __init__(
        self, shard: Shard, num_rows: int, num_slots: int, adapter: Adapter | None, predictor: LengthPredictor | None
    ) -> None:
        super().__init__(shard, num_rows)
        self._adapter, self._predictor = adapter, predictor
        if adapter:
            # By slot, so that they follow KV into the prefix cache.
            self._memory = adapter.key_value.weight.new_zeros(num_slots, adapter.shape.memory_width)
            self._tokens = torch.zeros(num_slots, dtype=torch.int64, device=shard.device)

    def finish(self, passed: Passed, choices: Choices) -> None:
        self._latest = passed
        if self._adapter:
            self._memory[passed.slots] = self._adapter.remember(passed.values)
            self._tokens[passed.slots] = passed.tokens.long()

    def guess(self, indices: list[int], choices: Choices) -> Guessed:
        guessed, states = Guessed(), self._latest.values
        hints = self._predictor.ends_within(states) if self._predictor else None
        if indices:
            logits = self._logits(states[upload(indices, states.device)], choices)
            no_proposals = torch.empty((len(indices), 0), dtype=torch.int64, device=states.device)
            tokens = self._sampling.sampler(*choices).sample(logits[:, None], no_proposals)[:, :1]
            confidences = logits.softmax(-1).gather(1, tokens).nan_to_num()
            guessed.tokens, guessed.confidences = tokens[:, 0].tolist(), confidences[:, 0].tolist()
        if hints is not None:
            guessed.ends_within = hints.tolist()
        return guessed

    def _logits(self, states: torch.Tensor, choices: Choices) -> torch.Tensor:
        if (adapter := self._adapter) is None:
            return self.shard.head(states)
        distances = torch.arange(min(adapter.shape.window, max(choices.positions)) - 1, -1, -1, device=states.device)
        rows, ends = upload([choices.rows, choices.positions], states.device)
        positions = ends[:, None] - 1 - distances
        slots = self.shard.slot_table[rows[:, None], positions.clamp(min=0)]
        inputs = states[:, None], self._memory[slots], torch.where(positions < 0, -1, distances)[:, None]
        if not isinstance(adapter, CopyingAdapter):
            return self.shard.head(adapter(*inputs)[:, 0].to(states.dtype))
        tokens = self._tokens[slots]
        chances = adapter.chances(*inputs, tokens.masked_fill(positions < 0, -1))
        return adapter.logits(*chances, tokens, self.shard.vocab_size)[:, 0]
