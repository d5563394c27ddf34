"""A drafter and a verifier taking turns, with no loop or scheduler between them."""

import random
from collections import Counter
from itertools import product, takewhile

import msgspec
import pytest
import torch
from scipy import stats

from sglang_nebula.draft.model_proposer import ModelProposer
from sglang_nebula.policy.costs import Curve, Profile, choose_batch_limit
from sglang_nebula.protocol.sampling import LogprobQuery, Sampling
from sglang_nebula.sampling import sampler as sampler_module
from sglang_nebula.target.verifier import UNREAD, Rounds
from sglang_nebula.worker.model import Segments
from support import reference
from support.toy import (
    ToyModel,
    draft_request,
    drafts_of,
    job,
    job_for,
    logit_table,
    logits_after,
    plain_text,
)
from support.toy_target import MIXED, PROMPT, Target, runs_of


def drafts(table):
    vocab = table.shape[1]
    return {"good": table + logit_table(vocab, seed=1, scale=0.4), "bad": -table, "none": None}


def generate(table, draft_table, params, new_tokens, depth=3, least_confidence=0.0):
    """Returns each request's tokens, and the share of proposals that were accepted."""
    target, requests = Target(table, params, depth), [draft_request(PROMPT, each) for each in params]
    proposer = draft_table is not None and ModelProposer(
        ToyModel(draft_table, 32 * len(params), 5 * len(params)), depth, table.shape[1], confidences=True
    )
    starts, accepted, proposed = [0] * len(params), 0, 0
    while live := [i for i, text in enumerate(target.texts) if len(text) < len(PROMPT) + new_tokens]:
        proposals = [[] for _ in live]
        if proposer:
            jobs = [job_for(requests[i], index=i, start=starts[i], depth=depth) for i in live]
            proposals = [
                tokens[: len(list(takewhile(least_confidence.__le__, confidences)))]
                for tokens, confidences in drafts_of(proposer, jobs)
            ]
        for i, run in zip(live, runs_of(target.round(live, proposals)), strict=True):
            starts[i] = len(requests[i].tokens) + min(len(run), depth) - 1  # the last proposal has no KV
            requests[i].tokens.extend(run)
            accepted, proposed = accepted + len(run) - 1, proposed + depth
    return target.outputs(new_tokens), accepted / proposed


@pytest.mark.parametrize("depth", [1, 4])
@pytest.mark.parametrize("draft", ["self", "good", "bad", "none"])
def test_one_seed_gives_the_plain_text_whatever_the_draft_the_depth_or_the_batch(draft, depth):
    table = logit_table(12)
    expected = [plain_text(table, PROMPT, params, 20) for params in MIXED]
    draft_table = drafts(table).get(draft, table)
    texts, acceptance = generate(table, draft_table, MIXED, 20, depth)
    assert texts == expected
    assert [generate(table, draft_table, [params], 20, depth)[0][0] for params in MIXED] == expected
    assert (acceptance == 1) == (draft == "self"), "a drafter applies the request's settings as the target does"


def fit_to_target(draft, **options):
    """The p-value of 3,000 seeded three-token texts under the target's exact distribution."""
    table, params = logit_table(4, scale=0.8), Sampling(prompt_length=len(PROMPT), **options)
    seeded = [msgspec.structs.replace(params, seed=seed) for seed in range(3000)]
    counts = Counter(map(tuple, generate(table, drafts(table)[draft], seeded, 3, depth=2)[0]))
    observed, expected = [], []
    for text in product(range(4), repeat=3):
        probability = 1.0
        for at, token in enumerate(text):
            tokens = [*PROMPT, *text[:at]]
            logits = reference.adjust(logits_after(table, tokens), params, tokens)
            probability *= float(reference.distribution(logits, params)[token])
        if probability:
            observed.append(counts[text])
            expected.append(probability * 3000)
    return stats.chisquare(observed, expected).pvalue


@pytest.mark.parametrize("draft", ["good", "bad", "none"])
@pytest.mark.parametrize("options", [{"temperature": 1.0}, {"temperature": 1.3, "top_p": 0.8, "presence_penalty": 0.5}])
def test_samples_follow_the_targets_distribution(draft, options):
    assert fit_to_target(draft, **options) > 0.001


