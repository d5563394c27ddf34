"""A modelled worker's hardware: a device and two directions of a link, each of which does one thing at a time."""

import math
from collections import deque
from collections.abc import Callable
from typing import Literal

from sglang_nebula.policy.costs import Load, Profile
from sglang_nebula.policy.worker.usage import Usage


class Device:
    """Workers that share one take turns, in the order in which they launch."""

    def __init__(self) -> None:
        self._free_at = 0.0

    def book(self, seconds: float, now: float) -> float:
        """Returns when that much work will have ended."""
        self._free_at = max(self._free_at, now) + seconds
        return self._free_at


class Hardware:
    def __init__(self, profile: Profile, device: Device, usage: Usage, prepare: Callable[[Load, float], float]) -> None:
        """`prepare` takes a batch and the time, and returns when the host has launched it."""
        self._profile, self._device, self._prepare = profile, device, prepare
        self._batch: tuple[float, float, Callable[[float, float], None]] | None = None
        self._restores = _Link("restore", profile.restore_bytes_per_s, profile, usage)
        self._write_backs = _Link("write-back", profile.write_back_bytes_per_s, profile, usage)
        self.restore, self.write_back = self._restores.carry, self._write_backs.carry

    @property
    def is_computing(self) -> bool:
        return self._batch is not None

    @property
    def wake_at(self) -> float:
        return min(self._batch[0] if self._batch else math.inf, self._restores.wake_at, self._write_backs.wake_at)

    def compute(self, load: Load, on_end: Callable[[float, float], None], now: float) -> None:
        """`on_end` takes the batch's seconds, and the time."""
        seconds = self._profile.compute_s(load)
        self._batch = self._device.book(seconds, self._prepare(load, now)), seconds, on_end

    def collect(self, now: float) -> None:
        """Call `on_end` for each copy and batch that has ended."""
        self._restores.collect(now)
        self._write_backs.collect(now)
        if self._batch and self._batch[0] <= now:
            (_, seconds, on_end), self._batch = self._batch, None
            on_end(seconds, now)


class _Link:
    def __init__(
        self, kind: Literal["restore", "write-back"], bytes_per_s: float, profile: Profile, usage: Usage
    ) -> None:
        self.wake_at = math.inf
        self._kind, self._bytes_per_s, self._profile, self._usage = kind, bytes_per_s, profile, usage
        self._copies: deque[tuple[float, float, int, Callable[[float], None]]] = deque()

    def carry(self, num_tokens: int, on_end: Callable[[float], None], now: float) -> None:
        num_bytes = num_tokens * self._profile.token_bytes
        seconds = num_bytes / self._bytes_per_s + self._profile.round_trip_s
        starts_at = max(self._copies[-1][0], now) if self._copies else now
        self._copies.append((starts_at + seconds, seconds, num_bytes, on_end))
        self.wake_at = self._copies[0][0]

    def collect(self, now: float) -> None:
        while self.wake_at <= now:
            ended_at, seconds, num_bytes, on_end = self._copies.popleft()
            self.wake_at = self._copies[0][0] if self._copies else math.inf
            self._usage.copied(self._kind, num_bytes, seconds, ended_at)
            on_end(now)
