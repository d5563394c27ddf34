"""The router's side of our HTTP routes."""

import json
import time
from collections.abc import Callable
from http import HTTPStatus
from typing import Any

from sglang_nebula.errors import UnsupportedError
from sglang_nebula.policy.router.supervisor import ResizeError
from sglang_nebula.policy.timeline import activities, trace_events
from sglang_nebula.protocol.calls import PREFIX, error_body
from sglang_nebula.protocol.stage import Stage
from sglang_nebula.router.fleet import Fleet

Reply = tuple[HTTPStatus, object]


class Admin:
    def __init__(self, fleet: Fleet, describe: Callable[[], object]) -> None:
        self._fleet = fleet
        self._methods: dict[str, Callable[..., Reply]] = {
            f"{PREFIX}status": lambda: (HTTPStatus.OK, describe()),
            f"{PREFIX}health": self._health,
            f"{PREFIX}add_worker": self._add_worker,
            f"{PREFIX}drain_worker": self._drain_worker,
            f"{PREFIX}trace": self._trace,
        }

    def answer(self, method: str, parameters: dict[str, Any]) -> tuple[bool, str]:
        """Whether it succeeded, and a message: an HTTP status, a space, and a JSON body."""
        if (handler := self._methods.get(method)) is None:
            # `Engine.save_sharded_model` and its like would act on a model that is not here.
            return False, str(UnsupportedError(method))
        try:
            status, body = handler(**parameters)
        except ResizeError as error:
            status, body = HTTPStatus.CONFLICT, error_body(str(error))
        return status < HTTPStatus.BAD_REQUEST, f"{status.value} {json.dumps(body)}"

    def _health(self, role: str) -> Reply:
        if self._fleet.supervisor.ready(Stage(role)):
            return HTTPStatus.OK, {}
        return HTTPStatus.SERVICE_UNAVAILABLE, error_body(f"no {role} worker is ready")

    def _add_worker(self, role: str, gpu: int | None) -> Reply:
        return HTTPStatus.ACCEPTED, {"id": self._fleet.add(Stage(role), gpu)}

    def _drain_worker(self, worker_id: str) -> Reply:
        if worker_id not in self._fleet.supervisor.workers:
            return HTTPStatus.NOT_FOUND, error_body(f"there is no worker {worker_id}")
        self._fleet.supervisor.drain(worker_id, time.monotonic())
        return HTTPStatus.ACCEPTED, {"id": worker_id}

    def _trace(self, seconds: float) -> Reply:
        since, timeline = time.monotonic() - seconds, self._fleet.reports.timeline
        events = trace_events(each for each in activities(timeline.passes, timeline.copies) if each.end >= since)
        return HTTPStatus.OK, {"traceEvents": events, "metadata": {"method": "measured"}}
