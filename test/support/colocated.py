"""For a server whose targets hold drafters: a launcher under which the test chooses the roles, and a forward hook.

The router's process imports the launcher's main module too. Both use files in the server's directory.
"""

import contextlib
import os
import runpy
import sys
from itertools import count
from pathlib import Path

from sglang_nebula.policy.router.roles import Roles
from sglang_nebula.policy.worker.throughput import Throughput

LAUNCH = (sys.executable, "-m", "support.colocated")
HOOK = {"target_modules": ["model.embed_tokens"], "hook_factory": "support.colocated:make_hook"}
_SET_ASIDE = Path("set-aside")
_models = count()


@contextlib.contextmanager
def one_set_aside(server):
    """Whatever the load. Otherwise none is."""
    (server.directory / _SET_ASIDE).touch()
    try:
        yield
    finally:
        (server.directory / _SET_ASIDE).unlink()


def make_hook(config):
    """It also lets drafts be queued, which a CPU would not choose."""
    Throughput.has_round_graphs = True
    mark = Path(f"hooked-{os.getpid()}-{next(_models)}")
    return lambda module, inputs, output: mark.touch()


if __name__ == "__mp_main__":
    Roles.wanted = property(lambda roles: int(_SET_ASIDE.exists()), lambda roles, value: None)
if __name__ == "__main__":
    runpy.run_module("sglang.launch_server", run_name="__main__")
