"""Ordered queues of device work. This is all that differs between a CPU and a GPU when KV moves."""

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


def current_stream(device: torch.device) -> Stream:
    return CudaStream(torch.cuda.current_stream(device)) if device.type == "cuda" else InlineStream()


def upload(values: Sequence[Any], device: torch.device, dtype: torch.dtype = torch.int64) -> torch.Tensor:
    """Put host values on the device without waiting for it, as a copy from pageable memory would."""
    return torch.tensor(values, dtype=dtype, pin_memory=device.type == "cuda").to(device, non_blocking=True)
