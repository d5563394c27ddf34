"""An emulated worker's process: a modelled worker behind the real mailbox, in real time."""

import fcntl
import os
import struct
import time

from sglang_nebula.cluster.hub import Address
from sglang_nebula.protocol.routes import ToWorker
from sglang_nebula.protocol.workers import Ready
from sglang_nebula.tools.sim.device import Device
from sglang_nebula.tools.sim.modelled_worker import ModelledWorker
from sglang_nebula.tools.sim.network import DelayLine
from sglang_nebula.tools.sim.scenario import Scenario
from sglang_nebula.worker.mailbox import Mailbox
from sglang_nebula.worker.ranks import OneRank

# A wait on sockets is rounded up to this, so the last of it is slept.
POLL_S = 0.001
_TIME = struct.Struct("d")


class _SharedDevice(Device):
    """The time at which it is free lies in a file that its workers' processes have in common."""

    def __init__(self, descriptor: int) -> None:
        super().__init__()
        self._file = descriptor

    def book(self, seconds: float, now: float) -> float:
        fcntl.lockf(self._file, fcntl.LOCK_EX)
        (free_at,) = _TIME.unpack(os.pread(self._file, _TIME.size, 0) or _TIME.pack(0.0))
        free_at = max(free_at, now) + seconds
        os.pwrite(self._file, _TIME.pack(free_at), 0)
        fcntl.lockf(self._file, fcntl.LOCK_UN)
        return float(free_at)


def sleep_if_soon(until: float) -> None:
    if 0 < (seconds := until - time.monotonic()) <= POLL_S:
        time.sleep(seconds)


def run(argument: tuple[Address, Scenario, Ready], device: int) -> None:
    address, scenario, spec = argument
    worker = ModelledWorker(address.worker_id, scenario, spec, _SharedDevice(device))
    mailbox = Mailbox(address, spec, worker.usage, OneRank(), draft_usage=worker.draft_usage)
    network: DelayLine[tuple[str, ToWorker]] = DelayLine(spec.profile.round_trip_s / 2)
    while True:
        wake_at = min(worker.wake_at, network.wake_at)
        sleep_if_soon(wake_at)
        now, mail = mailbox.receive(wake_at - POLL_S)
        mailbox.send_all(worker.step(network.exchange(mail, now), now))
        worker.host.worked(now, time.monotonic())
