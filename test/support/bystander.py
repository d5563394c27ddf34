"""A stream that runs beside a test's own requests, and must not notice them."""

import contextlib
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise

from support.server import wait_for

PROMPT, TOKENS = [31, 41, 59, 26, 53], 150


class Bystander:
    """It sends the same request again and again."""

    def __init__(self, server):
        self._server, self.times = server, []
        self._expected = server.generate(PROMPT, TOKENS, ignore_eos=True)["output_ids"]

    @property
    def longest_pause_s(self):
        return max(after - before for before, after in pairwise(self.times))

    @contextlib.contextmanager
    def streaming(self):
        self.times, stop = [], threading.Event()
        with ThreadPoolExecutor(1) as thread:
            running = thread.submit(self._run, stop)
            try:
                wait_for(lambda: self.times or running.done())
                yield self
            finally:
                stop.set()
            running.result()

    def _run(self, stop):
        while not stop.is_set():
            stream = self._server.stream(PROMPT, TOKENS, ignore_eos=True)
            *_, chunk = (self.times.append(time.monotonic()) or each for each in stream)
            assert chunk.get("output_ids") == self._expected, chunk
