"""SGLang's Scheduler with our event loop.

SGLang keeps the waiting queue, admission, priorities, the prefix cache, grammars, stops and streaming. From
admission to its end a request belongs to the pipeline's scheduler, whose steps and reports travel through the fleet.
"""

import gc
import logging
import math
import time
from collections.abc import Sequence
from http import HTTPStatus
from itertools import count, filterfalse
from random import Random
from typing import Any

import zmq
from sglang.srt.managers.io_struct import RpcReqOutput
from sglang.srt.managers.schedule_batch import FINISH_ABORT
from sglang.srt.mem_cache.common import checkpoint_kv_cache, evict_from_tree_cache, release_kv_cache

from sglang_nebula.compat.admission import gated
from sglang_nebula.compat.front_end import RouteCalls
from sglang_nebula.compat.moving import new_batch
from sglang_nebula.protocol.stage import TARGET
from sglang_nebula.router.admin import Admin
from sglang_nebula.router.metrics import Metrics
from sglang_nebula.router.monitor import Monitor
from sglang_nebula.router.status import Status
from sglang_nebula.sampling.grammar import masks_along
from sglang_nebula.spexis.compat.commit import LiveRequest, commit
from sglang_nebula.spexis.compat.followers import Followers
from sglang_nebula.spexis.compat.headless import HeadlessWorker, LiveBatch
from sglang_nebula.spexis.compat.lengths import LengthAware
from sglang_nebula.spexis.compat.queues import BoundedScheduler
from sglang_nebula.spexis.compat.translation import to_request
from sglang_nebula.spexis.fleet import PipelineFleet
from sglang_nebula.spexis.scheduler import Verdict
from sglang_nebula.spexis.summary import summarize

logger = logging.getLogger(__name__)

# The longest sleep: SGLang's timeouts and the workers' exits do not ring a socket.
_TICK_S = 0.1
_FLUSH_WAIT_S = 5.0


