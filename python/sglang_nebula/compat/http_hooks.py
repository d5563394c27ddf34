"""Our changes to SGLang's HTTP routes. A process that serves HTTP has only this one server, so they always apply."""

import asyncio
import copy
import sys
from collections.abc import Callable
from functools import partial
from http import HTTPStatus
from typing import Any

from fastapi.responses import JSONResponse

from sglang_nebula.compat.api import admit
from sglang_nebula.compat.fields import name_culprit
from sglang_nebula.compat.hooks import Hook

_OLLAMA_RESPONDERS = [f"_{kind}_{route}_response" for kind in ("stream", "generate") for route in ("chat", "generate")]


async def _serve_generate(original: Hook, request: Any, http_request: Any) -> Any:
    """A stream's status is sent before SGLang looks at its request."""
    http_server = sys.modules[original.__module__]
    try:
        admit(http_server.get_global_state().tokenizer_manager, request, is_http=True)
    except ValueError as error:
        return http_server._create_error_response(error)
    return await original(request, http_request)


async def _on_a_thread(original: Hook, *args: Any) -> Any:
    return await asyncio.to_thread(asyncio.run, original(*args))


async def _serve_ollama(original: Hook, serving: Any, *args: Any) -> Any:
    """A handler tokenizes, and then calls a responder. The first part runs on a thread, and the second on the loop."""
    preparing = copy.copy(serving)
    for name in _OLLAMA_RESPONDERS:
        setattr(preparing, name, partial(_put_off, getattr(serving, name)))
    try:
        respond = await _on_a_thread(original, preparing, *args)
        if not isinstance(respond, partial):  # the prompt is empty
            return respond
        admit(serving.tokenizer_manager, respond.args[0], is_http=True)
        return await respond()
    except ValueError as error:
        return JSONResponse({"error": str(error)}, HTTPStatus.BAD_REQUEST)


async def _put_off(function: Callable[..., Any], *args: Any) -> partial[Any]:
    return partial(function, *args)


HOOKS: dict[str, Hook] = {
    "entrypoints.http_server.serve_generate_request": _serve_generate,
    "entrypoints.api_contract.generate_contract_error": name_culprit,
    "entrypoints.openai.serving_tokenize.OpenAIServingTokenize._handle_non_streaming_request": _on_a_thread,
    "entrypoints.anthropic.serving.AnthropicServing.handle_count_tokens": _on_a_thread,
    "entrypoints.ollama.serving.OllamaServing.handle_chat": _serve_ollama,
    "entrypoints.ollama.serving.OllamaServing.handle_generate": _serve_ollama,
}
