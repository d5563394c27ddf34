"""Lets a model be split across processes on our CPU platform."""

from collections.abc import Callable
from typing import Any


def _skip_thread_binding(original: Any, **kwargs: Any) -> None:
    """It is for SGLang's own CPU kernels, and wants a NUMA node for each rank."""


def _keep_heads(original: Any, model_config: Any, *args: Any, **kwargs: Any) -> Any:
    """On a CPU SGLang pads the heads to suit the ranks, but only its own CPU engine loads weights to match."""
    return model_config


HOOKS: dict[str, Callable[..., Any]] = {
    "distributed.bootstrap._bind_threads_if_cpu": _skip_thread_binding,
    "configs.update_config.adjust_config_with_unaligned_cpu_tp": _keep_heads,
}