class Coordinator(BoundedScheduler):
    waiting_queue: list[Any]

    def __init__(self, server_args: Any, port_args: Any, *, fleet: PipelineFleet) -> None:
        self.fleet = fleet
        self.pipeline = fleet.pipeline
        self._live: dict[int, LiveRequest] = {}
        self._epoch_of: dict[Any, int] = {}
        self._followers = Followers()
        self._lengths = LengthAware(fleet) if self.pipeline.policy.length_aware else None
        self._epochs = count(1)
        super().__init__(server_args, port_args)
        self._adder_class = gated(super().get_prefill_adder_class(), self._admits_by_length)
        self._seeds = Random(self.random_seed)
        self.running_batch = new_batch(LiveBatch, [], self)
        self.max_prefill_tokens = self.pipeline.policy.prefill_chunk
        self._routes = RouteCalls(port_args)
        self._admin = Admin(fleet, self._describe)
        metrics = Metrics({"model_name": self.server_args.served_model_name}) if server_args.enable_metrics else None
        self._monitor = Monitor(self._describe, summarize, metrics, time.monotonic())
        self._supervise_at = 0.0
        while not fleet.is_loaded():
            self._await_workers()
        gc.freeze()

    # What SGLang calls.

    def init_tp_model_worker(self) -> None:
        self.tp_worker = HeadlessWorker(
            self.fleet.deployment,
            self.pipeline.filled,
            server_args=self.server_args,
            gpu_id=0,
            nccl_port=self.nccl_port,
        )

    def maybe_init_draft_worker(self) -> None:
        self.draft_worker = self.external_corpus_manager = None

    def init_moe_gemm_config(self) -> None:
        """Kernels are chosen in the workers, which can see a GPU."""
        self.require_mlp_sync = False

    def init_idle_sleeper(self) -> None:
        """The event loop sleeps on the workers' socket too."""
        self.idle_sleeper = None

    def event_loop_normal(self) -> None:
        poller = zmq.Poller()
        inputs = self.ipc_channels.recv_from_tokenizer, self.ipc_channels.recv_from_rpc, self._routes.socket
        for socket in (self.fleet.hub.socket, *inputs):
            poller.register(socket, zmq.POLLIN)
        while not self.gracefully_exit:
            poller.poll(math.ceil(self._longest_sleep_s() * 1e3))
            self._read_reports()
            self._plan()
            self.ingest_requests()
            self._routes.answer(self._admin.answer)
            if not self._engine_paused:
                self._admit()
            self._plan()
            self._monitor.tick(time.monotonic())
            # SGLang's watchdog expects the count to advance while this is set. Workers have their own supervisor.
            self.forward_ct += 1
            self.cur_batch_for_debug = self.running_batch if self.pipeline.in_flight else None
            if self.cur_batch_for_debug is None:
                self.on_idle()

    def is_fully_idle(self, for_health_check: bool = False, ignore_waiting: bool = False) -> bool:
        return not self.pipeline.in_flight and bool(super().is_fully_idle(for_health_check, ignore_waiting))

    def flush_cache(self, empty_cache: bool = True) -> Any:
        # A client that has all of its replies expects this to succeed, but void rows may still be in flight.
        deadline = time.monotonic() + _FLUSH_WAIT_S
        while not self._live and self.pipeline.in_flight and time.monotonic() < deadline:
            self._await_workers()
        return super().flush_cache(empty_cache)

    def abort_request(self, recv_req: Any) -> None:
        """SGLang only marks a running request, to end it at its next token."""
        super().abort_request(recv_req)
        self._end_marked(list(self._live.values()))

    def _add_request_to_queue(self, req: Any, is_retracted: bool = False) -> None:
        """Every retraction comes through here: ours, and SGLang's for a pause or a higher priority."""
        if req in self._epoch_of:
            self._forget(req)
        super()._add_request_to_queue(req, is_retracted)

    def get_prefill_adder_class(self) -> Any:
        return self._adder_class

    def handle_rpc_request(self, recv_req: Any) -> Any:
        success, message = self._admin.answer(recv_req.method, recv_req.parameters)
        return RpcReqOutput(rid=recv_req.rid, success=success, message=message)

    def get_internal_state(self, recv_req: Any) -> Any:
        reply = super().get_internal_state(recv_req)
        reply.internal_state["nebula"] = self._describe()
        return reply

    def _describe(self) -> Status:
        queued = len(self.waiting_queue) + len(self.grammar_manager)
        return self.fleet.describe(queued=queued, tokens_in_use=self._held_tokens())

    def _held_tokens(self) -> int:
        idle_tokens = self.token_to_kv_pool_allocator.available_size() + self.tree_cache.evictable_size()
        return int(min(self.max_total_num_tokens - idle_tokens, self.max_total_num_tokens))

    # Between the pipeline's scheduler and the stages.

    def _longest_sleep_s(self) -> float:
        return 0.001 if self.grammar_manager.has_waiting_grammars() and self.pipeline.wants_prefill else _TICK_S

    def _await_workers(self) -> None:
        self.fleet.hub.wait(_TICK_S)
        self._read_reports()

    def _read_reports(self) -> None:
        for verdicts in self.fleet.verdicts():
            self._commit(verdicts)
        if (now := time.monotonic()) >= self._supervise_at:
            self._supervise_at = now + _TICK_S
            self._supervise()

    def _supervise(self) -> None:
        self.fleet.supervise()
        supervisor, culprits = self.fleet.supervisor, [self._live[each.epoch] for each in self.pipeline.take_culprits()]
        for live in culprits:
            logger.error("Request %s has crashed target workers three times in a row: failing it", live.req.rid)
            live.req.to_finish = FINISH_ABORT("This request crashes target workers.", HTTPStatus.INTERNAL_SERVER_ERROR)
        self._end_marked(culprits)
        # SGLang leaves a probe to be answered by the next result, but a step may be hanging.
        while self.return_health_check_ipcs and supervisor.is_responsive(TARGET):
            self.maybe_send_health_check_signal()
        if supervisor.out_of_service:
            self.refuse_all(f"No target worker has been ready for {supervisor.limits.outage_s:g} s.")

    def _plan(self) -> None:
        """A paused server only finishes the steps that it has sent."""
        if self._engine_paused or (step := self.pipeline.plan()) is None:
            return
        for work in step.work:
            live = self._live[work.epoch]
            if live.req.grammar is not None and work.end >= len(live.request.tokens):
                masks = masks_along(live.req.grammar, work.assumed, self.model_config.vocab_size)
                work.mask = next(iter(masks[len(work.assumed) :]), None)
        self.fleet.send(step)

    # A request's life.

    def _admit(self) -> None:
        while self.pipeline.wants_prefill and (batch := self._next_prompts()) is not None:
            self.running_batch.reqs += batch.reqs
            self.processed_tokens_counter += batch.extend_num_tokens  # by which a scheduling policy ages requests
            self._end_marked([self._start(req) for req in batch.reqs])
            self.metrics_reporter.report_prefill_stats(batch, batch.prefill_stats, can_run_cuda_graph=False)
            self._publish_load(force=True)

    def _next_prompts(self) -> Any:
        """SGLang's choice from its queue, leaving those that will soon find much of their prompt in the cache."""
        queue = self.waiting_queue
        followers = self._followers.among(queue) if queue and not self.tree_cache.disable else []
        if followers:
            self.waiting_queue = list(filterfalse(set(followers).__contains__, queue))
        batch = self.get_new_batch_prefill(self.running_batch).batch_to_run
        self.waiting_queue[:0] = followers
        return batch

    def _admits_by_length(self, req: Any, chosen: Sequence[Any]) -> bool:
        # One that outranks a running request may take its place.
        ranks = (request.rank for request in self.pipeline.requests.values())
        if self.enable_priority_scheduling and self._rank(req) < max(ranks, default=-math.inf):
            return True
        return not self._lengths or self._lengths.admits(req, chosen, self._held_tokens())

    def _rank(self, req: Any) -> int:
        return int(req.priority if self.schedule_low_priority_values_first else -req.priority)

    def _start(self, req: Any) -> LiveRequest:
        # SGLang takes the whole prompt to be computed already, and would cache it as such after an abort.
        req.kv.kv_committed_len = req.prefix_len
        epoch = self._epoch_of[req] = next(self._epochs)
        live = LiveRequest(req, to_request(req, epoch, self._row(req).tolist(), self._seeds))
        if self.enable_priority_scheduling:
            live.request.rank = self._rank(req)
        self._live[epoch] = live
        self._followers.prefilling.add(live)
        self.pipeline.admit(live.request)
        return live

    def _commit(self, verdicts: list[Verdict]) -> None:
        answered: list[LiveRequest] = []
        rounds = num_tokens = 0
        for verdict in verdicts:
            live = self._live[verdict.request.epoch]
            in_round = commit(live, verdict, self.batch_result_processor)
            if verdict.outcome.token is None:
                continue
            answered.append(live)
            if verdict.ends_prefill:
                self._share_prompt(live)
            elif in_round:
                rounds, num_tokens = rounds + 1, num_tokens + in_round
        if rounds:
            self._report_rounds(rounds, num_tokens)
        self._reply(answered)
        for live in answered:
            self._grow(live)
        self._publish_load(force=False)
        self.maybe_send_health_check_signal()

    def _share_prompt(self, live: LiveRequest) -> None:
        self._followers.prefilling.remove(live)
        if not live.req.finished():
            checkpoint_kv_cache(live.req, self.tree_cache)
            live.request.slots = self._row(live.req).tolist()

    def _end_marked(self, candidates: list[LiveRequest]) -> None:
        marked = [live for live in candidates if live.req.to_finish]
        for live in marked:
            live.req.update_finish_state()
        self._reply(marked)

    def _reply(self, answered: list[LiveRequest]) -> None:
        """Stream what is new, and release the requests that have ended."""
        reqs = [live.req for live in answered]
        ended = [req for req in reqs if req.finished()]
        for req in ended:
            self._forget(req)
            if self._lengths:
                self._lengths.ended(req)
            release_kv_cache(req, self.tree_cache, checkpoint=True)
            req.time_stats.set_completion_time()
        if ended:
            self.running_batch.reqs = [req for req in self.running_batch.reqs if not req.finished()]
        if reqs:
            self.output_streamer.stream_output(reqs, any(req.return_logprob for req in reqs))

    def _forget(self, req: Any) -> None:
        epoch = self._epoch_of.pop(req)
        self._followers.prefilling.discard(self._live.pop(epoch))
        self.pipeline.remove(epoch)
        self.running_batch.batch_is_full = False

    def _grow(self, live: LiveRequest) -> None:
        """Take slots for the next rows. When there are none, retract requests until there are."""
        req, request = live.req, live.request
        missing = request.num_slots_needed - len(request.slots)
        while missing > 0 and not request.removed:
            evict_from_tree_cache(self.tree_cache, missing)
            if (slots := self.token_to_kv_pool_allocator.alloc(missing)) is not None:
                req.kv.kv_allocated_len += missing
                self._row(req)[-missing:] = slots
                request.slots += slots.tolist()
                return
            self._retract_one()

    def _retract_one(self) -> None:
        batch, reporter = self.running_batch, self.metrics_reporter
        victim = batch._get_decode_retraction_order(batch.reqs)[-1]
        batch.release_req(victim, len(batch.reqs) - 1)
        req = batch.reqs.pop(victim)
        self._add_request_to_queue(req, is_retracted=True)
        tracker = self.new_token_ratio_tracker
        tracker.current = tracker.estimate_new_token_ratio_after_retract(batch.reqs)
        reporter.num_retracted_reqs += 1
        if reporter.enable_metrics:
            self.metrics_collector.increment_retracted_reqs(1, len(req.origin_input_ids), len(req.output_ids))
        self.pipeline.counters.retracted_tokens += req.seqlen
        logger.warning("KV memory is full: retracted request %s", req.rid)

    def _row(self, req: Any) -> Any:
        """The request's row of SGLang's page table, as a view."""
        return self.req_to_token_pool.req_to_token[req.kv.req_pool_idx, : req.kv.kv_allocated_len]

    # SGLang's logs, metrics and load reports.

    def _report_rounds(self, rounds: int, num_tokens: int) -> None:
        reporter = self.metrics_reporter
        reporter.num_generated_tokens += num_tokens
        reporter.update_spec_metrics(rounds, num_tokens - rounds, num_accept_tokens=num_tokens)
        reporter.forward_ct_decode += 1
        reporter.report_decode_stats(False, self.running_batch, num_tokens)
        self.new_token_ratio_tracker.decay_step()

    def _publish_load(self, *, force: bool) -> None:
        snapshot = self.publish_load_snapshot(force=force)
        self.load_publisher.publish_load_stat(self.load_inquirer.get_loads, force=force, snapshot=snapshot)
