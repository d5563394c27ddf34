"""Ordered queues of device work. This is all that differs between a CPU and a GPU when KV moves."""

import time
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import torch


class Event(Protocol):
    def synchronize(self) -> None:
        """Block this thread until the work before the event is done."""


class Stream(Protocol):
    def submit(self, work: Callable[[], object]) -> None:
        """Queue tensor operations. They may take effect at any time before a later event completes."""

    def record(self) -> Event:
        """Mark the end of the work submitted so far."""

    def wait(self, event: Any) -> None:
        """Hold later work back until another stream's event completes, without blocking this thread."""


class CudaStream:
    def __init__(self, stream: torch.cuda.Stream) -> None:
        self._stream = stream

    def submit(self, work: Callable[[], object]) -> None:
        with torch.cuda.device(self._stream.device), torch.cuda.stream(self._stream):
            work()

    def record(self) -> Event:
        # A blocking event sleeps in `synchronize`, which leaves the core to the thread that launches kernels.
        event = torch.cuda.Event(blocking=True)
        event.record(self._stream)
        return event

    def wait(self, event: Any) -> None:
        self._stream.wait_event(event)


class InlineStream:
    """A CPU does the work as it is submitted, so its events are always complete."""

    def submit(self, work: Callable[[], object]) -> None:
        work()

    def record(self) -> Event:
        return self

    def wait(self, event: Any) -> None:
        event.synchronize()

    def synchronize(self) -> None:
        pass


def new_stream(device: torch.device) -> Stream:
    return CudaStream(torch.cuda.Stream(device)) if device.type == "cuda" else InlineStream()


def as_stream(stream: object) -> Stream:
    """From one of torch's, for a CPU or a GPU."""
    return CudaStream(stream) if isinstance(stream, torch.cuda.Stream) else InlineStream()


def current_stream(device: torch.device) -> Stream:
    return CudaStream(torch.cuda.current_stream(device)) if device.type == "cuda" else InlineStream()


class Stopwatch:
    """Times the work that is put on the current stream between its creation and `stop`, without waiting for it."""

    def __init__(self, device: torch.device) -> None:
        self._events = [torch.cuda.Event(enable_timing=True) for _ in range(2)] if device.type == "cuda" else []
        self._began = self._ended = time.perf_counter()
        if self._events:
            self._events[0].record()

    def stop(self) -> None:
        self._ended = time.perf_counter()
        if self._events:
            self._events[1].record()

    def has_ended(self) -> bool:
        return not self._events or self._events[1].query()

    def seconds(self) -> float:
        """It waits for the work to end."""
        if not self._events:
            return self._ended - self._began
        self._events[1].synchronize()
        return float(self._events[0].elapsed_time(self._events[1])) / 1e3


def download(tensor: torch.Tensor) -> torch.Tensor:
    """Start a copy to the host, which is valid once the current stream has got this far."""
    if not tensor.is_cuda:
        return tensor
    return torch.empty_like(tensor, device="cpu", pin_memory=True).copy_(tensor, non_blocking=True)


def upload(values: Sequence[Any], device: torch.device, dtype: torch.dtype = torch.int64) -> torch.Tensor:
    """Put host values on the device without waiting for it, as a copy from pageable memory would."""
    return torch.tensor(values, dtype=dtype, pin_memory=device.type == "cuda").to(device, non_blocking=True)