@pytest.mark.parametrize(
    ("draft", "forgives"),
    [
        ("good", lambda logits, proposals: logits[:, 0].argmax(-1) == proposals[:, 0]),
        ("bad", lambda logits, proposals: torch.arange(len(logits)) % 3 == 0),
    ],
    ids=["the target's likeliest token always passes", "one in three always passes"],
)
def test_the_fit_catches_a_biased_acceptance_rule(draft, forgives, monkeypatch):
    exact = sampler_module.sample_and_accept

    def lenient(logits, proposals, noise):
        verdicts = exact(logits, proposals, noise)
        if proposals.shape[1]:
            forgiven = forgives(logits, proposals) & (verdicts[:, -1] == 0)
            verdicts[forgiven, 0], verdicts[forgiven, -1] = proposals[forgiven, 0], 1
        return verdicts

    monkeypatch.setattr(sampler_module, "sample_and_accept", lenient)
    assert fit_to_target(draft, temperature=1.0) < 1e-5


def test_dropping_unconfident_proposals_changes_no_text():
    table = logit_table(12)
    whole, acceptance = generate(table, drafts(table)["good"], MIXED, 20)
    trimmed, lower_acceptance = generate(table, drafts(table)["good"], MIXED, 20, least_confidence=0.4)
    assert trimmed == whole
    assert 0 < lower_acceptance < acceptance


def test_masks_bind_at_their_own_positions_and_logprobs_follow_them():
    table = logit_table(12)
    params = Sampling(temperature=0.5, logprobs=LogprobQuery(top=2, token_ids=(3,)))
    masks = [(1 << 9).to_bytes(4, "little"), (1 << 2 | 1 << 11).to_bytes(4, "little")]
    result = Target(table, [Sampling(), params]).round([0, 1], [[], [9, 5]], {1: masks})
    (unmasked, run), (first, second, _) = runs_of(result), result.logprobs.read()[1]
    assert unmasked == plain_text(table, PROMPT, Sampling(), 1)
    assert (len(run), run[0], first.value) == (2, 9, 0.0)
    expected = dict(
        zip([2, 11], (logits_after(table, [*PROMPT, 9])[[2, 11]] / 0.5).log_softmax(0).tolist(), strict=True)
    )
    assert dict(zip(second.top_ids, second.top_values, strict=True)) == pytest.approx(expected, abs=1e-6)
    assert second.value == pytest.approx(expected[run[1]], abs=1e-6)
    assert second.queried_values == [torch.finfo(torch.float32).min]


@pytest.mark.parametrize(("draft_vocab", "target_vocab"), [(16, 12), (12, 16)])
def test_padding_that_only_one_vocabulary_has_is_never_proposed(draft_vocab, target_vocab):
    table = logit_table(draft_vocab)
    table[:, 12:] = 100
    params = Sampling(frequency_penalty=1.0, logit_bias=((target_vocab - 1, 1.0),))
    ((tokens, _),) = drafts_of(ModelProposer(ToyModel(table), 4, target_vocab), [job([1, target_vocab - 1], params)])
    assert len(tokens) == 4
    assert max(tokens) < 12


@pytest.mark.parametrize(("decode_rows", "passes"), [(10, ["decode"] * 4), (9, ["extend", *["decode"] * 4])])
def test_a_migrated_draft_catches_up_in_its_first_decode_pass_if_that_has_room(decode_rows, passes):
    model = ToyModel(logit_table(12), decode_rows=decode_rows)
    proposed = drafts_of(ModelProposer(model, 4, 12), [job([5, 4, 3, 2, 1], index=index) for index in range(2)])
    assert model.passes == passes
    assert proposed == [(plain_text(model.table, [5, 4, 3, 2, 1], Sampling(), 4), [])] * 2


def test_the_batch_limit_is_where_throughput_stops_growing():
    sizes = (1, 16, 32, 64, 128)
    assert choose_batch_limit(Curve(sizes, (22.8, 23.5, 28.9, 46.3, 82.8)), 1, 128) == 64
    assert choose_batch_limit(Curve(sizes, (86.0, 86.2, 86.4, 86.8, 87.2)), 1, 128) == 128
    assert choose_batch_limit(Curve((1,), (500.0,)), 1, 4) == 4
    assert choose_batch_limit(Curve(tuple(5 * size for size in sizes), (22.8, 23.5, 28.9, 46.3, 82.8)), 5, 128) == 64


