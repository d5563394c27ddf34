"""For a server whose targets hold drafters: a launcher under which the test chooses the roles, and a forward hook.

The router's process imports the launcher's main module too. Both use files in the server's directory.
"""

import contextlib
import os
import runpy
from itertools import count
from pathlib import Path

from sglang_nebula.policy.router.roles import Roles
from sglang_nebula.policy.worker import throughput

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
    """It also has drafts queued. A CPU would not choose that: it has no graphs, and no device that a wait idles."""
    throughput.Throughput.has_round_graphs, throughput._HAND_OVER_S = True, 1.0
    mark = Path(f"hooked-{os.getpid()}-{next(_models)}")
    return lambda module, inputs, output: mark.touch()


if __name__ in ("__main__", "__mp_main__"):
    Roles.wanted = property(lambda roles: int(_SET_ASIDE.exists()), lambda roles, value: None)
if __name__ == "__main__":
    runpy.run_module("sglang.launch_server", run_name="__main__")
