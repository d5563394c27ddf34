"""SGLang's Scheduler behind a second HTTP server too, whose requests the draft model answers.

SGLang carries a return route with each request, for servers with several tokenizer workers. Ours marks the draft port.
Each port has a queue and a limit on running requests of its own, and SGLang is shown one port at a time.
"""

import math
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from itertools import chain, islice
from typing import Any

import zmq
from sglang.srt.environ import envs
from sglang.srt.managers.io_struct import HealthCheckOutput, ShutdownReq, sock_recv, sock_send
from sglang.srt.managers.schedule_policy import CLIP_MAX_NEW_TOKENS, PrefillAdder
from sglang.srt.managers.scheduler_components.ipc_channels import SchedulerIpcChannels
from sglang.srt.managers.scheduler_components.output_streamer import SchedulerOutputStreamer
from sglang.srt.managers.tokenizer_manager import stamp_http_worker_ipc
from sglang.srt.managers.utils import is_health_check_generate_req
from sglang.srt.utils.hf_transformers_utils import get_tokenizer

from sglang_nebula.launch.deployment import DraftService
from sglang_nebula.protocol.stage import DRAFT, TARGET, Stage
from sglang_nebula.srt.coordinator.queues import BoundedScheduler

# A client can set a request's route and its cache key, so this must not be guessed.
_ROUTE = secrets.token_hex(16)
# The draft port admits no request while its own have reserved this share of the arenas.
_OWN_SHARE = 0.25


def author_of(item: Any) -> Stage:
    """Of a request or a message. A batch of outputs is all for one port."""
    routes = getattr(item, "http_worker_ipcs", None) or [getattr(item, "http_worker_ipc", None)]
    return DRAFT if routes[0] == _ROUTE else TARGET


def _reserved(req: Any) -> int:
    """The most that SGLang's admission sets aside for a request."""
    return int(req.seqlen + min(req.sampling_params.max_new_tokens - len(req.output_ids), CLIP_MAX_NEW_TOKENS))


class _Adder(PrefillAdder):
    """A higher priority preempts only requests of its own port."""

    def preempt_to_schedule(self, req: Any, *args: Any, **kwargs: Any) -> Any:
        with _only_in(self.running_batch, "reqs", author_of(req)):
            return super().preempt_to_schedule(req, *args, **kwargs)


@contextmanager
def _only_in(owner: Any, name: str, port: Stage) -> Iterator[None]:
    """Hide the other port's requests in a list, from a call that may take some out of it but adds none."""
    whole = getattr(owner, name)
    setattr(owner, name, [req for req in whole if author_of(req) is port])
    try:
        yield
    finally:
        left = set(getattr(owner, name))
        setattr(owner, name, [req for req in whole if req in left or author_of(req) is not port])


class _Switch:
    def __init__(self, main: Any, draft: Any) -> None:
        self._main, self._draft = main, draft

    def send_output(self, output: Any, recv_obj: Any = None) -> None:
        (self._draft if DRAFT in (author_of(output), author_of(recv_obj)) else self._main).send_output(output, recv_obj)


class _Streamer(SchedulerOutputStreamer):
    def stream_output(self, reqs: list[Any], *args: Any, **kwargs: Any) -> None:
        for author in Stage:
            if part := [req for req in reqs if author_of(req) is author]:
                super().stream_output(part, *args, **kwargs)


