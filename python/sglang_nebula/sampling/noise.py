"""How one batch draws at random: its temperatures, its filters, and the keys of its noise."""

from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np
import torch
from numpy.typing import NDArray

from sgl_kernel_nebula.floors import Filters, find_floors
from sgl_kernel_nebula.sampling import Noise
from sglang_nebula.sampling.transfer import upload_array


class Shifts(NamedTuple):
    """By how much a batch's positions are further on than the host knows."""

    by_request: torch.Tensor
    most: int


class NoiseSource(Protocol):
    def at(self, logits: torch.Tensor, first_offset: int) -> Noise:
        """For adjusted `logits`, whose first column is at `first_offset`."""


@dataclass(slots=True)
class BatchNoise:
    temperatures: torch.Tensor  # float32 [requests]
    filters: Filters | None
    seeds: NDArray[np.uint64]  # [requests]
    positions: NDArray[np.int64]  # [requests], at offset 0
    shifts: Shifts | None = None

    def at(self, logits: torch.Tensor, first_offset: int) -> Noise:
        width = logits.shape[1]
        offsets = np.arange(first_offset, first_offset + width + (self.shifts.most if self.shifts else 0))
        keys = upload_array(logits.device, noise_keys(self.seeds, self.positions[:, None] + offsets))
        if self.shifts:
            keys = keys.gather(1, self.shifts.by_request[:, None] + torch.arange(width, device=keys.device))
        return Noise(self.temperatures, keys, find_floors(logits, self.filters))


@dataclass(slots=True)
class StaticNoise:
    """Of a round that is captured in a graph, and so reads nothing from the host. Each pass has one column."""

    filters: Filters  # of all rows
    keys: torch.Tensor  # [passes, rows]

    def at(self, logits: torch.Tensor, first_offset: int) -> Noise:
        return Noise(self.filters.limits[:, 0], self.keys[first_offset, :, None], find_floors(logits, self.filters))


def noise_keys(seeds: NDArray[np.uint64], positions: NDArray[np.int64]) -> NDArray[np.int64]:
    """The kernels' `noise_key` for each of `positions`, `[requests, width]`, given the seeds modulo 2**64."""
    return _split_mix(_split_mix(seeds)[:, None] + positions.view(np.uint64)).view(np.int64)


def _split_mix(values: NDArray[np.uint64]) -> NDArray[np.uint64]:
    values = values + np.uint64(0x9E3779B97F4A7C15)
    values ^= values >> np.uint64(30)
    values *= np.uint64(0xBF58476D1CE4E5B9)
    values ^= values >> np.uint64(27)
    values *= np.uint64(0x94D049BB133111EB)
    values ^= values >> np.uint64(31)
    return values
