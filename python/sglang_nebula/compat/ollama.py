"""Mends SGLang's Ollama routes, which tokenize on the loop, hide errors, and drop the last chunk of a stream."""

import asyncio
import copy
import json
from collections.abc import AsyncIterator, Callable
from functools import partial
from http import HTTPStatus
from types import SimpleNamespace
from typing import Any

from fastapi.responses import JSONResponse, StreamingResponse

from sglang_nebula.compat.api import admit
from sglang_nebula.compat.hooks import Hook

_RESPONDERS = [f"_{kind}_{route}_response" for kind in ("stream", "generate") for route in ("chat", "generate")]


async def serve(original: Hook, serving: Any, *args: Any) -> Any:
    """A handler tokenizes, and then calls a responder. The first part runs on a thread, and the second on the loop."""
    manager, preparing, responding = serving.tokenizer_manager, copy.copy(serving), copy.copy(serving)
    responding.tokenizer_manager = SimpleNamespace(generate_request=partial(_chunks, manager))
    for name in _RESPONDERS:
        setattr(preparing, name, partial(_put_off, getattr(responding, name)))
    try:
        respond = await asyncio.to_thread(asyncio.run, original(preparing, *args))
        if not isinstance(respond, partial):  # the prompt is empty
            return respond
        request = respond.args[0]
        if "seed" in request.sampling_params:
            request.sampling_params["sampling_seed"] = request.sampling_params.pop("seed")
        admit(manager, request, is_http=True)
        response = await respond()
    except ValueError as error:
        return JSONResponse({"error": str(error)}, HTTPStatus.BAD_REQUEST)
    if isinstance(response, StreamingResponse):
        response.body_iterator = _ending_in_any_error(response.body_iterator)
    return response


async def _put_off(function: Callable[..., Any], *args: Any) -> partial[Any]:
    return partial(function, *args)


async def _chunks(manager: Any, request: Any, http_request: Any) -> AsyncIterator[dict[str, Any]]:
    """A stream's last text comes in a chunk of its own, before the one that ends it."""
    async for chunk in manager.generate_request(request, http_request):
        if request.stream and (reason := chunk["meta_info"].get("finish_reason")):
            yield chunk | {"meta_info": {}}
            if reason.get("status_code"):
                raise ValueError(reason["message"])
        yield chunk


async def _ending_in_any_error(lines: Any) -> AsyncIterator[bytes]:
    try:
        async for line in lines:
            yield line
    except ValueError as error:
        yield json.dumps({"error": str(error)}).encode() + b"\n"
