"""A Ray node that lives as long as the process that started it, and talks to nothing beyond this machine."""

import os
import secrets
import signal
import subprocess
from collections.abc import Mapping
from typing import Any

from sglang_nebula.cluster.network import LOOPBACK
from sglang_nebula.cluster.processes import Process, spawn_for_reply, stop

_OBJECT_STORE_BYTES = 80 << 20  # about Ray's least; nothing is stored


def private_settings() -> dict[str, str]:
    """The environment of a new cluster's nodes and of its driver. Ray reads it as it is imported."""
    return {
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on any system, this is what keeps Ray on loopback
        "RAY_USAGE_STATS_ENABLED": "0",
        # Otherwise any user of this machine could run code in it.
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN": secrets.token_hex(32),
        # The launcher has budgeted the memory, and may have left little of it free.
        "RAY_memory_monitor_refresh_ms": "0",
    }


def start_node(environment: Mapping[str, str], **options: Any) -> tuple[Process, str]:
    """Returns it with the cluster's address. `options` are Ray's, and without a `gcs_address` it is a new head."""
    with spawn_for_reply(f"{__name__}:run_node", options, environment) as (process, reply):
        if address := reply.readline().decode().strip():
            return process, address
    stop(process)
    raise RuntimeError("Ray did not start; its log is above")


def run_node(options: dict[str, Any], reply: int) -> None:
    # Not before the environment is in place.
    from ray._private.node import Node
    from ray._private.parameter import RayParams

    class QuietNode(Node):
        def start_api_server(self, **settings: Any) -> None:
            """Even with the dashboard and usage reporting off, it asks the clouds' metadata services where it is."""

    # Ray's agents would outlive this process by a minute. The shell's input ends with it.
    os.setpgid(0, 0)
    subprocess.Popen(["sh", "-c", "read _; kill -KILL 0"], stdin=os.pipe()[0])
    params = RayParams(
        node_ip_address=LOOPBACK,
        object_store_memory=_OBJECT_STORE_BYTES,
        include_dashboard=False,
        no_monitor=True,  # the autoscaler
        **options,
    )
    node = QuietNode(params, head="gcs_address" not in options, shutdown_at_exit=False, spawn_reaper=True)
    os.write(reply, f"{node.gcs_address}\n".encode())
    while True:
        signal.pause()
