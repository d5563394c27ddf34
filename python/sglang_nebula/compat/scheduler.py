"""SGLang's Scheduler as a target's engine.

SGLang keeps its event loop, the prefill queue, chunked prefill, the radix cache, retraction, grammars, streaming and
its metrics. Its loop asks the `Driver` what to run, in place of reading the tokenizer's socket.
"""

import logging
import math
import pickle
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from itertools import chain
from types import SimpleNamespace
from typing import Any, NamedTuple

import msgspec
import numpy as np
from sglang.srt.managers.schedule_batch import NextBatchPlan
from sglang.srt.mem_cache.common import release_kv_cache
from sglang.srt.observability.req_time_stats import set_time_batch
from sglang.srt.runtime_context import get_exec, get_observability, get_parallel

from sglang_nebula.compat import decode_slots
from sglang_nebula.compat.admission import gated
from sglang_nebula.compat.logprob_limits import CHUNK_LOGPROBS, FEW_A_TOKEN
from sglang_nebula.compat.moving import MAKES_SAMPLING_INFO
from sglang_nebula.compat.outputs import encode_outputs
from sglang_nebula.compat.reply import ClientKey, Reply
from sglang_nebula.compat.requests import stop_tokens_of
from sglang_nebula.compat.server_state import Details
from sglang_nebula.compat.slot_scheduler import SlotScheduler
from sglang_nebula.compat.speculative_worker import UNUSED, Driver, RoundsBatch, SpeculativeWorker
from sglang_nebula.kv.streams import Stream, as_stream
from sglang_nebula.policy.worker.target_request import TargetRequest
from sglang_nebula.protocol.leases import Abort, Lease
from sglang_nebula.protocol.sampling import Logprobs
from sglang_nebula.protocol.workers import Answer, Call

logger = logging.getLogger(__name__)


class Prefill(NamedTuple):
    replies: list[Reply]
    unfinished: Reply | None  # the one whose prompt goes on in a later batch
    ends: list[int]  # of each one's chunk
    num_tokens: int
    scores_prompts: bool

    @property
    def whole(self) -> list[Reply]:
        """Those that get a token."""
        return [each for each in self.replies if each is not self.unfinished]

    def masks(self) -> dict[int, list[bytes]]:
        replies = enumerate(self.replies)
        return {index: each.masks([]) for index, each in replies if each.has_grammar and each is not self.unfinished}


