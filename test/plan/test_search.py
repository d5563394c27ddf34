"""The search against every point of a small grid."""

import contextlib
from dataclasses import replace
from itertools import product

import pytest

from sglang_nebula.profiles.format import load_profile
from sglang_nebula.tools.plan.candidates import KINDS, Space
from sglang_nebula.tools.plan.fleet import Cards, Fleet
from sglang_nebula.tools.plan.parallel import Question, search_all
from sglang_nebula.tools.plan.splits import accuracy_with
from sglang_nebula.tools.plan.trials import Goal, Limits
from sglang_nebula.tools.sim.scenario import Scenario, ScenarioError
from sglang_nebula.tools.sim.simulate import simulate
from sglang_nebula.tools.sim.workload import Workload

SPACE = Space(Fleet(load_profile("rtx4090-qwen3"), (Cards("h100", range(2)),)), depths=(1, 3, 5))
WORKLOAD = Workload(requests=48, prompt_tokens=512, new_tokens=32)


def points(kind, sizes):
    for candidate, running in product(SPACE.candidates(kind), sizes):
        layout = replace(candidate.layout, max_running=running)
        workload = replace(WORKLOAD, acceptance=accuracy_with(layout.pp_size, 0.78)) if kind == "spexis" else WORKLOAD
        if kind == "pooled":
            batches = {-(-running // parts) for parts in (1, 2, 3)}
            layouts = [replace(layout, draft_batch=a, target_batch=b) for a, b in product(batches, batches)]
        else:
            layouts = [replace(layout, target_batch=running) if kind in ("plain", "colocated") else layout]
        for each in layouts:
            with contextlib.suppress(ScenarioError):
                yield simulate(Scenario(candidate.profile, each, workload))[0]


@pytest.fixture(scope="module")
def grid():
    return {kind: list(points(kind, [1, 2, 3, 4, 6, 8, 10, 12, 14, 16, 20, 24, 32, 48])) for kind in KINDS}


@pytest.mark.parametrize("limit_ms", [None, 10.0])
def test_each_kind_is_within_three_percent_of_its_best_point(grid, limit_ms):
    found = search_all(Question(SPACE, Goal(WORKLOAD, Limits(limit_ms))))
    for kind in KINDS:
        allowed = [each.tokens_per_s for each in grid[kind] if each.time_per_token_ms <= (limit_ms or 1e9)]
        if not allowed:
            assert (kind, found[kind].best) == ("pipelined", None)
            continue
        assert found[kind].best.tokens_per_s >= 0.97 * max(allowed), kind
        assert found[kind].best.summary.time_per_token_ms <= (limit_ms or 1e9)
        assert not limit_ms or len(allowed) < len(grid[kind]), "the limit must rule something out"


def test_the_rate_for_limits_on_the_p99_is_at_their_edge():
    workload = replace(WORKLOAD, requests=256)
    best = search_all(Question(SPACE, Goal(workload, Limits(None, 14, 200))))["plain"].best

    def p99s(factor):
        longer = replace(workload, requests=4000, rate=factor * best.rate, seed=1)
        summary = simulate(Scenario(best.candidate.profile, best.layout, longer))[0]
        return summary.p99_time_per_token_ms / 14, summary.p99_time_to_first_token_ms / 200

    assert max(p99s(0.9)) < 1 < max(p99s(1.1))
