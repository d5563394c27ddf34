"""What some families of models need before SGLang can build and run them on our CPU platform."""

from collections.abc import Callable
from typing import Any
from unittest.mock import patch

import torch

from sglang_nebula.compat.cpu import features
from sglang_nebula.compat.cpu.platform import ATTENTION_BACKEND
from sglang_nebula.compat.hooks import install_hooks


def make_cpu_the_default() -> None:
    """A torch that is built for CUDA takes that for the device, even where there is none."""
    original = torch.get_device_module
    torch.get_device_module = lambda device=None: original(device or "cpu")  # type: ignore[assignment]


def _accept_our_attention(original: Callable[..., Any], server_args: Any) -> Any:
    """Some models have a list of the backends that can compute them. Ours computes what Triton's does."""
    from sglang.srt.arg_groups import model_hook

    with patch.object(model_hook, "attention_backends_of", lambda view: ("triton", "triton")):
        return original(server_args)


def _prepare_for_model(original: Callable[..., Any], runner: Any) -> Any:
    """Each twin is installed only for a model that needs it, since it imports that model's modules."""
    from sglang.srt.configs.model_config import AttentionArch

    if runner.model_config.attention_arch == AttentionArch.MLA:
        _prepare_latent_attention()
    if hasattr(runner.model_config.hf_text_config, "linear_num_value_heads"):
        from sglang_nebula.compat.cpu import delta_rule

        install_hooks(delta_rule.HOOKS)
    features.prepare()
    return original(runner)


def _prepare_latent_attention() -> None:
    """Every pass attends to the latents in the pool. SGLang's own rotary layers for a CPU need its kernels."""
    from sglang.srt.layers.rotary_embedding.factory import get_rope
    from sglang.srt.models.deepseek_common.attention_backend_handler import AttentionBackendRegistry, AttnForwardMethod

    AttentionBackendRegistry.register(ATTENTION_BACKEND, lambda layer, batch: AttnForwardMethod.MLA)
    install_hooks({"layers.rotary_embedding.factory.get_rope_cpu": lambda original, *args: get_rope(*args[:-1])})


HOOKS: dict[str, Callable[..., Any]] = {
    "arg_groups.model_hook.handle_model_specific_adjustments": _accept_our_attention,
    "model_executor.model_runner.ModelRunner.load_model": _prepare_for_model,
}
