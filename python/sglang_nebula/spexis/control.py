"""A worker's two threads. One only computes, and the other owns the socket, so a long batch silences no heartbeat."""

import gc
import math
import os
import sys
import threading
import time
from collections.abc import Callable
from queue import SimpleQueue

import zmq

from sglang_nebula.cluster.sockets import Link
from sglang_nebula.core.messages import Command, Ready

# Python's default lets a thread that is launching kernels keep the control and DMA threads waiting for 5 ms.
_SWITCH_INTERVAL_S = 0.0005
HEARTBEAT_S = 0.5
Task = Callable[[], None]


class Threads:
    def __init__(self, link: Link, spec: Ready, on_command: Callable[[Command], None]) -> None:
        """`on_command` runs on the control thread."""
        self._link = link
        self._spec = spec
        self._on_command = on_command
        # To the compute thread: a task, the control thread's failure, or None to stop.
        self._tasks: SimpleQueue[Task | BaseException | None] = SimpleQueue()
        # To the control thread, with a doorbell that it can poll beside the socket.
        self._calls: SimpleQueue[Task | None] = SimpleQueue()
        self._doorbell = os.eventfd(0)

    def run(self) -> None:
        """Compute on this thread until `stop`. A failure on either thread is raised here."""
        sys.setswitchinterval(_SWITCH_INTERVAL_S)
        # Without this, each full collection walks everything that was imported, and stalls a round.
        gc.freeze()
        control = threading.Thread(target=self._control_loop, name="control", daemon=True)
        control.start()
        try:
            while (task := self._tasks.get()) is not None:
                if isinstance(task, BaseException):
                    raise task
                task()
        finally:
            self.to_control(None)
            control.join()

    def stop(self) -> None:
        self._tasks.put(None)

    def close(self) -> None:
        """Once nothing can call `to_control` any more."""
        os.close(self._doorbell)

    def to_compute(self, task: Task) -> None:
        self._tasks.put(task)

    def to_control(self, task: Task | None) -> None:
        self._calls.put(task)
        os.eventfd_write(self._doorbell, 1)

    def _control_loop(self) -> None:
        poller = zmq.Poller()
        poller.register(self._link.socket, zmq.POLLIN)
        poller.register(self._doorbell, zmq.POLLIN)
        try:
            self._link.send(self._spec)
            beat_at = time.monotonic()
            while True:
                if (now := time.monotonic()) >= beat_at:
                    self._link.send_heartbeat()
                    beat_at = now + HEARTBEAT_S
                if self._doorbell in dict(poller.poll(math.ceil((beat_at - now) * 1e3))):
                    for _ in range(os.eventfd_read(self._doorbell)):
                        if (task := self._calls.get()) is None:
                            return
                        task()
                for command in self._link.receive():
                    self._on_command(command)
        except BaseException as error:
            self._tasks.put(error)
