"""The router's side of one HTTP server: the requests of one model's clients, and their calls."""

import logging
import time
from collections.abc import Callable, Iterator
from functools import partial
from http import HTTPStatus
from typing import Any, Protocol

from sglang_nebula.compat.front_end import Caller, FrontEnd
from sglang_nebula.compat.intake import Intake, take_link, timeouts
from sglang_nebula.compat.orders import orders_for
from sglang_nebula.policy.router.records import Request, State
from sglang_nebula.policy.router.router import Router
from sglang_nebula.policy.router.sessions import SessionError, Sessions
from sglang_nebula.policy.router.supervisor import Supervisor
from sglang_nebula.policy.router.updates import Updates
from sglang_nebula.protocol.leases import Abort
from sglang_nebula.protocol.stage import TARGET, Stage
from sglang_nebula.protocol.tokens import Tokens, pack

logger = logging.getLogger(__name__)

_WAITED = Abort("Request waiting timeout reached.", HTTPStatus.SERVICE_UNAVAILABLE)
_RAN = Abort("Request running timeout reached.", HTTPStatus.SERVICE_UNAVAILABLE)


class Server(Protocol):
    """The calls that concern all models."""

    router: Router
    supervisor: Supervisor
    updates: Updates
    target_ranks: int
    numbers: Iterator[int]

    def flush_when_idle(self, timeout_s: float, confirm: Callable[[bool], None]) -> None: ...
    def describe(self) -> dict[str, Any]: ...
    def call(self, method: str, parameters: dict[str, Any]) -> tuple[bool, str]: ...
    def shut_down(self) -> None: ...


class Clients:
    def __init__(self, stage: Stage, front_end: FrontEnd, intake: Intake, sessions: Sessions, server: Server) -> None:
        self.front_end, self.intake = front_end, intake
        self._sessions, self.close_session = sessions, sessions.close
        self.describe, self.call = server.describe, server.call
        self._stage, self._server, self._router = stage, server, server.router
        self._model = server.router.models[stage]
        self._callers: dict[int, Caller] = {}  # by request
        self._health_checks: list[Caller] = []

    def generate(self, caller: Caller, message: Any) -> None:
        try:
            if link := take_link(message):
                message.input_ids = self._sessions.prompt_of(link, pack(message.input_ids or ()))
            request = self.intake.take(next(self._server.numbers), message)
        except SessionError as error:
            request = Abort(str(error), HTTPStatus.BAD_REQUEST)
        if isinstance(request, Abort):
            self.front_end.refuse(caller, request)
            return
        if link:
            replaced = self._sessions.begin(link, caller.rid, request.id, request.tokens[:], time.monotonic())
            self._abort(list(filter(None, map(self._model.requests.get, replaced))), Abort())
        self._callers[request.id] = caller
        self._router.submit(request, time.monotonic())

    def finished(self, number: int, output: Tokens) -> None:
        """Before the router is told."""
        if request := self._model.requests.get(number):
            self._sessions.end(number, output, has_failed=request.abort is not None)

    def open_session(self, name: str, *, is_streaming: bool, timeout_s: float | None) -> bool:
        return self._sessions.open(name, time.monotonic(), is_streaming=is_streaming, timeout_s=timeout_s)

    def tell_targets(self, caller: Caller, message: Any) -> None:
        answer = partial(self.front_end.answer, caller)
        for order in orders_for(message, self._server.target_ranks, answer, self._router.relabel):
            self._server.updates.submit(order)

    def check_health(self, caller: Caller, message: Any) -> None:
        """An idle server runs the probe. A busy one answers for itself, as SGLang's does."""
        if self._model.requests or self._stage is not TARGET:
            self._health_checks.append(caller)
        else:
            self.generate(caller, message)

    def abort(self, rid: str, abort: Abort, *, or_prefix: bool) -> None:
        """SGLang would always take the requests whose ids merely begin with `rid`, which may be another client's."""
        rids = {each: self._callers[each.id].rid or "" for each in self._model.requests.values()}
        named = [each for each, own in rids.items() if rid and own == rid]
        self._abort(named or [each for each, own in rids.items() if or_prefix and own.startswith(rid)], abort)

    def flush(self, caller: Caller, timeout_s: float) -> None:
        self._server.flush_when_idle(timeout_s, partial(self.front_end.confirm_flush, caller))

    def pause(self, *, retract: bool) -> None:
        self._router.pause(time.monotonic(), retract=retract)

    def resume(self) -> None:
        self._router.resume()

    def relabel(self, weight_version: str) -> None:
        self._router.relabel(weight_version)

    def shut_down(self) -> None:
        if self._stage is TARGET:
            self._server.shut_down()

    def refuse(self, request: Request) -> None:
        """It has ended in the router, so no worker will tell its client."""
        assert request.abort
        self._sessions.end(request.id, request.tokens[request.sampling.prompt_length :], has_failed=True)
        if request.abort.status == HTTPStatus.INTERNAL_SERVER_ERROR:
            logger.error("Failing request %s: %s", self._callers[request.id].rid, request.abort.message)
        self.front_end.refuse(self._callers[request.id], request.abort)

    def tick(self, now: float) -> None:
        supervisor, requests = self._server.supervisor, self._model.requests
        self._sessions.expire(now)
        while self._health_checks and supervisor.is_responsive(self._stage):
            self.front_end.confirm_health(self._health_checks.pop())
        if len(self._callers) > 2 * len(requests):
            self._callers = {number: self._callers[number] for number in requests}
        if self._stage in supervisor.out_of_service:
            message = f"No {self._stage} worker has been ready for {supervisor.limits.outage_s:g} s."
            self._abort(list(requests.values()), Abort(message, HTTPStatus.SERVICE_UNAVAILABLE))
        for seconds, abort in zip(timeouts(), (_WAITED, _RAN), strict=True):
            overdue = (each for each in requests.values() if now - each.since > seconds) if seconds > 0 else ()
            self._abort([each for each in overdue if (each.state is State.QUEUED) is (abort is _WAITED)], abort)

    def _abort(self, requests: list[Request], abort: Abort) -> None:
        for request in requests:
            if request.abort is None:
                self._router.abort(request, abort, time.monotonic())
