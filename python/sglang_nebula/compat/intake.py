"""From SGLang's tokenized request to the router's. It applies the limits that SGLang's own scheduler would."""

import pickle
import sys
import time
from collections.abc import Sequence
from http import HTTPStatus
from random import Random
from types import SimpleNamespace
from typing import Any

import torch
from sglang.srt.environ import envs
from sglang.srt.managers.embed_types import PositionalEmbeds
from sglang.srt.managers.utils import validate_input_length
from sglang.srt.runtime_context import get_device, get_memory, get_schedule, get_serving

from sglang_nebula.compat.requests import CALL_PARAM, SPECULATE_PARAM, logprob_query, sampling_of, speculates
from sglang_nebula.policy.router.admission import QueueLimits
from sglang_nebula.policy.router.host_cache import HostCache
from sglang_nebula.policy.router.outbox import MOST_BODY_BYTES
from sglang_nebula.policy.router.records import Request
from sglang_nebula.policy.router.sessions import Link
from sglang_nebula.protocol.leases import Abort
from sglang_nebula.protocol.stage import TARGET, Stage
from sglang_nebula.protocol.tokens import pack

# The positions that SGLang keeps free after a prompt, and after a whole request. They apply to the main port.
_AFTER_PROMPT, _AFTER_REQUEST = 6, 2
_NO_PRIORITY = Abort(
    "Using priority is disabled for this server. Please send a new request without a priority.",
    HTTPStatus.SERVICE_UNAVAILABLE,
)


def queue_limits(running: int) -> QueueLimits:
    flags = get_schedule()
    preempts = flags.enable_priority_scheduling and not flags.disable_priority_preemption
    return QueueLimits(
        running=running,
        queued=QueueLimits.queued if flags.max_queued_requests is None else flags.max_queued_requests,
        preemption_threshold=flags.priority_scheduling_preemption_threshold
        if preempts
        else QueueLimits.preemption_threshold,
    )


def priority_of(rank: int) -> int:
    """As SGLang shows it, which gives a request with no priority the last of all."""
    if get_schedule().schedule_low_priority_values_first:
        return rank
    return -sys.maxsize - 1 if rank == sys.maxsize else -rank


def timeouts() -> tuple[float, float]:
    """The seconds for which a request may wait, and may run. Neither applies unless it is above 0."""
    return envs.SGLANG_REQ_WAITING_TIMEOUT.get(), envs.SGLANG_REQ_RUNNING_TIMEOUT.get()


def take_link(message: Any) -> Link | None:
    """To a request's session. The worker that answers it knows of none."""
    params, message.session_params = message.session_params, None
    if params is None or params.id is None:
        return None
    return Link(params.id, params.rid, params.offset, bool(params.replace), bool(params.drop_previous_output))


