"""Runs a list of kernels in one call, on torch's own OpenMP threads: the CPU's counterpart of a CUDA graph."""

import ctypes
import struct
from collections.abc import Iterable
from typing import NamedTuple

import torch

from sglang_nebula.compat.cpu.llvm import Code, Compiled, compiled, cpu_features

Argument = torch.Tensor | int | float | None
# The loader looks for a name in the libraries that this one depends on too.
_OPENMP = ctypes.CDLL(torch._C.__file__)


class Launch(NamedTuple):
    kernel: Compiled
    arguments: dict[str, Argument]


def is_supported() -> bool:
    return {"avx2", "fma", "f16c"} <= cpu_features() and hasattr(_OPENMP, "GOMP_parallel")


class Program:
    """Every thread runs each kernel, and waits for the others before the next. It keeps its tensors alive."""

    def __init__(self, launches: Iterable[Launch]) -> None:
        self._launches = list(launches)
        words = []
        for kernel, arguments in self._launches:
            words += [kernel.address, len(kernel.parameters), *(_word(arguments[name]) for name in kernel.parameters)]
        self._words = struct.pack(f"{len(words)}q", *words)

    def run(self, tokens: int) -> None:
        data = struct.pack("2q", tokens, len(self._launches)) + self._words
        _OPENMP.GOMP_parallel(ctypes.c_void_p(compiled(_run_launches).address), data, torch.get_num_threads(), 0)


def _word(argument: Argument) -> int:
    if isinstance(argument, torch.Tensor):
        return argument.data_ptr()
    if isinstance(argument, float):
        return int.from_bytes(struct.pack("<d", argument), "little", signed=True)
    return argument or 0


def _run_launches(code: Code) -> None:
    """What each thread runs. OpenMP passes it only `arguments`."""
    barrier, *queries = (
        code.index(ctypes.cast(_OPENMP[name], ctypes.c_void_p).value or 0)
        for name in ("GOMP_barrier", "omp_get_thread_num", "omp_get_num_threads")
    )
    thread, threads = (code.call(each, returns="i32").cast("sext", "i64") for each in queries)
    tokens, count, offset = code.arguments[0], code.arguments[1], code.variable(code.index(2))
    for number in code.range(0, count):
        launch = code.arguments + offset[0]
        code.call(launch[0], (launch + 2).address, tokens, thread, threads)
        offset[0] += launch[1] + 2
        with code.when(number + 1 < count):
            code.call(barrier)
