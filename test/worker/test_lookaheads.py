"""Drafts for several outcomes, and verifications that pick from them."""

import random
from collections import Counter

import msgspec
import pytest

from sglang_nebula.draft.model_proposer import ModelProposer
from sglang_nebula.protocol.rounds import Chain
from sglang_nebula.protocol.sampling import Sampling
from sglang_nebula.target.verifier import Rounds
from support import reference
from support.toy import (
    ToyModel,
    draft_request,
    drafts_of,
    job,
    logit_table,
    logits_after,
    lookahead_for,
    plain_text,
)
from support.toy_target import MIXED, PROMPT, Target, runs_of


@pytest.mark.parametrize("page_size", [1, 4])
@pytest.mark.parametrize("params", MIXED, ids=range(len(MIXED)))
def test_a_lookahead_drafts_on_from_each_outcome(params, page_size):
    table, prompt, outcomes = logit_table(12), [5, 4, 3, 2, 1, 6, 7], [(2, 0), (0, 1), (0, 3), (1, 1), (2, 2)]
    params, assumed = msgspec.structs.replace(params, prompt_length=5), [8, 8]
    ahead = lookahead_for(draft_request(prompt, params), outcomes, index=2, page_size=page_size, assumed=assumed)
    beside, *drafts = drafts_of(ModelProposer(ToyModel(table), 4, 12), [job(PROMPT, depth=2), ahead])
    assert beside == (plain_text(table, PROMPT, Sampling(), 2), [])
    for (accepted, rank), (tokens, _) in zip(outcomes, drafts, strict=True):
        known = prompt + assumed[:accepted]
        (first,), logits = (
            plain_text(table, known, params, 1),
            reference.adjust(logits_after(table, known), params, known),
        )
        guess = [first, *(each for each in logits.argsort(descending=True).tolist() if each != first)][rank]
        assert tokens == [guess, *plain_text(table, [*known, guess], params, 4)]


@pytest.mark.parametrize("seed", range(3))
def test_rounds_that_pick_their_chains_on_the_device_give_the_plain_text(seed):
    rng, table, params = random.Random(seed), logit_table(12), MIXED[:-1]  # a minimum length needs the host
    expected, target = [PROMPT + plain_text(table, PROMPT, each, 60) for each in params], Target(table, params, room=64)
    rows, seen = list(range(len(params))), Counter()
    positions, chains = [len(PROMPT)] * len(rows), [[] for _ in rows]
    results = [target.verifier.verify(Rounds(rows, positions, [PROMPT[-1]] * len(rows), chains, {}))]
    lengths = [[1] * len(rows)]
    for _ in range(10):
        tables, ends = [], [position + length for position, length in zip(positions, lengths[-1], strict=True)]
        lengths.append([])
        for text, end, length in zip(expected, ends, lengths[-2], strict=True):
            right, is_hit = rng.randint(0, 4), rng.random() < 0.7
            tokens = [*text[end : end + right], (text[end + right] + 1) % 12][:4]
            decoys = [Chain(length, text[end - 1], text[end:][:4], []), Chain(length - 1, 12, text[end:][:4], [])]
            options = decoys[: rng.randint(0, 2)] + [Chain(length - 1, text[end - 1], tokens, [])] * is_hit
            tables.append(rng.sample(options, len(options)))
            lengths[-1].append(1 + right * is_hit)
            seen[is_hit] += 1
        results.append(target.verifier.verify_successor(positions, tables))
        positions = ends
    assert [list(map(len, runs_of(each))) for each in results] == lengths
    for text, *runs in zip(expected, *map(runs_of, results), strict=True):
        output = [token for run in runs for token in run]
        assert output == text[len(PROMPT) :][: len(output)]
    assert min(seen[True], seen[False]) > 10
