"""Starts children by forking a copy of this process, which spares each of them half a minute of imports.

Neither CUDA nor a team of OpenMP threads survives a fork, so the copy must be taken before either has started.
"""

import importlib
import multiprocessing
import os
import signal
import socket
import time
import traceback
from collections.abc import Sequence

import setproctitle

from sglang_nebula.cluster.processes import (
    PR_SET_CHILD_SUBREAPER,
    Process,
    die_with,
    lasting_imports,
    prctl,
    run_child,
    stop,
    stored_call,
)

_MAX_DESCRIPTORS = 16
_REPLY_TIMEOUT_S = 5.0


class _Forked:
    def __init__(self, pid: int) -> None:
        self.pid = pid
        self._code: int | None = None

    def poll(self) -> int | None:
        return self._reap(os.WNOHANG)

    def wait(self) -> int:
        return self._reap(0) or 0

    def kill(self) -> None:
        if self._code is None:
            os.kill(self.pid, signal.SIGKILL)

    def _reap(self, options: int) -> int | None:
        if self._code is None:
            pid, status = os.waitpid(self.pid, options)
            self._code = os.waitstatus_to_exitcode(status) if pid else None
        return self._code


class Template:
    def __init__(self, modules: Sequence[str]) -> None:
        """Import `modules`, and take the copy."""
        with lasting_imports():
            for module in modules:
                importlib.import_module(module)
        parent = os.getpid()
        self._socket, theirs = socket.socketpair()
        self._socket.settimeout(_REPLY_TIMEOUT_S)
        if (pid := os.fork()) == 0:
            try:
                self._socket.close()
                _serve(theirs, parent)
            except BaseException:
                traceback.print_exc()
            os._exit(1)
        theirs.close()
        self._process = _Forked(pid)

    def spawn(self, function: str, argument: object, descriptors: Sequence[int] = ()) -> Process | None:
        """A child of this process, or None if the copy has died or frozen."""
        # The child is orphaned at birth, so that we adopt it and can wait for it like any other.
        prctl(PR_SET_CHILD_SUBREAPER, 1)
        try:
            with stored_call(function, argument) as call:
                socket.send_fds(self._socket, [b"+"], [call, *descriptors])
            return _Forked(int(self._socket.recv(32)))
        except (OSError, ValueError):
            self.close()
            return None
        finally:
            prctl(PR_SET_CHILD_SUBREAPER, 0)

    def close(self) -> None:
        self._socket.close()
        stop(self._process)


def _serve(requests: socket.socket, parent: int) -> None:
    die_with(parent)
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    setproctitle.setproctitle("sglang::nebula_template")
    # As in a fresh interpreter. Under "spawn", each progress bar's lock would be a file in /dev/shm.
    multiprocessing.set_start_method(None, force=True)
    while descriptors := socket.recv_fds(requests, 1, _MAX_DESCRIPTORS)[1]:
        reader, writer = os.pipe()
        if (middle := os.fork()) == 0:
            requests.close()
            middle = os.getpid()
            if child := os.fork():
                os.write(writer, str(child).encode())
                os._exit(0)
            os.close(reader)
            os.close(writer)
            while os.getppid() == middle:
                time.sleep(0.001)
            run_child(parent, *descriptors)
        os.close(writer)
        os.waitpid(middle, 0)
        requests.send(os.read(reader, 32))
        for descriptor in (reader, *descriptors):
            os.close(descriptor)
