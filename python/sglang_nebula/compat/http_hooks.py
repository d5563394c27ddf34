"""Our changes to SGLang's HTTP routes. A process that serves HTTP has only this one server, so they always apply."""

import asyncio
import sys
from typing import Any

from sglang_nebula.compat import ollama
from sglang_nebula.compat.api import admit
from sglang_nebula.compat.fields import name_culprit
from sglang_nebula.compat.hooks import Hook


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


HOOKS: dict[str, Hook] = {
    "entrypoints.http_server.serve_generate_request": _serve_generate,
    "entrypoints.api_contract.generate_contract_error": name_culprit,
    "entrypoints.openai.serving_tokenize.OpenAIServingTokenize._handle_non_streaming_request": _on_a_thread,
    "entrypoints.anthropic.serving.AnthropicServing.handle_count_tokens": _on_a_thread,
    "entrypoints.ollama.serving.OllamaServing.handle_chat": ollama.serve,
    "entrypoints.ollama.serving.OllamaServing.handle_generate": ollama.serve,
}
