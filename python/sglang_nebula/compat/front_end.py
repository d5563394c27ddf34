"""The sockets on which SGLang's HTTP server, or an `sgl.Engine`, expects to find a scheduler."""

import logging
from collections.abc import Callable, Iterator
from http import HTTPStatus
from typing import Any, NamedTuple, Protocol

import zmq
from sglang.srt.managers import io_struct as messages
from sglang.srt.managers.mm_utils import unwrap_shm_features
from sglang.srt.managers.scheduler_components.ipc_channels import SchedulerIpcChannels
from sglang.srt.managers.utils import is_health_check_generate_req
from sglang.srt.utils import freeze_gc
from sglang.srt.utils.network import get_zmq_socket

from sglang_nebula.compat.orders import is_for_all_targets, plain_output
from sglang_nebula.errors import UnsupportedError
from sglang_nebula.protocol.leases import Abort

logger = logging.getLogger(__name__)

Call = Callable[[str, dict[str, Any]], tuple[bool, str]]  # from a method and its parameters, success and a message


class Caller(NamedTuple):
    """Where an answer goes."""

    rid: str | None
    http_worker_ipc: str | None  # which of several HTTP processes


class Handler(Protocol):
    def generate(self, caller: Caller, message: Any) -> None:
        """`message` is SGLang's TokenizedGenerateReqInput."""

    def check_health(self, caller: Caller, message: Any) -> None: ...
    def abort(self, rid: str, abort: Abort, *, or_prefix: bool) -> None: ...
    def flush(self, caller: Caller, timeout_s: float) -> None: ...
    def pause(self, *, retract: bool) -> None: ...
    def resume(self) -> None: ...
    def relabel(self, weight_version: str) -> None: ...
    def tell_targets(self, caller: Caller, message: Any) -> None: ...
    def open_session(self, name: str, *, is_streaming: bool, timeout_s: float | None) -> bool: ...
    def close_session(self, name: str) -> None: ...
    def describe(self) -> dict[str, Any]: ...
    def call(self, method: str, parameters: dict[str, Any]) -> tuple[bool, str]: ...
    def shut_down(self) -> None: ...


def routes_endpoint(port_args: Any) -> str:
    """Where our HTTP routes call the router, from however many processes."""
    return f"{port_args.rpc_ipc_name}-routes"


class RouteCalls:
    """The socket at that endpoint."""

    def __init__(self, port_args: Any) -> None:
        self.socket: zmq.Socket[bytes] = zmq.Context.instance().socket(zmq.ROUTER)
        self.socket.setsockopt(zmq.LINGER, 0)
        self.socket.bind(routes_endpoint(port_args))

    def answer(self, call: Call) -> None:
        """Each that has arrived."""
        while _has_message(self.socket):
            peer = self.socket.recv()
            answer = _answer_to(messages.sock_recv(self.socket), call)
            self.socket.send(peer, zmq.SNDMORE)
            messages.sock_send(self.socket, answer)


def _has_message(socket: Any) -> bool:
    return bool(socket.getsockopt(zmq.EVENTS) & zmq.POLLIN)


def _answer_to(message: Any, call: Call) -> Any:
    success, text = call(message.method, message.parameters or {})
    return messages.RpcReqOutput(rid=message.rid, success=success, message=text)


