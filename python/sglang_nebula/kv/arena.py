"""A model's KV in host memory, shared by all of its workers."""

import math
import mmap
import os
from array import array
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple, Protocol

import torch

_WORDS = (torch.complex128, torch.int64, torch.uint8)
# The most that one call registers with CUDA. Drivers are reported to fail from 512 GiB on.
PART_BYTES = 128 << 30


class Window(Protocol):
    """Copies between an arena's pages and the start of one host buffer, and returns when that is done."""

    def read(self, pages: Sequence[int]) -> None: ...

    def write(self, pages: Sequence[int]) -> None: ...


class Arena(Protocol):
    @property
    def pages(self) -> torch.Tensor | None:
        """None unless the device can copy straight to and from them."""

    @property
    def part_pages(self) -> int:
        """One such copy must not cross a multiple of this."""

    def window(self, buffer: torch.Tensor) -> Window: ...


class Run(NamedTuple):
    """Consecutive host pages, and where they lie in a buffer."""

    staged: slice
    pages: slice


def as_tensor(pages: Sequence[int]) -> torch.Tensor:
    return torch.frombuffer(array("q", pages), dtype=torch.int64)


def find_runs(pages: Sequence[int], most: float = math.inf, part_pages: int = 1 << 62) -> list[Run]:
    """Empty if there are more than `most`. None crosses a multiple of `part_pages`."""
    if not pages or most < 1:
        return []
    numbers = as_tensor(pages)
    breaks = ((numbers.diff() != 1) | (numbers[1:] % part_pages == 0)).nonzero()[:, 0]
    starts = [0, *(breaks + 1).tolist()] if len(breaks) + 1 <= most else []
    return [
        Run(slice(start, end), slice(pages[start], pages[start] + end - start))
        for start, end in pairwise([*starts, len(pages)])
    ]


def create_arena(name: str, pages: int, token_bytes: int) -> int:
    """Return the file descriptor of a new arena, with pages 1 to `pages`. Page 0 is SGLang's padding.

    The memory is anonymous: it does not count against `/dev/shm`, only a process that is handed the
    descriptor can map it, and it goes away with the last of them however they exit.
    """
    descriptor = os.memfd_create(f"nebula-{name}")
    os.fchmod(descriptor, 0o600)
    os.ftruncate(descriptor, (pages + 1) * token_bytes)
    return descriptor


def check_size(available: int, pages: int, token_bytes: int) -> int:
    """Returns the bytes that an arena needs."""
    size = (pages + 1) * token_bytes
    if available < size:
        raise ValueError(f"the arena has {available} bytes, but this model's KV needs {size}")
    return size


class HostArena:
    """One process's mapping of an arena. A page holds one token's KV for all layers."""

    def __init__(self, descriptor: int, pages: int, token_bytes: int, device: torch.device) -> None:
        size = check_size(os.fstat(descriptor).st_size, pages, token_bytes)
        self._mapping = mmap.mmap(descriptor, size)
        self.pages = torch.frombuffer(self._mapping, dtype=torch.uint8).view(pages + 1, token_bytes)
        step = mmap.PAGESIZE // math.gcd(mmap.PAGESIZE, token_bytes)  # two parts cannot share a page of memory
        self.part_pages = max(PART_BYTES // token_bytes // step, 1) * step
        self._registered = self.pages.split(self.part_pages) if device.type == "cuda" else ()
        for part in self._registered:
            with torch.cuda.device(device):
                torch.cuda.check_error(torch.cuda.cudart().cudaHostRegister(part.data_ptr(), part.nbytes, 0))

    def window(self, buffer: torch.Tensor) -> Window:
        # torch copies by index one element at a time, so the elements should be wide.
        word = next(each for each in _WORDS if buffer.shape[-1] % each.itemsize == 0)
        return _MappedWindow(self.pages.view(word), buffer.view(word))

    def close(self) -> None:
        """Undo the registration with CUDA. No copy may be in flight."""
        for part in self._registered:
            torch.cuda.check_error(torch.cuda.cudart().cudaHostUnregister(part.data_ptr()))
        self._registered = ()


class _MappedWindow(NamedTuple):
    arena: torch.Tensor
    buffer: torch.Tensor

    def read(self, pages: Sequence[int]) -> None:
        torch.index_select(self.arena, 0, as_tensor(pages), out=self.buffer[: len(pages)])

    def write(self, pages: Sequence[int]) -> None:
        self.arena.index_copy_(0, as_tensor(pages), self.buffer[: len(pages)])
