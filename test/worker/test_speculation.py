"""A drafter and a verifier taking turns, with no loop or scheduler between them."""

from collections import Counter
from itertools import product, takewhile

import msgspec
import pytest
import torch
from scipy import stats
from torch.overrides import TorchFunctionMode

from sglang_nebula.policy.costs import Curve, Profile, choose_batch_limit
from sglang_nebula.protocol.sampling import LogprobQuery, Sampling
from sglang_nebula.worker import sampling as sampling_module
from sglang_nebula.worker.drafter import ModelDrafter
from sglang_nebula.worker.verifier import Verifier
from support import reference
from support.toy import ToyModel, job, logit_table, logits_after

PROMPT = [1, 2, 3]


def drafts(table):
    vocab = table.shape[1]
    return {"good": table + logit_table(vocab, seed=1, scale=0.4), "bad": -table, "none": None}


def generate(table, draft_table, params, new_tokens, depth=3, least_confidence=0.0):
    """Returns each request's tokens, and the share of proposals that were accepted."""
    slots, vocab = 32 * len(params), table.shape[1]
    verifier, texts = Verifier(ToyModel(table, slots)), [list(PROMPT) for _ in params]
    drafter = draft_table is not None and ModelDrafter(ToyModel(draft_table, slots), depth, vocab, confidences=True)
    accepted = proposed = 0
    while live := [i for i, text in enumerate(texts) if len(text) < len(PROMPT) + new_tokens]:
        proposals = [[] for _ in live]
        if drafter:
            proposals = [
                each.tokens[: len(list(takewhile(least_confidence.__le__, each.confidences)))]
                for each in drafter([job(texts[i], params[i], index=i, depth=depth) for i in live])
            ]
        jobs = [job(texts[i], params[i], index=i, proposals=each) for i, each in zip(live, proposals, strict=True)]
        for outcome in verifier(jobs):
            texts[outcome.epoch] += outcome.tokens
            accepted, proposed = accepted + outcome.accepted, proposed + depth
    return [text[len(PROMPT) :][:new_tokens] for text in texts], accepted / proposed


MIXED = [
    Sampling(prompt_length=len(PROMPT), seed=seed, **options)
    for seed, options in enumerate(
        [
            {},
            {"temperature": 0.7},
            {"temperature": 1.5, "top_k": 3},
            {"temperature": 1.0, "top_p": 0.7},
            {"temperature": 2.0, "min_p": 0.3},
            {"temperature": 1.0, "min_p": 1.0},
            {"temperature": 3.0, "top_k": 6, "top_p": 0.8, "min_p": 0.1},
            {"frequency_penalty": 1.5},
            {"presence_penalty": -2.0},
            {"repetition_penalty": 1.9},
            {"temperature": 1.0, "frequency_penalty": 0.5, "presence_penalty": 1.0, "repetition_penalty": 0.6},
            {"logit_bias": ((4, 2.0), (5, -100.0))},
            {"min_new_tokens": 6, "stop_tokens": (0, 9), "logit_bias": ((0, 100.0),)},
        ]
    )
]


@pytest.mark.parametrize("depth", [1, 4])
@pytest.mark.parametrize("draft", ["self", "good", "bad", "none"])
def test_one_seed_gives_the_plain_text_whatever_the_draft_the_depth_or_the_batch(draft, depth):
    table, expected = logit_table(12), []
    for params in MIXED:
        tokens = list(PROMPT)
        for _ in range(20):
            tokens.append(int(reference.scores(logits_after(table, tokens), params, tokens).argmax()))
        expected.append(tokens[len(PROMPT) :])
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
    exact = sampling_module.sample_and_accept

    def lenient(logits, proposals, noise):
        verdicts = exact(logits, proposals, noise)
        if proposals.shape[1]:
            forgiven = forgives(logits, proposals) & (verdicts[:, -1] == 0)
            verdicts[forgiven, 0], verdicts[forgiven, -1] = proposals[forgiven, 0], 1
        return verdicts

    monkeypatch.setattr(sampling_module, "sample_and_accept", lenient)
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
    (outcome,) = Verifier(ToyModel(table))([job(PROMPT, params, proposals=[9, 5], masks=masks)])
    assert (outcome.accepted, outcome.tokens[0], outcome.logprobs[0].value) == (1, 9, 0.0)
    expected = dict(
        zip([2, 11], (logits_after(table, [*PROMPT, 9])[[2, 11]] / 0.5).log_softmax(0).tolist(), strict=True)
    )
    second = outcome.logprobs[1]
    assert dict(zip(second.top_ids, second.top_values, strict=True)) == pytest.approx(expected, abs=1e-6)
    assert second.value == pytest.approx(expected[outcome.tokens[1]], abs=1e-6)
    assert second.queried_values == [torch.finfo(torch.float32).min]


