"""The figures of a run.

Rates of rounds and per-batch means cover the *window*, the middle 80% of all rounds. Tokens a second and the
requests' latencies cover the whole run.
"""

import math
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable
from itertools import accumulate, pairwise
from statistics import fmean

from msgspec import Struct

from sglang_nebula.profiles.scaling import model_of, sm_active
from sglang_nebula.protocol.counters import Counters
from sglang_nebula.protocol.stage import Stage
from sglang_nebula.protocol.workers import Pass
from sglang_nebula.tools.sim.records import Life, Records
from sglang_nebula.tools.sim.scenario import Scenario
from sglang_nebula.tools.sim.workload import Workload


class StageSummary(Struct, frozen=True):
    mean_batch: float
    mean_compute_ms: float
    mean_gap_ms: float  # between one batch of a worker and its next
    exposed_kv_wait_ms: float  # Eq. G.1, for each batch


class OwnSummary(Struct, frozen=True):
    """The draft model's own requests, up to the end of the run."""

    asked_tokens_per_s: float
    tokens_per_s: float
    time_per_token_ms: float
    p99_time_per_token_ms: float
    longest_wait_ms: float  # for any one token, the first included


class PipelineSummary(Struct, frozen=True):
    effective_batch: float  # tokens that a step adds, in the window
    mean_rows: float
    acceptance: float | None  # of the guesses that were started on
    recomputed_tokens: int


class PhaseSummary(Struct, frozen=True):
    """Of the requests that began and ended within it."""

    clients: int
    tokens_per_s: float  # by Little's law


class Summary(Struct, frozen=True, kw_only=True):
    method: str  # "simulated" or "emulated"
    profile: str
    policy: str
    devices: int
    seconds: float
    rounds_per_s: float
    tokens_per_s: float
    time_to_first_token_ms: float
    p99_time_to_first_token_ms: float
    time_per_token_ms: float
    p99_time_per_token_ms: float  # of the requests' means
    sm_utilization: float | None  # Eq. H.1, if the profile has SM activity
    service_fraction: float | None  # Eq. H.2, but not of a pipeline, where a request is in several batches at once
    restored_bytes: int
    migrations: int
    draft: StageSummary | None
    target: StageSummary | None
    own: OwnSummary | None
    pipeline: PipelineSummary | None
    phases: list[PhaseSummary] | None


def summarize(scenario: Scenario, records: Records, method: str) -> Summary:
    lives = records.lives
    began, ended = min(life.arrived_at for life in lives), max(life.ended_at for life in lives)
    verifications = [each for each in records.passes if each.stage is Stage.TARGET and each.rounds]
    start, end = _window(verifications) or (began, ended)

    def inside(first: float, last: float) -> float:
        return max(min(last, end) - max(first, start), 0.0)

    # A batch that straddles an edge counts in proportion.
    passes = [(each, seconds) for each in records.passes if (seconds := inside(each.start, each.end))]
    rounds = sum(each.rounds * inside(each.start, each.end) / (each.end - each.start) for each in verifications)
    waiting_s = sum(inside(life.arrived_at, life.ended_at) for life in (*lives, *records.own_lives))
    served_s = sum(seconds * each.size for each, seconds in passes)
    mean_ms, p99_ms = _time_per_token_ms(lives)
    first_ms, p99_first_ms = _mean_and_p99_ms(life.first_token_at - life.arrived_at for life in lives)
    return Summary(
        method=method,
        profile=scenario.profile.describe(),
        policy=scenario.layout.policy,
        devices=scenario.devices,
        seconds=ended - began,
        rounds_per_s=rounds / (end - start),
        tokens_per_s=sum(life.tokens for life in lives) / (ended - began),
        time_to_first_token_ms=first_ms,
        p99_time_to_first_token_ms=p99_first_ms,
        time_per_token_ms=mean_ms,
        p99_time_per_token_ms=p99_ms,
        sm_utilization=None if records.counters else _sm_utilization(scenario, passes, end - start),
        service_fraction=None if records.counters else served_s / waiting_s,
        restored_bytes=records.restored_bytes,
        migrations=records.migrations,
        draft=_summarize_stage([each for each, _ in passes if each.stage is Stage.DRAFT]),
        target=_summarize_stage([each for each, _ in passes if each.stage is Stage.TARGET]),
        own=_summarize_own(scenario, records.own_lives, ended - began) if records.own_lives else None,
        pipeline=_summarize_pipeline(records.counters, [each for each, _ in passes]) if records.counters else None,
        phases=_summarize_phases(scenario.workload, lives, began) or None,
    )


