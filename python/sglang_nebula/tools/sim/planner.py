"""Searches for the best pooled, co-located and plain deployments on the same devices, and tries `auto` placement.

A closed-form rate ranks thousands of layouts, and the simulator judges the few best. Every figure that is
reported comes from the simulator. Time per token is traded against throughput by limiting running requests.
"""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import product
from typing import Literal, NamedTuple, get_args

from sglang_nebula.cluster.budget import POOL_KV_GAIN
from sglang_nebula.policy.settings import MAX_RUNNING_REQUESTS, round_load
from sglang_nebula.policy.worker.plans import tokens_per_round, tokens_per_step
from sglang_nebula.profiles.format import PairProfile
from sglang_nebula.protocol.stage import Stage
from sglang_nebula.tools.sim.baselines import num_replicas, replica_capacity
from sglang_nebula.tools.sim.scenario import Layout, Scenario, ScenarioError, Workload
from sglang_nebula.tools.sim.simulate import simulate
from sglang_nebula.tools.sim.summary import Summary

Kind = Literal["pooled", "colocated", "plain", "auto"]
KINDS: tuple[Kind, ...] = get_args(Kind)
DEPTHS = range(1, 9)
# How many of the best-ranked layouts are simulated: with all requests running, and at each lower limit.
_FINALISTS, _FINALISTS_WHEN_LIMITED = 6, 2
# A limit on running requests is judged on this many times as many requests, which keeps low limits quick.
_GENERATIONS = 2
_KEEPS_UP = 0.95


class Option(NamedTuple):
    scenario: Scenario
    summary: Summary

    @property
    def kind(self) -> str:
        layout = self.scenario.layout
        return "auto" if layout.adaptive_depth or layout.draft_placement != "pool" else layout.policy


def default_layout(num_workers: int, depth: int = DEPTHS[-1]) -> Layout:
    """What a server does with no flags, on devices that have room for both models."""
    return Layout(
        draft_placement="auto",
        draft_workers=0,
        target_workers=num_workers,
        depth=depth,
        adaptive_depth=True,
        selective=True,
        overlap="auto",
    )


