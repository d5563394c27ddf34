"""The body of `GET /nebula/status`, from which the metrics and the log line are made too."""

import os
from dataclasses import dataclass
from typing import Any

from sglang_nebula.protocol.counters import Counters
from sglang_nebula.protocol.stage import Stage
from sglang_nebula.protocol.workers import Heartbeat, Ready, inner_drafter_name
from sglang_nebula.router.fleet import Fleet

Status = dict[str, Any]


@dataclass(frozen=True, kw_only=True)
class Gauges:
    """What the router knows, and the workers do not."""

    active: int
    queued: int
    host_tokens_in_use: int
    pool_depths: dict[Stage, int]
    counters: Counters


def describe(fleet: Fleet, gauges: Gauges) -> Status:
    counters = fleet.reports.counters + gauges.counters
    return {
        "router": {"pid": os.getpid()},
        "workers": [_describe_worker(fleet, worker_id) for worker_id in fleet.supervisor.workers],
        "requests": {"active": gauges.active, "queued": gauges.queued},
        "kv": {
            "host_tokens": fleet.deployment.arena_tokens,
            "host_tokens_in_use": gauges.host_tokens_in_use,
            "restored_bytes": counters.restored_bytes,
            "written_back_bytes": counters.written_back_bytes,
            "migrations": counters.migrations,
            "residency_hits": counters.residency_hits,
            "residency_misses": counters.residency_misses,
        },
        "scheduler": {
            "pool_depths": {str(stage): depth for stage, depth in gauges.pool_depths.items()},
            "parked_requests": sum(each.num_parked for each in fleet.reports.latest.values()),
            "delayed_requests": counters.delayed_requests,
            "retracted_tokens": counters.retracted_tokens,
            "rounds": counters.rounds,
            "proposed": counters.proposed,
            "accepted": counters.accepted,
            "rejected": counters.rejected,
            "plain_steps": counters.plain_steps,
            "looked_up_rounds": counters.looked_up_rounds,
            "probes": counters.probes,
            "dropped_proposals": counters.dropped_proposals,
            "regrouped_batches": counters.regrouped_batches,
            "dropped_messages": counters.dropped_messages + fleet.hub.dropped_frames,
        },
        "overlap": {"reused": counters.reused_lookaheads, "rolled_back": counters.rolled_back_lookaheads},
        "features": {"read_bytes": counters.feature_bytes, "read_seconds": counters.feature_read_s},
        "sharing": {
            "own_tokens": counters.own_tokens,
            "late_drafts": counters.late_drafts,
            "breaker_trips": counters.breaker_trips,
        },
        "pipeline": {
            "accepted": counters.accepted_guesses,
            "rejected": counters.rejected_guesses,
            "dropped": counters.dropped_guesses,
            "drop_share": max((each.drop_share for each in fleet.reports.latest.values()), default=0.0),
            "steps": counters.steps,
            "rows": counters.step_rows,
        },
    }


def by_role(status: Status) -> list[Status]:
    """The workers, and then each drafter inside one as if it were a worker too, with the same id."""
    workers = status["workers"]
    return [*workers, *(each | each["drafter"] | {"role": str(Stage.DRAFT)} for each in workers if each["drafter"])]


def _describe_worker(fleet: Fleet, worker_id: str) -> Status:
    worker, handle = fleet.supervisor.workers[worker_id], fleet.handles.get(worker_id)
    pids, info = (handle.pids, handle.info) if handle else ([], None)
    heartbeat = (fleet.supervisor.is_serving(worker_id) and fleet.reports.latest.get(worker_id)) or Heartbeat()
    drafter = None
    if len(fleet.deployment.models_of(worker.stage)) > 1:
        spec = worker.spec and worker.spec.drafter
        drafter = _describe_work(fleet, inner_drafter_name(worker_id), Stage.DRAFT, spec, heartbeat.num_draft_slots)
    return {
        "id": worker_id,
        "role": str(worker.stage),
        "pid": pids[0] if pids else None,
        "rank_pids": pids,
        "state": str(worker.state),
        "device": ",".join((info or fleet.plans[worker_id]).devices) or "none",
        "node": info.node if info else None,
        "kv_through_nixl": bool(info and info.permit),
        "restarts": worker.restarts,
        "last_failure": worker.last_failure,
        **_describe_work(fleet, worker_id, worker.stage, worker.spec, heartbeat.num_used_slots),
        "drafter": drafter,
    }


def _describe_work(fleet: Fleet, name: str, stage: Stage, spec: Ready | None, num_used_slots: int) -> Status:
    """Of one model."""
    usage = fleet.reports.timeline.usage[name]
    return {
        "batches": usage.batches,
        "batched_requests": usage.requests,
        "busy_seconds": usage.busy_s,
        "gap_seconds": usage.gap_s,
        "exposed_kv_wait_seconds": usage.kv_wait_s,
        "batch_limit": spec.batch_limit if spec else None,
        "kv_tokens": fleet.deployment.stages[stage].pool_tokens,
        "kv_tokens_in_use": num_used_slots,
    }