@pytest.mark.parametrize(
    ("depths", "context_s", "context_length", "kind"),
    [
        ([4, 4], 0.0, 99, "verify"),
        ([0, 0], 1.0, 99, "decode"),
        ([4, 1], 0.0, 99, "decode"),
        ([4, 1], 1.0, 99, "verify"),
        ([4, 1], 1.0, 6, "decode"),
    ],
    ids=["full", "plain", "padding costs more", "rereading costs more", "padding would pass the context"],
)
def test_unequal_chains_take_the_cheaper_pass_and_get_the_same_verdicts(depths, context_s, context_length, kind):
    table = logit_table(12)
    text, target = plain_text(table, PROMPT, Sampling(), 5), Target(table, [Sampling()] * 2)
    target.model.context_length = context_length
    target.verifier.pad_when_cheaper(Profile(Curve((1,), (1.0,)), Curve((1,), (1.0,)), context_s, 1, 1.0, 1.0), 2)
    assert runs_of(target.round([0, 1], [text[:depth] for depth in depths])) == [text[: 1 + depth] for depth in depths]
    assert target.model.passes[-1] == kind


def test_a_drafter_reports_its_probability_for_each_proposal():
    table = logit_table(12)
    ((tokens, confidences),) = drafts_of(
        ModelProposer(ToyModel(table), 4, 12, confidences=True), [job(PROMPT, depth=3)]
    )
    expected = [logits_after(table, PROMPT + tokens[:at]).softmax(0).max().item() for at in range(3)]
    assert confidences == pytest.approx(expected)


@pytest.mark.parametrize("pads", [False, True], ids=["by tokens", "padded"])
@pytest.mark.parametrize("seed", range(3))
def test_any_batches_of_any_chains_give_the_plain_text_and_its_logprobs(pads, seed):
    """As in the overlap loop, a batch is launched before the one before it is read."""
    rng, table = random.Random(seed), logit_table(12)
    params = [msgspec.structs.replace(each, logprobs=LogprobQuery() if each.seed % 2 else None) for each in MIXED]
    expected, target = [PROMPT + plain_text(table, PROMPT, each, 30) for each in params], Target(table, params, room=40)
    if pads:
        target.verifier.pad_when_cheaper(Profile(Curve((1,), (1.0,)), Curve((1,), (1.0,)), 1.0, 1, 1.0, 1.0), 99)

    def chain(row, length):
        return [token if rng.random() < 0.7 else rng.randrange(12) for token in expected[row][length:]][
            : rng.randint(0, 4)
        ]

    def commit(rows, result):
        logprobs = result.logprobs.read() if result.logprobs else {}
        for index, (row, run) in enumerate(zip(rows, runs_of(result), strict=True)):
            text, own = target.texts[row], params[row]
            assert (index in logprobs) == bool(own.logprobs)
            for offset, token in enumerate(run):
                if own.logprobs:
                    logits = reference.adjust(logits_after(table, text), own, text) / (own.temperature or 1.0)
                    exact = logits.log_softmax(0)[token].item()
                    assert logprobs[index][offset].value == pytest.approx(exact, abs=1e-5)
                text.append(token)

    flying, in_flight, num_unread = {}, None, 0
    while flying or any(len(text) < 25 for text in target.texts):
        ready = [row for row, text in enumerate(target.texts) if len(text) < 25 and not flying.get(row)]
        rows, speculates = rng.sample(ready, rng.randint(0, len(ready))), rng.random() < 0.6
        positions = [len(target.texts[row]) + (row in flying) for row in rows]
        lasts = [UNREAD if row in flying else target.texts[row][-1] for row in rows]
        chains = [
            chain(row, at) if speculates and row not in flying else [] for row, at in zip(rows, positions, strict=True)
        ]
        launched = (rows, target.verifier.verify(Rounds(rows, positions, lasts, chains, {}))) if rows else None
        if in_flight:
            commit(*in_flight)
        flying, in_flight, num_unread = dict(zip(rows, chains, strict=True)), launched, num_unread + lasts.count(UNREAD)
    assert [text[:25] for text in target.texts] == [text[:25] for text in expected]
    assert num_unread > 10
    assert "verify" in target.model.passes or not pads


def test_plain_steps_of_one_batch_follow_each_other_with_no_token_read():
    table, rows = logit_table(12), list(range(len(MIXED)))
    verifier, lasts = Target(table, MIXED).verifier, [PROMPT[-1], *[UNREAD] * 9]
    results = [
        verifier.verify(Rounds(rows, [position] * len(rows), [last] * len(rows), [[]] * len(rows), {}))
        for position, last in enumerate(lasts, len(PROMPT))
    ]
    texts = torch.stack([result.verdicts[:, 0] for result in results], dim=1).tolist()
    assert texts == [plain_text(table, PROMPT, params, 10) for params in MIXED]


