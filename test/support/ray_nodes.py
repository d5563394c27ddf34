"""Real Ray nodes on this machine's loopback."""

import contextlib
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from sglang_nebula.cluster.on_ray.node import private_settings, start_node
from sglang_nebula.cluster.processes import stop

# With a process table of its own it cannot open the arenas, and all of its processes die with the first.
ELSEWHERE = ("unshare", "--map-root-user", "--pid", "--fork", "--mount-proc", "--kill-child")
JOIN = """
import json, os, signal, sys
from sglang_nebula.cluster.on_ray.node import start_node
print(start_node(os.environ, **json.loads(sys.argv[1]))[1], flush=True)
signal.pause()
"""


def credentials():
    """What a server needs in its environment to join these nodes."""
    return {name: os.environ[name] for name in private_settings()}


def _environment():
    paths = str(Path(__file__).parents[1]), os.environ.get("PYTHONPATH")
    return os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, paths))}


@contextlib.contextmanager
def head(**resources):
    """Yields its address."""
    with tempfile.TemporaryDirectory(dir="/tmp", ignore_cleanup_errors=True) as directory:
        process, address = start_node(_environment(), temp_dir=directory, resources=resources, num_cpus=0)
        try:
            yield address
        finally:
            stop(process)


@contextlib.contextmanager
def far_node(address, **resources):
    """Yields a process whose death is that of a machine."""
    options = json.dumps({"gcs_address": address, "resources": resources, "num_cpus": 0})
    command = [*ELSEWHERE, sys.executable, "-c", JOIN, options]
    with subprocess.Popen(command, env=_environment(), stdout=subprocess.PIPE, text=True) as process:
        try:
            assert process.stdout.readline().strip() == address
            yield process
        finally:
            process.kill()