class TwoPortScheduler(BoundedScheduler):
    ipc_channels: Any

    def __init__(self, server_args: Any, port_args: Any, service: DraftService | None, draft_port_args: Any) -> None:
        self._service, self._draft_port_args = service, draft_port_args
        self._channels: Any = None
        self._port = TARGET
        self._places = math.inf  # that the shown port may fill in this pass
        self._queues: dict[Stage, list[Any]] = {stage: [] for stage in Stage}
        self.admitted: dict[Stage, set[Any]] = {stage: set() for stage in Stage}
        super().__init__(server_args, port_args)
        self._draft_tokenizer = None
        if service and not self.skip_tokenizer_init:
            options = {name: service.server_args.get(name) for name in ("revision", "trust_remote_code")}
            self._draft_tokenizer = get_tokenizer(service.server_args["model_path"], **options)

    @property
    def input_sockets(self) -> list[Any]:
        ports = filter(None, (self.ipc_channels, self._channels))
        return [socket for each in ports for socket in (each.recv_from_tokenizer, each.recv_from_rpc)]

    @property
    def waiting_queue(self) -> list[Any]:
        return self._queues[self._port]

    @waiting_queue.setter
    def waiting_queue(self, reqs: list[Any]) -> None:
        self._queues[self._port] = reqs

    @property
    def num_queued(self) -> int:
        return sum(map(len, self._queues.values())) + len(self.grammar_manager)

    def ports_by_age(self) -> list[Stage]:
        """When the arenas are short, the port that has waited longer gets the next room."""

        def since(port: Stage) -> float:
            return min((req.time_stats.wait_queue_entry_time for req in self._queues[port][:1]), default=math.inf)

        return sorted(Stage, key=since) if self._service else [TARGET]

    @contextmanager
    def queue_of(self, port: Stage) -> Iterator[None]:
        before, self._port = self._port, port
        try:
            yield
        finally:
            self._port = before

    @contextmanager
    def only(self, port: Stage) -> Iterator[None]:
        """For a call that may end requests, but starts none. It hides the other port's, wherever they are."""
        with (
            self.queue_of(port),
            _only_in(self.grammar_manager, "grammar_queue", port),
            _only_in(self.running_batch, "reqs", port),
        ):
            yield

    def next_batch(self) -> Any:
        """Of the port whose queue is shown. Its reaching its own limit must not stop the other."""
        was_full, self._places = self.running_batch.batch_is_full, self._places_left()
        batch = self.get_new_batch_prefill(self.running_batch).batch_to_run
        if self._service and self.waiting_queue and self._places <= len(batch.reqs if batch else ()):
            self.running_batch.batch_is_full = was_full
        return batch

    def _places_left(self) -> float:
        if self._service is None or not (self.waiting_queue or self.num_compiling()):
            return math.inf
        admitted, own_limit = self.admitted[self._port], self._service.max_running_requests
        if self._port is TARGET:
            return int(self.max_running_requests) - own_limit - len(admitted)
        room, places = _OWN_SHARE * self.max_total_num_tokens - sum(map(_reserved, admitted)), 0
        for req in islice(
            chain(self.waiting_queue, self.grammar_manager.grammar_queue), max(own_limit - len(admitted), 0)
        ):
            if room <= 0:
                break
            room, places = room - _reserved(req), places + 1
        return places

    def num_compiling(self) -> int:
        return sum(author_of(req) is self._port for req in self.grammar_manager.grammar_queue)

    # What SGLang calls.

    def get_num_allocatable_reqs(self, *args: Any, **kwargs: Any) -> Any:
        return min(super().get_num_allocatable_reqs(*args, **kwargs), self._places)

    def _add_request_to_queue(self, req: Any, is_retracted: bool = False) -> None:
        with self.queue_of(author_of(req)):
            super()._add_request_to_queue(req, is_retracted)

    def init_ipc_channels(self, port_args: Any) -> None:
        super().init_ipc_channels(port_args)
        if self._service:
            self._channels = SchedulerIpcChannels.create(
                port_args=self._draft_port_args,
                is_rank_zero=True,
                skip_tokenizer_init=self.skip_tokenizer_init,
                metrics_enabled=False,
                enable_scripted_runtime=False,
            )
            senders = {
                name: _Switch(getattr(self.ipc_channels, name), getattr(self._channels, name))
                for name in ("send_to_tokenizer", "send_to_detokenizer")
            }
            self.ipc_channels = replace(self.ipc_channels, **senders)

    def get_prefill_adder_class(self) -> Any:
        return _Adder if self._service else super().get_prefill_adder_class()

    def _poll_timeout_aborts(self) -> list[Any]:
        if not (
            self._service and max(envs.SGLANG_REQ_WAITING_TIMEOUT.get(), envs.SGLANG_REQ_RUNNING_TIMEOUT.get()) > 0
        ):
            return list(super()._poll_timeout_aborts())
        with self.only(DRAFT):
            aborts = list(super()._poll_timeout_aborts())
        for abort in aborts:
            stamp_http_worker_ipc(abort, _ROUTE)
        with self.only(TARGET):
            return [*aborts, *super()._poll_timeout_aborts()]

    def get_output_streamer_class(self) -> Any:
        return _Streamer if self._service else SchedulerOutputStreamer

    def ingest_requests(self) -> None:
        super().ingest_requests()
        if not self._service:
            return
        for call in _arrived(self._channels.recv_from_rpc):
            sock_send(self._channels.recv_from_rpc, self.handle_rpc_request(call))
        for message in _arrived(self._channels.recv_from_tokenizer):
            stamp_http_worker_ipc(message, _ROUTE)
            if is_health_check_generate_req(message):
                # Its route has just asked whether a drafter is ready.
                self._channels.send_to_tokenizer.send_output(HealthCheckOutput())
            elif not isinstance(message, ShutdownReq):
                self.request_receiver.unwrap_pickle_wrapper([message])
                with self.queue_of(DRAFT):
                    self.process_input_requests([message])

    def init_req_max_new_tokens(self, req: Any) -> None:
        """SGLang calls this for each new request, which it has set up for the target."""
        if self._service and author_of(req) is DRAFT:
            req.tokenizer, req.vocab_size = self._draft_tokenizer, self._service.vocab_size
            req.eos_token_ids = self._service.eos_token_ids
            req.extra_key = f"{_ROUTE}{req.extra_key or ''}"  # its cached pages hold no KV of the target's
            params, room = req.sampling_params, self._service.max_length - len(req.origin_input_ids)
            params.max_new_tokens = room if params.max_new_tokens is None else min(params.max_new_tokens, room)
        super().init_req_max_new_tokens(req)

    def abort_request(self, recv_req: Any) -> None:
        """An abort acts on one port. Whoever calls `refuse_all` has chosen that already."""
        if self._service and not (recv_req.abort_all and recv_req.finished_reason):
            with self.only(author_of(recv_req)):
                super().abort_request(recv_req)
        else:
            super().abort_request(recv_req)


def _arrived(socket: Any) -> Iterator[Any]:
    while True:
        try:
            yield sock_recv(socket, zmq.NOBLOCK)
        except zmq.Again:
            return
