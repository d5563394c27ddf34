"""A forward hook, for `--forward-hooks`, that makes a worker fail when it is given a trigger."""

import os
import signal
import time
from itertools import groupby
from pathlib import Path

import setproctitle
import torch

CRASH_TARGETS, CRASH_DRAFTERS, HANG_ONCE, RUN_OUT_OF_MEMORY_ONCE = ([token] * 7 for token in (3, 4, 5, 6))
HOOKS = [{"target_modules": ["model.embed_tokens"], "hook_factory": f"{__name__}:make_hook"}]
# A pipeline has only targets, so it can do without the titles of its processes, which a forked server cannot set.
PIPELINE_HOOKS = [HOOKS[0] | {"config": {"is_target": True}}]


def _is_first(name):
    """Among the workers of a server, which share a directory."""
    try:
        Path(name).touch(exist_ok=False)
    except FileExistsError:
        return False
    return True


def make_hook(config):
    is_target = config.get("is_target") or "target" in setproctitle.getproctitle()

    def hook(module, inputs, output):
        found = [[token] * len(list(run)) for token, run in groupby(inputs[0].tolist())]
        if (CRASH_TARGETS if is_target else CRASH_DRAFTERS) in found:
            os.kill(os.getpid(), signal.SIGKILL)
        if is_target and HANG_ONCE in found and _is_first("hung"):
            time.sleep(3600)
        if is_target and RUN_OUT_OF_MEMORY_ONCE in found and _is_first("ran-out"):
            raise torch.OutOfMemoryError("out of memory, on purpose")

    return hook
