"""What the core says to workers, and when."""

import pytest

from sglang_nebula.core.messages import Done, Drop, Input, Outcome, Prepare, Started, Transfer, Written
from sglang_nebula.policy.costs import CostModel, Curve, Load, Profile
from sglang_nebula.policy.settings import Policy
from sglang_nebula.protocol.stage import Stage
from support.frontend import Frontend, ready


def kinds(commands):
    return [(worker, type(command)) for worker, command in commands]


@pytest.fixture
def prefilling():
    """A one-token prompt, whose prefill has started as batch 1 and whose draft is prepared."""
    frontend = Frontend(Policy())
    for name, stage in [("d", Stage.DRAFT), ("t", Stage.TARGET)]:
        frontend.receive(name, ready(stage), 0.0)
    request = frontend.admit([7], 20)
    assert kinds(frontend.core.plan(0.0)) == [("t", Prepare), ("t", Input)]
    frontend.receive("t", Started(1), 0.0)
    assert kinds(frontend.core.plan(0.0)) == [("d", Prepare)]
    return frontend, request


def test_input_follows_the_predecessor_on_the_progress_path_alone(prefilling):
    frontend, request = prefilling
    assert frontend.core.plan(99.0) == [], "a prediction that has come due is not a fact"
    frontend.receive("t", Done(1, [Outcome(request.epoch, [8])], 0.01), 99.0)
    ((_, command),) = frontend.core.progress()
    assert (command.work[0].new_tokens, command.work[0].depth) == ([7, 8], 4)


def test_an_aborted_request_is_dropped_and_keeps_its_pages_until_written(prefilling):
    frontend, request = prefilling
    frontend.end(request)
    assert frontend.core.progress() == [("d", Drop(1, [request.epoch]))]
    frontend.receive("t", Done(1, [Outcome(request.epoch, [8])], 0.01), 0.01)
    assert request.tokens == [7]
    assert request.pages[0] not in frontend.free_pages
    frontend.receive("t", Written(1, Transfer(), Transfer()), 0.02)
    assert request.pages[0] in frontend.free_pages


def test_a_repeated_or_misplaced_report_commits_nothing(prefilling):
    frontend, request = prefilling
    done = Done(1, [Outcome(request.epoch, [8])], 0.01)
    early_written = Written(1, Transfer(), Transfer())
    for worker, report in [("t", early_written), ("d", done), ("t", done), ("t", done), ("t", Started(1))]:
        frontend.receive(worker, report, 0.01)
    assert request.tokens == [7, 8]
    assert frontend.core.counters.stale_reports == 4


def test_leaving_a_worker_that_is_gone_counts_as_a_migration(prefilling):
    core = prefilling[0].core
    core.receive("heir", ready(Stage.TARGET), 0.0)
    assert core.counters.migrations == 0, "a first step comes from nowhere"
    core.fence("t", 0.0)
    assert ("heir", Prepare) in kinds(core.plan(0.0))
    assert core.counters.migrations == 1


def test_a_curve_interpolates_and_extends():
    curve = Curve((2, 4), (1.0, 3.0))
    assert [curve(size) for size in (0, 1, 2, 3, 4, 8)] == [0, 1, 1, 2, 3, 6]


@pytest.mark.parametrize(("context_tokens", "seconds"), [(0, 4), (2, 8), (100, 110)])
def test_a_short_chain_on_a_gpu_costs_its_rereading_or_its_padding(context_tokens, seconds):
    profile = Profile(Curve((1,), (1.0,)), Curve((1,), (1.0,)), 1.0, 1, 1.0, 1.0, verify_width=5)
    assert profile.compute_s(Load(2, context_tokens, proposals=2)) == seconds


def test_predictions_follow_lasting_changes_but_not_one_stall():
    costs = CostModel(ready(Stage.TARGET).profile)
    costs.observe_compute(Load(4), 10.0)
    assert costs.compute_s(Load(4)) < 0.013
    for _ in range(40):
        costs.observe_compute(Load(4), 0.03)
        costs.observe_restore(10**7, 0.02)
        costs.observe_write_back(10**7, 0.04)
    assert costs.compute_s(Load(4)) == pytest.approx(0.03, rel=0.01)
    assert costs.compute_s(Load(64)) == 0.01
    assert (costs.restore_s(1000), costs.write_back_s(1000)) == pytest.approx((0.002, 0.004), rel=0.01)
