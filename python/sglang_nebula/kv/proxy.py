"""A *proxy* is a process beside the arenas, through which one worker on another machine reaches them.

Nobody can be sure that a worker on another machine has stopped writing. Its proxy can be killed and waited for, like
a worker on this one, and then nothing that the worker sends can land. It needs no torch, so it is small.
"""

import ctypes
import mmap
import os
import pickle
import signal
from typing import NamedTuple


class Permit(NamedTuple):
    """All that it takes to read and write one arena, for as long as its proxy lives."""

    metadata: bytes
    address: int
    size: int


def run_proxy(name: str, reply: int, *arenas: int) -> None:
    """Write a pickled Permit for each arena to `reply`, and serve until killed."""
    from sglang_nebula.kv.agent import Agent  # loading NIXL takes time

    with open("/proc/self/comm", "w") as title:
        title.write(f"proxy {name}")
    mappings = [mmap.mmap(descriptor, os.fstat(descriptor).st_size) for descriptor in arenas]
    regions = [(ctypes.addressof(ctypes.c_char.from_buffer(each)), len(each)) for each in mappings]
    agent = Agent(regions)
    with open(reply, "wb") as file:
        pickle.dump([Permit(agent.metadata(), *region) for region in regions], file)
    while True:
        signal.pause()
