"""Our HTTP routes. They ask the router."""

import asyncio
import json
from collections.abc import Awaitable, Callable
from http import HTTPStatus
from itertools import count
from types import ModuleType
from typing import Annotated, Any

import zmq
import zmq.asyncio
from fastapi import APIRouter, Query, Request, Response
from fastapi.responses import JSONResponse
from pydantic import BaseModel, ConfigDict, Field
from sglang.srt.managers.io_struct import RpcReqInput, async_sock_recv, async_sock_send
from sglang.srt.utils.auth import AuthLevel, auth_level

from sglang_nebula.compat import http_hooks
from sglang_nebula.compat.hooks import install_hooks
from sglang_nebula.errors import UnsupportedError
from sglang_nebula.protocol.calls import PREFIX, error_body
from sglang_nebula.protocol.stage import Stage

_TIMEOUT_S = 10.0


class NewWorker(BaseModel):
    model_config = ConfigDict(extra="forbid")

    role: Stage
    device: Annotated[int, Field(ge=0, lt=1 << 16, strict=True)] | None = None


class _Caller:
    def __init__(self, endpoint: str) -> None:
        self._endpoint = endpoint
        self._socket: zmq.asyncio.Socket | None = None
        self._lock = asyncio.Lock()
        self._ids = count()

    async def __call__(self, method: str, **parameters: Any) -> Response:
        call = RpcReqInput(rid=str(next(self._ids)), method=PREFIX + method, parameters=parameters)
        try:
            async with asyncio.timeout(_TIMEOUT_S), self._lock:
                if self._socket is None:
                    self._socket = zmq.asyncio.Context.instance().socket(zmq.DEALER)
                    self._socket.linger = 0
                    self._socket.connect(self._endpoint)
                await async_sock_send(self._socket, call)
                while (reply := await async_sock_recv(self._socket)).rid != call.rid:
                    pass  # the answer to a call that timed out
        except TimeoutError:
            message = f"the router did not answer within {_TIMEOUT_S:g} s; it may yet act on this call"
            return Response(json.dumps(error_body(message)), HTTPStatus.SERVICE_UNAVAILABLE, None, "application/json")
        status, body = reply.message.split(" ", 1)
        return Response(body, int(status), media_type="application/json")


def add_routes(http_server: ModuleType, endpoint: str, stage: Stage) -> None:
    install_hooks(http_hooks.HOOKS)
    router, call = APIRouter(), _Caller(endpoint)
    for_admins = auth_level(AuthLevel.ADMIN_OPTIONAL)

    @router.get("/nebula/status")
    async def status() -> Response:
        return await call("status")

    @router.post("/nebula/workers")
    @for_admins
    async def add_worker(worker: NewWorker) -> Response:
        return await call("add_worker", role=str(worker.role), gpu=worker.device)

    @router.delete("/nebula/workers/{worker_id}")
    @for_admins
    async def drain_worker(worker_id: str) -> Response:
        return await call("drain_worker", worker_id=worker_id)

    @router.get("/nebula/trace")
    @for_admins
    async def trace(seconds: Annotated[float, Query(gt=0)] = 10.0) -> Response:
        return await call("trace", seconds=seconds)

    # SGLang takes any message from its scheduler as a sign of health, even a refusal for want of a worker.
    async def if_serving(check: Callable[[], Awaitable[Response]]) -> Response:
        reply = await call("health", role=str(stage))
        return await check() if reply.status_code == HTTPStatus.OK else reply

    @router.get("/health", include_in_schema=False)
    @router.get("/health_generate", include_in_schema=False)
    async def health(request: Request) -> Response:
        return await if_serving(lambda: http_server.health_generate(request))

    @router.get("/ready", include_in_schema=False)
    async def ready() -> Response:
        return await if_serving(http_server.ready)

    @router.get("/ping", include_in_schema=False)
    async def ping() -> Response:
        return await if_serving(http_server.sagemaker_health)

    async def refuse(request: Request, error: Exception) -> JSONResponse:
        return JSONResponse(error_body(str(error)), HTTPStatus.BAD_REQUEST)

    http_server.app.router.routes[:0] = router.routes  # the first match wins
    http_server.app.add_exception_handler(UnsupportedError, refuse)
