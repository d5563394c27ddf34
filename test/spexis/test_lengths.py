"""The forecast of memory, and length-aware admission."""

from random import Random
from statistics import fmean

import pytest
from msgspec.structs import replace

from sglang_nebula.policy.costs import Curve
from sglang_nebula.policy.forecast import Forecast, Outlook, generated
from sglang_nebula.policy.length_aware import LengthAwareAdmission, gain
from support.pipeline import FLAT

PRECISE = (1.0,) * 5


@pytest.mark.parametrize(("stages", "accuracy"), [(2, 0.78), (4, 0.5)])
def test_the_tokens_expected_by_an_iteration_are_those_of_random_guessing(stages, accuracy):
    rng = Random(0)

    def tokens_by(iteration):
        tokens = beats = 0
        while (beats := beats + (1 if rng.random() < accuracy else stages)) <= iteration:
            tokens += 1
        return tokens

    expected = sum(tokens * chance for tokens, chance in generated(stages, accuracy)[63])
    assert expected == pytest.approx(fmean(tokens_by(64) for _ in range(3000)), abs=0.7)


def test_memory_grows_by_a_token_an_iteration_until_a_request_ends():
    memory = Forecast(1).memory([Outlook(100, 0, 10), Outlook(50, 0, 1000)], 1.0)
    assert [memory[at - 1] for at in (1, 9, 10, 64)] == pytest.approx([152, 168, 60, 114])


def test_a_predicted_end_counts_for_its_precision():
    memory = Forecast(1, (0.5, 0.75, 1, 1, 1)).memory([Outlook(100, 0, 1000, ends_within=8)], 1.0)
    assert memory[6:8] == pytest.approx([107, 0.25 * 108])


def test_caution_allows_for_ends_that_may_not_come_but_not_for_certain_ones():
    def margin(request):
        forecast = Forecast(1, (0.5,) * 5)
        return forecast.memory([request] * 16, 1.0, caution=1)[20] - forecast.memory([request] * 16, 1.0)[20]

    assert margin(Outlook(100, 0, 1000, ends_within=8)) == pytest.approx(100 * (16 * 0.5 * 0.5) ** 0.5)
    assert margin(Outlook(100, 0, 12, ends_within=8)) == pytest.approx(0)


def test_without_a_predictor_replies_are_expected_to_end_as_past_ones_did():
    forecast = Forecast(1)
    for _ in range(400):
        forecast.observe(40)
    young, past_it = (forecast.memory([Outlook(100, output, 1000)], 1.0) for output in (30, 50))
    assert (young[7], past_it[63]) == pytest.approx((108, 164))
    assert young[15] < 2


def test_the_gain_is_the_papers():
    assert gain(period=20, batch=9, prefill_ratio=3, delay=10, waits=[4, 6]) == pytest.approx(26 / 22)
    assert gain(period=20, batch=2, prefill_ratio=1.1, delay=20, waits=[1]) < 1


def admits(capacity, newcomer, *, ends_within=0, batch=8, costs=FLAT):
    running = [Outlook(100, 50, 1000, ends_within)] * batch
    return LengthAwareAdmission(capacity, Forecast(1, PRECISE)).admits(
        newcomer, running, batch, 100 * batch, 1.0, costs
    )


def test_a_request_that_fits_now_waits_if_it_would_evict_others():
    newcomer = Outlook(400, 0, 1000)
    assert not admits(1300, newcomer)
    assert admits(1300, newcomer, ends_within=8)
    assert admits(1800, newcomer)


def test_a_request_is_admitted_when_a_short_eviction_costs_less_than_the_wait():
    cheap_prefill = replace(FLAT, prefill=Curve((1,), (1e-6,)))
    assert not admits(803 + 9 * 62, Outlook(3, 0, 1000))
    assert admits(803 + 9 * 62, Outlook(3, 0, 1000), costs=cheap_prefill)


def test_nothing_waits_for_an_empty_server():
    assert admits(100, Outlook(99, 0, 1000), batch=0)
