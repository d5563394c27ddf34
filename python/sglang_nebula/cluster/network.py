"""Keeps NIXL to the network on which the router is reached."""

import os
import socket
from collections.abc import Mapping
from pathlib import Path

import psutil

LOOPBACK = "127.0.0.1"
_CONNECT_TIMEOUT_S = 10.0
_RDMA_DEVICES = Path("/sys/class/infiniband")


def interface_with(address: str) -> str | None:
    """The name of this machine's interface that has this IPv4 address."""
    for name, entries in psutil.net_if_addrs().items():
        if any(each.family == socket.AF_INET and each.address == address for each in entries):
            return str(name)
    return None


def own_address_towards(host: str, port: int) -> str:
    """It connects, so that a firewall is noticed before a model is loaded."""
    try:
        with socket.create_connection((host, port), _CONNECT_TIMEOUT_S) as connection:
            return str(connection.getsockname()[0])
    except OSError as error:
        raise OSError(f"{socket.gethostname()} cannot reach the router at {host}:{port}: {error}") from None


def ucx_settings(address: str, environment: Mapping[str, str] = os.environ) -> dict[str, str]:
    """For a process with a NIXL agent, unless `environment` has its own. Left alone, UCX listens on every interface."""
    devices = [interface_with(address) or "lo"]
    if not address.startswith("127."):
        devices += sorted(f"{port.parents[1].name}:{port.name}" for port in _RDMA_DEVICES.glob("*/ports/*"))
    # Shared memory is for peers that could have mapped the arena, and killing a proxy would not cut it off.
    settings = {"UCX_NET_DEVICES": ",".join(devices), "UCX_TLS": "^sm"}
    return {name: environment.get(name, value) for name, value in settings.items()}
