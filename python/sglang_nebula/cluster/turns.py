"""Lets workers that share a device time themselves alone on it: after all have loaded, and one by one."""

import fcntl
import os
from collections.abc import Iterator
from contextlib import contextmanager


class Turns:
    """One device's lock. It is a file lock, so that a worker that dies gives it up."""

    def __init__(self) -> None:
        self._file = os.memfd_create("nebula-turns")

    def join(self) -> int:
        """A descriptor to hand to a new worker, and then close. It holds the others back until its `take_turn`."""
        descriptor = os.open(f"/proc/self/fd/{self._file}", os.O_RDONLY)
        fcntl.flock(descriptor, fcntl.LOCK_SH)
        return descriptor

    def close(self) -> None:
        os.close(self._file)


@contextmanager
def take_turn(descriptor: int) -> Iterator[None]:
    fcntl.flock(descriptor, fcntl.LOCK_UN)
    fcntl.flock(descriptor, fcntl.LOCK_EX)
    try:
        yield
    finally:
        fcntl.flock(descriptor, fcntl.LOCK_UN)
        os.close(descriptor)
