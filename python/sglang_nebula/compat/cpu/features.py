"""What some of SGLang's flags need before they work on our CPU platform."""

from collections.abc import Callable
from typing import Any
from unittest.mock import patch

import torch

from sglang_nebula.compat.algorithm import NAME
from sglang_nebula.compat.hooks import install_hooks


def prepare() -> None:
    """In a process that is about to load a model."""
    from sglang.srt.runtime_context import get_lora, get_memory, get_parallel, get_spec

    torch.cuda.synchronize = lambda device=None: None  # heads call it when they have taken the target's embeddings
    if get_parallel().ep_size > 1:
        install_hooks({"layers.moe.fused_moe_native.moe_forward_native": _own_experts})
    if get_parallel().attn_dp_size > 1:
        _prepare_data_parallel_attention()
    if get_spec().speculative_algorithm not in (None, NAME):
        from sglang_nebula.compat.cpu import speculation

        speculation.prepare()
        _pin_nothing()
    if get_lora().enable_lora:
        _pin_nothing()
    if get_memory().enable_hierarchical_cache:
        install_hooks(_HIERARCHICAL_CACHE)


def allow_gpu_drafters() -> None:
    """Before SGLang checks its flags. It would refuse DSpark and UNO on a CPU, where `speculation` can run them."""
    from sglang_nebula.compat.flags import settle

    def check(original: Callable[[Any], None], server_args: Any) -> None:
        settle(server_args, device="cuda")
        with patch(f"sglang.srt.{module}.attention_backends_of", lambda view: ("fa3", "fa3")):
            original(server_args)
        settle(server_args, device="cpu")

    module = "arg_groups.speculative_hook"
    install_hooks({f"{module}._handle_{name}": check for name in ("dspark", "uno")})


def _pin_nothing() -> None:
    """LoRA's layers and SGLang's drafters ask for pinned memory, which needs a GPU's driver."""

    def unpinned(create: Callable[..., torch.Tensor]) -> Any:
        return lambda *args, pin_memory=False, **options: create(*args, **options)

    torch.tensor, torch.zeros, torch.empty = unpinned(torch.tensor), unpinned(torch.zeros), unpinned(torch.empty)
    torch.Tensor.pin_memory = torch.Tensor.cpu  # type: ignore[method-assign, assignment]


def _own_experts(original: Callable[..., Any], layer: Any, x: torch.Tensor, choices: Any, config: Any) -> torch.Tensor:
    """An expert of another rank is numbered -1, which SGLang's layer in torch does not expect."""
    out = torch.zeros_like(x)
    for weights, experts in zip(choices.topk_weights.split(1, 1), choices.topk_ids.split(1, 1), strict=True):
        own = choices._replace(topk_weights=weights * (experts >= 0), topk_ids=experts.clamp(min=0))
        out += original(layer, x, own, config)
    return out


def _prepare_data_parallel_attention() -> None:
    """SGLang has plain torch for it, but takes that only with its own CPU kernels installed."""
    from sglang.srt.distributed.parallel_state import GroupCoordinator
    from sglang.srt.layers import dp_attention
    from sglang.srt.model_executor import forward_batch_info

    dp_attention.memcpy_func, forward_batch_info._is_cpu = dp_attention.memcpy_cpu, True
    GroupCoordinator.all_gather_into_tensor = GroupCoordinator._all_gather_into_tensor
    GroupCoordinator.reduce_scatter_tensor = GroupCoordinator._reduce_scatter_tensor
    install_hooks({"layers.moe.utils.should_use_dp_reduce_scatterv": lambda original: False})  # only NCCL has it


def _back_up(original: Any, host: Any, pool: Any, host_slots: torch.Tensor, slots: torch.Tensor, *args: Any) -> None:
    for copy, layer in zip(host.host_kv_data_refs, host.device_k_buffers + host.device_v_buffers, strict=True):
        copy[host_slots] = layer[slots]


def _load_back(
    original: Any, host: Any, pool: Any, host_slots: torch.Tensor, slots: torch.Tensor, layer: int, *args: Any, **_: Any
) -> None:
    host.device_k_buffers[layer][slots] = host.k_data_refs[layer][host_slots]
    host.device_v_buffers[layer][slots] = host.v_data_refs[layer][host_slots]


# For pools of keys and values, in the default layout.
_HIERARCHICAL_CACHE: dict[str, Callable[..., Any]] = {
    "mem_cache.pool_host.common._cuda_host_register": lambda *args: None,
    "mem_cache.pool_host.mha.MHATokenToKVPoolHost.backup_from_device_all_layer": _back_up,
    "mem_cache.pool_host.mha.MHATokenToKVPoolHost.load_to_device_per_layer": _load_back,
}
