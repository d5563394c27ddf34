"""The entry point through which SGLang asks whether our CPU platform applies."""

import os
from importlib.metadata import entry_points

import torch

NAME = "nebula_cpu"


def activate() -> str | None:
    """Step in only where SGLang would otherwise have nothing to run on, or when asked by name."""
    has_alternative = (
        os.environ.get("SGLANG_USE_CPU_ENGINE") == "1"
        or entry_points(group="sglang.srt.platforms").names != {NAME}
        or torch.accelerator.is_available()
    )
    if has_alternative and os.environ.get("SGLANG_PLATFORM") != NAME:
        return None
    return "sglang_nebula.compat.cpu.platform.CpuPlatform"
