"""An SGLang platform that needs nothing but torch."""

import os
from typing import Any

from sglang.srt.platforms.cpu import CpuDeviceMixin
from sglang.srt.platforms.device_mixin import PlatformEnum
from sglang.srt.platforms.interface import SRTPlatform

ATTENTION_BACKEND = "nebula_cpu"
STOCK_LAYERS = "SGLANG_NEBULA_STOCK_CPU_LAYERS"
# SGLang would otherwise fill all free memory with one KV pool.
POOL_TOKENS = 16384
# A larger chunk is no faster on a CPU, and holds up every other request for longer.
_PREFILL_CHUNK = 512


class CpuPlatform(CpuDeviceMixin, SRTPlatform):
    # SGLang takes its in-tree CPU platform to mean its own compiled kernels.
    _enum = PlatformEnum.OOT

    def get_device(self, device_id: int | None = None) -> str:
        return "cpu"

    def apply_server_args_defaults(self, server_args: Any) -> None:
        from sglang_nebula.compat.cpu.features import allow_gpu_drafters

        allow_gpu_drafters()
        if server_args.dtype == "auto":
            server_args.dtype = "float32"
        if server_args.dtype == "float32":  # SGLang's default is bfloat16, whatever the model's type
            os.environ.setdefault("SGLANG_MAMBA_CONV_DTYPE", "float32")
        if server_args.attention_backend == "intel_amx":
            server_args.attention_backend = ATTENTION_BACKEND
        # The defaults of these two are Triton's kernels.
        if server_args.moe_runner_backend == "auto":
            server_args.moe_runner_backend = "triton"  # whose layers have a path in torch
        if server_args.lora_backend == "csgmv":
            server_args.lora_backend = "torch_native"
        if server_args.chunked_prefill_size is None:
            server_args.chunked_prefill_size = _PREFILL_CHUNK
        if server_args.max_total_tokens is None:
            server_args.max_total_tokens = max(POOL_TOKENS, server_args.context_length or 0)
        # There is no device to overlap with, and a spinning scheduler takes a core from the model.
        server_args.disable_overlap_schedule = True
        server_args.sleep_on_idle = True
        # For the processes that hold models: huge pages make loading and reading their weights faster.
        os.environ.setdefault("GLIBC_TUNABLES", "glibc.malloc.hugetlb=1")

    def post_load_model(self, model: Any) -> None:
        import torch
        from sglang.srt.runtime_context import get_exec, get_lora, get_spec

        if not get_exec().graph.enable_torch_compile:  # some layers ask for it, and it would need a C++ compiler
            torch.compiler.set_stance("force_eager")
        # LoRA's layers read the weights themselves, and a head reads some of those and of the layers' outputs.
        is_plain = not get_lora().enable_lora and get_spec().speculative_algorithm in (None, "NEBULA")
        if os.environ.get(STOCK_LAYERS) != "1" and is_plain:
            from sglang_nebula.compat.cpu import program
            from sglang_nebula.compat.cpu.decoder import fuse_layers
            from sglang_nebula.compat.cpu.elementwise import shorten_layers
            from sglang_nebula.compat.cpu.linear import pack_weights

            shorten_layers(model)
            if program.is_supported():
                holders = pack_weights(model)
                if fused := fuse_layers(model):
                    holders.append(fused.forget_weights)

    def get_default_attention_backend(self) -> str:
        return ATTENTION_BACKEND

    def supports_speculative_algorithm(self, algorithm: str) -> bool:
        return True

    def supports_speculative_draft_attention_backend(self, algorithm: str, backend: str) -> bool:
        return backend == ATTENTION_BACKEND

    def get_default_speculative_draft_attention_backend(self, algorithm: str) -> str:
        return ATTENTION_BACKEND

    def support_mamba_cache_extra_buffer(self) -> bool:
        return True

    def get_torch_profiler_activity_str(self) -> str:
        return "CPU"

    def get_torch_profiler_activity(self) -> Any:
        import torch

        return torch.profiler.ProfilerActivity.CPU

    def is_pin_memory_available(self, device: Any = None) -> bool:
        return False


def register_attention() -> None:
    from sglang.srt.arg_groups.choices import add_attention_backend_choices
    from sglang.srt.layers.attention.attention_registry import register_attention_backend

    @register_attention_backend(ATTENTION_BACKEND)
    def _create(runner: Any) -> Any:
        from sglang_nebula.compat.cpu.attention import CpuAttentionBackend

        return CpuAttentionBackend(runner)

    add_attention_backend_choices([ATTENTION_BACKEND])
