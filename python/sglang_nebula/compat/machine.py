"""What SGLang knows about this machine."""

from sglang.srt import platforms
from sglang.srt.utils.common import get_free_cpu_memory
from sglang.srt.utils.network import is_port_available

from sglang_nebula.compat.cpu.platform import CpuPlatform


def free_host_bytes() -> int:
    return int(get_free_cpu_memory())


def device_type() -> str | None:
    """None on a platform that we do not support."""
    platform = platforms.current_platform
    return "cpu" if isinstance(platform, CpuPlatform) else "cuda" if platform.is_cuda() else None


def is_free_port(port: int) -> bool:
    return port <= 65535 and bool(is_port_available(port))
