"""The servers of a sweep."""

import argparse
import contextlib
import os
import random
import re
import signal
import socket
import subprocess
import sys
import time
import urllib.request
from collections.abc import Iterator, Sequence
from itertools import takewhile
from pathlib import Path

from sglang_nebula.tools.sweep.errors import SweepError

LAUNCH_SERVER = (sys.executable, "-m", "sglang.launch_server")
_ASSIGNMENT = re.compile(r"[A-Za-z_]\w*=")
_GRACE_S = 15
_PORTS = range(20_000, 30_000)  # above those of Ray's workers


@contextlib.contextmanager
def launched(
    words: Sequence[str], log: Path, timeout_s: float = 1800, command: Sequence[str] = LAUNCH_SERVER
) -> Iterator[str]:
    """Serve on a free local port, and yield the URL. As in a shell, `words` may start with NAME=value."""
    assignments = list(takewhile(_ASSIGNMENT.match, words))
    environment = os.environ | dict(word.split("=", 1) for word in assignments)
    port = free_port()
    arguments = [*command, *words[len(assignments) :], "--host", "127.0.0.1", "--port", str(port)]
    # The server has a session of its own, so whatever ends this process has to pass through the clean-up below.
    fatal = [number for number in (signal.SIGTERM, signal.SIGHUP) if signal.getsignal(number) is signal.SIG_DFL]
    handlers = {number: signal.signal(number, lambda caught, _: sys.exit(128 + caught)) for number in fatal}
    with log.open("w") as output:
        process = subprocess.Popen(arguments, stdout=output, stderr=output, env=environment, start_new_session=True)
    try:
        url, deadline = f"http://127.0.0.1:{port}", time.monotonic() + timeout_s
        while not _is_healthy(url):
            if process.poll() is not None:
                raise SweepError(f"the server exited with: {last_line(log)} (see {log})")
            if time.monotonic() > deadline:
                raise SweepError(f"the server was not up after {timeout_s:g} s (see {log})")
            time.sleep(0.2)
        yield url
    finally:
        try:
            process.terminate()
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(_GRACE_S)
        finally:
            # The next server needs the memory of all of this one's processes.
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
            for number, handler in handlers.items():
                signal.signal(number, handler)


def base_url(text: str) -> str:
    if not text.startswith(("http://", "https://")):
        raise argparse.ArgumentTypeError(f"{text!r} is no URL that starts with http://")
    return text.rstrip("/").removesuffix("/v1")


def free_port() -> int:
    """Not one of those that the kernel hands out, which a worker could be given while its server is loading."""
    for port in random.SystemRandom().sample(_PORTS, 100):
        with contextlib.suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port
    raise SweepError(f"no port is free between {_PORTS.start} and {_PORTS.stop}")


def last_line(log: Path) -> str:
    return next(reversed(log.read_text(errors="replace").strip().splitlines()), "no output")


def _is_healthy(url: str) -> bool:
    try:
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(f"{url}/health", timeout=30):
            return True
    except OSError:
        return False
