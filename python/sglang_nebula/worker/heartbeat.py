"""Threads with sockets of their own, so that neither a slow start nor a long batch silences a worker."""

import contextlib
import threading
import time
from collections.abc import Callable

import psutil

from sglang_nebula.cluster.hub import Address
from sglang_nebula.protocol.workers import Heartbeat, Loading, Probe

HEARTBEAT_S = 0.5
_MEMORY_STEP = 16 << 20
_has_loaded = threading.Event()


def report_loading(address: Address, rank: int) -> None:
    """From now until the heartbeats start, whenever this process has got further."""

    def watch() -> None:
        connection, before = address.connect(Probe, rank, "loading"), None
        while not _has_loaded.wait(HEARTBEAT_S):
            if before != (before := signs_of_progress(psutil.Process())):
                connection.send(Loading())
        connection.close()

    threading.Thread(target=watch, name="loading", daemon=True).start()


def signs_of_progress(process: psutil.Process) -> object:
    """Downloads, weights being read and compilers being run all change this. Spinning in a collective does not."""
    signs = [process.memory_info().rss // _MEMORY_STEP]
    with contextlib.suppress(psutil.Error, OSError, ValueError):  # some sandboxes keep no account of I/O
        signs += [each.pid for each in process.children(recursive=True)]
        signs += [(counts := process.io_counters()).read_bytes, counts.write_bytes]
    return signs


def start_heartbeats(address: Address, rank: int, describe: Callable[[float, int], Heartbeat]) -> None:
    """`describe` takes the time and the number of the latest probe."""
    _has_loaded.set()
    connection = address.connect(Probe, rank, "heartbeat")

    def beat() -> None:
        probe = 0
        while True:
            connection.send(describe(time.monotonic(), probe))
            connection.wait(HEARTBEAT_S)
            probe = max([probe, *(each.number for each in connection.receive())])

    threading.Thread(target=beat, name="heartbeat", daemon=True).start()
