"""What clients see when the server stops, on SIGTERM or because one of its central processes has died."""

import contextlib
import os
import signal
from collections.abc import Callable, Sequence
from http import HTTPStatus
from typing import Any

import psutil
from fastapi import HTTPException
from sglang.srt.managers.io_struct import AbortReq
from sglang.srt.utils import kill_process_tree
from uvicorn.supervisors import Multiprocess

_FAILED = "The server is stopping, because one of its processes has failed."
_LAST_EVENTS_S = 1.0  # for which it stays up, so that they reach the clients
_CHILDREN_S = 15.0  # for other HTTP processes to do that, after the 5 s that SGLang waits for diagnostics


def refuse_if_stopping(manager: Any) -> None:
    """SGLang exits once it has no request, which steady traffic would put off for ever."""
    if hasattr(manager, "_has_failed"):
        raise HTTPException(HTTPStatus.SERVICE_UNAVAILABLE, _FAILED)
    if manager.gracefully_exit:
        raise HTTPException(HTTPStatus.SERVICE_UNAVAILABLE, "The server is shutting down.")


def fail_requests_first(original: Callable[..., Any], handler: Any, *args: Any) -> None:
    """On SIGQUIT, at which SGLang would kill the whole server at once."""
    manager = handler.tokenizer_manager
    if not hasattr(manager.server_args, "_deployment"):
        original(handler, *args)
        return
    manager._has_failed = True
    try:
        manager.dump_requests_before_crash()  # while it has the requests that were running
    finally:
        manager.event_loop.call_later(_LAST_EVENTS_S, original, handler, *args)
    reason = {"type": "abort", "status_code": HTTPStatus.SERVICE_UNAVAILABLE, "message": _FAILED}
    for rid in list(manager.rid_to_state):
        manager._handle_abort_req(AbortReq(rid=rid, finished_reason=reason))
    ports = {each.name for each in manager.server_args._deployment.services.values()}
    for process in manager._subprocess_watchdog._processes if manager._subprocess_watchdog else ():
        if process.name in ports:  # it has clients of its own
            with contextlib.suppress(ProcessLookupError):
                os.kill(process.pid, signal.SIGQUIT)


def tell_http_processes_first(ports: Sequence[Any]) -> None:
    """For a launcher whose children have the requests. `ports` are its processes that serve further ports."""

    def stop(*_: Any) -> None:
        told, pids = [], {each.pid for each in ports}
        for child in psutil.Process().children():
            with contextlib.suppress(psutil.NoSuchProcess):
                if child.pid in pids or child.name().startswith("sglang::tokeniz"):
                    child.send_signal(signal.SIGQUIT)
                    told.append(child)
        psutil.wait_procs(told, _CHILDREN_S)
        kill_process_tree(os.getpid())

    signal.signal(signal.SIGQUIT, stop)
    # uvicorn takes the signals over, and would ignore this one.
    Multiprocess.handle_quit = stop  # type: ignore[attr-defined]
