"""An adapter that can also copy a token from its context, as a pointer network does.

Much of a reply repeats its prompt or itself. Copying those tokens takes few weights, and so little data to learn.
They cover most of the rare ones too, so the adapter has an output layer of only the common ones, which is far cheaper
than the model's.
"""

import torch
from torch import nn
from torch.nn.functional import linear, pad

from sglang_nebula.heads.adapter import Adapter
from sglang_nebula.heads.exit_state import unit_rms
from sglang_nebula.heads.format import AdapterShape

# A token's score for being copied starts low, and rises with each of the tokens before it that match the latest ones.
_FIRST_GATES = (-6.0, 2.0, 1.5, 1.0, 0.5)
_LONGEST_MATCH = len(_FIRST_GATES) - 1
_LEAST_CHANCE = 1e-9  # so that a token which a grammar forces is still guessed


class CopyingAdapter(Adapter):
    vocabulary: torch.Tensor
    output_rows: torch.Tensor  # of the model's head for those tokens, with its final norm's weights in them

    def __init__(self, hidden_size: int, shape: AdapterShape) -> None:
        super().__init__(hidden_size, shape)
        assert shape.copying
        self._key_dim = key_dim = shape.copying.key_dim
        self.copy_keys = nn.Linear(hidden_size, 2 * key_dim, bias=False)  # for a token itself, and for its successor
        self.copy_query = nn.Linear(hidden_size, key_dim, bias=False)
        self.copy_gates = nn.Linear(hidden_size, len(_FIRST_GATES))
        nn.init.zeros_(self.copy_gates.weight)
        self.copy_gates.bias.data = torch.tensor(_FIRST_GATES)
        self.register_buffer("vocabulary", torch.zeros(shape.copying.vocabulary, dtype=torch.int64))
        self.register_buffer("output_rows", torch.zeros(shape.copying.vocabulary, hidden_size, dtype=torch.bfloat16))

    def remember(self, hidden: torch.Tensor) -> torch.Tensor:
        features = self.standardize(hidden)
        return torch.cat((self.key_value(features), self.copy_keys(features)), dim=-1)

    def chances(
        self, hidden: torch.Tensor, memory: torch.Tensor, distances: torch.Tensor, tokens: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Of the next token being each of `vocabulary`, and of its being a copy of each of `tokens[:, 1:]`.

        `tokens`, `[rows, keys]`, are those of `memory`. They are in the order of the text, and end with the queries'.
        """
        attention, own, successor = memory.split((2 * self.shape.head_dim, self._key_dim, self._key_dim), dim=-1)
        stream = unit_rms(self(hidden, attention, distances)).to(memory.dtype)
        scores = (self.copy_query(stream) @ (own[:, 1:] + successor[:, :-1]).mT).float() * self._key_dim**-0.5

        endings = pad(tokens, (_LONGEST_MATCH - 1, 0), value=-1).unfold(1, _LONGEST_MATCH, 1).flip(-1)
        in_window = distances[..., :-1, None] + torch.arange(_LONGEST_MATCH, device=tokens.device) < self.shape.window
        matches = ((endings[:, -hidden.shape[1] :, None] == endings[:, None, :-1]) & in_window).cumprod(-1)
        gates = self.copy_gates(stream).float()
        scores = scores + gates[..., :1] + (matches * gates[:, :, None, 1:]).sum(-1)

        is_seen = (distances >= 0) & (distances < self.shape.window)
        scores = scores.masked_fill(~(is_seen[..., 1:] & is_seen[..., :-1]), -torch.inf)
        shares = pad(scores, (1, 0)).softmax(-1)  # the first is for not copying
        named = self.score_vocabulary(stream).float().softmax(-1)
        return named * shares[..., :1], shares[..., 1:]

    def score_vocabulary(self, stream: torch.Tensor) -> torch.Tensor:
        return linear(stream, self.output_rows.to(stream.dtype))

    def logits(self, named: torch.Tensor, copied: torch.Tensor, tokens: torch.Tensor, vocab_size: int) -> torch.Tensor:
        """`[rows, queries, vocab]`, from `chances`."""
        chances = named.new_full((*named.shape[:2], vocab_size), _LEAST_CHANCE).index_add_(2, self.vocabulary, named)
        return chances.scatter_add_(2, tokens[:, None, 1:].expand_as(copied), copied).log_()
