"""A deployment's rate in closed form, if its batches were always full and its KV always in place.

It only decides what is worth simulating, and where to start. No figure that `plan` reports comes from here.
"""

import math
from dataclasses import replace
from functools import cached_property

from sglang_nebula.policy.costs import Load
from sglang_nebula.policy.settings import MAX_RUNNING_REQUESTS, round_load
from sglang_nebula.policy.worker.plans import tokens_per_round, tokens_per_step
from sglang_nebula.protocol.stage import DRAFT, TARGET, Stage
from sglang_nebula.spexis.selector import Choice
from sglang_nebula.tools.plan.splits import split_rate
from sglang_nebula.tools.sim.baselines import num_replicas
from sglang_nebula.tools.sim.scenario import Layout, Scenario

_MOST_BATCH = {DRAFT: 1024, TARGET: 256}  # the latter is the largest of SGLang's usual graphs
# The batches into which a drafter and a target divide their shares of the running requests.
Parts = tuple[int, int]


class Steady:
    def __init__(self, scenario: Scenario) -> None:
        """Raises ScenarioError if a request does not fit."""
        self.scenario, layout = scenario, scenario.layout
        if layout.is_pipeline:
            self._targets, kv_tokens = 1, scenario.split.kv_tokens(scenario.profile)
            self._costs = {TARGET: scenario.split.costs(scenario.profile, guesses=layout.policy == "spexis")}
        else:
            self._targets = layout.target_workers if layout.policy == "pooled" else num_replicas(scenario)
            self._costs, kv_tokens = {stage: scenario.costs(stage) for stage in Stage}, scenario.kv_tokens(TARGET)
        self._fitting = min(scenario.requests_that_fit(kv_tokens), scenario.most_states)
        self._has_pool = layout.policy == "pooled" and layout.draft_placement == "pool"
        self.has_batch_limits = self._has_pool and not layout.adaptive_depth
        # A limit on running requests that leaves room for a burst, and the step by which such a limit can change.
        self.room = max(MAX_RUNNING_REQUESTS, _MOST_BATCH[TARGET] * self._targets)
        self.step = 1 if layout.policy == "pooled" else self._targets

    def layout(self, running: int, limit: int, parts: Parts) -> Layout:
        """With batches for `running` requests, of at most `limit`."""
        layout = self.scenario.layout
        if self.has_batch_limits:
            batches = self._batches(running, parts)
            # The draft load is a share of a drafter with its default limit.
            draft_batch = None if self.scenario.workload.draft_load else batches[DRAFT]
            return replace(layout, draft_batch=draft_batch, target_batch=batches[TARGET], max_running=limit)
        if layout.policy == "pooled" or layout.is_pipeline:
            return replace(layout, max_running=limit)
        each = min(-(-limit // self._targets), self.scenario.most_states)
        return replace(layout, target_batch=each, max_running=each * self._targets)

    def active(self, running: int) -> int:
        """Those of them for which the targets have memory."""
        return min(running, self._targets * self._fitting)

    def first_token_s(self) -> float:
        stages = self.scenario.layout.pp_size if self.scenario.layout.is_pipeline else 1
        return stages * self._costs[TARGET].prefill(self._prefill_tokens)

    def tokens_per_s(self, running: int, parts: Parts) -> float:
        layout, running = self.scenario.layout, self.active(running)
        if layout.is_pipeline:
            choice = Choice(0.0, self.scenario.workload.acceptance)
            choices = [Choice(1.0, 0.0), *[choice] * (layout.policy == "spexis")]
            costs, context = self._costs[TARGET], self.scenario.workload.context
            rate = max(split_rate(each, running, layout.pp_size, costs, context) for each in choices)
            return 1 / (1 / rate + self._prefill_s[TARGET])
        depths = range(layout.depth + 1) if layout.adaptive_depth else [self.scenario.depth]
        return max(
            self._apart(running, depth, parts) if self._has_pool and depth else self._together(running, depth)
            for depth in depths
        )

    def _together(self, running: int, depth: int) -> float:
        batch, host = -(-running // self._targets), self.scenario.host_costs
        device_s = sum(self._round_s(stage, batch, depth) for stage in (Stage if depth else [TARGET]))
        host_s = host.stock_step.seconds(Load(batch)) + (host.draft.seconds(Load(batch)) if depth else 0.0)
        return tokens_per_round(self.scenario.workload.acceptance, depth) * running / max(device_s, host_s)

    def _apart(self, running: int, depth: int, parts: Parts) -> float:
        workload, host = self.scenario.workload, self.scenario.host_costs
        workers = {DRAFT: self.scenario.layout.draft_workers - workload.draft_load, TARGET: self._targets}
        batches = self._batches(running, parts)
        seconds = {stage: self._round_s(stage, batches[stage], depth) for stage in Stage}
        between_s = host.draft.seconds(Load(batches[DRAFT])) + host.verification.seconds(Load(batches[TARGET]))
        capacities = [workers[stage] * batches[stage] / seconds[stage] for stage in Stage]
        # A verification's requests all ask at once, and wait for as many drafts as that takes.
        between_s += (math.ceil(batches[TARGET] / batches[DRAFT]) - 1) * seconds[DRAFT]
        rounds_per_s = min(*capacities, running / (sum(seconds.values()) + between_s + 2 * host.message_s))
        rate = tokens_per_round(workload.acceptance, depth) * rounds_per_s
        if workers[DRAFT] < min(running, self._targets) or any(
            running > workers[each] * batches[each] for each in Stage
        ):
            return rate
        step_s = max(seconds[TARGET], seconds[DRAFT] * (1 + 1 / depth))  # with drafts made ahead
        return max(rate, running * tokens_per_step(workload.acceptance, depth, 1) / step_s)

    def _batches(self, running: int, parts: Parts) -> dict[Stage, int]:
        workers = {DRAFT: self.scenario.layout.draft_workers * parts[0], TARGET: self._targets * parts[1]}
        return {stage: min(-(-running // workers[stage]), self._most_batch[stage]) for stage in Stage}

    def _round_s(self, stage: Stage, batch: int, depth: int) -> float:
        """With the prefill that keeps the batch full."""
        workload = self.scenario.workload
        load = round_load(stage, batch, depth, batch * workload.context)
        new_tokens = batch * tokens_per_round(workload.acceptance, depth)
        return self._costs[stage].compute_s(load) + new_tokens * self._prefill_s[stage]

    @cached_property
    def _most_batch(self) -> dict[Stage, int]:
        workload = self.scenario.workload
        drafted = self.scenario.kv_tokens(DRAFT) // (
            workload.prompt_tokens + workload.new_tokens + 2 * self.scenario.depth
        )
        return {DRAFT: max(min(drafted, _MOST_BATCH[DRAFT]), 1), TARGET: min(self._fitting, _MOST_BATCH[TARGET])}

    @cached_property
    def _prefill_tokens(self) -> float:
        workload = self.scenario.workload
        return workload.prompt_tokens * (1 - workload.reusable_share)

    @cached_property
    def _prefill_s(self) -> dict[Stage, float]:
        """For each token of output. Arrivals that are spread out are mostly prefilled one by one."""
        workload = self.scenario.workload
        is_spread = workload.rate or workload.length_spread or workload.recorded
        chunk = 2 * self._prefill_tokens if is_spread else self.scenario.layout.prefill_chunk
        share = self._prefill_tokens / chunk / workload.new_tokens
        return {stage: share * costs.prefill(chunk) for stage, costs in self._costs.items()}
