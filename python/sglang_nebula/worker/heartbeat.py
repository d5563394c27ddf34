"""A thread with a socket of its own, so that a long batch silences no heartbeat and delays no status."""

import threading
import time
from collections.abc import Callable

from sglang_nebula.cluster.hub import Address
from sglang_nebula.protocol.workers import Heartbeat, Probe

HEARTBEAT_S = 0.5


def start_heartbeats(address: Address, rank: int, describe: Callable[[float, int], Heartbeat]) -> None:
    """`describe` takes the time and the number of the latest probe."""
    connection = address.connect(Probe, rank, "heartbeat")

    def beat() -> None:
        probe = 0
        while True:
            connection.send(describe(time.monotonic(), probe))
            connection.wait(HEARTBEAT_S)
            probe = max([probe, *(each.number for each in connection.receive())])

    threading.Thread(target=beat, name="heartbeat", daemon=True).start()