class FrontEnd:
    def __init__(self, port_args: Any, *, has_detokenizer: bool) -> None:
        self._channels = SchedulerIpcChannels.create(
            port_args=port_args,
            is_rank_zero=True,
            skip_tokenizer_init=not has_detokenizer,
            metrics_enabled=False,
            enable_scripted_runtime=False,
        )
        self._routes = RouteCalls(port_args)
        self.sockets = [self._channels.recv_from_tokenizer, self._channels.recv_from_rpc, self._routes.socket]

    def read(self, socket: Any, handler: Handler) -> None:
        """Pass on all that has arrived at one of `sockets`."""
        if socket is self._routes.socket:
            self._routes.answer(handler.call)
        elif socket is self._channels.recv_from_rpc:
            while _has_message(socket):
                messages.sock_send(socket, _answer_to(messages.sock_recv(socket), handler.call))
        else:
            while _has_message(socket):
                for message in _singly(messages.sock_recv(socket)):
                    self._dispatch(message, handler)

    def refuse(self, caller: Caller, abort: Abort) -> None:
        status = HTTPStatus(abort.status) if abort.status else None
        reason = {"type": "abort", "status_code": status, "message": abort.message} if status else None
        self.answer(caller, messages.AbortReq(rid=caller.rid, finished_reason=reason, abort_message=abort.message))

    def confirm_health(self, caller: Caller) -> None:
        self.answer(caller, messages.HealthCheckOutput())

    def confirm_flush(self, caller: Caller, success: bool) -> None:
        self.answer(caller, messages.FlushCacheReqOutput(success=success))

    def answer(self, caller: Caller, answer: Any) -> None:
        self._channels.send_to_tokenizer.send_output(answer, caller)

    def _dispatch(self, message: Any, handler: Handler) -> None:
        caller = Caller(message.rid, message.http_worker_ipc)
        match message:
            case messages.TokenizedGenerateReqInput():
                message.unwrap_pickle_fields()
                unwrap_shm_features(message)
                (handler.check_health if is_health_check_generate_req(message) else handler.generate)(caller, message)
            case messages.AbortReq():
                reason = message.finished_reason or {}
                abort = Abort(reason.get("message", message.abort_message), reason.get("status_code"))
                # Only one of several HTTP processes passes on an id that no request has.
                or_prefix = bool(message.abort_all or caller.http_worker_ipc)
                handler.abort("" if message.abort_all else message.rid, abort, or_prefix=or_prefix)
            case messages.FlushCacheReqInput():
                handler.flush(caller, float(message.timeout_s or 0))
            case messages.PauseGenerationReqInput():
                handler.pause(retract=message.mode == "retract")
            case messages.ContinueGenerationReqInput():
                handler.resume()
            case messages.UpdateWeightVersionReqInput():
                handler.relabel(message.new_version)
                self.answer(caller, messages.UpdateWeightVersionReqOutput())
            case messages.GetInternalStateReq():
                self.answer(caller, messages.GetInternalStateReqOutput(internal_state=handler.describe()))
            case messages.FreezeGCReq():
                freeze_gc("Router", message.gc_threshold)
                self._channels.send_to_detokenizer.send_output(message, caller)
            case messages.ConfigureLoggingReq():
                if message.log_level:
                    logging.getLogger().setLevel(message.log_level.upper())
                self._channels.send_to_detokenizer.send_output(message, caller)
            case messages.ShutdownReq():
                handler.shut_down()
            case messages.TokenizedEmbeddingReqInput():
                self.refuse(caller, Abort(str(UnsupportedError("an embedding")), HTTPStatus.BAD_REQUEST))
            case messages.OpenSessionReqInput():
                name = message.session_id
                success = handler.open_session(name, is_streaming=bool(message.streaming), timeout_s=message.timeout)
                self.answer(caller, messages.OpenSessionReqOutput(session_id=name, success=success))
            case messages.CloseSessionReqInput():
                handler.close_session(message.session_id)
            case _ if is_for_all_targets(message):
                handler.tell_targets(caller, message)
            case _:
                self._decline(caller, type(message).__name__)

    def _decline(self, caller: Caller, name: str) -> None:
        """SGLang waits for the answer to any call, even one that is for a part that this server does not have."""
        logger.warning("%s", error := UnsupportedError(name))
        if kind := getattr(messages, name.removesuffix("Input") + "Output", None):
            self.answer(caller, plain_output(kind, str(error)))


def _singly(message: Any) -> Iterator[Any]:
    is_batch = isinstance(message, messages.BatchTokenizedGenerateReqInput | messages.BatchTokenizedEmbeddingReqInput)
    return iter(message if is_batch else [message])


class Detokenizer:
    """The socket that takes a scheduler's outputs."""

    def __init__(self, endpoint: str) -> None:
        self._socket = get_zmq_socket(zmq.Context.instance(), zmq.PUSH, endpoint, False)

    def send(self, message: Any) -> None:
        messages.sock_send(self._socket, message)
