"""NVTX ranges, which name our steps in a GPU profiler's timeline."""

from collections.abc import Callable
from functools import wraps
from typing import ParamSpec, TypeVar

import torch

P = ParamSpec("P")
R = TypeVar("R")


def marked(name: str) -> Callable[[Callable[P, R]], Callable[P, R]]:
    def decorate(function: Callable[P, R]) -> Callable[P, R]:
        @wraps(function)
        def within_range(*args: P.args, **kwargs: P.kwargs) -> R:
            if not torch.cuda.is_initialized():
                return function(*args, **kwargs)
            with torch.cuda.nvtx.range(name):
                return function(*args, **kwargs)

        return within_range

    return decorate
