"""Child processes on this machine, which live no longer than the process that started them.

A child calls a function, given as `module:name`, with an argument and then the descriptors that it was handed.
"""

import contextlib
import ctypes
import gc
import multiprocessing
import os
import pickle
import pkgutil
import signal
import subprocess
import sys
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import BinaryIO, NoReturn, Protocol

PR_SET_PDEATHSIG, PR_SET_CHILD_SUBREAPER = 1, 36


class Process(Protocol):
    """The part of `subprocess.Popen` that we use."""

    pid: int

    def poll(self) -> int | None: ...

    def wait(self) -> int: ...

    def kill(self) -> None: ...


def spawn(function: str, argument: object, environment: Mapping[str, str], descriptors: Sequence[int] = ()) -> Process:
    """In a fresh interpreter."""
    with stored_call(function, argument) as call:
        numbers = map(str, [os.getpid(), call, *descriptors])
        command = [sys.executable, "-P", "-m", __name__, *numbers]
        return subprocess.Popen(command, stdin=subprocess.DEVNULL, env=environment, pass_fds=[call, *descriptors])


@contextlib.contextmanager
def spawn_for_reply(
    function: str, argument: object, environment: Mapping[str, str], descriptors: Sequence[int] = ()
) -> Iterator[tuple[Process, BinaryIO]]:
    """Yields the child and a pipe from it, which is its first descriptor. The caller stops the child."""
    reader, writer = os.pipe()
    with open(reader, "rb") as reply:
        try:
            process = spawn(function, argument, environment, [writer, *descriptors])
        finally:
            os.close(writer)
        yield process, reply


def stop(process: Process) -> None:
    process.kill()
    process.wait()


def describe_exit(code: int) -> str:
    return f"exited with code {code}" if code >= 0 else f"was ended by signal {-code} ({signal.strsignal(-code)})"


def prctl(option: int, value: int) -> None:
    if ctypes.CDLL(None, use_errno=True).prctl(option, *map(ctypes.c_ulong, (value, 0, 0, 0))):
        raise OSError(ctypes.get_errno(), f"prctl({option}) failed")


def die_with(parent: int) -> None:
    """The kernel does it, so it works on a process that is frozen or stuck too."""
    prctl(PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != parent:
        os._exit(1)


def run_until_orphaned(parent: int, function: Callable[..., object], *args: object) -> None:
    """For a `multiprocessing` child, whose parent may be killed while it is still importing."""
    die_with(parent)
    function(*args)


@contextlib.contextmanager
def stored_call(function: str, argument: object) -> Iterator[int]:
    """A descriptor for `run_child` to read."""
    with open(os.memfd_create("nebula-call"), "w+b") as file:
        pickle.dump((function, argument, bytes(multiprocessing.current_process().authkey)), file)
        file.seek(0)
        yield file.fileno()


def run_child(parent: int, call: int, *descriptors: int) -> NoReturn:
    code = 1
    try:
        die_with(parent)
        # Ctrl-C reaches the whole process group. The server decides when its workers stop.
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        with lasting_imports(), open(call, "rb") as file:
            # With that key, it can open the tensors that an `sgl.Engine` shares with its workers.
            name, argument, multiprocessing.current_process().authkey = pickle.load(file)
            function = pkgutil.resolve_name(name)
        _call_with_room_for_frames(function, argument, *descriptors)
        code = 0
    except BaseException:
        traceback.print_exc()
    finally:
        # An orderly exit would wait for threads, and so for a device that may never answer.
        with contextlib.suppress(OSError):
            sys.stdout.flush()
            sys.stderr.flush()
        os._exit(code)


def _call_with_room_for_frames(function: Callable[..., object], *args: object) -> None:
    """CPython keeps frames in chunks of 16 kB, and unmaps a chunk as soon as it is empty.

    A hot call that happens to cross a chunk's end therefore costs two system calls and a page fault each time.
    This function's frame is so large that it gets a chunk of 1 MB, of which half is left for the frames above it.
    """
    function(*args)


_call_with_room_for_frames.__code__ = _call_with_room_for_frames.__code__.replace(co_stacksize=1 << 16)


@contextlib.contextmanager
def lasting_imports() -> Iterator[None]:
    """Importing SGLang makes millions of objects that stay. Collecting among them takes a fifth of the time."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


if __name__ == "__main__":
    run_child(*map(int, sys.argv[1:]))
