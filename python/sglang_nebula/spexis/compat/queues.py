"""SGLang's Scheduler, with `--max-queued-requests` on both of its queues, and a way to refuse all that it holds."""

from http import HTTPStatus
from typing import Any

from sglang.srt.managers.io_struct import AbortReq
from sglang.srt.managers.scheduler import Scheduler

from sglang_nebula.compat.moving import abort_message

_FULL = "The request queue is full."


def _unavailable(message: str) -> dict[str, object]:
    return {"type": "abort", "status_code": HTTPStatus.SERVICE_UNAVAILABLE, "message": message}


class BoundedScheduler(Scheduler):
    def handle_generate_request(self, *args: Any, **kwargs: Any) -> None:
        """SGLang does not count the requests that wait for a grammar to compile."""
        compiling = len(self.grammar_manager)
        super().handle_generate_request(*args, **kwargs)
        limit = self.max_queued_requests
        if limit is not None and len(self.grammar_manager) > compiling >= limit - len(self.waiting_queue):
            self._refuse_last_compiling(_FULL)

    def _abort_on_queued_limit(self, recv_req: Any) -> bool:
        limit, waiting = self.max_queued_requests, len(self.waiting_queue)
        # One that was retracted, or has waited for its grammar, has been accepted already.
        if limit is None or recv_req.retraction_count or recv_req.grammar_key is not None:
            return False
        if waiting < limit <= waiting + len(self.grammar_manager):
            self._refuse(recv_req, _FULL)
            return True
        return bool(super()._abort_on_queued_limit(recv_req))

    def refuse_all(self, message: str) -> None:
        """End every request, queued or running, with a 503."""
        while len(self.grammar_manager):
            self._refuse_last_compiling(message)
        self.abort_request(AbortReq(abort_all=True, abort_message=message, finished_reason=_unavailable(message)))

    def _refuse_last_compiling(self, message: str) -> None:
        req = self.grammar_manager.grammar_queue.pop()
        if req.grammar is not None:  # an abort has dropped it
            req.grammar.cancel()
        self._refuse(req, message)

    def _refuse(self, req: Any, message: str) -> None:
        self.send_abort_output(abort_message(req, _unavailable(message)), req)
