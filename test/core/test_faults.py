"""Fault simulation of the production core. `--seeds FIRST:END` chooses the seeds."""

import inspect
import sys
import textwrap
from collections import Counter

import pytest

from sglang_nebula.core import failover
from sglang_nebula.core.lookahead import Lookaheads
from sglang_nebula.core.pages import PageLedger
from sglang_nebula.core.progress import Progress
from sglang_nebula.core.request import Request
from sglang_nebula.core.routing import Router
from sglang_nebula.core.scheduler import Scheduler
from sglang_nebula.core.sharing import Deadlines
from sglang_nebula.policy.router.throttle import Throttle
from support.faults import run_seed

GROUP = 100


def pytest_generate_tests(metafunc):
    if "seeds" in metafunc.fixturenames:
        first, end = map(int, metafunc.config.getoption("--seeds").split(":"))
        groups = [range(start, min(start + GROUP, end)) for start in range(first, end, GROUP)]
        metafunc.parametrize("seeds", groups, ids=lambda group: f"{group.start}:{group.stop}")


def test_the_invariants_hold_under_faults_and_all_finishes_after_them(seeds):
    seen = sum(map(run_seed, seeds), Counter())
    if len(seeds) == GROUP:
        assert set(seen) >= {
            "deaths under a batch",
            "was silent for 0.5 s",
            "did not finish a batch within 4 s",
            "is drained",
            "failed requests",
            "stale reports",
            "reused lookaheads",
            "own tokens",
            "late drafts",
            "breaker trips",
        }


# Where the bug goes, the code that it replaces, the bug, and how it shows.
BUGS = {
    "no fence on freed pages": (PageLedger.free, "if page in self._counts:", "if False:", "4: a page is reused"),
    "no fence on a frozen writer": (Progress.abandon, "ABANDONED", "EMPTY", "3: a second writer"),
    "a dead writer's pages are trusted": (Scheduler.bury, "EMPTY", "VALID", "3: valid, unwritten"),
    "rejected KV is not truncated on the host": (Progress.computed, "pages[:kept]", "pages", "3: valid, unwritten"),
    "rejected KV is not truncated on a drafter": (Scheduler._end_step, "min(accepted,", "max(accepted,", "trusted"),
    "a rollback keeps its KV": (Lookaheads.judged, "ticket.end + accepted", "ticket.end + ahead.assumed", "trusted"),
    "a wrong guess is reused": (
        Lookaheads._settle,
        " and outcome.tokens[0] == request.tokens[-1]",
        "",
        "foreign|trusted",
    ),
    "a compressed tail is cached": (Request.compress, ", spare_pages),", "),", "trusted"),
    "a late draft is still awaited": (Deadlines._give_up, "ticket.ends_turn = False", "pass", "1: not the target"),
    "a repeated DONE is believed": (Scheduler.receive, " and batch is batch.worker.running", "", "6: a stale"),
    "a successor waits for a lost step": (failover.recall, "outbox.drop(other.prepared)", "pass", "no progress"),
    "requests wait for a drafter": (Router.route, "self._drafters and ", "", "no progress"),
    "a crash fails a whole batch": (failover.blame, "batch.is_trial and ", "", "failed b"),
    "batches never shrink": (Throttle.died_again, "size // 2", "None", "die without end"),
}


@pytest.mark.parametrize(("function", "right", "wrong", "symptom"), BUGS.values(), ids=BUGS)
def test_the_simulation_finds_a_planted_bug(monkeypatch, function, right, wrong, symptom):
    source, module = textwrap.dedent(inspect.getsource(function)), sys.modules[function.__module__]
    assert source.count(right) == 1
    defined = {}
    exec(source.replace(right, wrong), vars(module), defined)
    monkeypatch.setattr(function, "__code__", defined[function.__name__].__code__)
    with pytest.raises(AssertionError, match=symptom):  # noqa: PT012
        for seed in range(3 * GROUP):  # those of the default run
            run_seed(seed)
