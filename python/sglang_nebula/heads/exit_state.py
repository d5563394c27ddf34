"""What the heads read: the residual stream after the exit layer."""

import torch
from torch import nn

_EPSILON = 1e-6


def unit_rms(hidden: torch.Tensor) -> torch.Tensor:
    """In float32, since a residual stream's squares can overflow 16 bits."""
    return torch.rms_norm(hidden.float(), hidden.shape[-1:], eps=_EPSILON)


class Standardize(nn.Module):
    """A few features of a residual stream dwarf the rest, and would take all of the gradient."""

    mean: torch.Tensor
    scale: torch.Tensor

    def __init__(self, size: int) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(size))
        self.register_buffer("scale", torch.ones(size))

    def fit(self, hidden: torch.Tensor) -> None:
        deviation, mean = torch.std_mean(unit_rms(hidden), dim=0)
        self.mean.copy_(mean)
        self.scale.copy_(1 / deviation.clamp(min=1e-3))

    def forward(self, hidden: torch.Tensor) -> torch.Tensor:
        return ((unit_rms(hidden) - self.mean) * self.scale).to(self.scale.dtype)
