"""The outcomes that are drafted for, and the mode that each load gets, in virtual time."""

from collections import Counter
from itertools import product
from math import prod
from statistics import fmean

import pytest

from sglang_nebula.policy.worker.outcomes import MAX_RANK, RANK_SHARES, hit_chance, likeliest
from sglang_nebula.protocol.stage import DRAFT, TARGET
from support.modelled import ready, serve


@pytest.mark.parametrize("chances", [[0.9, 0.2, 0.8, 0.6], [0.99, 0.98], [0.5]])
@pytest.mark.parametrize("count", [1, 5, 99])
def test_the_likeliest_outcomes_are_those_of_a_full_list(chances, count):
    every = {
        (accepted, rank): prod(chances[:accepted]) * (1 - chances[accepted]) * RANK_SHARES[rank - 1]
        for accepted, rank in product(range(len(chances)), range(1, MAX_RANK + 1))
    } | {(len(chances) - 1, 0): prod(chances)}
    expected = sorted(every, key=every.get, reverse=True)[:count]
    assert [(each.accepted, each.rank) for each in likeliest(chances, count)] == expected


@pytest.mark.parametrize(("fan_out", "measured"), [(2, 0.71), (4, 0.77), (8, 0.84)])
def test_predicted_hits_are_near_those_measured_on_real_models(fan_out, measured):
    """SmolLM2-135M for 1.7B at depth 4, with `fan_out` tokens for each accepted length, and plain steps on misses."""
    hits, plain_hits = hit_chance(0.7, 4, 5 * fan_out), hit_chance(0.7, 0, fan_out)
    assert plain_hits / (plain_hits + 1 - hits) == pytest.approx(measured, abs=0.04)


def pools(targets=1, *, round_s=0.004, draft_tokens=4096, target_tokens=4096):
    """A verification takes 10 ms, and longer in proportion past `target_tokens`. So does a draft step past its own."""
    drafter = ready(DRAFT, batch_limit=256, num_rows=1024, round_s=round_s, free_tokens=draft_tokens)
    target = ready(TARGET, batch_limit=256, free_tokens=target_tokens)
    return {"d": drafter} | {f"t{index}": target for index in range(targets)}


def hit_share(server):
    hits = server.counters.reused_lookaheads
    return hits / (hits + server.counters.rolled_back_lookaheads)


@pytest.mark.parametrize(("targets", "round_s"), [(1, 0.005), (3, 0.003)])
def test_drafts_ahead_keep_one_target_or_several_from_waiting(targets, round_s):
    ahead, waiting = (
        serve(pools(targets, round_s=round_s), 2 * targets, new_tokens=600, overlap=each) for each in ("auto", "off")
    )
    assert hit_share(ahead) > 0.75
    assert ahead.seconds < 0.9 * waiting.seconds
    assert all(
        sum(each.end - each.start for each in ahead.passes(name)) > 0.85 * ahead.seconds for name in ahead.batches
    )


def test_a_miss_neither_leaves_the_batch_nor_holds_it_up():
    server = serve(pools(round_s=0.005), 6, new_tokens=300, overlap="on")
    rounds = [each for each in server.passes("t0") if each.rounds][1:80]
    assert server.counters.rolled_back_lookaheads > 30
    assert Counter(each.size for each in rounds) == {6: 79}
    assert rounds[-1].end - rounds[0].start < 1.05 * 79 * 0.01


def test_the_fan_out_falls_with_the_drafters_spare_time():
    wide, narrow = (
        serve(pools(round_s=0.006, draft_tokens=tokens), 4, new_tokens=400, overlap="on") for tokens in (4096, 12)
    )
    assert hit_share(wide) > hit_share(narrow) + 0.15


def test_a_draft_that_a_verification_hides_goes_deeper():
    def depth(overlap):
        server = serve(
            pools(round_s=0.0036), 2, acceptance=0.75, new_tokens=900, depth=8, adaptive=True, overlap=overlap
        )
        return server.counters.proposed / (server.counters.rounds - server.counters.plain_steps)

    assert depth("auto") > depth("off") + 1


def test_under_heavy_load_two_halves_take_turns():
    server = serve(pools(round_s=0.03, target_tokens=50), 64, new_tokens=200)
    rounds = [each for each in server.passes("t0") if each.rounds][4:100]
    assert fmean(each.size for each in rounds) == pytest.approx(32, abs=1)
    assert sum(each.end - each.start for each in rounds) > 0.9 * (rounds[-1].end - rounds[0].start)
