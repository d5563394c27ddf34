"""Corrects two of SGLang's measures of memory in a worker.

SGLang takes the weights' size from the fall in the device's free memory while it loads. Our workers load side by side,
and may share a GPU or a machine's memory, so that figure could be anything, even negative.

In a container it also counts the page cache as used, and would then refuse a CPU the pool that our budget has allowed.
"""

from collections.abc import Callable
from typing import Any

import torch

from sglang_nebula.cluster.budget import GIB
from sglang_nebula.cluster.host_memory import free_host_bytes


def _tensor_bytes(model: torch.nn.Module) -> int:
    """Tied weights count once. A layer may keep some as plain attributes, and its `quant_method` a packed one."""
    layers = list(model.modules())
    holders = layers + [method for layer in layers if (method := getattr(layer, "quant_method", None))]
    kept = [each for holder in holders for each in vars(holder).values() if isinstance(each, torch.Tensor)]
    storages = [each.untyped_storage() for each in (*model.parameters(), *model.buffers(), *kept) if each.is_cpu]
    return sum({each.data_ptr(): each.nbytes() for each in storages}.values())


def _load_and_measure(original: Any, runner: Any) -> None:
    """Torch counts what this process has allocated on a GPU, but not on a CPU."""
    before = torch.cuda.memory_allocated()
    original(runner)
    size = _tensor_bytes(runner.model) if runner.device == "cpu" else torch.cuda.memory_allocated() - before
    runner.weight_load_mem_usage = size / GIB


HOOKS: dict[str, Callable[..., Any]] = {
    "model_executor.model_runner.ModelRunner.load_model": _load_and_measure,
    "utils.common.get_free_cpu_memory": lambda original: free_host_bytes(),
}
