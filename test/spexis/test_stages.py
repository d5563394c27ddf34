"""The scheduler of a pipeline that speculates."""

from operator import ne
from random import Random

import pytest

from sglang_nebula.policy.steady import effective_batch
from sglang_nebula.spexis.chain import Chain
from sglang_nebula.spexis.selector import Selector
from sglang_nebula.spexis.settings import PipelinePolicy
from support.pipeline import POISON, SLOTS, Pipeline, continued


def policy(stages=2, drop_share=0.0, prefill_chunk=64):
    return PipelinePolicy(depth=stages - 1, stages=stages, drop_share=drop_share, prefill_chunk=prefill_chunk)


def run_with_faults(seed):
    rng = Random(seed)
    rules = policy(rng.choice([2, 3, 4]), rng.choice([0.0, 0.3, 1.0, None]), rng.choice([1, 4, 64]))
    pipeline = Pipeline(rules, seed, rng.choice([0.0, 0.5, 0.9, 1.0]), rng.choice([1, 3, 8]))
    scheduler, admitted, aborted = pipeline.scheduler, [], []
    for _ in range(400):
        event = rng.random()
        if event < 0.05 and len(scheduler.requests) < 10:
            prompt = [rng.randrange(100) for _ in range(rng.randint(1, 12))]
            admitted.append(pipeline.admit(prompt, len(prompt) + rng.randint(1, 20), speculate=rng.random() < 0.8))
        elif event < 0.07 and scheduler.requests:
            aborted.append(request := rng.choice(list(scheduler.requests.values())))
            pipeline.remove(request)
            if rng.random() < 0.5:  # a retraction
                admitted.append(pipeline.admit(request.tokens, request.max_length))
        elif event < 0.073:
            pipeline.crash()
        pipeline.move()
    pipeline.run()
    assert set(admitted) == {*pipeline.finished, *aborted, *pipeline.failed}
    for request in admitted:
        assert request.tokens == continued(request.tokens[: request.sampling.prompt_length], len(request.tokens))
    assert sorted(pipeline.free) == list(range(1, SLOTS + 1))


def test_tokens_are_exact_and_no_stale_kv_is_read_under_aborts_retractions_and_crashes():
    for seed in range(300):
        run_with_faults(seed)


def test_those_runs_notice_rows_that_outlive_a_wrong_guess(monkeypatch):
    def void(chain):
        chain.assumed, chain.fed = [], max(len(chain.request.tokens) - 1, getattr(chain, "fed", 0))
        for row in chain.rows:
            row.is_void = True
        chain.rows.clear()

    monkeypatch.setattr(Chain, "void", void)
    with pytest.raises((AssertionError, IndexError)):
        list(map(run_with_faults, range(20)))


@pytest.mark.parametrize("stages", [2, 4])
@pytest.mark.parametrize(("accuracy", "accepted", "rejected"), [(1.0, 18, 0), (0.0, 0, 18)])
def test_each_guess_that_is_followed_is_counted_once(stages, accuracy, accepted, rejected):
    """Of 20 tokens, the first comes from prefill, and a guess at the last would lead to nothing."""
    pipeline = Pipeline(policy(stages), accuracy=accuracy)
    pipeline.admit([1, 2, 3], 23)
    pipeline.run()
    counters = pipeline.scheduler.counters
    assert (counters.accepted_guesses + counters.dropped_guesses * accuracy) == accepted
    assert (counters.rejected_guesses + counters.dropped_guesses * (1 - accuracy)) == rejected
    assert counters.dropped_guesses < 9, "only when the last stage's report overtakes the first's"


def test_the_least_confident_guesses_are_the_ones_dropped():
    def rejected(drop_share):
        pipeline = Pipeline(policy(drop_share=drop_share))
        for index in range(8):
            pipeline.admit([index], 45)
        pipeline.run()
        return pipeline.scheduler.counters.rejected_guesses, pipeline.scheduler.counters.accepted_guesses

    (wrong_of_all, right_of_all), (wrong, right) = rejected(0.0), rejected(0.3)
    assert wrong < 0.5 * wrong_of_all
    assert right > 0.7 * right_of_all


def test_with_every_guess_dropped_the_requests_form_one_micro_batch_for_each_stage():
    pipeline = Pipeline(policy(4, drop_share=1.0))
    for index in range(8):
        pipeline.admit([index], 20)
    pipeline.run()
    assert {len(step.work) for step in pipeline.steps[:-8]} == {2}
    assert not any(work.wants_guess or work.assumed for step in pipeline.steps for work in step.work)


def test_a_request_that_crashes_the_stages_fails_alone():
    pipeline = Pipeline(policy())
    others = [pipeline.admit([index], 20) for index in range(3)]
    guilty = pipeline.admit([5, POISON], 20)
    pipeline.run()
    assert (pipeline.failed, set(pipeline.finished)) == ([guilty], set(others))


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
