"""What a plan aims for, and one simulated try at it."""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

from sglang_nebula.policy.settings import MAX_RUNNING_REQUESTS
from sglang_nebula.protocol.stage import DRAFT, TARGET
from sglang_nebula.tools.plan.candidates import Candidate
from sglang_nebula.tools.sim.records import Records
from sglang_nebula.tools.sim.scenario import Layout, Scenario
from sglang_nebula.tools.sim.simulate import simulate
from sglang_nebula.tools.sim.summary import Summary
from sglang_nebula.tools.sim.workload import Workload

_LEAST_AT_ONCE = 64  # requests, that are left when only some of a deployment's workers are simulated
BEHIND = 1e-9  # times the score of a deployment that falls behind, which so ranks below all that keep up
# What a run costs for each batch and for each request in it: about a second a unit. Counting makes a plan repeatable.
_WORK = {"pooled": (1.6e-4, 2e-5), "pipelined": (6e-5, 8e-6), "spexis": (1e-4, 1.3e-5)}
_BASELINE_WORK, _PROMPT_WORK = (2e-5, 1e-6), 2e-7


class Limits(NamedTuple):
    """In milliseconds."""

    time_per_token: float | None = None  # the mean
    p99_time_per_token: float | None = None
    p99_time_to_first_token: float | None = None

    def describe(self) -> str:
        units = "{:g} ms a token", "a p99 of {:g} ms a token", "a p99 of {:g} ms to the first token"
        return " and ".join(unit.format(limit) for unit, limit in zip(units, self, strict=True) if limit)

    def shares(self, summary: Summary) -> list[float]:
        """Of each limit, that a run has used."""
        figures = summary.time_per_token_ms, summary.p99_time_per_token_ms, summary.p99_time_to_first_token_ms
        return [figure / (limit or math.inf) for figure, limit in zip(figures, self, strict=True)]


@dataclass(frozen=True)
class Goal:
    workload: Workload
    limits: Limits

    @property
    def seeks_rate(self) -> bool:
        """The highest rate of arrivals within the limits."""
        return bool(self.limits.p99_time_per_token or self.limits.p99_time_to_first_token) and not self.workload.clients

    @property
    def is_open(self) -> bool:
        """Requests come whether or not earlier ones have ended. A limit on those that run would only make them wait."""
        return self.seeks_rate or bool(self.workload.rate)


@dataclass(frozen=True, kw_only=True)
class Trial:
    goal: Goal
    candidate: Candidate
    layout: Layout
    summary: Summary
    requests: int  # that were simulated
    scale: int  # one of every so many workers was simulated, with that share of the arrivals
    rate: float | None  # of the arrivals, as they turned out
    busy: float = 0.0  # that rate over the most that it can serve, if it is anywhere near
    serves_own_load: bool
    steady_requests_per_s: float  # over the middle of the run
    work: float

    @property
    def keeps_up(self) -> bool:
        return self.busy <= 1

    @property
    def tokens_per_s(self) -> float:
        if self.goal.seeks_rate and self.rate:
            return self.rate * self.summary.tokens_per_s * self.summary.seconds / self.requests
        return self.scale * self.summary.tokens_per_s

    @property
    def pressure(self) -> float:
        """Over 1, it needs less load. To admit fewer requests would not bring a first token sooner."""
        shares = self.goal.limits.shares(self.summary)
        return max(*shares[: None if self.goal.is_open else -1], self.busy)

    @property
    def is_allowed(self) -> bool:
        is_sustained = self.serves_own_load and (self.keeps_up or not self.goal.seeks_rate)
        return is_sustained and max(self.goal.limits.shares(self.summary)) <= 1

    @property
    def score(self) -> float:
        """Tokens a second. At a given rate, all that keep up deliver the same, so there it is a client's."""
        if self.goal.seeks_rate or not self.goal.is_open:
            return self.tokens_per_s
        token_ms = self.summary.time_per_token_ms or self.summary.time_to_first_token_ms
        return 1e3 / token_ms if self.keeps_up else BEHIND * self.tokens_per_s


def run_trial(goal: Goal, candidate: Candidate, scenario: Scenario, scale: int = 1) -> Trial:
    layout, workload = scenario.layout, scenario.workload
    drafters, targets, limit, clients = (
        (each or 0) // scale
        for each in (layout.draft_workers, layout.target_workers, layout.max_running, workload.clients)
    )
    requests = max(workload.requests // scale, 1)
    scenario = replace(
        scenario,
        layout=replace(layout, draft_workers=drafters, target_workers=targets, max_running=limit),
        workload=replace(workload, requests=requests, stride=scale, clients=clients or None),
    )
    summary, records = simulate(scenario)
    span = max(life.arrived_at for life in records.lives)
    rounds = sum(each.rounds for each in records.passes if each.stage is TARGET)
    return Trial(
        goal=goal,
        candidate=candidate,
        layout=layout,
        summary=summary,
        requests=requests,
        scale=scale,
        rate=scale * (requests - 1) / span if workload.rate and span else workload.rate,
        serves_own_load=_serves_own_load(scenario, summary),
        steady_requests_per_s=scale * requests * (summary.rounds_per_s / rounds if rounds else 1 / summary.seconds),
        work=_work(layout, records),
    )


def scale_for(scenario: Scenario, at_once: int) -> int:
    """Busy workers hardly affect each other, so a few can stand for all."""
    layout = scenario.layout
    if layout.is_pipeline or scenario.workload.draft_load:
        return 1
    common = math.gcd(layout.draft_workers, layout.target_workers)
    return max(each for each in range(1, max(at_once // _LEAST_AT_ONCE, 1) + 1) if common % each == 0)


def _serves_own_load(scenario: Scenario, summary: Summary) -> bool:
    """By Little's law, whether the draft model's own requests fit in the drafters' batches, and so do not pile up."""
    if summary.own is None:
        return True
    places = min(scenario.num_workers(DRAFT) * scenario.batch_limit(DRAFT), MAX_RUNNING_REQUESTS)
    return scenario.own_tokens_per_s * summary.own.time_per_token_ms / 1e3 <= places


def _work(layout: Layout, records: Records) -> float:
    batch, request = _WORK.get(layout.policy, _BASELINE_WORK)
    prompts = sum(life.job.prompt_tokens for life in records.lives) * (layout.policy in _WORK)
    return sum(batch + request * each.size for each in records.passes) + _PROMPT_WORK * prompts