def launched_layout(profile: PairProfile, devices: int, depth: int = DEPTHS[-1]) -> Layout:
    """What a server does with no flags. Where KV is scarce, that is a pool with a quarter of the devices."""
    together = default_layout(devices // profile.target.devices, depth)
    targets = (devices - max(devices // 4, profile.draft.devices)) // profile.target.devices
    drafters = (devices - targets * profile.target.devices) // profile.draft.devices
    apart = replace(together, draft_placement="pool", draft_workers=drafters, target_workers=targets)
    kept, gained = (
        each.target_workers * Scenario(profile, each, Workload()).kv_tokens(Stage.TARGET) for each in (together, apart)
    )
    return apart if targets > 0 and gained >= POOL_KV_GAIN * kept else together


@dataclass(frozen=True)
class Search:
    profile: PairProfile
    devices: int
    workload: Workload
    depths: Iterable[int] = DEPTHS

    def run(self, track: Callable[[list[Scenario]], Iterable[Scenario]] = iter) -> dict[str, list[Option]]:
        """Every option that was simulated, by kind. `track` can show progress."""
        if self.devices < self.profile.target.devices:
            raise ScenarioError(f"one target needs {self.profile.target.devices} devices")
        if self.profile.head and self.workload.draft_load:
            raise ScenarioError("a head has no clients of its own, so leave --draft-load out")
        scenarios = [each for kind in KINDS for limit in self._limits() for each in self._finalists(kind, limit)]
        if not scenarios:
            beside = ", or --draft-load leaves no device for one" if self.workload.draft_load else ""
            raise ScenarioError(f"a request of this length does not fit in a target's memory{beside}")
        options: dict[str, list[Option]] = {kind: [] for kind in KINDS}
        for scenario in track(scenarios):
            if _serves_own_load(option := Option(scenario, simulate(scenario)[0])):
                options[option.kind].append(option)
        if not any(options.values()):
            raise ScenarioError("no layout of these devices keeps up with --draft-load")
        return options

    def best(self, options: list[Option], max_time_per_token_ms: float | None = None) -> Option | None:
        """Of the options within the limit. Its figures are always those of the whole workload."""
        options = list(options)
        while allowed := [
            each for each in options if each.summary.time_per_token_ms <= (max_time_per_token_ms or math.inf)
        ]:
            winner = self.ranked(allowed)[0]
            if winner.scenario.workload == self.workload:
                return winner
            whole = replace(winner.scenario, workload=self.workload)
            options[options.index(winner)] = Option(whole, simulate(whole)[0])
        return None

    def ranked(self, options: list[Option]) -> list[Option]:
        """By tokens a second. At a given rate all that keep up deliver the same, so those go by time per token."""
        enough = _KEEPS_UP * max(each.summary.tokens_per_s for each in options) if self.workload.rate else math.inf
        return sorted(
            options, key=lambda each: (-min(each.summary.tokens_per_s, enough), each.summary.time_per_token_ms)
        )

    def _limits(self) -> list[int]:
        most = self.workload.most_at_once
        return [most >> halvings for halvings in range(most.bit_length())]

    def _finalists(self, kind: Kind, limit: int) -> list[Scenario]:
        is_limited = limit != self._limits()[0]
        workload = self.workload
        if is_limited and not workload.rate:
            workload = replace(workload, requests=min(workload.requests, _GENERATIONS * max(limit, self.devices)))
        rated = []
        for layout in self._layouts(kind, limit):
            scenario = Scenario(self.profile, replace(layout, max_running=limit), workload)
            try:
                rated.append((_rough_rate(scenario, limit), scenario))
            except ScenarioError:
                continue  # it does not fit in memory
        rated.sort(key=lambda each: -each[0])
        chosen = [scenario for _, scenario in rated[: _FINALISTS_WHEN_LIMITED if is_limited else _FINALISTS]]
        if workload.rate:
            # The arrivals decide how many run. A limit would only move waiting to before the first token.
            return [_limited(each, self._limits()[0]) for each in chosen[: 1 if is_limited else None]]
        return [_limited(each, limit) for each in chosen]

    def _layouts(self, kind: Kind, limit: int) -> Iterator[Layout]:
        draft_devices, target_devices = self.profile.draft.devices, self.profile.target.devices
        most_targets = self.devices // target_devices
        replicas = (self.devices - math.ceil(self.workload.draft_load) * draft_devices) // target_devices
        if kind == "auto" and self.profile.head:  # it runs in SGLang's drafter, at one depth
            yield from (replace(each, draft_placement="target") for each in self._layouts("colocated", limit))
            return
        if kind == "auto":
            yield from (
                () if self.workload.draft_load else [launched_layout(self.profile, self.devices, max(self.depths))]
            )
            return
        for depth in [1] if kind == "plain" else self.depths:
            if kind != "pooled":
                for batch in _batches(limit, max(replicas, 1)):
                    yield Layout(
                        policy=kind, draft_workers=0, target_workers=most_targets, target_batch=batch, depth=depth
                    )
                continue
            for targets in range(1, most_targets + 1):
                if drafters := (self.devices - targets * target_devices) // draft_devices:
                    # The draft load is a share of a drafter with its default limit.
                    draft_batches = [None] if self.workload.draft_load else _batches(limit, drafters)
                    for draft_batch, target_batch in product(draft_batches, _batches(limit, targets)):
                        yield Layout(
                            draft_workers=drafters,
                            target_workers=targets,
                            draft_batch=draft_batch,
                            target_batch=target_batch,
                            depth=depth,
                            overlap="auto",
                        )


def _limited(scenario: Scenario, limit: int) -> Scenario:
    """Replicas have equal limits, so a baseline may run a few more requests than asked for, or fewer."""
    scenario = replace(scenario, layout=replace(scenario.layout, max_running=limit))
    if scenario.layout.policy != "pooled":
        limit = replica_capacity(scenario) * num_replicas(scenario)
    return replace(scenario, layout=replace(scenario.layout, max_running=limit))


def _serves_own_load(option: Option) -> bool:
    """By Little's law, whether the draft model's own requests fit in the drafters' batches, and so do not pile up."""
    scenario, own = option.scenario, option.summary.own
    places = min(scenario.num_workers(Stage.DRAFT) * scenario.batch_limit(Stage.DRAFT), MAX_RUNNING_REQUESTS)
    return own is None or scenario.own_tokens_per_s * own.time_per_token_ms / 1e3 <= places


def frontier(options: list[Option]) -> list[Option]:
    """Those that no other beats in both throughput and time per token, fastest tokens first."""
    kept: list[Option] = []
    for option in sorted(options, key=lambda each: each.summary.time_per_token_ms):
        if not kept or option.summary.tokens_per_s > kept[-1].summary.tokens_per_s:
            kept.append(option)
    return kept


def _batches(running: int, workers: int) -> list[int]:
    """A worker's whole share of the running requests, and halves of it."""
    share = -(-running // workers)
    return sorted({-(-share // (1 << halvings)) for halvings in range(5)})


def _rough_rate(scenario: Scenario, running: int) -> float:
    """Tokens a second in the steady state, if batches were always full and KV always in place."""
    workload = scenario.workload
    context = workload.prompt_tokens + workload.new_tokens // 2
    gain = tokens_per_round(workload.acceptance, scenario.depth)
    chunk = scenario.layout.prefill_chunk

    def round_s(stage: Stage, batch: int) -> float:
        """With the prefill that keeps the batch full."""
        costs = scenario.costs(stage)
        prefill_tokens = batch * workload.prompt_tokens * gain / workload.new_tokens
        load = round_load(stage, batch, scenario.depth, batch * context)
        return costs.compute_s(load) + prefill_tokens * costs.prefill(chunk) / chunk

    if scenario.layout.policy != "pooled":
        batch = replica_capacity(scenario)
        seconds = round_s(Stage.TARGET, batch) + (round_s(Stage.DRAFT, batch) if scenario.depth else 0.0)
        return gain * min(running, batch * num_replicas(scenario)) / seconds

    # A request keeps its slots on its target for its whole lease. A drafter needs them only for a batch.
    fitting = {stage: scenario.requests_that_fit(scenario.kv_tokens(stage)) for stage in Stage}
    running = min(running, scenario.layout.target_workers * fitting[Stage.TARGET])
    batches = {stage: min(scenario.batch_limit(stage), fitting[stage], running) for stage in Stage}
    seconds_by_stage = {stage: round_s(stage, batches[stage]) for stage in Stage}
    workers = {
        Stage.DRAFT: scenario.layout.draft_workers - workload.draft_load,
        Stage.TARGET: scenario.layout.target_workers,
    }
    capacities = [workers[stage] * batches[stage] / seconds_by_stage[stage] for stage in Stage]
    rate = gain * min(*capacities, running / sum(seconds_by_stage.values()))
    if (
        workload.draft_load
        or workers[Stage.DRAFT] < min(running, workers[Stage.TARGET])
        or any(running > workers[stage] * batches[stage] for stage in Stage)
    ):
        return rate
    step_s = max(seconds_by_stage[Stage.TARGET], seconds_by_stage[Stage.DRAFT] * (1 + 1 / scenario.depth))
    return max(rate, running * tokens_per_step(workload.acceptance, scenario.depth, 1) / step_s)
