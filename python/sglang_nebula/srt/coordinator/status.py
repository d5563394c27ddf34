"""The body of `GET /nebula/status`, from which the metrics and the log line are made too."""

from typing import Any

from sglang_nebula.core.pipeline.scheduler import PipelineScheduler
from sglang_nebula.core.residency import WorkerView
from sglang_nebula.srt.coordinator.fleet import Fleet

Status = dict[str, Any]


def describe(fleet: Fleet, *, queued: int, host_tokens_in_use: int) -> Status:
    core, counters = fleet.core, fleet.core.counters
    return {
        "workers": [_describe_worker(fleet, worker_id, host_tokens_in_use) for worker_id in fleet.supervisor.posts],
        "requests": {"active": len(core.requests), "queued": queued},
        "kv": {
            "host_tokens": fleet.deployment.arena_tokens,
            "host_tokens_in_use": host_tokens_in_use,
            "restored_bytes": counters.restored_bytes,
            "written_back_bytes": counters.written_back_bytes,
            "migrations": counters.migrations,
            "residency_hits": counters.residency_hits,
            "residency_misses": counters.residency_misses,
        },
        "scheduler": {
            "pool_depths": {str(stage): depth for stage, depth in core.pool_depths.items()},
            "parked_requests": core.num_parked,
            "delayed_requests": counters.delayed_requests,
            "retracted_tokens": counters.retracted_tokens,
            "rounds": counters.rounds,
            "proposed": counters.proposed,
            "accepted": counters.accepted,
            "plain_steps": counters.plain_steps,
            "probes": counters.probes,
            "dropped_proposals": counters.dropped_proposals,
            "regrouped_batches": counters.regrouped_batches,
            "dropped_messages": counters.stale_reports + fleet.hub.dropped_frames,
        },
        "overlap": {"reused": counters.reused_lookaheads, "rolled_back": counters.rolled_back_lookaheads},
        "sharing": {
            "own_tokens": counters.own_tokens,
            "late_drafts": counters.late_drafts,
            "breaker_trips": counters.breaker_trips,
        },
        "pipeline": {
            "accepted": counters.accepted_guesses,
            "rejected": counters.rejected_guesses,
            "dropped": counters.dropped_guesses,
            "drop_share": core.selector.share if isinstance(core, PipelineScheduler) else 0.0,
            "steps": counters.steps,
            "rows": counters.step_rows,
        },
    }


def _describe_worker(fleet: Fleet, worker_id: str, pages_in_use: int) -> Status:
    post, usage = fleet.supervisor.posts[worker_id], fleet.timeline.usage[worker_id]
    crew, view = fleet.crews.get(worker_id), fleet.core.workers.get(worker_id)
    pids, seat = (crew.pids, crew.seat) if crew else ([], None)
    return {
        "id": worker_id,
        "role": str(post.stage),
        "pid": pids[0] if pids else None,
        "rank_pids": pids,
        "state": str(post.state),
        "device": ",".join((seat or fleet.plans[worker_id]).devices) or "none",
        "node": seat.node if seat else None,
        "kv_through_nixl": bool(seat and seat.permit),
        "restarts": post.restarts,
        "last_failure": post.last_failure,
        "batches": usage.batches,
        "batched_requests": usage.requests,
        "busy_seconds": usage.busy_s,
        "gap_seconds": usage.gap_s,
        "exposed_kv_wait_seconds": usage.kv_wait_s,
        "batch_limit": post.spec.batch_limit if post.spec else None,
        "kv_tokens": fleet.deployment.stages[post.stage].pool_tokens,
        "kv_tokens_in_use": view.slots_in_use if isinstance(view, WorkerView) else pages_in_use if view else 0,
    }
