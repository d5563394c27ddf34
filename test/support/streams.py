"""Streams that behave like a GPU's at its worst: work takes effect late, and out of step with other streams."""

import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor


class LateEvent:
    def __init__(self):
        self.passed = threading.Event()

    def synchronize(self):
        assert self.passed.wait(30)


class LateStream:
    def __init__(self, device=None, longest_s=0.004):
        self._queue = ThreadPoolExecutor(1)
        self._longest_s = longest_s
        self._submitted = []

    def submit(self, work):
        def late():
            time.sleep(self._longest_s * random.uniform(0.25, 1))
            work()

        self._submitted.append(self._queue.submit(late))

    def record(self):
        event, submitted, self._submitted = LateEvent(), self._submitted, []

        def reach():
            if not any(future.exception() for future in submitted):
                event.passed.set()

        self._queue.submit(reach)
        return event

    def wait(self, event):
        self._queue.submit(event.synchronize)


class HastyStream(LateStream):
    """What code that forgot to synchronise would see."""

    def record(self):
        event = LateEvent()
        event.passed.set()
        return event


class DeafStream(LateStream):
    """What code that forgot to wait for another stream would see."""

    def wait(self, event):
        pass
