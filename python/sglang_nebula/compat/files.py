"""Keeps a server's socket files private, and sees that none of its files outlives it."""

import copy
import multiprocessing
import os
import tempfile
from multiprocessing.connection import Connection
from typing import Any

from sglang.srt.managers.load_snapshot import shm_path_for
from sglang.srt.utils import common

from sglang_nebula.cluster.janitor import remove_at_end_of

_SOCKETS = ("tokenizer", "scheduler_input", "detokenizer", "rpc", "metrics")
_LONGEST_PARENT = 64  # a socket's whole path has 107 bytes at most


def make_private(port_args: Any) -> tuple[str, Connection]:
    """Move SGLang's sockets to a new directory. It is removed when all copies of the connection are closed."""
    parent = os.path.abspath(tempfile.gettempdir())
    directory = tempfile.mkdtemp(
        prefix="nebula-", dir=parent if len(os.fsencode(parent)) <= _LONGEST_PARENT else "/tmp"
    )
    reader, keeper = multiprocessing.Pipe(duplex=False)
    with reader:
        remove_at_end_of(reader.fileno(), [directory, shm_path_for(port_args.instance_id)])
    for name in _SOCKETS:
        os.unlink(getattr(port_args, f"{name}_ipc_name").removeprefix("ipc://"))
        setattr(port_args, f"{name}_ipc_name", f"ipc://{directory}/{name}")
    return directory, keeper


def beside(port_args: Any, label: str) -> Any:
    """Sockets for a further HTTP server, in the same directory. It reads the same load reports."""
    twin = copy.copy(port_args)
    for name in _SOCKETS:
        setattr(twin, f"{name}_ipc_name", getattr(port_args, f"{name}_ipc_name") + f"-{label}")
    return twin


def remove_metrics_at_exit() -> None:
    """SGLang keeps Prometheus's files for as long as the launcher lives, which may be longer than an engine does."""
    reader, _held_until_exit = os.pipe()
    remove_at_end_of(reader, [os.path.abspath(common.prometheus_multiproc_dir.name)])
    os.close(reader)
