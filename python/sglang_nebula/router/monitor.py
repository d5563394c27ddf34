"""Publishes the status as time passes: to Prometheus, and as a line in the log."""

import logging
from collections.abc import Callable

from sglang_nebula.router.metrics import Metrics
from sglang_nebula.router.status import Status, by_role

logger = logging.getLogger(__name__)

_METRICS_S, _LOG_S = 1.0, 10.0


class Monitor:
    def __init__(
        self,
        describe: Callable[[], Status],
        summarize: Callable[[Status, Status, float], str],
        metrics: Metrics | None,
        now: float,
    ) -> None:
        self._describe, self._summarize = describe, summarize
        self._metrics = metrics
        self._updated_at = self._logged_at = now
        self._logged = describe()

    def tick(self, now: float) -> None:
        if self._metrics and now - self._updated_at >= _METRICS_S:
            self._updated_at = now
            self._metrics.update(self._describe())
        if now - self._logged_at >= _LOG_S:
            status = self._describe()
            if status != self._logged:
                logger.info("%s", self._summarize(self._logged, status, now - self._logged_at))
            self._logged, self._logged_at = status, now


def summarize(before: Status, after: Status, seconds: float) -> str:
    def rise(section: str, field: str) -> float:
        return float(after[section][field] - before[section][field])

    earlier = {(each["id"], each["role"]): each for each in by_role(before)}
    parts = []
    for role, depth in after["scheduler"]["pool_depths"].items():
        workers = [each for each in by_role(after) if each["role"] == role]
        busy_s, batches, requests, wait_s = (
            sum(each[field] - earlier.get((each["id"], role), each)[field] for each in workers)
            for field in ("busy_seconds", "batches", "batched_requests", "exposed_kv_wait_seconds")
        )
        ready = sum(each["state"] == "ready" for each in workers)
        parts.append(
            f"{role}s {ready}/{len(workers)} ready, busy {busy_s / seconds / max(len(workers), 1):.0%}, "
            f"batch {requests / max(batches, 1):.1f}, KV wait {1e3 * wait_s / max(batches, 1):.1f} ms, pool {depth}"
        )
    rounds, proposed = rise("scheduler", "rounds"), rise("scheduler", "proposed")
    hits, misses = rise("kv", "residency_hits"), rise("kv", "residency_misses")
    parts.append(
        f"{rounds / seconds:.1f} rounds/s, depth {proposed / max(rounds, 1):.1f}, "
        f"acceptance {percent(rise('scheduler', 'accepted'), proposed)}"
    )
    parts.append(
        f"KV resident {percent(hits, hits + misses)}, restored {rise('kv', 'restored_bytes') / seconds / 1e6:.1f} "
        f"MB/s, parked {after['scheduler']['parked_requests']}"
    )
    return "Nebula: " + "; ".join(parts)


def percent(part: float, whole: float) -> str:
    return f"{part / whole:.0%}" if whole else "n/a"
