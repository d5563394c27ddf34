"""Fault simulation of the production policy. `--seeds FIRST:END` chooses the seeds."""

import inspect
import sys
import textwrap
from collections import Counter

import pytest

from sglang_nebula.policy.router.answering import Answering
from sglang_nebula.policy.router.host_cache import HostCache
from sglang_nebula.policy.router.router import Router
from sglang_nebula.policy.router.suspects import Suspects, trial_rounds
from sglang_nebula.policy.streams import Streams
from sglang_nebula.policy.worker.draft_request import DraftRequest
from sglang_nebula.policy.worker.drafts import Drafts
from sglang_nebula.policy.worker.holdings import Holdings
from sglang_nebula.policy.worker.residency import Residency
from sglang_nebula.policy.worker.target import TargetPolicy
from support.faults.world import run_seed

GROUP = 300
EVENTS = {
    "deaths with leases",
    "was silent for 1 s",
    "did not finish a batch within 2 s",
    "is drained",
    "messages of fenced workers",
    "writes by fenced workers",
    "streams under a frozen router",
    "refusals with 500",
    "refusals with 503",
    "retractions",
    "preemptions",
    "parked requests",
    "leases that a full arena has no room for",
    "flushes",
    "restores",
    "drafters' restores",
    "joins",
    "expired leases",
    "migrations",
    "reused_lookaheads",
    "picks on the device",
    "queued drafts",
    "verifications of promises",
    "dropped_proposals",
    "own_tokens",
    "late_drafts",
    "breaker_trips",
    "workers that turn drafter under leases",
}


def pytest_generate_tests(metafunc):
    if "seeds" in metafunc.fixturenames:
        first, end = map(int, metafunc.config.getoption("--seeds").split(":"))
        groups = [range(start, min(start + GROUP, end)) for start in range(first, end, GROUP)]
        metafunc.parametrize("seeds", groups, ids=lambda group: f"{group.start}:{group.stop}")


def test_the_invariants_hold_under_faults_and_all_finishes_after_them(seeds):
    seen = sum(map(run_seed, seeds), Counter())
    if len(seeds) == GROUP:
        assert EVENTS - set(seen) == set(), "the faults do not bite"


@pytest.mark.parametrize(
    "seed",
    [
        pytest.param(684, id="a drafter's wait ends within a rounding error"),
        pytest.param(4478, id="a drafter that lacks room evicts a request that it has just placed"),
        pytest.param(24493, id="an evicted request is asked again while it waits for a batch"),
    ],
)
def test_the_invariants_hold_in_rare_cases(seed):
    assert run_seed(seed)


# Where the bug goes, the code that it replaces, the bug, and how it shows.
BUGS = {
    "a fenced worker is still heard": (Streams.hears, "generation > ", "generation >= ", "output"),
    "a failover keeps tokens that were never sent": (
        Answering.recover,
        "request.tokens[request.sampling.prompt_length :] = sent.output",
        "request.tokens += sent.output[len(request.tokens) - request.sampling.prompt_length :]",
        "output",
    ),
    "a drafter keeps tokens that were lost": (
        Answering.recover,
        "request.state is State.LEASED",
        "False",
        "draft KV|write-back|one verification",
    ),
    "a fenced worker's blocks are reused at once": (
        Router.fence,
        "self._outbox.forget(name)",
        "self._outbox.forget(name); self.exited(name)",
        "one writer|reuse|KV",
    ),
    "a dead worker's blocks are never freed": (Router.exited, "self._fenced.pop(name, ())", "()", "idle: blocks"),
    "a block that has a writer is adopted": (HostCache.reserve, " and not partial.has_writer", "", "one writer|reuse"),
    "a write-back is reported before it ends": (
        Holdings.take_progress,
        " and self._unreported[0][0] <= self._num_ended_write_backs",
        "",
        "one writer|reuse|KV",
    ),
    "the last token's KV is written back": (
        TargetPolicy.commit,
        "len(request.tokens) - 1",
        "len(request.tokens)",
        "write-back",
    ),
    "rejected draft KV is kept": (
        DraftRequest.keep_valid_kv,
        "known[first:valid] != tokens[first:valid]",
        "False",
        "draft KV",
    ),
    "a request that is evicted still counts its KV": (
        Residency.release,
        "request.copy, request.num_kv_tokens = None, 0",
        "request.copy = None",
        "KV|progress",
    ),
    "a wrong guess is reused": (
        Drafts.pick,
        "(each.accepted, each.guess) == outcome",
        "each.accepted == outcome[0]",
        "one verification",
    ),
    "a stale draft is believed": (Drafts.receive, " and ask.number == number", "", "one verification"),
    "a new drafter is not asked again": (Drafts.reroute, "request.ask and request.ask.reply is None", "False", "speed"),
    "requests wait for a drafter": (Drafts.expire, "now < self.late_at", "True", "frozen router|progress"),
    "the relay keeps an aborted request": (Streams.forget, "message.requests", "()", "idle: the relay"),
    "a crash fails a whole batch": (Suspects.strike, "return was_on_trial", "return True", "blame"),
    "trials never grow": (trial_rounds, "request.passed_trials", "0", "die without end"),
}


@pytest.mark.parametrize(("function", "right", "wrong", "symptom"), BUGS.values(), ids=BUGS)
def test_the_simulation_finds_a_planted_bug(monkeypatch, function, right, wrong, symptom):
    source, module = textwrap.dedent(inspect.getsource(function)), sys.modules[function.__module__]
    assert source.count(right) == 1
    defined = {}
    exec(source.replace(right, wrong), vars(module), defined)
    monkeypatch.setattr(function, "__code__", defined[function.__name__].__code__)
    with pytest.raises(AssertionError, match=symptom):  # noqa: PT012
        for seed in range(GROUP):  # those of the default run
            run_seed(seed)