def _summarize_phases(workload: Workload, lives: list[Life], began: float) -> list[PhaseSummary]:
    phases = []
    for clients, (start, end) in zip(workload.phases, pairwise(workload.arrivals()), strict=False):
        within = [life for life in lives if life.arrived_at >= began + start - 1e-9 and life.ended_at <= began + end]
        seconds = sum(life.ended_at - life.arrived_at for life in within)
        phases.append(PhaseSummary(clients, clients * sum(life.tokens for life in within) / seconds if within else 0.0))
    return phases


def _summarize_pipeline(counters: Counters, passes: list[Pass]) -> PipelineSummary:
    started = counters.accepted_guesses + counters.rejected_guesses
    return PipelineSummary(
        fmean(each.rounds for each in passes),
        counters.step_rows / counters.steps,
        counters.accepted_guesses / started if started else None,
        counters.retracted_tokens,
    )


def _time_per_token_ms(lives: list[Life]) -> tuple[float, float]:
    """A reply of one token has none."""
    return _mean_and_p99_ms(
        (each.ended_at - each.first_token_at) / (each.tokens - 1) for each in lives if each.tokens > 1
    )


def _mean_and_p99_ms(seconds: Iterable[float]) -> tuple[float, float]:
    times = sorted(1e3 * each for each in seconds) or [0.0]
    return fmean(times), times[math.ceil(0.99 * len(times)) - 1]


def _summarize_own(scenario: Scenario, lives: list[Life], seconds: float) -> OwnSummary:
    return OwnSummary(
        len(lives) * scenario.workload.new_tokens / seconds,
        sum(life.tokens for life in lives) / seconds,
        *_time_per_token_ms(lives),
        1e3 * max(life.longest_wait_s for life in lives),
    )


def _window(verifications: list[Pass]) -> tuple[float, float] | None:
    if not verifications:
        return None
    ordered = sorted(verifications, key=lambda each: each.end)
    totals = list(accumulate(each.rounds for each in ordered))
    start, end = (ordered[bisect_left(totals, share * totals[-1])].end for share in (0.1, 0.9))
    return (start, end) if end > start else None


def _sm_utilization(scenario: Scenario, passes: list[tuple[Pass, float]], window_s: float) -> float | None:
    curves = {stage: sm_active(scenario.profile, stage, scenario.depth) for stage in Stage}
    active_s = 0.0
    for each, seconds in passes:
        if (curve := curves[each.stage]) is None:
            return None
        # A prefill fills the device as the largest batch does.
        size = min(each.size, curve.sizes[-1]) if each.rounds == each.size else curve.sizes[-1]
        active_s += seconds * curve(size) * model_of(scenario.profile, each.stage).devices
    return active_s / (scenario.devices * window_s)


def _summarize_stage(passes: list[Pass]) -> StageSummary | None:
    if not passes:
        return None
    by_worker = defaultdict(list)
    for each in passes:
        by_worker[each.worker].append(each)
    gaps = [max(later.start - earlier.end, 0.0) for own in by_worker.values() for earlier, later in pairwise(own)]
    return StageSummary(
        fmean(each.size for each in passes),
        1e3 * fmean(each.end - each.start for each in passes),
        1e3 * fmean(gaps or [0.0]),
        1e3 * fmean(each.kv_wait_s for each in passes),
    )