class Intake:
    def __init__(self, stage: Stage, max_length: int, stop_tokens: Sequence[int], cache: HostCache) -> None:
        """For the clients of one stage's model."""
        self.max_input_length = max_length - _AFTER_PROMPT * (stage is TARGET)
        self._max_length = max_length - _AFTER_REQUEST * (stage is TARGET)
        self._stage, self._stop_tokens, self._cache = stage, stop_tokens, cache
        self._random = Random(get_device().random_seed)

    def take(self, number: int, message: Any) -> Request | Abort:
        try:
            return self._translate(number, message)
        except (TypeError, ValueError, OverflowError) as error:  # `sgl.Engine` checks the types of few fields
            return Abort(f"The request has a field of the wrong type: {error}", HTTPStatus.BAD_REQUEST)

    def _translate(self, number: int, message: Any) -> Request | Abort:
        if message.input_embeds is not None:
            # In place of tokens, SGLang could not compute them again together with the output, after a failure.
            positions = list(range(len(message.input_embeds)))
            message.positional_embed_overrides = PositionalEmbeds(torch.tensor(message.input_embeds), positions)
            message.input_ids, message.input_embeds = pack([0] * len(positions)), None
        prompt, params, flags = (
            SimpleNamespace(origin_input_ids=message.input_ids),
            message.sampling_params,
            get_schedule(),
        )
        if error := validate_input_length(prompt, self.max_input_length, get_serving().allow_auto_truncate):
            return Abort(error, HTTPStatus.BAD_REQUEST)
        refuses_priority = flags.abort_on_priority_when_disabled and not flags.enable_priority_scheduling
        if message.priority is not None and refuses_priority:
            return _NO_PRIORITY
        tokens = pack(prompt.origin_input_ids)
        self._limit_output(params, len(tokens))
        if params.sampling_seed is None:  # chosen here, so that a move does not change it
            params.sampling_seed = self._random.getrandbits(63)
        for name in ("skip_special_tokens", "spaces_between_special_tokens", "no_stop_trim"):
            setattr(params, name, bool(getattr(params, name)))  # they come back in outputs, which are typed
        call = _take_call(params)
        if _takes_plain_steps(message):
            params.custom_params = (params.custom_params or {}) | {SPECULATE_PARAM: False}
        query = None
        if message.return_logprob:
            query = logprob_query(params, message.top_logprobs_num, message.token_ids_logprob)
        message.input_ids = message.input_text = None  # a lease has the tokens
        namespace, body = self._namespace(number, message), pickle.dumps((message, time.time()))
        if len(body) > MOST_BODY_BYTES:
            reason = f"The features of this request's media have more than {MOST_BODY_BYTES >> 20} MiB."
            return Abort(reason, HTTPStatus.BAD_REQUEST)
        request = Request(
            number,
            tokens,
            len(tokens) + params.max_new_tokens,
            sampling_of(params, len(tokens), self._stop_tokens, query),
            body,
            namespace,
            self._stage,
            self._stage is TARGET and speculates(params),
            reuses_prompt=not (message.return_logprob and 0 <= message.logprob_start_len < len(tokens)),
            routing_key=None if message.routing_key is None else str(message.routing_key),
            adapter=message.lora_id,
            call=call,
            is_streamed=bool(message.stream),
        )
        if flags.enable_priority_scheduling:
            sign = 1 if flags.schedule_low_priority_values_first else -1
            request.rank = sys.maxsize if message.priority is None else sign * int(message.priority)
        request.order = self._order(request, flags.schedule_policy)
        return request

    def _limit_output(self, params: Any, prompt_length: int) -> None:
        limits = [self._max_length - prompt_length, params.max_new_tokens]
        if (limit := envs.SGLANG_MAX_NEW_TOKENS_LIMIT.get() or 0) > 0:
            limits.append(limit)
        params.max_new_tokens = max(min(each for each in limits if each is not None), 0)
        params.min_new_tokens = min(params.min_new_tokens, params.max_new_tokens)

    def _namespace(self, number: int, message: Any) -> str:
        """It names all that the KV depends on, besides the tokens."""
        if get_memory().disable_radix_cache or message.positional_embed_overrides is not None:
            return f"request {number}"
        media = message.mm_inputs.mm_items if message.mm_inputs is not None else ()
        for item in media:
            item.set_pad_value()  # and so its hash
        keys = message.extra_key, message.cache_salt, message.lora_id, *(item.hash for item in media)
        return "" if keys == (None, None, None) else ascii(keys)

    def _order(self, request: Request, policy: str) -> float:
        """Its place in the router's queue is settled as it arrives. A target's own queue follows SGLang's policy."""
        match policy:
            case "lpm" | "dfs-weight":
                return -self._cache.match(request.lane.hashes, request.tokens).num_tokens
            case "lof":
                return len(request.tokens) - request.max_length
            case "shortest-prefill-first":
                return len(request.tokens)
            case "random":
                return self._random.random()
        return 0.0


def _take_call(params: Any) -> str | None:
    if CALL_PARAM not in (params.custom_params or {}):
        return None
    call = params.custom_params.pop(CALL_PARAM)
    params.custom_params = params.custom_params or None
    return str(call)


def _takes_plain_steps(message: Any) -> bool:
    """A draft could not see its media or embeddings, and the others are seen to one token at a time."""
    is_unseen = message.mm_inputs is not None or message.positional_embed_overrides is not None
    return bool(is_unseen or message.custom_logit_processor or message.return_hidden_states)
