"""The length predictor (after Spexis): whether at most 4, 8, 16, 32 or 64 tokens remain."""

import torch
from torch import nn

from sglang_nebula.heads.exit_state import Standardize
from sglang_nebula.heads.format import PredictorShape
from sglang_nebula.policy.forecast import HORIZONS

_DROPOUT = 0.2


class LengthPredictor(nn.Module):
    """The remaining tokens are those that follow the one whose hidden state this reads."""

    cutoffs: torch.Tensor
    horizons: torch.Tensor

    def __init__(self, hidden_size: int, shape: PredictorShape) -> None:
        super().__init__()
        self.standardize = Standardize(hidden_size)
        self.dropout = nn.Dropout(_DROPOUT)
        self.layers = nn.Sequential(
            nn.Linear(hidden_size, shape.width),
            nn.GELU(),
            nn.Linear(shape.width, shape.width),
            nn.GELU(),
            nn.Linear(shape.width, len(HORIZONS)),
        )
        # On the logits. A horizon at which no cut-off was precise enough is never predicted.
        self.register_buffer("cutoffs", torch.full((len(HORIZONS),), torch.inf))
        self.register_buffer("horizons", torch.tensor(HORIZONS), persistent=False)

    def forward(self, hidden: torch.Tensor) -> torch.Tensor:
        """`[tokens, horizons]` of logits."""
        logits: torch.Tensor = self.layers(self.dropout(self.standardize(hidden)))
        return logits

    def ends_within(self, hidden: torch.Tensor) -> torch.Tensor:
        """For each token, the nearest horizon that is predicted, or 0."""
        beyond = 2 * HORIZONS[-1]
        return torch.where(self(hidden) >= self.cutoffs, self.horizons, beyond).amin(-1) % beyond