class TargetScheduler(SlotScheduler):
    hooks: dict[str, Callable[..., Any]] = {  # noqa: RUF012
        MAKES_SAMPLING_INFO: lambda *args: UNUSED,
        **decode_slots.HOOKS,
        # The router watches over workers, and SGLang's watchdog would signal it to stop.
        "managers.scheduler.create_scheduler_watchdog": lambda *args, **kwargs: None,
    }
    joins_without_prefill = True  # a request whose KV has all been restored
    last_batch: Any
    draft_worker: Any
    waiting_queue: list[Reply]
    enable_priority_preemption: bool
    chunked_prefill_size: int | None
    _refused: Reply | None = None

    def __init__(self, server_args: Any, before_pool: Callable[[], None], before_graphs: Callable[[Any], None]) -> None:
        self._before_pool, self._before_graphs = before_pool, before_graphs
        self._outputs: list[tuple[list[ClientKey], bytes]] = []
        self._clock_offset = time.perf_counter() - time.time()
        self._may_admit = self._has_ended_requests = False
        self._planned: Any = None  # the batch to launch
        self._unmerged: Any = None  # the one before, whose requests SGLang has yet to add to its running batch
        self._committing: tuple[Any, Any] | None = None  # a batch and its result
        self.result_queue: deque[Any] = deque()
        super().__init__(server_args, SimpleNamespace(nccl_port=0))
        self.max_req_input_len = self.max_total_num_tokens  # the router has applied the limit
        self._stop_tokens = stop_tokens_of(self.model_config.hf_eos_token_id, self.tokenizer)
        self.runner = self.tp_worker.model_runner
        self.has_replicas: bool = get_parallel().attn_dp_size > 1
        self.has_joined_prefill = False  # of another replica, in the latest `plan_prefill`
        features = get_exec().features
        self.has_extras = bool(features.enable_custom_logit_processor or features.return_hidden_states_mode)
        self.compute_stream: Stream = as_stream(self.forward_stream if self.enable_overlap else self.schedule_stream)
        self._on_compute_stream = self.forward_stream_ctx if self.enable_overlap else nullcontext()

    def serve(self, driver: Driver, used_graph: Callable[[], bool]) -> None:
        self._driver, self._used_graph = driver, used_graph
        self._adder_class = gated(super().get_prefill_adder_class(), driver.admits)
        self.model_worker = self._make_worker(driver)
        self.run_event_loop()

    def _make_worker(self, driver: Any) -> Any:
        return SpeculativeWorker(self.tp_worker, driver)

    def describe(self) -> bytes:
        """For `Ready.details`."""
        state, config = self.get_internal_state(None).internal_state, self.model_config
        details = Details(self._stop_tokens, config.context_len, state["memory_usage"], state["startup_time"])
        details.first_token = getattr(self.tokenizer, "bos_token_id", None)
        return msgspec.json.encode(details, enc_hook=float)

    @contextmanager
    def computing(self) -> Iterator[None]:
        """For device work between SGLang's batches, on the stream that those run on."""
        self.order_compute_after_planning()
        with self._on_compute_stream:
            yield

    # Requests.

    def open(self, request: TargetRequest, lease: Lease, on_made: Callable[[Reply], None]) -> None:
        """SGLang checks it and compiles its grammar, and then the driver is told that it is `validated`."""
        message, arrived_at = pickle.loads(lease.body)  # the router wrote it
        message.input_ids, message.extra_key = lease.tokens[: lease.sampling.prompt_length], lease.namespace or None

        def take_up(reply: Reply) -> None:
            self._set_or_validate_priority(reply)  # one that skips the queue needs a priority too
            reply.take_up(request, lease.resume, self.batch_result_processor, self._stop_tokens)
            reply.arrived_at = arrived_at + self._clock_offset
            on_made(reply)

        self._take_up = take_up
        self.handle_generate_request(message)

    def enqueue(self, reply: Reply) -> None:
        super()._add_request_to_queue(reply)
        reply.time_stats.wait_queue_entry_time = reply.arrived_at  # its wait began in the router's queue

    def withdraw(self, reply: Reply, abort: Abort | None) -> None:
        """It keeps its slots until `release`. No batch of it may be in flight."""
        reply.end(abort)
        self._has_ended_requests = True
        for queue in (self.waiting_queue, self.grammar_manager.grammar_queue):
            if reply in queue:
                queue.remove(reply)
        if self.chunked_req is reply:
            self.chunked_req = None
        if abort:
            self.output_streamer.stream_output([reply], reply.return_logprob)

    def release(self, reply: Reply) -> None:
        """The radix cache takes over its KV, but not a recurrent state, which may have run past the last token."""
        if reply.kv.holds_kv:
            release_kv_cache(reply, self.tree_cache, checkpoint=not self.tree_cache.supports_mamba())
        elif reply.kv.holds_mamba:  # from a prefix that it has matched while it waited
            release_kv_cache(reply, self.tree_cache, checkpoint=False)
        self.running_batch.batch_is_full, self._has_ended_requests, self._refused = False, True, None

    def stream(self, replies: Iterable[Reply]) -> None:
        """Send on what those that are not streamed have gathered."""
        if due := [each for each in replies if each.is_worth_sending()]:
            self.output_streamer.stream_output(due, any(each.return_logprob for each in due))

    def take_outputs(self) -> list[tuple[list[ClientKey], bytes]]:
        """Batches for the detokenizer, each with the key of each row."""
        outputs, self._outputs = self._outputs, []
        return outputs

    def call(self, call: Call) -> Answer:
        """One that concerns the whole worker, between two batches."""
        self.commit_now()
        self.running_batch.filter_batch()
        self.last_batch = None
        try:
            output = self._request_dispatcher(pickle.loads(call.body))  # the router wrote it
        except Exception as error:
            logger.exception("A call has failed")
            return Answer(call.number, f"{type(error).__name__}: {error}")
        reason = getattr(output, "message", None) or getattr(output, "error_message", None) or "it has failed"
        return Answer(call.number, None if getattr(output, "success", True) else reason, msgspec.msgpack.encode(output))

    @property
    def has_prefill(self) -> bool:
        return self.chunked_req is not None or bool(self.waiting_queue and not self.running_batch.batch_is_full)

    def rank_of(self, reply: Reply) -> int:
        """A lower one is served first."""
        if not self.enable_priority_scheduling:
            return 0
        return int(reply.priority if self.schedule_low_priority_values_first else -reply.priority)

    def outranks_any(self, reply: Reply) -> bool:
        """Whether it has a higher priority than a running request, and so may take its memory."""
        return self.enable_priority_preemption and any(
            self.rank_of(reply) < self.rank_of(each) for each in self.admitted()
        )

    def victim_for(self, replies: Sequence[Reply]) -> Reply | None:
        """The newest running request of the lowest priority, if one of these outranks it by more than the threshold."""
        if not (self.enable_priority_preemption and replies):
            return None
        victim = max(self.admitted(), key=lambda each: (self.rank_of(each), each.request.request), default=None)
        margin = self.rank_of(victim) - min(map(self.rank_of, replies)) if victim else -math.inf
        return victim if margin > self.priority_scheduling_preemption_threshold else None

    def take_refused(self) -> Reply | None:
        """The request for whose prefill SGLang last found no room, unless some has been freed since."""
        refused, self._refused = self._refused, None
        return refused if refused and refused in self.waiting_queue else None

    @property
    def is_compiling(self) -> bool:
        return bool(self.grammar_manager.grammar_queue)

    def running(self) -> Iterator[Reply]:
        return (reply for reply in self.running_batch.reqs if not reply.is_finished)

    def admitted(self) -> Iterator[Reply]:
        """Those that run, and those of the last prefill, which join them in `plan_prefill`."""
        return chain(self.running(), (each for each in self._last_prefilled() if not each.is_finished))

    def _last_prefilled(self) -> list[Reply]:
        return self._unmerged.reqs if self._unmerged is not None and self._unmerged.forward_mode.is_extend() else []

    # Batches.

    def plan_prefill(self, *, may_admit: bool) -> Prefill | None:
        """Call it once in each step: it also brings SGLang's running batch up to date."""
        has_prompts = self.waiting_queue or self.chunked_req or self.grammar_manager.grammar_queue
        if not (has_prompts or self._has_ended_requests or self._last_prefilled() or self.has_replicas):
            self._process_hicache_events()
            return None
        batch = self._next_of_sglang(may_admit=may_admit)
        self.has_joined_prefill = batch is not None and batch.forward_mode.is_idle()
        if self.has_joined_prefill:
            with self.computing():
                self.tp_worker.forward_batch_generation(batch, is_verify=True)
        return None if batch is None or self.has_joined_prefill else self._describe_prefill(batch)

    def _next_of_sglang(self, *, may_admit: bool) -> Any:
        self._may_admit, self._has_ended_requests = may_admit, False
        plan = super().get_next_batch_to_run(self.running_batch, self._unmerged)
        self.running_batch, self._planned = plan.running_batch, plan.batch_to_run
        return plan.batch_to_run

    def _describe_prefill(self, batch: Any) -> Prefill:
        for reply in batch.reqs:
            reply.row = reply.kv.req_pool_idx
        ends = [reply.extend_end for reply in batch.reqs]
        return Prefill(batch.reqs[:], batch.chunked_req, ends, batch.extend_num_tokens, batch.return_logprob)

    def plan_rounds(self, replies: list[Reply]) -> None:
        if not self._has_decayed:
            self.new_token_ratio_tracker.decay_step()
        self._planned, self._has_decayed = RoundsBatch(replies), False

    def commit_now(self) -> None:
        """Wait for the batch in flight, if there is one, and have it committed before the next is planned."""
        if self.result_queue:
            self.last_batch = None
            self.process_batch_result(*self.result_queue.popleft())

    def commit_prefill(self, tokens: list[int], logprobs: dict[int, list[Logprobs]]) -> None:
        assert self._committing
        batch, result = self._committing
        result.next_token_ids = np.array(tokens)
        if batch.return_logprob:
            rows = [logprobs.get(index, [Logprobs(0.0, [], [], [])])[0] for index in range(len(tokens))]
            output = result.logits_output
            output.next_token_logprobs = np.array([row.value for row in rows])
            output.next_token_top_logprobs_val = [np.array(row.top_values) for row in rows]
            output.next_token_top_logprobs_idx = [np.array(row.top_ids) for row in rows]
            output.next_token_token_ids_logprobs_val = [np.array(row.queried_values) for row in rows]
            output.next_token_token_ids_logprobs_idx = [each.logprob.token_ids_logprob or [] for each in batch.reqs]
        super().process_batch_result(batch, result)

    def commit_rounds(self, replies: list[Reply], to_send: list[Reply], num_tokens: int, num_rounds: int) -> None:
        """Free, stream and count, once each of `replies` has taken its tokens."""
        assert self._committing
        reporter = self.metrics_reporter
        if reporter.enable_metrics:
            set_time_batch(replies, "set_last_decode_finish_time")
        for reply in to_send:
            if reply.is_finished:
                self.release(reply)
                reply.time_stats.set_completion_time()
        if to_send:
            self.output_streamer.stream_output(to_send, any(each.return_logprob for each in to_send))
        if replies:
            reporter.num_generated_tokens += num_tokens
            num_rounds = max(num_rounds, not reporter.spec_num_forward_ct)  # its log line divides by them
            reporter.update_spec_metrics(num_rounds, num_tokens - num_rounds, num_accept_tokens=num_tokens)
            reporter.forward_ct_decode += 1
            reporter.report_decode_stats(self._committing[1].can_run_cuda_graph, self.running_batch, num_tokens)

    def order_compute_after_planning(self) -> None:
        """Work that is put on the compute stream from now on sees the tables as they are."""
        if self.enable_overlap:
            self.forward_stream.wait_stream(self.schedule_stream)

    # What SGLang's loop calls.

    def ingest_requests(self) -> None:
        """The driver reads its mail in `step`."""

    def get_next_batch_to_run(self, running_batch: Any, last_batch: Any) -> Any:
        self._unmerged = last_batch
        batch = self._planned if self._driver.step() else None
        return NextBatchPlan(batch_to_run=batch, running_batch=self.running_batch)

    def get_new_batch_prefill(self, running_batch: Any) -> Any:
        if not self._may_admit:
            return NextBatchPlan(batch_to_run=None, running_batch=running_batch)
        usual, self.chunked_prefill_size = self.chunked_prefill_size, self._chunk_size()
        plan = super().get_new_batch_prefill(running_batch)
        self.chunked_prefill_size = usual
        # SGLang also skips requests for other reasons than memory, but then leaves its batch open.
        if self.enable_priority_preemption and plan.batch_to_run is None and plan.running_batch.batch_is_full:
            self._refused = min(self.waiting_queue, key=self.rank_of, default=None)
        return plan

    def _chunk_size(self) -> int | None:
        """A prompt with many logprobs at each token goes in smaller chunks, between which the others get a turn."""
        replies = [self.chunked_req] if self.chunked_req else self.waiting_queue
        width = max((each.logprobs_a_prompt_token for each in replies if each.return_logprob), default=0)
        if not (self.chunked_prefill_size and width > FEW_A_TOKEN):
            return self.chunked_prefill_size
        return min(self.chunked_prefill_size, int(max(CHUNK_LOGPROBS // width // self.page_size, 1) * self.page_size))

    def get_prefill_adder_class(self) -> Any:
        return self._adder_class

    def update_running_batch(self, batch: Any) -> Any:
        """Only the requests that are ready run, and the driver chooses them."""

    def is_disable_overlap_for_batch(self, batch: Any, last_batch: Any) -> bool:
        return False  # the driver knows when it needs a result, and calls `commit_now`

    def run_batch(self, batch: Any, *args: Any) -> Any:
        """SGLang's own would save, restore and relay the tensors of a batch, and one of rounds has none."""
        if type(batch) is not RoundsBatch:
            return super().run_batch(batch, *args)
        self.metrics_reporter.record_scheduler_active(time.monotonic_ns())
        self.forward_ct += 1
        self.profiler_manager._profile_batch_predicate(batch)
        self.model_worker.begin_batch()
        self.order_compute_after_planning()
        with self._on_compute_stream:
            self._driver.verify()
        batch.can_run_cuda_graph = self._used_graph()
        return batch

    def process_batch_result(self, batch: Any, result: Any) -> None:
        if result is not batch:
            result.copy_done.synchronize()
        self._commit(batch, result)

    def _commit(self, batch: Any, result: Any) -> None:
        self._committing = batch, result
        self._driver.commit()
        self._committing = None

    def is_fully_idle(self, *args: Any, **kwargs: Any) -> bool:
        """SGLang checks an idle pool for leaks, but a request that is arriving or leaving has slots too."""
        rows = self.req_to_token_pool
        return bool(rows.available_size() == rows.size and super().is_fully_idle(*args, **kwargs))

    def init_req_max_new_tokens(self, req: Any) -> None:
        """The router has applied the limits."""

    def send_abort_output(self, abort_req: Any, req: Reply) -> None:
        req.to_finish = None
        self.withdraw(req, Abort(abort_req.finished_reason["message"], abort_req.finished_reason["status_code"]))
        self._driver.validated(req)

    def _create_generation_req(self, message: Any, *args: Any, **kwargs: Any) -> Reply:
        self._take_up(reply := Reply(*args, **kwargs))
        return reply

    def _add_request_to_queue(self, req: Reply, is_retracted: bool = False) -> None:
        if req.is_retracted:  # for lack of memory
            req.retraction_count -= 1  # the router counts it
            self._driver.retracted(req)
            return
        if req.output_ids:  # only now, since SGLang reads a client's -1 as the prompt's end, and would score the output
            req.logprob_start_len = -1
        req.catch_up()
        if req.to_finish:
            req.update_finish_state()
            self.output_streamer.stream_output([req], req.return_logprob)
        self._driver.validated(req)

    def _reqs_finishing_inflight(self, batch: Any) -> list[Reply]:
        return []  # the driver gives those no further step

    def _relay_forward_payload(self, *args: Any) -> None:
        """The verifier keeps the last tokens on the device."""

    # The parts of SGLang's start-up that differ.

    def init_ipc_channels(self, port_args: Any) -> None:
        def keep(outputs: Any, *args: Any) -> None:
            keys = list(zip(outputs.rids, outputs.http_worker_ipcs, strict=True))
            self._outputs.append((keys, encode_outputs(outputs)))

        sender = SimpleNamespace(send_output=keep)
        sockets = dict.fromkeys(("recv_from_tokenizer", "recv_from_rpc", "send_metrics_from_scheduler"))
        self.ipc_channels = SimpleNamespace(send_to_tokenizer=sender, send_to_detokenizer=sender, **sockets)
        self.load_snapshot_writer = self.recv_from_tokenizer = None

    def init_metrics_collector(self) -> None:
        super().init_metrics_collector()
        if self.metrics_collector:  # the router sets the gauges, for the whole server
            self.metrics_collector.log_stats = self.metrics_collector.emit_constants = lambda *args, **kwargs: None

    def init_load_publisher(self) -> None:
        self.load_publisher = UNUSED  # the router publishes the whole server's load

    def init_idle_sleeper(self) -> None:
        self.idle_sleeper = None  # the driver sleeps on its own sockets

    def maybe_init_draft_worker(self) -> None:
        self.draft_worker = self.external_corpus_manager = None

    def init_target_memory_pool(self) -> None:
        self._before_pool()
        super().init_target_memory_pool()

    def init_all_cuda_graphs(self) -> None:
        runner = self.tp_worker.model_runner
        runner.prewarm_sampling = lambda: None  # of SGLang's own sampler
        self._before_graphs(runner)
        with get_observability().override(forward_hooks=None):  # they must not be captured, and more graphs follow
            super().init_all_cuda_graphs()

    def init_overlap(self) -> None:
        super().init_overlap()
        self.future_map = UNUSED
