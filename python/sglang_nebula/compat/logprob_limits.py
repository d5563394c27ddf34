"""Keeps a request for very many logprobs from holding up the processes that all replies pass through."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import aclosing
from typing import Any

FEW_A_TOKEN = 32  # are allowed for any length, as OpenAI's 20 are
MAX_LOGPROBS = 1 << 20  # of one reply that asks for more than those
CHUNK_LOGPROBS = 1 << 18  # of those, in one pass over a part of its prompt
_AS_ARRAYS = 1 << 14  # top logprobs of a prompt, from which on they travel as two arrays and not as lists


def check_count(request: Any, prompt_length: int, context_length: int) -> None:
    width = (request.top_logprobs_num or 0) + len(request.token_ids_logprob or ())
    new_tokens = request.sampling_params.get("max_new_tokens", 128)
    tokens = _num_scored(request, prompt_length) + (
        context_length - prompt_length if new_tokens is None else new_tokens
    )
    if width > FEW_A_TOKEN and width * tokens > MAX_LOGPROBS:
        raise ValueError(
            f"top_logprobs_num and token_ids_logprob ask for {width} logprobs at each of {tokens} tokens. With more "
            f"than {FEW_A_TOKEN} at a token, the limit is {MAX_LOGPROBS} in all"
        )


def prefers_arrays(request: Any, prompt_length: int) -> bool:
    return bool((request.top_logprobs_num or 0) * _num_scored(request, prompt_length) >= _AS_ARRAYS)


async def with_lists(manager: Any, state: Any, outputs: Any) -> AsyncIterator[Any]:
    """Turns those arrays into the lists that the client has asked for, with a turn for others after each row."""
    as_text = state.obj.return_text_in_logprobs and not manager.skip_tokenizer_init
    async with aclosing(outputs):
        async for output in outputs:
            if state.input_top_logprobs_scheduler_flat is not None and not state.input_top_logprobs:
                values, ids, num_empty = state.input_top_logprobs_scheduler_flat
                state.input_top_logprobs += [None] * num_empty
                for row in zip(values, ids, strict=True):
                    lists = (each.tolist() for each in row)
                    state.input_top_logprobs.append(manager.detokenize_logprob_tokens(*lists, as_text))
                    await asyncio.sleep(0)
                output["meta_info"]["input_top_logprobs"] = state.input_top_logprobs
            yield output


def _num_scored(request: Any, prompt_length: int) -> int:
    start = request.logprob_start_len
    return 0 if start is None or start < 0 else int(max(prompt_length - start, 0))
