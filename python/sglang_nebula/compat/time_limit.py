"""A limit on the CPU time of a call that takes signals, as SGLang's search for a `stop_regex` does."""

import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

_RECHECK_S = 0.005


class OutOfTimeError(Exception):
    pass


@contextmanager
def cpu_time_limit(seconds: float) -> Iterator[None]:
    """Only the main thread takes signals, so no other is limited.

    The timer counts the time of all threads, so it just says when to look at this one's.
    """
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    deadline, is_running = time.thread_time() + seconds, True

    def check(*_: object) -> None:
        nonlocal is_running
        if is_running and time.thread_time() > deadline:
            is_running = False
            signal.setitimer(signal.ITIMER_VIRTUAL, 0)
            raise OutOfTimeError

    signal.signal(signal.SIGVTALRM, check)
    signal.setitimer(signal.ITIMER_VIRTUAL, _RECHECK_S, _RECHECK_S)
    try:
        yield
    finally:
        is_running = False
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
