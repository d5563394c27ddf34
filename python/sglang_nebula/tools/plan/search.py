"""Finds the best deployment of one kind.

A closed form ranks the candidates. The simulator tries the most promising on a part of the workload, for as long as its
budget lasts, and then the best on all of it. For each it finds the edge: the most running requests, or the highest
rate, that keeps to the limits.
"""

import contextlib
import math
from bisect import bisect_left
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, replace
from itertools import product
from typing import NamedTuple

from sglang_nebula.tools.plan.candidates import Candidate
from sglang_nebula.tools.plan.splits import accuracy_with
from sglang_nebula.tools.plan.steady import Parts, Steady
from sglang_nebula.tools.plan.trials import BEHIND, Goal, Limits, Trial, run_trial, scale_for
from sglang_nebula.tools.sim.scenario import Layout, Scenario, ScenarioError
from sglang_nebula.tools.sim.workload import Workload

_FOR_LAYOUTS = 0.6  # of the budget. The rest is for the batch limits of the best.
_FOR_CURVE = 0.4  # of the budget, on top of it
_CHEAP = 0.01  # of the budget. A candidate whose trials cost more gets only one, from which its edge is inferred.
_OVERRUN = 2  # times the budget, after which the first answer within the limits will do
_AT_EDGE = 0.9  # of the tightest limit
_PARTS = (1, 2, 3, 4, 8, 16)
_FINALISTS = 3
_DOUBT = 1.15  # by which a candidate may beat what the closed form expects of it
_P99 = 1.15  # the usual ratio of the p99 of time per token to its mean
_PRECISION, _MOST_STEPS = 1.015, 10
# The requests of a trial, for each that runs at once. A queue takes a while to reach its steady length.
_CLOSED_GENERATIONS, _OPEN_GENERATIONS, _LEAST_REQUESTS = 2, 5, 48
_NEAR_CAPACITY = 0.7  # of the closed form's, above which the capacity is simulated


class Found(NamedTuple):
    best: Trial | None  # within the limits, on the whole workload
    nearest: Trial | None  # to the limits, if nothing keeps to them
    curve: list[Trial]  # at rising numbers of clients
    stopped_short: bool  # of the best one's edge, for want of time


@dataclass(eq=False)
class _Lead:
    candidate: Candidate
    steady: Steady
    parts: Parts
    load: float  # running requests, or requests a second: where its edge is thought to be
    promise: float  # its score by the closed form
    scale: int = 1
    score: float = 0.0  # by its trials
    capacity: float | None = None  # requests a second

    @property
    def group(self) -> Hashable:
        """The closed form errs alike for all of one."""
        return self.candidate.target_gpus, self.candidate.draft_gpus, self.candidate.profile.target.devices


