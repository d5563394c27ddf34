"""A model's KV in host memory, shared by all of its workers."""

import mmap
import os

import torch


def create_arena(name: str, pages: int, token_bytes: int) -> int:
    """Return the file descriptor of a new arena, with pages 1 to `pages`. Page 0 is SGLang's padding.

    The memory is anonymous: it does not count against `/dev/shm`, only a process that is handed the
    descriptor can map it, and it goes away with the last of them however they exit.
    """
    descriptor = os.memfd_create(f"nebula-{name}")
    os.fchmod(descriptor, 0o600)
    os.ftruncate(descriptor, (pages + 1) * token_bytes)
    return descriptor


class HostArena:
    """One process's mapping of an arena. A page holds one token's KV for all layers."""

    def __init__(self, descriptor: int, pages: int, token_shape: tuple[int, int], device: torch.device) -> None:
        size = (pages + 1) * token_shape[0] * token_shape[1]
        if (available := os.fstat(descriptor).st_size) < size:
            raise ValueError(f"the arena has {available} bytes, but this model's KV needs {size}")
        self._mapping = mmap.mmap(descriptor, size)
        self.pages = torch.frombuffer(self._mapping, dtype=torch.uint8).view(pages + 1, *token_shape)
        self._registered = device.type == "cuda"
        if self._registered:
            with torch.cuda.device(device):
                torch.cuda.check_error(torch.cuda.cudart().cudaHostRegister(self.pages.data_ptr(), size, 0))

    def close(self) -> None:
        """Undo the registration with CUDA. No copy may be in flight."""
        if self._registered:
            torch.cuda.check_error(torch.cuda.cudart().cudaHostUnregister(self.pages.data_ptr()))
            self._registered = False
