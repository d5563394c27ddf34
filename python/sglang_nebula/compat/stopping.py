"""What clients see when the server stops, on SIGTERM or because one of its central processes has died."""

import contextlib
import os
import signal
import time
from collections.abc import Callable
from http import HTTPStatus
from typing import Any

import psutil
from fastapi import HTTPException
from sglang.srt.managers.io_struct import AbortReq

_FAILED = "The server is stopping, because one of its processes has failed."
_LAST_EVENTS_S = 1.0  # for which it stays up, so that they reach the clients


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


def tell_http_processes_first() -> None:
    """For a launcher whose children have the requests. SGLang's handler of SIGQUIT would kill them at once."""

    def handle(*args: Any) -> None:
        for child in psutil.Process().children():
            with contextlib.suppress(psutil.NoSuchProcess):
                if child.name().startswith("sglang::tokeniz"):
                    child.send_signal(signal.SIGQUIT)
        time.sleep(_LAST_EVENTS_S)
        original(*args)

    original: Any = signal.signal(signal.SIGQUIT, handle)
