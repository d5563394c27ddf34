"""What SGLang expects its scheduler to tell of itself: `/server_info`, `/v1/loads` and the scheduler's gauges.

The router tells it for the whole server. Counters and histograms come from the targets, and Prometheus adds them up.
"""

import math
import time
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import msgspec
from sglang.srt.managers.load_snapshot import (
    DisaggregationMetrics,
    LoadSnapshot,
    MemoryMetrics,
    QueueMetrics,
    SpeculativeMetrics,
    create_load_snapshot_writer,
)
from sglang.srt.managers.scheduler_components.load_publisher import SchedulerLoadPublisher
from sglang.srt.observability.metrics_collector import QueueCount, SchedulerMetricsCollector, SchedulerStats
from sglang.srt.runtime_context import get_context, get_observability, get_schedule, get_serving, get_spec
from sglang.srt.utils.msgspec_utils import msgspec_to_builtins

from sglang_nebula.compat.intake import priority_of
from sglang_nebula.policy.router.admission import Admission
from sglang_nebula.policy.router.records import Request
from sglang_nebula.protocol.counters import Counters
from sglang_nebula.protocol.workers import SchedulerReport

_RATE_S = 1.0  # the shortest time over which a rate is taken


class Details(msgspec.Struct):
    """What a worker that answers requests tells the router about its model, as `Ready.details`."""

    stop_tokens: list[int]
    context_length: int
    memory_usage: dict[str, Any]
    startup_time: Any
    first_token: int | None = None  # that its tokenizer puts before a text


def read_scheduler(scheduler: Any) -> SchedulerReport:
    """Of a worker's own. Any thread may call this."""
    return SchedulerReport(len(scheduler.grammar_manager), float(scheduler.new_token_ratio_tracker.current))


@dataclass(frozen=True, kw_only=True)
class Occupancy:
    queues: Sequence[Admission]  # one for each port
    num_used_tokens: int  # of the targets' arena
    num_evictable_tokens: int
    is_paused: bool
    schedulers: Sequence[SchedulerReport]
    counters: Counters


