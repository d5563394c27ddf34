"""Starts a program in seconds: its processes are forked from one that has imported SGLang, which runs this file."""

import atexit
import ctypes
import functools
import gc
import importlib
import json
import multiprocessing.context
import os
import runpy
import signal
import socket
import subprocess
import sys
import tempfile
import time
import types

_MODULES = (
    *("sglang.srt.entrypoints.http_server", "sglang.srt.managers.scheduler"),
    *(
        "sglang.srt.managers.detokenizer_manager",
        "sglang.srt.models.registry",
        "sglang.srt.model_executor.model_runner",
    ),
    *("sglang.srt.entrypoints.openai.serving_responses", "sglang.srt.dllm.algorithm", "anyio._backends._asyncio"),
    *("sglang_nebula.launch.startup", "sglang_nebula.compat.cpu.decoder", "sglang_nebula.compat.cpu.linear"),
)
_SET_DEATH_SIGNAL, _SET_CHILD_SUBREAPER = 1, 36


class Forked:
    """As much of Popen as the tests use."""

    returncode = None

    def __init__(self, pid):
        self.pid = pid

    def poll(self):
        if self.returncode is None and (ended := os.waitpid(self.pid, os.WNOHANG))[0]:
            self.returncode = os.waitstatus_to_exitcode(ended[1])
        return self.returncode

    def wait(self, timeout=600):
        deadline = time.monotonic() + timeout
        while self.poll() is None:
            assert time.monotonic() < deadline, "timed out"
            time.sleep(0.02)
        return self.returncode

    def kill(self):
        os.kill(self.pid, signal.SIGKILL)

    def terminate(self):
        os.kill(self.pid, signal.SIGTERM)


class _ForkingContext(multiprocessing.context.ForkContext):
    """A forked draft port would inherit the hooks and routes of the main one, so that alone starts afresh."""

    @staticmethod
    def Process(name=None, **call):
        kinds = multiprocessing.context
        return (kinds.SpawnProcess if name == "draft-port" else kinds.ForkProcess)(name=name, **call)


def fork(program, flags, output, directory, environment):
    """Runs a module, or a script's path, as a child of this process in a session of its own."""
    template = _template()
    message = json.dumps([program, flags, directory, environment, os.getpid()]).encode()
    _prctl(_SET_CHILD_SUBREAPER, 1)  # it is orphaned at birth, and so adopted
    try:
        socket.send_fds(template, [message], [output.fileno()])
        return Forked(int(template.recv(32)))
    finally:
        _prctl(_SET_CHILD_SUBREAPER, 0)


@functools.cache
def _template():
    from support.server import user_environment

    ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
    with theirs:
        command = [sys.executable, "-P", __file__, str(theirs.fileno())]
        process = subprocess.Popen(command, pass_fds=[theirs.fileno()], env=user_environment())
    atexit.register(process.kill)
    return ours


def _prctl(option, value):
    assert ctypes.CDLL(None).prctl(option, value, 0, 0, 0) == 0


def _serve(callers):
    """Returns only in a new program's process, or once the tests have ended."""
    importlib.import_module("sglang.srt.plugins").load_plugins()
    for module in _MODULES:
        importlib.import_module(module)
    # Its warm-up sleeps for a second before it tries the server.
    clock = types.SimpleNamespace(**vars(time) | {"sleep": lambda seconds: time.sleep(min(seconds, 0.25))})
    sys.modules["sglang.srt.entrypoints.http_server"].time = clock
    gc.freeze()  # or each server would copy all these pages as it collects
    while (received := socket.recv_fds(callers, 1 << 20, 1))[0]:
        message, (log,), _, _ = received
        reader, writer = os.pipe()
        if (middle := os.fork()) == 0:
            if child := os.fork():
                os.write(writer, str(child).encode())
                os._exit(0)
            for descriptor in (reader, writer, callers.detach()):
                os.close(descriptor)
            _launch(log, *json.loads(message))
            return
        os.waitpid(middle, 0)
        callers.send(os.read(reader, 32))
        for descriptor in (reader, writer, log):
            os.close(descriptor)


def _launch(log, program, flags, directory, environment, parent):
    os.setsid()
    while os.getppid() != parent:
        time.sleep(0.001)
    _prctl(_SET_DEATH_SIGNAL, signal.SIGKILL)
    for stream in (sys.stdout, sys.stderr):
        os.dup2(log, stream.fileno())
    os.chdir(directory)
    os.environ.update(environment)
    sys.argv[1:], tempfile.tempdir = flags, None
    sys.path[:0] = environment["PYTHONPATH"].split(os.pathsep)
    if threads := environment.get("OMP_NUM_THREADS"):
        sys.modules["torch"].set_num_threads(int(threads))
    forking, set_start_method = _ForkingContext(), multiprocessing.set_start_method
    multiprocessing.get_context = lambda method=None: forking
    multiprocessing.set_start_method = lambda method, force=False: set_start_method("fork", True)
    (runpy.run_path if os.sep in program else runpy.run_module)(program, run_name="__main__")


if __name__ == "__main__":
    _serve(socket.socket(fileno=int(sys.argv[1])))
