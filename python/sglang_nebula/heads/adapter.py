"""Spexis's drafting adapter: a linear layer and an attention layer, before the model's norm and head.

Attention has one KV head and a window, so it adds little to a token's KV, and a step reads a fixed amount of it.
"""

import torch
from torch import nn
from torch.nn.functional import scaled_dot_product_attention

from sglang_nebula.heads.exit_state import Standardize, unit_rms
from sglang_nebula.heads.format import AdapterShape


class Adapter(nn.Module):
    slopes: torch.Tensor

    def __init__(self, hidden_size: int, shape: AdapterShape) -> None:
        super().__init__()
        self.shape = shape
        self.standardize = Standardize(hidden_size)
        self.linear = nn.Linear(hidden_size, hidden_size)
        self.query = nn.Linear(hidden_size, shape.heads * shape.head_dim, bias=False)
        self.key_value = nn.Linear(hidden_size, 2 * shape.head_dim, bias=False)
        self.output = nn.Linear(shape.heads * shape.head_dim, hidden_size, bias=False)
        nn.init.zeros_(self.output.weight)
        # Each head's score falls with distance at a rate of its own, as in ALiBi, so KV holds no position.
        self.register_buffer("slopes", 2.0 ** -torch.linspace(0, 8, shape.heads))

    def remember(self, hidden: torch.Tensor) -> torch.Tensor:
        """`[tokens, memory_width]`: all that later tokens need of these."""
        memory: torch.Tensor = self.key_value(self.standardize(hidden))
        return memory

    def forward(self, hidden: torch.Tensor, memory: torch.Tensor, distances: torch.Tensor) -> torch.Tensor:
        """The input of the final norm, for `hidden` of `[rows, queries, hidden]`.

        `memory` is `[rows, keys, 2 * head_dim]`, and `distances`, `[rows, queries, keys]`, says how far back each
        key lies. One that is negative, or past the window, is not seen.
        """
        features = self.standardize(hidden)
        stream = self.linear(features)
        rows, width, _ = stream.shape
        # With one KV head, the query heads are just more queries.
        queries = self.query(unit_rms(stream).to(stream.dtype)).view(rows, 1, -1, self.shape.head_dim)
        keys, values = memory.unsqueeze(1).chunk(2, dim=-1)
        distances = distances.unsqueeze(2)
        unseen = (distances < 0) | (distances >= self.shape.window)
        bias = (-distances * self.slopes[:, None]).masked_fill(unseen, -torch.inf).flatten(1, 2).unsqueeze(1)
        attended = scaled_dot_product_attention(queries, keys, values, bias)
        result: torch.Tensor = stream + self.output(attended.reshape(rows, width, -1))
        return result
