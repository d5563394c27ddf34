"""What SGLang expects its scheduler to tell of itself: `/server_info`, `/v1/loads` and the scheduler's gauges.

The router tells it for the whole server. Counters and histograms come from the targets, and Prometheus adds them up.
"""

import time
from dataclasses import dataclass
from typing import Any

import msgspec
from sglang.srt.managers.load_snapshot import (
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

from sglang_nebula.protocol.counters import Counters

_RATE_S = 1.0  # the shortest time over which a rate is taken


class Details(msgspec.Struct):
    """What a worker that answers requests tells the router about its model, as `Ready.details`."""

    stop_tokens: list[int]
    context_length: int
    memory_usage: dict[str, Any]
    startup_time: Any


@dataclass(frozen=True, kw_only=True)
class Occupancy:
    running: int
    queued: int
    queued_tokens: int
    used_tokens: int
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
        self._counted, self._counted_at = Counters(), time.monotonic()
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
        if counters.rounds:
            state["avg_spec_accept_length"] = 1 + counters.accepted / counters.rounds
        state.pop("custom_sigquit_handler", None)
        return dict(msgspec_to_builtins(state))

    def publish(self, occupancy: Occupancy, now: float) -> None:
        stats, used = self._stats, occupancy.used_tokens
        stats.num_running_reqs, stats.num_queue_reqs = QueueCount(occupancy.running), QueueCount(occupancy.queued)
        stats.num_used_tokens = stats.kv_used_tokens = used
        stats.kv_available_tokens = self._num_tokens - used
        stats.token_usage = stats.full_token_usage = used / self._num_tokens
        if now - self._counted_at >= _RATE_S:
            self._take_rates(occupancy.counters, now)
            if self._collector:
                self._collector.log_stats(stats)
        snapshot = LoadSnapshot(
            timestamp=time.time(),
            num_running_reqs=occupancy.running,
            num_waiting_reqs=occupancy.queued,
            num_waiting_uncached_tokens=occupancy.queued_tokens,
            num_used_tokens=used,
            num_active_tokens=used,
            num_total_tokens=used + occupancy.queued_tokens,
            max_total_num_tokens=self._num_tokens,
            max_running_requests=self._max_running,
            token_usage=stats.token_usage,
            gen_throughput=stats.gen_throughput,
            cache_hit_rate=stats.cache_hit_rate,
            memory=self._memory,
            speculative=SpeculativeMetrics(stats.spec_accept_length, stats.spec_accept_rate),
            queues=QueueMetrics(occupancy.queued, 0, 0, 0, 0),
        )
        self._writer.write(snapshot)
        self._publisher.publish_load_stat(lambda: snapshot, force=True, snapshot=snapshot)

    def _take_rates(self, counters: Counters, now: float) -> None:
        def rise(name: str) -> int:
            return int(getattr(counters, name) - getattr(self._counted, name))

        stats = self._stats
        stats.gen_throughput = (rise("rounds") + rise("accepted")) / (now - self._counted_at)
        if rise("rounds"):
            stats.spec_accept_length = 1 + rise("accepted") / rise("rounds")
            stats.spec_accept_rate = rise("accepted") / max(rise("proposed"), 1)
        if rise("prompt_tokens"):
            stats.cache_hit_rate = rise("cached_tokens") / rise("prompt_tokens")
        self._counted, self._counted_at = counters, now
