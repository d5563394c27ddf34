"""Worker processes on this machine, which live no longer than the process that started them.

A child runs this module. Its standard input brings the function to call, and then stays open as a lifeline.
"""

import functools
import gc
import os
import pickle
import pkgutil
import signal
import subprocess
import sys
import threading
from collections.abc import Mapping, Sequence


class WorkerProcess:
    def __init__(
        self, function: str, argument: object, environment: Mapping[str, str], descriptors: Sequence[int] = ()
    ) -> None:
        """Call `function`, a `module:name`, in a fresh interpreter that inherits `descriptors`."""
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", __name__], stdin=subprocess.PIPE, env=environment, pass_fds=descriptors
        )
        self.pid = self._process.pid
        assert self._process.stdin is not None
        self._lifeline = self._process.stdin
        # Pickled twice, so that the child can watch the lifeline during the slow imports of the inner one.
        pickle.dump((function, pickle.dumps(argument)), self._lifeline)
        self._lifeline.flush()

    def check_alive(self, name: str) -> None:
        if (code := self._process.poll()) is not None:
            raise RuntimeError(f"worker {name} exited with code {code}; its own log is above")

    def wait(self) -> int:
        return self._process.wait()

    def stop(self) -> None:
        self._process.kill()
        self._process.wait()
        self._lifeline.close()


def _exit_with_parent() -> None:
    while os.read(sys.stdin.fileno(), 1):
        pass
    os._exit(1)


def _main() -> None:
    # Ctrl-C reaches the whole process group. The server decides when its workers stop.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    function, argument = pickle.load(sys.stdin.buffer)
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    # Importing SGLang makes millions of objects that stay. Collecting among them takes a fifth of the time.
    gc.disable()
    call = functools.partial(pkgutil.resolve_name(function), pickle.loads(argument))
    gc.freeze()
    gc.enable()
    call()


if __name__ == "__main__":
    _main()
