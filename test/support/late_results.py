"""A hook factory, for `--forward-hooks`, under which a worker's batches end late, as they do on a GPU.

On a CPU a batch has ended by the time that it is launched, so a target would never plan one beside another's proposals.
"""

import json
import time
from pathlib import Path

from sglang_nebula.kv.streams import Stopwatch

HOOKS = json.dumps([{"target_modules": ["model"], "hook_factory": f"{__name__}:install"}])
OVERLAPPED = "overlapped"  # a file in the server's directory
PICKED = "picked"  # another, once a verification has picked its proposals on the device
PROMISED = "promised"  # and once one has been launched behind a draft that was still running
PATIENT = "patient"  # while this one exists, verifications end late enough for any draft
_DELAY_S, _PATIENT_S = 0.003, 0.1


def install(config):
    from sglang_nebula.target.target import Target

    def verify(target, original=Target.verify):
        if len(target._launches) == 2 and all(any(each.work.proposals) for each in target._launches):
            Path(OVERLAPPED).touch()
        if target._launches[-1].tables is not None:
            Path(PICKED).touch()
        if target._launches[-1].work.promised:
            Path(PROMISED).touch()
        original(target)
        if Path(PATIENT).exists():
            stopwatch, ends_at = target._launches[-1].result.stopwatch, time.perf_counter() + _PATIENT_S
            stopwatch.has_ended = lambda: time.perf_counter() > ends_at

    Stopwatch.has_ended = lambda self: time.perf_counter() > self._ended + _DELAY_S
    Target.verify = verify