def test_a_prefill_chooses_the_plain_first_token_and_counts_it_for_penalties():
    table, rows = logit_table(12), list(range(len(MIXED)))
    target, lengths = Target(table, MIXED), [len(PROMPT)] * len(MIXED)
    segments = Segments(rows, [0] * len(rows), lengths, torch.tensor(PROMPT * len(rows)))
    result = target.verifier.sample(lambda: target.model.extend(segments), Rounds(rows, lengths, [], [], {}))
    target.texts = [PROMPT + run for run in runs_of(result)]
    for _ in range(11):
        target.round(rows, [[]] * len(rows))
    assert target.outputs(12) == [plain_text(table, PROMPT, params, 12) for params in MIXED]


@pytest.mark.parametrize("releases", [False, True])
def test_a_request_that_moves_into_a_used_row_goes_on_with_its_own_text(releases):
    table = logit_table(12)
    target = Target(table, [Sampling()])
    for params in [*MIXED, *reversed(MIXED)]:
        expected = plain_text(table, PROMPT, params, 14)
        if releases:
            target.verifier.release(0)
        target.join(0, PROMPT + expected[:4], params)
        for start in (4, 9):
            target.round([0], [expected[start : start + 4]])
        assert target.outputs(14) == [expected]


def test_a_drafter_proposes_its_own_plain_text_after_assumed_tokens_and_forgets_them():
    table = logit_table(12)
    proposer, requests = ModelProposer(ToyModel(table), 4, 12), [draft_request(PROMPT, each) for each in MIXED]
    for start, committed in [(0, [7, 7]), (3, [0]), (5, [])]:
        assumed = [[8, 8, 2, 8][: index % 5] for index in range(len(MIXED))]
        jobs = [
            job_for(request, index=index, start=start, assumed=assumed[index], depth=1 + index % 4)
            for index, request in enumerate(requests)
        ]
        assert [tokens for tokens, _ in drafts_of(proposer, jobs)] == [
            plain_text(table, each.request.tokens + each.ask.assumed, each.request.sampling, each.ask.depth)
            for each in jobs
        ]
        for request in requests:
            request.tokens.extend(committed)


def test_a_drafters_row_keeps_nothing_of_its_last_owner_and_a_request_can_come_back_to_it():
    table, rng = logit_table(12), random.Random(0)
    proposer, requests = ModelProposer(ToyModel(table), 4, 12), [draft_request(PROMPT, each) for each in MIXED]
    for request in rng.choices(requests[6:11], k=40) + requests:
        ((tokens, _),) = drafts_of(proposer, [job_for(request, index=rng.randrange(3))])
        assert tokens == plain_text(table, request.tokens, request.sampling, 4)
        request.tokens.append(tokens[0])


def test_a_long_prompt_is_computed_in_chunks_beside_other_drafts():
    table, prompt = logit_table(12), [token % 11 for token in range(20)]
    proposer, request = ModelProposer(ToyModel(table), 4, 12), draft_request(prompt)
    chunk = msgspec.structs.replace(job_for(request), tokens=request.tokens[:9], ask=None)
    expected = [([], []), (plain_text(table, PROMPT, Sampling(), 4), [])]
    assert drafts_of(proposer, [chunk, job(PROMPT, index=2)]) == expected
    assert drafts_of(proposer, [job_for(request, start=9)]) == [(plain_text(table, prompt, Sampling(), 4), [])]


@pytest.mark.parametrize("options", [{"temperature": 1.0}, {"frequency_penalty": 3.0}], ids=["noise", "penalties"])
def test_a_drafter_of_a_compressed_prompt_samples_at_the_targets_positions(options):
    table, known = logit_table(12), [*PROMPT, 4, 4]
    params = Sampling(prompt_length=len(PROMPT) + 50, skipped=50, seed=3, **options)
    for token in drafts_of(ModelProposer(ToyModel(table), 8, 12), [job(known, params, depth=8)])[0][0]:
        assert token == reference.scores(logits_after(table, known), params, [0] * 50 + known).argmax()
        known.append(token)
    assert len(known) == 13