class Search:
    def __init__(
        self, goal: Goal, guess_accuracy: float, budget: float, on_progress: Callable[[float], object]
    ) -> None:
        """The `budget` is in units of a trial's work."""
        self._goal, self._guess_accuracy, self._budget, self._on_progress = goal, guess_accuracy, budget, on_progress
        self._trials: dict[Hashable, Trial] = {}
        self._tried: list[_Lead] = []
        self._work = 0.0

    def run(self, candidates: Iterable[Candidate], *, with_curve: bool = False) -> Found:
        variants = {}
        for candidate in candidates:
            with contextlib.suppress(ScenarioError):  # a request does not fit
                leads = self._leads(candidate, Steady(self._scenario(candidate)))
                variants[leads[0]] = leads[1:]
        self._screen(list(variants), _FOR_LAYOUTS * self._budget)
        self._screen([each for lead in self._ranked()[:_FINALISTS] for each in variants[lead]], self._budget)
        best = None
        for lead in self._ranked()[:_FINALISTS]:
            with contextlib.suppress(ScenarioError):
                best = best or self._edge(lead, is_whole=True)
        nearest = min(self._trials.values(), key=lambda each: max(self._goal.limits.shares(each.summary)), default=None)
        is_spent = self._work > _OVERRUN * self._budget
        stopped_short = bool(best and is_spent and self._goal.seeks_rate and best.pressure < _AT_EDGE)
        return Found(best, nearest, self._curve(list(variants), best) if with_curve and variants else [], stopped_short)

    def _scenario(self, candidate: Candidate) -> Scenario:
        workload = self._goal.workload
        if self._goal.seeks_rate:
            workload = replace(workload, rate=1.0)
        if candidate.kind == "spexis":
            workload = replace(workload, acceptance=accuracy_with(candidate.layout.pp_size, self._guess_accuracy))
        return Scenario(candidate.profile, candidate.layout, workload)

    def _leads(self, candidate: Candidate, steady: Steady) -> list[_Lead]:
        """One for each choice of batch limits, the most promising first."""
        choices = product(_PARTS, _PARTS) if steady.has_batch_limits else [(1, 1)]
        leads = [_Lead(candidate, steady, parts, *self._expect(steady, parts)) for parts in choices]
        leads.sort(key=lambda each: -each.promise)
        scale = scale_for(steady.scenario, steady.active(self._running(leads[0], leads[0].load)))
        return [replace(each, scale=scale) for each in leads]

    def _expect(self, steady: Steady, parts: Parts, token_s: float | None = None) -> tuple[float, float]:
        """The load at which a token takes that long, or as long as the limits allow, and its score there."""
        goal, limits = self._goal, self._goal.limits
        most = steady.room if goal.is_open else goal.workload.most_at_once
        allowed_s = (
            token_s or min(limits.time_per_token or math.inf, (limits.p99_time_per_token or math.inf) / _P99) / 1e3
        )

        def is_too_slow(running: int) -> bool:
            return steady.active(running) / steady.tokens_per_s(running, parts) > allowed_s

        if goal.is_open and not goal.seeks_rate:
            rate = goal.workload.rate or 0.0
            running = self._at_once(steady, parts, rate)
            tokens_per_s = steady.tokens_per_s(running, parts)
            return rate, tokens_per_s / running if running < most else BEHIND * tokens_per_s
        running = max(bisect_left(range(1, most + 1), True, key=is_too_slow), 1) if is_too_slow(most) else most
        score = steady.tokens_per_s(running, parts)
        is_late = 1e3 * steady.first_token_s() > (limits.p99_time_to_first_token or math.inf)
        return score / goal.workload.new_tokens if goal.seeks_rate else running, score * (0.1 if is_late else 1.0)

    def _at_once(self, steady: Steady, parts: Parts, rate: float) -> int:
        """The running requests at which it serves that many a second, or else all that it admits."""
        asked = rate * self._goal.workload.new_tokens
        return 1 + bisect_left(range(1, steady.room), asked, key=lambda each: steady.tokens_per_s(each, parts))

    def _running(self, lead: _Lead, load: float) -> int:
        return self._at_once(lead.steady, lead.parts, load) if self._goal.is_open else int(load)

    def _screen(self, leads: list[_Lead], budget: float) -> None:
        while leads and (self._work < budget or not self._ranked()) and self._work < _OVERRUN * budget:
            ratios: dict[Hashable, float] = {}
            for each in self._tried:
                ratios[each.group] = max(ratios.get(each.group, 0.5), each.score / each.promise)
            usual = max([1.0, *ratios.values()])
            leads.remove(lead := max(leads, key=lambda each: each.promise * ratios.get(each.group, usual)))
            to_beat = max((each.score for each in self._tried), default=0.0)
            if _DOUBT * usual * lead.promise > to_beat or self._work < budget / 2:
                with contextlib.suppress(ScenarioError):  # a long run may meet a request that does not fit
                    self._score(lead, to_beat)
                    self._tried.append(lead)

    def _ranked(self) -> list[_Lead]:
        return sorted((each for each in self._tried if each.score), key=lambda each: -each.score)

    def _score(self, lead: _Lead, to_beat: float) -> None:
        trial, steady = self._try(lead, self._allowed_load(lead, lead.load), is_whole=False), lead.steady
        if (
            trial.work <= _CHEAP * self._budget
            or not trial.pressure
            or (self._goal.is_open and not self._goal.seeks_rate)
        ):
            best = self._edge(lead, is_whole=False, to_beat=to_beat)
            lead.score = best.score if best else 0.0
            return
        running = self._running(lead, lead.load)
        expected = steady.tokens_per_s(running, lead.parts)
        load, score = self._expect(steady, lead.parts, steady.active(running) / expected / trial.pressure)
        gain = min(max(score / expected, 0.5), 1 / trial.busy if trial.busy else math.inf)
        lead.load, lead.score = lead.load * gain if self._goal.seeks_rate else load, trial.score * gain

    def _allowed_load(self, lead: _Lead, load: float) -> float:
        step, workload = lead.steady.step, self._goal.workload
        return load if self._goal.is_open else min(max(round(load / step), 1) * step, workload.most_at_once)

    def _edge(self, lead: _Lead, *, is_whole: bool, to_beat: float = 0.0) -> Trial | None:
        """The best that it does within the limits. It gives up once it cannot reach `to_beat`."""
        goal, step, load = self._goal, lead.steady.step, lead.load
        below = above = 0.0
        trials: dict[float, Trial] = {}
        while len(trials) < _MOST_STEPS and (load := self._allowed_load(lead, load)) not in trials:
            trial = trials[load] = self._try(lead, load, is_whole=is_whole)
            below, above = (load, above) if trial.pressure <= 1 else (below, load)
            is_close = below and above and min(above / below, trials[above].score / trials[below].score) < _PRECISION
            is_beaten = trial.pressure > 1 and trial.score < to_beat
            is_spent = below and self._work > _OVERRUN * self._budget
            if is_close or is_beaten or is_spent or (goal.is_open and not goal.seeks_rate):
                break
            load = _between(below, above, trials) if below and above else load * _factor(trial.pressure, len(trials))
            load = load if goal.is_open else min(max(load, below + step), (above or math.inf) - step)
        if is_whole and above and not goal.is_open and (waves := math.ceil(goal.workload.requests / above)) <= 8:
            # Requests of equal length run in waves. Equal waves are as quick, with smaller batches.
            even = self._allowed_load(lead, math.ceil(goal.workload.requests / waves / step) * step)
            trials[even] = self._try(lead, even, is_whole=True)
        allowed = [load for load, each in trials.items() if each.is_allowed]
        lead.load = max(allowed, key=lambda each: trials[each].score, default=lead.load)
        return trials[lead.load] if allowed else None

    def _try(self, lead: _Lead, load: float, *, is_whole: bool) -> Trial:
        steady, workload, running = lead.steady, lead.steady.scenario.workload, self._running(lead, load)
        if not self._goal.is_open:
            limit = running if running < workload.most_at_once else max(running, steady.room)
            part = max(_CLOSED_GENERATIONS * running, _LEAST_REQUESTS * lead.scale)
            workload = workload if is_whole else replace(workload, requests=min(part, workload.requests))
            return self._run(lead, steady.layout(running, limit, lead.parts), workload, 1 if is_whole else lead.scale)
        layout, requests = steady.layout(steady.room, steady.room, lead.parts), workload.requests
        if not workload.is_timed:  # or else all must meet the same stretch of it
            least = requests if is_whole else min(requests, _LEAST_REQUESTS)
            requests = max(_OPEN_GENERATIONS * steady.active(running), least)
        trial = self._run(lead, layout, replace(workload, rate=load, requests=requests), lead.scale)
        is_near = load * workload.new_tokens > _NEAR_CAPACITY * steady.tokens_per_s(steady.room, lead.parts)
        if is_near and trial.pressure <= 1 and lead.capacity is None:
            clients = steady.active(steady.room)
            full = replace(workload, rate=None, clients=clients, requests=_CLOSED_GENERATIONS * clients)
            lead.capacity = self._run(lead, layout, full, scale_for(steady.scenario, clients)).steady_requests_per_s
        return replace(trial, busy=(trial.rate or 0.0) / (lead.capacity or math.inf))

    def _run(self, lead: _Lead, layout: Layout, workload: Workload, scale: int) -> Trial:
        candidate = lead.candidate
        key = candidate.target_gpus, candidate.draft_gpus, layout, workload.rate, workload.requests, scale
        if key not in self._trials:
            scenario = replace(lead.steady.scenario, layout=layout, workload=workload)
            self._trials[key] = run_trial(self._goal, candidate, scenario, scale)
            self._work += self._trials[key].work
            self._on_progress(self._work / (self._work + self._budget))
        return self._trials[key]

    def _curve(self, leads: list[_Lead], best: Trial | None) -> list[Trial]:
        """At each number of clients, the candidate that the closed form likes best."""
        most = self._goal.workload.most_at_once
        if self._goal.is_open:
            most = max(round(best.tokens_per_s * best.summary.time_per_token_ms / 1e3), 16) if best else 16
        trials: list[Trial] = []
        for clients in (1 << power for power in range(most.bit_length())):
            if sum(each.work for each in trials) > _FOR_CURVE * self._budget:
                break
            choices = [(lead, parts) for lead in leads for parts in {(1, 1), (2, 2), lead.parts}]
            lead, parts = max(choices, key=lambda each: each[0].steady.tokens_per_s(clients, each[1]))
            scenario = lead.steady.scenario
            workload = replace(scenario.workload, rate=None, clients=clients, requests=max(2 * clients, 8))
            scenario = replace(scenario, layout=lead.steady.layout(clients, clients, parts), workload=workload)
            with contextlib.suppress(ScenarioError):
                trials.append(run_trial(Goal(workload, Limits()), lead.candidate, scenario))
        return trials


def _factor(pressure: float, tries: int) -> float:
    """For the next load, while the edge is only known to lie on one side. Each further step is bolder."""
    factor, least = min(max(max(pressure, 0.1) ** -1.0, 0.5), 2.0), min(1.025**2 ** (tries - 1), 2.0)
    return float(max(factor, least) if pressure <= 1 else min(factor, 1 / least))


def _between(below: float, above: float, trials: dict[float, Trial]) -> float:
    low, high = trials[below].pressure, trials[above].pressure
    return below + min(max((1 - low) / (high - low), 0.15), 0.85) * (above - below)
