"""All that a server holds on this machine, so that a test can see it go."""

import contextlib
from pathlib import Path

import psutil

from support.server import wait_for


class Holdings:
    def __init__(self, server):
        self._directory = server.directory
        launcher = psutil.Process(server.process.pid)
        self.processes = [launcher, *launcher.children(recursive=True)]
        # Janitors have left the tree.
        for process in psutil.process_iter(["cmdline"]):
            if any(part.startswith(str(server.directory)) for part in process.info["cmdline"] or ()):
                self.processes.append(process)
        maps = [each for process in self.processes for each in process.memory_maps()]
        self.in_dev_shm = {each.path: each.size for each in maps if each.path.startswith("/dev/shm/")}

    def left(self):
        running = []
        for process in self.processes:
            with contextlib.suppress(psutil.NoSuchProcess):
                running += [process] if process.is_running() and process.status() != psutil.STATUS_ZOMBIE else []
        # The directory is the server's TMPDIR. Torch keeps a cache there, as it does for any program.
        temporary = [path for pattern in ("nebula-*", "tmp*") for path in self._directory.glob(pattern)]
        return [*running, *temporary, *(path for path in self.in_dev_shm if Path(path).exists())]

    def assert_gone(self, timeout_s=15):
        with contextlib.suppress(AssertionError):
            wait_for(lambda: not self.left(), timeout_s)
        assert self.left() == []
