"""SGLang's Scheduler with our event loop.

SGLang keeps the waiting queue, admission, priorities, the prefix cache, grammars, stops and streaming. From
admission to its end a request belongs to the core, whose commands and reports travel through the fleet.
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
from sglang.srt.managers.schedule_batch import FINISH_ABORT
from sglang.srt.mem_cache.common import checkpoint_kv_cache, evict_from_tree_cache, release_kv_cache

from sglang_nebula.core.messages import Input, Step
from sglang_nebula.core.outbox import Commands
from sglang_nebula.core.scheduler import Verdict
from sglang_nebula.protocol.stage import DRAFT, TARGET, Stage
from sglang_nebula.router.admin import Admin
from sglang_nebula.srt.coordinator.commit import LiveRequest, commit
from sglang_nebula.router.fleet import Fleet
from sglang_nebula.srt.coordinator.followers import Followers
from sglang_nebula.sampling.grammar import masks_along
from sglang_nebula.srt.coordinator.headless import HeadlessWorker, LiveBatch
from sglang_nebula.srt.coordinator.lengths import LengthAware, gated
from sglang_nebula.router.metrics import Metrics
from sglang_nebula.router.monitor import Monitor
from sglang_nebula.srt.coordinator.ports import TwoPortScheduler, author_of
from sglang_nebula.router.status import Status, describe
from sglang_nebula.srt.coordinator.translation import to_request

logger = logging.getLogger(__name__)

# The longest sleep: SGLang's timeouts and the workers' exits do not ring a socket.
_TICK_S = 0.1
_FLUSH_WAIT_S = 5.0


class Coordinator(TwoPortScheduler):
    def __init__(self, server_args: Any, port_args: Any, *, fleet: Fleet, draft_port_args: Any) -> None:
        self.fleet = fleet
        self.core = fleet.core
        self._live: dict[int, LiveRequest] = {}
        self._epoch_of: dict[Any, int] = {}
        self._followers = Followers()
        self._lengths = LengthAware(fleet) if self.core.policy.length_aware else None
        self._epochs = count(1)
        super().__init__(server_args, port_args, fleet.deployment.draft_service, draft_port_args)
        self._adder_class = gated(super().get_prefill_adder_class(), self._admits_by_length)
        self._seeds = Random(self.random_seed)
        self.running_batch = LiveBatch.init_new(
            [],
            self.req_to_token_pool,
            self.token_to_kv_pool_allocator,
            self.tree_cache,
            self.model_config,
            False,
            self.spec_algorithm,
        )
        self.max_prefill_tokens = self.core.policy.prefill_chunk
        self._admin = Admin(fleet, self._describe)
        metrics = Metrics({"model_name": self.server_args.served_model_name}) if server_args.enable_metrics else None
        self._monitor = Monitor(self._describe, metrics, time.monotonic())
        self._supervise_at = 0.0
        while not fleet.is_loaded():
            self._await_workers()
        gc.freeze()

    # What SGLang calls.

    def init_tp_model_worker(self) -> None:
        self.tp_worker = HeadlessWorker(
            self.fleet.deployment, self.core.pages, server_args=self.server_args, gpu_id=0, nccl_port=self.nccl_port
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
        for socket in (self.fleet.hub.socket, *self.input_sockets):
            poller.register(socket, zmq.POLLIN)
        while not self.gracefully_exit:
            poller.poll(math.ceil(self._longest_sleep_s() * 1e3))
            self._read_reports()
            self._plan()
            self.ingest_requests()
            if not self._engine_paused:
                self._admit()
            self._plan()
            self._monitor.tick(time.monotonic())
            # SGLang's watchdog expects the count to advance while this is set. Workers have their own supervisor.
            self.forward_ct += 1
            self.cur_batch_for_debug = self.running_batch if self.core.has_batches else None
            if self.cur_batch_for_debug is None:
                self.on_idle()

    def is_fully_idle(self, for_health_check: bool = False, ignore_waiting: bool = False) -> bool:
        return not self.core.has_batches and bool(super().is_fully_idle(for_health_check, ignore_waiting))

    def flush_cache(self, empty_cache: bool = True) -> Any:
        # A client that has all of its replies expects this to succeed, but their last copies may be in flight.
        deadline = time.monotonic() + _FLUSH_WAIT_S
        while not self._live and self.core.has_batches and time.monotonic() < deadline:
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
        return self._admin.answer(recv_req)

    def get_internal_state(self, recv_req: Any) -> Any:
        reply = super().get_internal_state(recv_req)
        reply.internal_state["nebula"] = self._describe()
        return reply

    def _describe(self) -> Status:
        return describe(self.fleet, queued=self.num_queued, host_tokens_in_use=self._held_tokens())

    def _held_tokens(self) -> int:
        idle_tokens = self.token_to_kv_pool_allocator.available_size() + self.tree_cache.evictable_size()
        return int(min(self.max_total_num_tokens - idle_tokens, self.max_total_num_tokens))

    # Between the core and the workers.

    def _longest_sleep_s(self) -> float:
        awaits_grammar = self.grammar_manager.has_waiting_grammars() and any(map(self._can_admit, self.ports_by_age()))
        longest_s = 0.001 if awaits_grammar else _TICK_S
        if self._engine_paused or (wake_at := self.core.wake_at) is None:
            return longest_s
        return min(max(wake_at - time.monotonic(), 0.0), longest_s)

    def _await_workers(self) -> None:
        self._send(self.core.progress())
        self.fleet.hub.wait(_TICK_S)
        self._read_reports()

    def _read_reports(self) -> None:
        for verdicts in self.fleet.receive():
            if verdicts:
                self._commit(verdicts)
            self._send(self.core.progress())
        if (now := time.monotonic()) >= self._supervise_at:
            self._supervise_at = now + _TICK_S
            self._supervise()
        if self.token_to_kv_pool_allocator.collect():
            self.running_batch.batch_is_full = False

    def _supervise(self) -> None:
        culprits = [self._live[request.epoch] for request in self.fleet.supervise()]
        for live in culprits:
            role = live.core.author
            logger.error("Request %s has crashed %s workers three times in a row: failing it", live.req.rid, role)
            live.req.to_finish = FINISH_ABORT(f"This request crashes {role} workers.", HTTPStatus.INTERNAL_SERVER_ERROR)
        self._end_marked(culprits)
        # SGLang leaves a probe to be answered by the next result, but one worker's batch may be hanging.
        while self.return_health_check_ipcs and self.fleet.supervisor.is_responsive(TARGET):
            self.maybe_send_health_check_signal()
        for author in self.fleet.supervisor.out_of_service:
            with self.only(author):
                self.refuse_all(f"No {author} worker has been ready for {self.fleet.supervisor.limits.outage_s:g} s.")

    def _plan(self) -> None:
        """A paused server finishes the batches that it has prepared."""
        self._send(self.core.progress() if self._engine_paused else self.core.plan(time.monotonic()))

    def _send(self, commands: Commands) -> None:
        for worker_id, command in commands:
            for work in command.work if isinstance(command, Input | Step) else ():
                live, vocab_size = self._live[work.epoch], self.model_config.vocab_size
                lane = live.core.lanes[self.core.workers[worker_id].spec.stage]
                if live.req.grammar is None or work.end < len(lane.tokens):
                    continue
                if not work.assumed:
                    work.masks = masks_along(live.req.grammar, work.proposals, vocab_size)
                elif isinstance(command, Step):  # a drafter's lookahead goes unmasked
                    work.masks = masks_along(live.req.grammar, work.assumed, vocab_size)[len(work.assumed) :]
        self.fleet.hub.send_all(commands)

    # A request's life.

    def _can_admit(self, port: Stage) -> bool:
        if port is DRAFT:
            return True
        # While requests are parked, a new one would only be parked too, unless it may outrank them.
        return self.core.wants_prefill and (self.enable_priority_scheduling or not self.core.num_parked)

    def _admit(self) -> None:
        for port in self.ports_by_age():
            with self.queue_of(port):
                self._admit_from(port)

    def _admit_from(self, port: Stage) -> None:
        while self._can_admit(port) and (batch := self._next_prompts()) is not None:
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
        batch = self.next_batch()
        self.waiting_queue[:0] = followers
        return batch

    def _admits_by_length(self, req: Any, chosen: Sequence[Any]) -> bool:
        # One that outranks a running request may take its place.
        ranks = (request.rank for request in self.core.requests.values())
        if self.enable_priority_scheduling and self._rank(req) < max(ranks, default=-math.inf):
            return True
        return not self._lengths or self._lengths.admits(req, chosen, self._held_tokens())

    def _rank(self, req: Any) -> int:
        return int(req.priority if self.schedule_low_priority_values_first else -req.priority)

    def _start(self, req: Any) -> LiveRequest:
        # SGLang takes the whole prompt to be computed already, and would cache it as such after an abort.
        req.kv.kv_committed_len = req.prefix_len
        epoch = self._epoch_of[req] = next(self._epochs)
        pages = self._row(req).tolist()
        live = LiveRequest(req, to_request(req, epoch, pages, self._seeds, author_of(req)), pages)
        if needed := live.core.spare_pages_needed(self.core.policy):
            self._compress(live, needed)
        if self.enable_priority_scheduling:
            live.core.rank = self._rank(req)
        self._live[epoch] = live
        self.admitted[live.core.author].add(req)
        self._followers.prefilling.add(live)
        self.core.admit(live.core, time.monotonic())
        return live

    def _compress(self, live: LiveRequest, num_pages: int) -> None:
        """With no room for the spare pages, the request takes plain steps."""
        live.spare_pages = self._take_pages(num_pages)
        if live.spare_pages is None:
            live.core.speculate = False
        else:
            live.core.compress(live.spare_pages.tolist(), self.core.policy)

    def _commit(self, verdicts: list[Verdict]) -> None:
        answered: list[LiveRequest] = []
        rounds = num_tokens = 0
        for verdict in verdicts:
            live = self._live[verdict.request.epoch]
            in_round = commit(live, verdict, self.batch_result_processor)
            if not verdict.outcome.tokens:
                continue
            answered.append(live)
            if verdict.ends_prefill:
                self._share_prompt(live)
            elif in_round and live.core.author is TARGET:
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
            live.pages = self._row(live.req).tolist()
            live.core.remap(live.pages)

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
        self._followers.prefilling.discard(live := self._live.pop(epoch))
        self.admitted[live.core.author].remove(req)
        self.core.remove(epoch)
        if live.spare_pages is not None:
            self.token_to_kv_pool_allocator.free(live.spare_pages)
        self.running_batch.batch_is_full = False

    def _grow(self, live: LiveRequest) -> None:
        """Take host pages for the next round. When there are none, retract requests until there are."""
        req, request = live.req, live.core
        missing = request.pages_needed(self.core.policy) - len(request.pages)
        while missing > 0 and not request.removed:
            if (pages := self._take_pages(missing)) is not None:
                req.kv.kv_allocated_len += missing
                self._row(req)[-missing:] = pages
                live.pages += pages.tolist()
                return
            self._retract_one()

    def _take_pages(self, count: int) -> Any:
        evict_from_tree_cache(self.tree_cache, count)
        return self.token_to_kv_pool_allocator.alloc(count)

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
        self.core.counters.retracted_tokens += req.seqlen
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
