"""Counts the CPU time that each of a server's processes spends in its model's passes, for host.py.

The server imports this module through `--forward-hooks`. Each process keeps its total in a file named after its pid.
"""

import functools
import mmap
import os
import struct
import time
from pathlib import Path

_NANOSECONDS = struct.Struct("q")


def install(config):
    """A hook factory. A hook would run only after a module, so this wraps `ModelRunner.forward` and returns none."""
    from sglang.srt.model_executor.model_runner import ModelRunner

    path = Path(config["folder"], str(os.getpid()))
    if path.exists():
        return  # this is the process's second model
    path.write_bytes(_NANOSECONDS.pack(0))
    with path.open("r+b") as file:
        total = memoryview(mmap.mmap(file.fileno(), 0)).cast(_NANOSECONDS.format)
    forward = ModelRunner.forward

    @functools.wraps(forward)
    def timed(*args, **kwargs):
        began = time.thread_time_ns()
        output = forward(*args, **kwargs)
        total[0] += time.thread_time_ns() - began
        return output

    ModelRunner.forward = timed


def read_seconds(folder):
    """The total of each process so far, by pid."""
    return {int(path.name): _NANOSECONDS.unpack(path.read_bytes())[0] / 1e9 for path in folder.iterdir()}