@pytest.mark.parametrize(("draft_vocab", "target_vocab"), [(16, 12), (12, 16)])
def test_padding_that_only_one_vocabulary_has_is_never_proposed(draft_vocab, target_vocab):
    table = logit_table(draft_vocab)
    table[:, 12:] = 100
    params = Sampling(frequency_penalty=1.0, logit_bias=((target_vocab - 1, 1.0),))
    (outcome,) = ModelDrafter(ToyModel(table), 4, target_vocab)([job([1, target_vocab - 1], params, depth=4)])
    assert len(outcome.tokens) == 4
    assert max(outcome.tokens) < 12


@pytest.mark.parametrize(("decode_rows", "passes"), [(10, ["decode"] * 4), (9, ["extend", *["decode"] * 4])])
def test_a_migrated_draft_catches_up_in_its_first_decode_pass_if_that_has_room(decode_rows, passes):
    model = ToyModel(logit_table(12), decode_rows=decode_rows)
    outcomes = ModelDrafter(model, 4, 12)([job([5, 4, 3, 2, 1], index=index, depth=4) for index in range(2)])
    assert model.passes == passes
    assert outcomes[1].tokens[0] == logits_after(model.table, [5, 4, 3, 2, 1]).argmax()


def test_a_draft_waits_for_the_device_once_after_its_last_step():
    model = ToyModel(logit_table(12))
    waits = {"item", "tolist", "cpu", "numpy", "nonzero", "__bool__", "__int__", "__float__", "__index__"}

    class RecordWaits(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            name = getattr(function, "__name__", "")
            indices = args[1] if name in ("__getitem__", "__setitem__") else ()
            indices = indices if isinstance(indices, tuple) else (indices,)
            if name in waits or any(getattr(index, "dtype", None) is torch.bool for index in indices):
                model.passes.append("wait")
            return function(*args, **(kwargs or {}))

    jobs = [job(PROMPT, params, index=i, depth=4, masks=[b"\xff\x0f"]) for i, params in enumerate(MIXED)]
    with RecordWaits():
        ModelDrafter(model, 4, 12, confidences=True)(jobs)
    assert model.passes == [*["decode"] * 4, "wait"]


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
    text = [*PROMPT, *generate(table, None, [Sampling()], 5)[0][0]]
    model = ToyModel(table)
    model.context_length = context_length
    verifier = Verifier(model)
    verifier.pad_when_cheaper(Profile(Curve((1,), (1.0,)), Curve((1,), (1.0,)), context_s, 1, 1.0, 1.0), 2)
    outcomes = verifier([job(PROMPT, index=i, proposals=text[3 : 3 + depth]) for i, depth in enumerate(depths)])
    if depths == [0, 0]:  # that was their prefill, and this is a plain step
        outcomes = verifier([job(PROMPT, index=i, trusted=2) for i in range(2)])
    assert [outcome.tokens for outcome in outcomes] == [text[3 : 4 + depth] for depth in depths]
    assert model.passes[-1] == kind


def test_a_drafter_reports_its_probability_for_each_proposal():
    table = logit_table(12)
    (outcome,) = ModelDrafter(ToyModel(table), 4, 12, confidences=True)([job(PROMPT, depth=3)])
    expected = [logits_after(table, PROMPT + outcome.tokens[:at]).softmax(0).max().item() for at in range(3)]
    assert outcome.confidences == pytest.approx(expected)
