"""Prometheus metrics, which SGLang serves with its own. Each is a field of the status, copied once a second."""

from typing import Any

from sglang_nebula.router.status import Status, by_role

PREFIX = "sglang:nebula_"
# By section of the status. A field is a counter unless it is one of `_GAUGES`.
FIELDS = {
    "worker": {
        "ready": "1 while the worker takes batches",
        "restarts": "Processes started after its first",
        "batches": "Batches run",
        "batched_requests": "Requests, summed over its batches",
        "busy_seconds": "Time spent computing",
        "gap_seconds": "Time between one batch and the next",
        "exposed_kv_wait_seconds": "Time for which a batch waited for a restore alone",
        "kv_tokens": "The size of its KV pool",
        "kv_tokens_in_use": "Slots of its KV pool that live requests hold",
    },
    "kv": {
        "host_tokens": "The size of the host arenas",
        "host_tokens_in_use": "Tokens of the host blocks that live requests hold",
        "restored_bytes": "KV copied to devices",
        "written_back_bytes": "KV copied to the host",
        "migrations": "Leases to another worker than the request's last of that stage",
        "residency_hits": "Steps whose KV was on the worker already",
        "residency_misses": "Steps that needed a restore",
    },
    "overlap": {
        "reused": "Drafts made during a verification that were then proposed",
        "rolled_back": "Drafts made during a verification that were thrown away",
    },
    "sharing": {
        "own_tokens": "Tokens for the draft port's requests",
        "late_drafts": "Drafts that a request went on without",
        "breaker_trips": "Pauses in asking for drafts",
    },
    "pipeline": {
        "accepted": "Guesses that were started on, and were right",
        "rejected": "Guesses that were started on, and were wrong",
        "dropped": "Guesses that were not started on",
        "drop_share": "The share of each step's guesses that is being dropped",
        "steps": "Batches that have been through all stages",
        "rows": "Their rows, other than of prefills",
    },
    "pool": {"depth": "Requests that a worker of the stage could take next"},
    "scheduler": {
        "parked_requests": "Requests that wait for device memory",
        "delayed_requests": "Requests that length-aware admission kept waiting",
        "retracted_tokens": "Tokens of the requests that were retracted for lack of memory",
        "rounds": "Targets' steps after a prefill, plain ones included",
        "proposed": "Proposals verified",
        "accepted": "Proposals accepted",
        "rejected": "Rounds that ended at a wrong proposal",
        "dropped_messages": "Malformed, oversized or stale frames",
    },
}
_GAUGES = {
    "ready",
    "kv_tokens",
    "kv_tokens_in_use",
    "host_tokens",
    "host_tokens_in_use",
    "depth",
    "parked_requests",
    "drop_share",
}
_LABELS = {"worker": ("worker", "role"), "pool": ("role",)}


class Metrics:
    def __init__(self, labels: dict[str, str]) -> None:
        # It picks its multiprocess mode as it is imported, by a variable that the launcher sets.
        from prometheus_client import Counter, Gauge

        self._common = tuple(labels.values())
        self._values: dict[tuple[str, str, tuple[str, ...]], float] = {}
        self._metrics: dict[tuple[str, str], Any] = {}
        for section, fields in FIELDS.items():
            for field, meaning in fields.items():
                about = f"{PREFIX}{section}_{field}", f"{meaning}.", (*labels, *_LABELS.get(section, ()))
                metric = Gauge(*about, multiprocess_mode="mostrecent") if field in _GAUGES else Counter(*about)
                self._metrics[section, field] = metric

    def update(self, status: Status) -> None:
        rows: list[tuple[str, tuple[str, ...], Status]] = [
            (name, (), status[name]) for name in ("kv", "overlap", "sharing", "pipeline", "scheduler")
        ]
        rows += [("pool", (role,), {"depth": depth}) for role, depth in status["scheduler"]["pool_depths"].items()]
        rows += [
            ("worker", (each["id"], each["role"]), each | {"ready": each["state"] == "ready"})
            for each in by_role(status)
        ]
        values = {(section, field, labels): row[field] for section, labels, row in rows for field in FIELDS[section]}
        # A series cannot be withdrawn in multiprocess mode, so a drained worker's gauges go to 0.
        for key, value in (dict.fromkeys(self._values, 0) | values).items():
            section, field, labels = key
            metric = self._metrics[section, field].labels(*self._common, *labels)
            if field in _GAUGES:
                metric.set(value)
            elif key in values:
                metric.inc(max(value - self._values.get(key, 0), 0))
        self._values |= values
