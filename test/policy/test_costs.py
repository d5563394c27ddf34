"""Predicted durations."""

import pytest

from sglang_nebula.policy.costs import CostModel, Curve, Load, Profile
from sglang_nebula.protocol.stage import Stage
from support.specs import ready


def test_a_curve_interpolates_and_extends():
    curve = Curve((2, 4), (1.0, 3.0))
    assert [curve(size) for size in (0, 1, 2, 3, 4, 8)] == [0, 1, 1, 2, 3, 6]


@pytest.mark.parametrize(("context_tokens", "seconds"), [(0, 4), (1, 6), (100, 106)])
def test_a_short_chain_on_a_gpu_costs_its_rereading_or_its_padding(context_tokens, seconds):
    profile = Profile(Curve((1,), (1.0,)), Curve((1,), (1.0,)), 1.0, 1, 1.0, 1.0, verify_width=5)
    assert profile.compute_s(Load(2, context_tokens, proposals=2, longest=2)) == seconds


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
