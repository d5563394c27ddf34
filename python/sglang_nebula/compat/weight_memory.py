"""What a model's weights take, for `/server_info`, `/v1/loads` and SGLang's gauge.

SGLang takes the fall in the device's free memory while it loads. Our workers load side by side, and may share a GPU or
a machine's memory, so that figure could be anything, even negative.
"""

from collections.abc import Callable
from typing import Any

import torch

from sglang_nebula.cluster.budget import GIB


def weight_bytes(model: torch.nn.Module, device: str) -> int:
    """Tied weights count once, and offloaded ones not at all."""
    # A layer's `quant_method` may keep its weight, as the CPU's packed one does.
    methods = [method for layer in model.modules() if (method := getattr(layer, "quant_method", None))]
    kept = [each for method in methods for each in vars(method).values() if isinstance(each, torch.Tensor)]
    tensors = (*model.parameters(), *model.buffers(), *kept)
    storages = [each.untyped_storage() for each in tensors if each.device.type == device]
    return sum({each.data_ptr(): each.nbytes() for each in storages}.values())


def _load_and_count(original: Any, runner: Any) -> None:
    original(runner)
    runner.weight_load_mem_usage = weight_bytes(runner.model, runner.device) / GIB


HOOKS: dict[str, Callable[..., Any]] = {"model_executor.model_runner.ModelRunner.load_model": _load_and_count}