class ServerState:
    def __init__(self, server_args: Any, port_args: Any, target: Details, num_tokens: int, max_running: int) -> None:
        """`target` describes one of the targets. `num_tokens` is the size of the host arena."""
        self._target, self._num_tokens, self._max_running = target, num_tokens, max_running
        flags = get_observability()
        self._writer = create_load_snapshot_writer(port_args, 1, 0)
        self._publisher = SchedulerLoadPublisher(
            kv_events_config=flags.kv_events_config,
            load_publish_endpoint=flags.load_publish_endpoint,
            publish_interval=flags.load_snapshot_publish_interval,
        )
        self._collector = SchedulerMetricsCollector.init_new(
            server_args=server_args,
            enable_priority_scheduling=get_schedule().enable_priority_scheduling,
            enable_lora=False,
            enable_hierarchical_cache=False,
        ).collector
        self.metric_labels = {"model_name": get_serving().served_model_name} if flags.enable_metrics else None
        self._stats = SchedulerStats(
            spec_num_steps=get_spec().speculative_num_steps,
            spec_num_draft_tokens=get_spec().speculative_num_draft_tokens,
        )
        self._counted, self._counted_at = Counters(), -math.inf  # so the gauges are set from the start
        memory = target.memory_usage
        self._memory = MemoryMetrics(memory["weight"], memory["kvcache"], sum(memory["graph"].values()), num_tokens)
        if self._collector:
            self._collector.emit_constants(
                max_total_num_tokens=num_tokens,
                max_total_num_tokens_swa=None,
                weight_memory_usage_gb=memory["weight"],
                kv_cache_memory_usage_gb=memory["kvcache"],
                graph_memory_usage_gb=memory["graph"],
                max_running_requests_under_SLO=None,
                page_size=get_schedule().page_size,
                num_pages=num_tokens // get_schedule().page_size,
                context_len=target.context_length,
                startup_available_gpu_memory_gb=memory.get("startup_available", 0.0),
            )

    def greeting(self, max_input_length: int) -> dict[str, Any]:
        """What SGLang's launcher waits for."""
        sizes = {"max_total_num_tokens": self._num_tokens, "max_req_input_len": max_input_length}
        return {"status": "ready", "startup_time": self._target.startup_time, "hicache_object_layout": None} | sizes

    def describe(self, counters: Counters) -> dict[str, Any]:
        state = get_context().resolved_server_args_dict() | {
            "world_size": 1,
            "last_gen_throughput": self._stats.gen_throughput,
            "effective_max_running_requests_per_dp": self._max_running,
            "memory_usage": self._target.memory_usage | {"token_capacity": self._num_tokens},
            "startup_time": self._target.startup_time,
        }
        if rounds := counters.rounds - counters.accepted_guesses:
            state["avg_spec_accept_length"] = (counters.rounds + counters.accepted) / rounds
        state.pop("custom_sigquit_handler", None)
        return dict(msgspec_to_builtins(state))

    def publish(self, occupancy: Occupancy, now: float) -> None:
        stats, queues, used = self._stats, occupancy.queues, occupancy.num_used_tokens
        running, queued = sum(len(each.running) for each in queues), sum(len(each.queued) for each in queues)
        queued_tokens = sum(each.num_queued_tokens for each in queues)
        stats.num_paused_reqs = running if occupancy.is_paused else 0
        stats.num_grammar_queue_reqs = sum(each.num_compiling for each in occupancy.schedulers)
        stats.num_used_tokens = stats.kv_used_tokens = used
        stats.kv_evictable_tokens = occupancy.num_evictable_tokens
        stats.kv_available_tokens = self._num_tokens - used - stats.kv_evictable_tokens
        stats.token_usage = stats.full_token_usage = used / self._num_tokens
        if now - self._counted_at >= _RATE_S:
            self._take_rates(occupancy.counters, now)
            if self._collector:
                self._survey(occupancy)
                self._collector.log_stats(stats)
        snapshot = LoadSnapshot(
            timestamp=time.time(),
            num_running_reqs=running,
            num_waiting_reqs=queued,
            num_waiting_uncached_tokens=queued_tokens,
            num_used_tokens=used,
            num_active_tokens=used,
            num_total_tokens=used + queued_tokens,
            max_total_num_tokens=self._num_tokens,
            max_running_requests=self._max_running,
            token_usage=stats.token_usage,
            gen_throughput=stats.gen_throughput,
            cache_hit_rate=stats.cache_hit_rate,
            memory=self._memory,
            speculative=SpeculativeMetrics(stats.spec_accept_length, stats.spec_accept_rate),
            disaggregation=DisaggregationMetrics("null"),
            queues=QueueMetrics(
                queued, stats.num_grammar_queue_reqs, stats.num_paused_reqs, stats.num_retracted_reqs, prealloc_ready=0
            ),
        )
        self._writer.write(snapshot)
        self._publisher.publish_load_stat(lambda: snapshot, force=True, snapshot=snapshot)

    def _survey(self, occupancy: Occupancy) -> None:
        """The figures that only Prometheus shows. They take a pass over the requests."""
        stats, ratios = self._stats, [each.new_token_ratio for each in occupancy.schedulers]
        running = [request for each in occupancy.queues for request in each.running]
        queued = [request for each in occupancy.queues for request in each.queued]
        stats.num_running_reqs, stats.num_queue_reqs = _count(running), _count(queued)
        stats.decode_sum_seq_lens = sum(len(each.tokens) for each in running)
        stats.new_token_ratio = sum(ratios) / max(len(ratios), 1)
        keys = _routing_keys(running)
        stats.num_unique_running_routing_keys, stats.routing_key_running_req_counts = len(keys), list(keys.values())
        stats.routing_key_all_req_counts = list((keys + _routing_keys(queued)).values())

    def _take_rates(self, counters: Counters, now: float) -> None:
        def rise(name: str) -> int:
            return int(getattr(counters, name) - getattr(self._counted, name))

        stats = self._stats
        stats.gen_throughput = (rise("rounds") + rise("accepted")) / (now - self._counted_at)
        stats.num_retracted_reqs = rise("retracted_requests")
        # A pipeline counts each token as a round, and SGLang a run of right guesses with the token after them.
        if rounds := rise("rounds") - rise("accepted_guesses"):
            accepted = rise("accepted") + rise("accepted_guesses")
            stats.spec_accept_length = 1 + accepted / rounds
            proposed = rise("proposed") + rise("accepted_guesses") + rise("rejected_guesses")
            stats.spec_accept_rate = accepted / max(proposed, 1)
        if rise("prompt_tokens"):
            stats.cache_hit_rate = rise("cached_tokens") / rise("prompt_tokens")
        self._counted, self._counted_at = counters, now


def _count(requests: Sequence[Request]) -> QueueCount:
    if not get_schedule().enable_priority_scheduling:
        return QueueCount(len(requests))
    ranks = Counter(each.rank for each in requests)
    return QueueCount(len(requests), {priority_of(rank): count for rank, count in ranks.items()})


def _routing_keys(requests: Iterable[Request]) -> Counter[str]:
    return Counter(each.routing_key for each in requests if each.routing_key is not None)
