"""The scheduler of a pipeline that speculates."""

from operator import ne
from random import Random

import pytest

from sglang_nebula.policy.steady import effective_batch
from sglang_nebula.spexis.chain import Chain
from sglang_nebula.spexis.selector import Selector
from sglang_nebula.spexis.settings import PipelinePolicy
from support.pipeline import SLOTS, Pipeline, continued


def policy(stages=2, drop_share=0.0):
    return PipelinePolicy(depth=stages - 1, stages=stages, drop_share=drop_share)


def run_with_faults(seed):
    rng = Random(seed)
    rules = policy(rng.choice([2, 3, 4]), rng.choice([0.0, 0.3, 1.0, None]))
    pipeline = Pipeline(rules, seed, rng.choice([0.0, 0.5, 0.9, 1.0]), rng.choice([1, 3, 8]))
    admitted, aborted = [], []
    for _ in range(400):
        event = rng.random()
        if event < 0.05 and len(pipeline.free) > 100:
            prompt = [rng.randrange(100) for _ in range(rng.randint(1, 12))]
            admitted.append(pipeline.admit(prompt, len(prompt) + rng.randint(1, 20), speculates=rng.random() < 0.8))
        elif event < 0.07 and pipeline.running:
            aborted.append(request := rng.choice(pipeline.running))
            pipeline.remove(request)
            if rng.random() < 0.5:  # a retraction
                admitted.append(pipeline.admit(request.tokens, request.max_length))
        pipeline.move()
    pipeline.run()
    assert set(admitted) == {*pipeline.finished, *aborted}
    for request in admitted:
        assert request.tokens == continued(request.prompt, len(request.tokens))
    assert sorted(pipeline.free) == list(range(1, SLOTS + 1))
    return pipeline.num_skipped


def test_tokens_are_exact_and_no_stale_kv_is_read_under_aborts_retractions_and_skipped_steps():
    assert sum(map(run_with_faults, range(300))) > 100


def test_those_runs_notice_rows_that_outlive_a_wrong_guess(monkeypatch):
    monkeypatch.setattr(Chain, "void", lambda chain: chain.rows.clear())
    with pytest.raises((AssertionError, IndexError)):
        list(map(run_with_faults, range(20)))


def test_the_last_stage_knows_a_row_to_be_lost_after_a_wrong_guess_anywhere_before_it():
    chain = Chain(None, 7, 5, 99)
    for guess, truth, is_next_lost in [(1, 1, False), (2, 3, True), (4, 4, True)]:
        row = chain.rows[-1] if chain.rows else chain.add_row()
        row.guess, row.truth = guess, truth
        assert chain.add_row().is_lost == is_next_lost
    assert chain.assumed == [1, 2, 4]


@pytest.mark.parametrize("stages", [2, 4])
@pytest.mark.parametrize(("accuracy", "accepted", "rejected"), [(1.0, 18, 0), (0.0, 0, 18)])
def test_each_guess_that_is_followed_is_counted_once(stages, accuracy, accepted, rejected):
    """Of 20 tokens, the first comes from prefill, and a guess at the last would lead to nothing."""
    pipeline = Pipeline(policy(stages), accuracy=accuracy)
    pipeline.admit([1, 2, 3], 23)
    pipeline.run()
    counters = pipeline.counters
    assert (counters.accepted_guesses + counters.dropped_guesses * accuracy) == accepted
    assert (counters.rejected_guesses + counters.dropped_guesses * (1 - accuracy)) == rejected
    assert counters.dropped_guesses < 9, "only when the verdict comes before the next step"


def test_the_least_confident_guesses_are_the_ones_dropped():
    def rejected(drop_share):
        pipeline = Pipeline(policy(drop_share=drop_share))
        for index in range(8):
            pipeline.admit([index], 45)
        pipeline.run()
        return pipeline.counters.rejected_guesses, pipeline.counters.accepted_guesses

    (wrong_of_all, right_of_all), (wrong, right) = rejected(0.0), rejected(0.3)
    assert wrong < 0.5 * wrong_of_all
    assert right > 0.7 * right_of_all


def test_with_every_guess_dropped_the_requests_form_one_micro_batch_for_each_stage():
    pipeline = Pipeline(policy(4, drop_share=1.0))
    for index in range(8):
        pipeline.admit([index], 20)
    pipeline.run()
    assert {len(step) for step in pipeline.steps[:-8]} == {2}
    assert all(row.guess is None for step in pipeline.steps for row in step)


def test_the_equations_give_a_whole_batch_for_perfect_guesses_and_a_micro_batch_for_none():
    assert effective_batch(64, 4, 1.0) == 64
    assert effective_batch(64, 4, 0.0) == effective_batch(64, 4, 0.9, share=1.0) == 16
    assert effective_batch(64, 2, 0.78) == pytest.approx(64 / 1.22)


def chosen_share(step_s, chance_of):
    selector, rng = Selector(2, None), Random(0)
    for _ in range(4000):
        confidence = rng.random()
        selector.observe(confidence, rng.random() < chance_of(confidence))
    selector.review(64, step_s)
    return selector


def test_more_guesses_are_dropped_the_more_a_row_costs():
    free, some, dear = (
        chosen_share(lambda rows, guesses, fixed=fixed: fixed + rows, lambda confidence: confidence).share
        for fixed in (1e9, 50, 0)
    )
    assert free < 0.05
    assert 0.1 < some < 0.6 < dear


def test_a_rare_hit_is_worth_a_free_guess_but_not_a_slower_step():
    assert chosen_share(lambda rows, guesses: 1.0, lambda confidence: 0.05).share < 0.1
    assert chosen_share(lambda rows, guesses: 1 + 0.1 * guesses, lambda confidence: 0.05).share == 1


def test_a_step_with_one_guess_drops_it_by_its_confidence():
    selector = chosen_share(lambda rows, guesses: 50 + rows, lambda confidence: confidence)
    assert 0 < selector.share < 1
    assert {(selector.count_drops(1, [0.01]), selector.count_drops(1, [0.99])) for _ in range(50)} == {(1, 0)}


@pytest.mark.parametrize("seed", range(5))
def test_the_share_settles_where_guesses_gain_about_what_they_cost(seed):
    selector, rng, guessing = Selector(2, None), Random(seed), []
    for step in range(40_000):
        if selector.wants_guesses(step):
            selector.observe(rng.random() ** 4, rng.random() < 0.03)
        selector.review(1, lambda rows, guesses: 1 + 0.015 * guesses)
        guessing.append(selector.share < 1)
    assert sum(map(ne, guessing, guessing[1:])) <= 1


def test_guesses_that_never_pay_are_still_tried_now_and_then_unless_the_share_was_given():
    selector = chosen_share(lambda rows, guesses: 10 + rows, lambda confidence: 0.0)
    assert selector.share == 1
    assert 0 < sum(map(selector.wants_guesses, range(100))) < 10
    assert not any(map(Selector(2, 1.0).wants_guesses, range(100)))
