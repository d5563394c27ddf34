"""The body of `GET /nebula/status`."""

from typing import Any

from sglang_nebula.core.scheduler import Scheduler
from sglang_nebula.srt.coordinator.fleet import Fleet


def describe(core: Scheduler, fleet: Fleet, *, queued: int, host_tokens_in_use: int) -> dict[str, Any]:
    counters = core.counters
    workers = [
        {
            "id": worker_id,
            "role": str(core.workers[worker_id].stage),
            "pid": process.pid,
            "state": "ready",
            "device": core.workers[worker_id].spec.device,
            "batches": core.workers[worker_id].batches_run,
            "batch_limit": core.workers[worker_id].spec.batch_limit,
            "kv_tokens": core.workers[worker_id].spec.num_slots,
            "kv_tokens_in_use": core.workers[worker_id].slots_in_use,
        }
        for worker_id, process in fleet.processes.items()
    ]
    return {
        "workers": workers,
        "requests": {"active": len(core.requests), "queued": queued},
        "kv": {
            "host_tokens": fleet.deployment.arena_tokens,
            "host_tokens_in_use": host_tokens_in_use,
            "restored_bytes": counters.restored_bytes,
            "written_back_bytes": counters.written_back_bytes,
            "migrations": counters.migrations,
        },
        "scheduler": {
            "parked_requests": core.num_parked,
            "plain_steps": counters.plain_steps,
            "probes": counters.probes,
            "dropped_proposals": counters.dropped_proposals,
            "regrouped_batches": counters.regrouped_batches,
            "dropped_messages": counters.stale_reports + fleet.hub.dropped_frames,
        },
        # `--spec-mode nebula` neither drafts during verification nor speculates inside a pipeline.
        "overlap": {"reused": 0, "rolled_back": 0},
        "pipeline": {"accepted": 0, "rejected": 0},
    }
