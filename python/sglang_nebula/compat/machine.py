"""What SGLang knows about this machine."""

import os

from sglang.srt import platforms
from sglang.srt.utils.network import is_port_available
from sglang.srt.utils.torch_memory_saver_adapter import TorchMemorySaverAdapter

from sglang_nebula.compat.cpu.platform import CpuPlatform
from sglang_nebula.errors import LaunchError, as_launch_error


def device_type() -> str | None:
    """None on a platform that we do not support."""
    platform = platforms.current_platform
    return "cpu" if isinstance(platform, CpuPlatform) else "cuda" if platform.is_cuda() else None


def is_free_port(port: int) -> bool:
    return port <= 65535 and bool(is_port_available(port))


def memory_saver_environment() -> dict[str, str]:
    """A process can release its GPU's memory only if it has started with a library that watches the allocations."""
    if device_type() == "cpu":
        raise LaunchError("--enable-memory-saver needs a GPU")
    before = dict(os.environ)
    with (
        as_launch_error("cannot use --enable-memory-saver"),
        TorchMemorySaverAdapter.create(True).configure_subprocess(),
    ):
        return dict(os.environ.items() - before.items())
