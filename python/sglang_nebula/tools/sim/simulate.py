"""Runs any scenario in virtual time."""

import gc

from sglang_nebula.tools.sim.baselines import simulate_baseline
from sglang_nebula.tools.sim.pipelined import PipelineHost
from sglang_nebula.tools.sim.pooled import simulate_pooled
from sglang_nebula.tools.sim.records import Records
from sglang_nebula.tools.sim.scenario import Scenario, ScenarioError
from sglang_nebula.tools.sim.summary import Summary, summarize


def simulate(scenario: Scenario) -> tuple[Summary, Records]:
    if scenario.ideal and scenario.workload.new_tokens < 2:
        raise ScenarioError("--ideal starts after the first token, so it needs --new-tokens of 2 or more")
    if scenario.ideal and scenario.workload.draft_load:
        raise ScenarioError("--ideal has no prefill and no host pages, so it cannot have --draft-load")
    if scenario.pooled_head and scenario.layout.targets_hold_drafters:
        raise ScenarioError("a head inside the targets is SGLang's own drafter: simulate it with --policy colocated")
    # A run allocates millions of short-lived objects and few cycles. Collecting would take a third of its time.
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        if scenario.layout.is_pipeline:
            records = PipelineHost(scenario).run()
        else:
            records = (simulate_pooled if scenario.layout.policy == "pooled" else simulate_baseline)(scenario)
    finally:
        if was_enabled:
            gc.enable()
    return summarize(scenario, records, "simulated"), records
