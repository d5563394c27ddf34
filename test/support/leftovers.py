"""All that a server holds on this machine, so that a test can see it go."""

import contextlib
import os
import weakref

import psutil

from support.server import wait_for


def _is_empty_folder(path):
    return path.name.startswith("tmp") and path.is_dir() and not list(path.glob("*"))


class Holdings:
    def __init__(self, server):
        self._directory = server.directory
        launcher = psutil.Process(server.process.pid)
        self.processes = [launcher, *launcher.children(recursive=True)]
        # Janitors have left the tree.
        for process in psutil.process_iter(["cmdline"]):
            if any(part.startswith(str(server.directory)) for part in process.info["cmdline"] or ()):
                self.processes.append(process)
        # The server's own /dev/shm, which an open descriptor keeps in reach after its mount namespace has gone.
        self._shm = os.open(f"/proc/{launcher.pid}/root/dev/shm", os.O_RDONLY)
        weakref.finalize(self, os.close, self._shm)
        files = {each.name: each.stat() for each in os.scandir(self._shm)}
        self.in_dev_shm = {name: each.st_size for name, each in files.items() if each.st_ctime >= server.began}

    def left(self):
        running = []
        for process in self.processes:
            with contextlib.suppress(psutil.NoSuchProcess):
                running += [process] if process.is_running() and process.status() != psutil.STATUS_ZOMBIE else []
        # The directory is the server's TMPDIR. Importing SGLang makes caches there, and an empty `tmp*` folder.
        temporary = [path for pattern in ("nebula-*", "tmp*") for path in self._directory.glob(pattern)]
        temporary = [path for path in temporary if not _is_empty_folder(path)]
        return [*running, *temporary, *(self.in_dev_shm.keys() & os.listdir(self._shm))]

    def assert_gone(self, timeout_s=15):
        with contextlib.suppress(AssertionError):
            wait_for(lambda: not self.left(), timeout_s)
        assert self.left() == []
