"""Starts a server in seconds: its processes are forked from one that has imported SGLang.

python -m support.forking serve SOCKET         imports, and then forks for each caller
python -m support.forking run SOCKET FLAGS...  stands in for `python -m sglang.launch_server FLAGS...`
"""

import contextlib
import importlib
import json
import multiprocessing
import os
import runpy
import signal
import socket
import subprocess
import sys
import tempfile
import threading
from pathlib import Path

_MODULES = (
    *("sglang.srt.entrypoints.http_server", "sglang.srt.managers.scheduler"),
    *("sglang.srt.managers.detokenizer_manager", "sglang.srt.models.registry"),
)


@contextlib.contextmanager
def forking_launcher(environment):
    """Yields a `command` for `launch`."""
    program = (sys.executable, "-P", __file__)
    with tempfile.TemporaryDirectory() as directory:
        path = str(Path(directory, "socket"))
        with subprocess.Popen([*program, "serve", path], stdout=subprocess.PIPE, env=environment) as process:
            try:
                assert b"ready\n" in process.stdout
                yield (*program, "run", path)
            finally:
                process.kill()


def _serve(path):
    for module in _MODULES:
        importlib.import_module(module)
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    listener = socket.create_server(path, family=socket.AF_UNIX)
    print("ready", flush=True)
    while True:
        caller, _ = listener.accept()
        if os.fork() == 0:
            listener.close()
            _launch(caller)
            return
        caller.close()


def _launch(caller):
    """It ends, with all its children, when the caller does."""
    os.setsid()
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    message, (output,), _, _ = socket.recv_fds(caller, 1 << 20, 1)
    sys.argv[1:], directory, environment = json.loads(message)
    for stream in (sys.stdout, sys.stderr):
        os.dup2(output, stream.fileno())
    os.chdir(directory)
    os.environ.update(environment)
    sys.path[:0] = environment["PYTHONPATH"].split(os.pathsep)
    tempfile.tempdir = None
    threading.Thread(target=lambda: (caller.recv(1), os.killpg(0, signal.SIGKILL)), daemon=True).start()
    forking, set_start_method = multiprocessing.get_context("fork"), multiprocessing.set_start_method
    multiprocessing.get_context = lambda method=None: forking
    multiprocessing.set_start_method = lambda method, force=False: set_start_method("fork", True)
    runpy.run_module("sglang.launch_server", run_name="__main__")


def _run(path, *flags):
    with socket.socket(socket.AF_UNIX) as server:
        server.connect(path)
        socket.send_fds(server, [json.dumps([flags, os.getcwd(), dict(os.environ)]).encode()], [sys.stdout.fileno()])
        server.recv(1)


if __name__ == "__main__":
    {"serve": _serve, "run": _run}[sys.argv[1]](*sys.argv[2:])
