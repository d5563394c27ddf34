"""The sampler against the slow reference, with a table of logits for a model."""

import random
from itertools import product

import numpy as np
import pytest
import torch
from msgspec.structs import replace
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from sgl_kernel_nebula import floors, masks, penalties
from sgl_kernel_nebula.sampling import NO_PROPOSAL, noise_key
from sglang_nebula.protocol.sampling import LogprobQuery, Sampling
from sglang_nebula.sampling import sampler as sampler_module
from sglang_nebula.sampling.noise import noise_keys
from sglang_nebula.sampling.rows import SamplingRows
from support import reference

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
PROMPT = [1, 2, 3]
VOCAB = 12
LOWEST = torch.finfo(torch.float32).min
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
            {"temperature": 2.0, "top_k": 1 << 30},
            {"top_k": 2, "top_p": 0.1},
            {"frequency_penalty": 1.5},
            {"presence_penalty": -2.0},
            {"repetition_penalty": 1.9},
            {"temperature": 1.0, "frequency_penalty": 0.5, "presence_penalty": 1.0, "repetition_penalty": 0.6},
            {"logit_bias": ((4, 2.0), (5, -100.0))},
            {"logit_bias": ((7, 3.0),), "repetition_penalty": 1.5, "logprobs": LogprobQuery(top=2)},
            {"min_new_tokens": 6, "stop_tokens": (0, 9), "logit_bias": ((0, 100.0),)},
            {"min_new_tokens": 9, "stop_tokens": (1, 2, 3, 8, 11), "temperature": 1.0},
        ]
    )
]
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # the interpreter's numpy, on infinities


def model(vocab=VOCAB, seed=0, scale=2.0):
    """Logits by the last two tokens."""
    return torch.randn(vocab, vocab, vocab, generator=torch.Generator().manual_seed(seed)) * scale


def drafts(table):
    return {"self": table, "good": table + model(len(table), seed=1, scale=0.8), "bad": -table, "none": None}


def logits_along(table, texts, proposals):
    """After each text, and after each of its proposals."""
    tokens = torch.cat([torch.tensor([text[-2:] for text in texts]), proposals.cpu().clamp(min=0)], dim=1)
    return table[tokens[:, :-1], tokens[:, 1:]].to(DEVICE)


def no_proposals(size):
    return torch.empty((size, 0), dtype=torch.int64, device=DEVICE)


def assigned(params, vocab=VOCAB, outputs=None):
    state = SamplingRows(len(params) - 1, vocab, DEVICE)
    state.assign(list(range(len(params))), params, outputs or [[] for _ in params])
    return state


def continuation(table, params, text, count):
    tokens = list(text)
    for _ in range(count):
        tokens.append(int(reference.scores(table[tokens[-2], tokens[-1]], params, tokens).argmax()))
    return tokens[len(text) :]


def propose(state, table, rows, texts, depth, assumed=None):
    sampler, proposals = state.sampler(rows, list(map(len, texts)), assumed=assumed), no_proposals(len(rows))
    for _ in range(depth):
        tokens = sampler.sample(logits_along(table, texts, proposals)[:, -1:], proposals)[:, :1]
        proposals = torch.cat([proposals, tokens], dim=1)
    return proposals


def verify(state, table, rows, texts, proposals):
    sampler = state.sampler(rows, list(map(len, texts)))
    verdicts = sampler.sample(logits_along(table, texts, proposals), proposals)
    sampler.commit(verdicts)
    return [tokens[: accepted + 1] for *tokens, accepted in verdicts.tolist()]


def generate(table, draft_table, params, new_tokens, depth):
    """Each request's tokens, and whether every proposal was accepted."""
    target, drafter = assigned(params, len(table)), assigned(params, len(table))
    texts, all_accepted = [list(PROMPT) for _ in params], True
    while rows := [row for row, text in enumerate(texts) if len(text) < len(PROMPT) + new_tokens]:
        batch = [texts[row] for row in rows]
        proposals = propose(drafter, draft_table, rows, batch, 0 if draft_table is None else depth)
        runs = verify(target, table, rows, batch, proposals)
        drafter.count(rows, runs)
        for text, run in zip(batch, runs, strict=True):
            text += run
            all_accepted &= len(run) == depth + 1
    return [text[len(PROMPT) :][:new_tokens] for text in texts], all_accepted


@pytest.mark.parametrize("depth", [1, 4])
@pytest.mark.parametrize("draft", ["self", "good", "bad", "none"])
def test_one_seed_gives_the_plain_text_whatever_the_draft_the_depth_or_the_batch(draft, depth):
    table = model()
    expected = [continuation(table, params, PROMPT, 20) for params in MIXED]
    texts, all_accepted = generate(table, drafts(table)[draft], MIXED, 20, depth)
    assert texts == expected
    assert [generate(table, drafts(table)[draft], [params], 20, depth)[0][0] for params in MIXED] == expected
    assert all_accepted == (draft == "self"), "a drafter applies the request's settings as the target does"


def test_the_kernels_give_the_plain_text_too(monkeypatch):
    monkeypatch.setattr(penalties, "penalize_torch", penalties.penalize_triton)
    monkeypatch.setattr(masks, "mask_torch", masks.mask_triton)
    monkeypatch.setattr(floors, "floors_torch", floors.floors_triton)
    table = model()
    texts, _ = generate(table, drafts(table)["good"], MIXED, 8, 2)
    assert texts == [continuation(table, params, PROMPT, 8) for params in MIXED]


@pytest.mark.parametrize("seed", range(4))
def test_rows_that_change_hands_keep_nothing_of_their_last_request(seed):
    rng, table, state, held = random.Random(seed), model(), SamplingRows(7, VOCAB, DEVICE), {}
    for _ in range(80):
        for row in rng.sample(range(8), rng.randrange(2)):
            state.release(row)
            held.pop(row, None)
        rows = rng.sample(range(8), rng.randrange(3))
        params = [replace(rng.choice(MIXED), seed=rng.getrandbits(63)) for _ in rows]
        outputs = [rng.choices(range(VOCAB), k=rng.randrange(8)) for _ in rows]
        state.assign(rows, params, outputs)
        held |= {row: (each, PROMPT + output) for row, each, output in zip(rows, params, outputs, strict=True)}
        if not (rows := rng.sample(list(held), rng.randint(0, len(held)))):
            continue
        texts = [held[row][1] for row in rows]
        expected = [continuation(table, *held[row], rng.randint(1, 4)) for row in rows]
        # Chains of every length, which end in padding or in a wrong proposal.
        chains = [[*run[:-1], rng.choice([NO_PROPOSAL, (run[-1] + 1) % VOCAB])] for run in expected]
        proposals = torch.tensor([(chain + [NO_PROPOSAL] * 3)[:4] for chain in chains], device=DEVICE)
        assert verify(state, table, rows, texts, proposals) == expected
        for text, run in zip(texts, expected, strict=True):
            text += run


def test_assumed_tokens_count_for_their_own_batch_only():
    table, rows, state = model(), list(range(len(MIXED))), assigned(MIXED)
    for assumed in ([[row % VOCAB, 5, 5][: row % 4] for row in rows], [[] for _ in rows]):
        texts = [PROMPT + each for each in assumed]
        expected = [continuation(table, params, text, 6) for params, text in zip(MIXED, texts, strict=True)]
        assert propose(state, table, rows, texts, 6, assumed).tolist() == expected


def test_a_batchs_keys_equal_the_kernels_keys():
    seeds, positions = [0, 1, -1, 2**63 - 1, 2**63, 2**70 + 5], [0, 1, 4095, 2**40]
    keys = noise_keys(np.array([seed % 2**64 for seed in seeds], np.uint64), np.array([positions] * len(seeds)))
    assert keys.tolist() == [[noise_key(seed, position) for position in positions] for seed in seeds]
    params = [Sampling(temperature=5.0, seed=seed) for seed in seeds]
    assert generate(model(), None, params, 8, 0)[0] == [continuation(model(), each, PROMPT, 8) for each in params]


def bitmask(*tokens, size=4):
    return sum(1 << token for token in tokens).to_bytes(size, "little")


@pytest.mark.parametrize("params", [Sampling(), Sampling(temperature=1.0, top_p=0.5, logit_bias=((0, 100.0),))])
@pytest.mark.parametrize("in_steps", [False, True])
def test_masks_bind_at_their_own_offsets_and_requests(params, in_steps):
    grammars = {2: [bitmask(9), bitmask(2, 11, 20)], 1: [], 0: [bitmask(3, size=1)]}
    sampler = assigned([params] * 4).sampler([3, 2, 1, 0], [3] * 4, grammars)
    logits, proposals = torch.randn(4, 3, VOCAB, device=DEVICE), torch.ones((4, 2), dtype=torch.int64, device=DEVICE)
    for start, end in [(0, 1), (1, 2), (2, 3)] if in_steps else [(0, 3)]:
        sampler.sample(logits[:, start:end], proposals[:, : end - 1])
    allowed = [[column.isfinite().nonzero().flatten().tolist() for column in request] for request in logits]
    free = list(range(VOCAB))
    assert allowed == [[[3], free, free], [free] * 3, [[9], [2, 11], free], [free] * 3]


def read_logprobs(sampler, logits, verdicts):
    tables = sampler.logprobs(logits, verdicts)
    assert tables.to_host() is None
    if DEVICE.type == "cuda":
        torch.cuda.synchronize()
    return tables.read()


def test_logprobs_follow_penalties_and_temperature_but_not_filters():
    queries = [LogprobQuery(), None, LogprobQuery(3, (7, 0)), LogprobQuery(1, (4,), tempered=False), LogprobQuery(99)]
    table, rows, texts = model(), list(range(5)), [PROMPT] * 5
    params = [Sampling(3, 0.5 * row, top_k=2, frequency_penalty=1.0, logprobs=queries[row]) for row in rows]
    proposals = torch.tensor([[4, 4]] * 5, device=DEVICE)
    sampler, logits = assigned(params).sampler(rows, [3] * 5), logits_along(table, texts, proposals)
    verdicts = sampler.sample(logits, proposals)
    answers = read_logprobs(sampler, logits, verdicts)
    assert {row: len(each) for row, each in answers.items()} == {0: 3, 2: 3, 3: 3, 4: 3}
    for row, offset in product(answers, range(3)):
        query, answer, tokens = queries[row], answers[row][offset], PROMPT + [4] * offset
        adjusted = reference.adjust(table[tokens[-2], tokens[-1]], params[row], tokens)
        expected = (adjusted / (params[row].temperature if row and query.tempered else 1)).log_softmax(0)
        assert answer.value == pytest.approx(expected[int(verdicts[row, offset])].item(), abs=1e-5)
        assert answer.top_ids == expected.argsort(descending=True)[: query.top].tolist()
        assert answer.top_values == pytest.approx(expected[answer.top_ids].tolist(), abs=1e-5)
        assert answer.queried_values == pytest.approx(expected[list(query.token_ids)].tolist(), abs=1e-5)


def test_a_forbidden_or_unknown_token_has_the_lowest_finite_logprob():
    state = assigned([Sampling(logprobs=LogprobQuery(token_ids=(3, VOCAB))), Sampling(temperature=1.0)])
    sampler, logits = state.sampler([0], [3], {0: [bitmask(9)]}), torch.randn(1, 1, VOCAB, device=DEVICE)
    verdicts = sampler.sample(logits, no_proposals(1))
    (answer,) = read_logprobs(sampler, logits, verdicts)[0]
    assert (answer.value, answer.top_ids, answer.queried_values) == (0.0, [], [LOWEST, LOWEST])
    assert state.sampler([1], [3]).logprobs(logits, verdicts) is None


def test_ids_beyond_a_drafters_vocabulary_are_ignored():
    biases = ((VOCAB, 9.0), (-1, 9.0), (2, 1.0))
    params = Sampling(frequency_penalty=1.0, logit_bias=biases, min_new_tokens=9, stop_tokens=(VOCAB + 9, 3))
    state = assigned([params] * 2, outputs=[[VOCAB, 1]] * 2)
    state.count([0, 1], [[VOCAB + 1, 1]] * 2)
    logits = torch.zeros(2, 1, VOCAB, device=DEVICE)
    sampler = state.sampler([0, 1], [6, 6], assumed=[[VOCAB + 2, 4]] * 2)
    sampler.sample(logits, torch.tensor([[VOCAB + 3], [NO_PROPOSAL]], device=DEVICE))
    assert logits[:, 0].tolist() == [[0, -2, 1, -torch.inf, -1, *[0] * 7]] * 2


def test_rows_may_be_used_in_and_out_of_inference_mode():
    with torch.inference_mode():
        state = assigned(MIXED)
    state.assign(list(range(len(MIXED))), MIXED, [[1]] * len(MIXED))
    state.count([9], [[2]])


class Operations(TorchDispatchMode):
    """Records each operation's name and arguments, and the bytes of its result."""

    def __init__(self):
        super().__init__()
        self.calls, self.largest_bytes = [], 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.calls.append((function.overloadpacket.__name__, args))
        result = function(*args, **(kwargs or {}))
        self.largest_bytes = max(self.largest_bytes, getattr(result, "nbytes", 0))
        return result


class RefuseReads(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        assert getattr(function, "__name__", "") not in {"tolist", "numpy", "cpu", "__array__"}
        return function(*args, **(kwargs or {}))


@pytest.fixture
def as_on_a_gpu(monkeypatch):
    """The kernel's twin in torch stands for it. A CPU's own argmax reads its logits, which are on the host."""
    monkeypatch.setattr("sgl_kernel_nebula.sampling.greedy_on_cpu", lambda *args: None)


def whole_round(params, vocab, output_length=5, grammar=True):
    """The operations of everything that a worker does, up to the point where it waits."""
    rows, state = list(range(len(params))), SamplingRows(1024, vocab, DEVICE)
    logits = torch.randn(len(rows), 3, vocab, device=DEVICE)
    proposals = torch.ones((len(rows), 2), dtype=torch.int64, device=DEVICE)
    with Operations() as operations, RefuseReads():
        state.assign(rows, params, [[1] * output_length] * len(rows))
        state.count(rows, [[2]] * len(rows))
        grammars = {row: [bitmask(1, 2)] for row in rows if grammar}
        sampler = state.sampler(rows, [4] * len(rows), grammars, [[3]] * len(rows))
        verdicts = sampler.sample(logits, proposals)
        sampler.commit(verdicts)
        if tables := sampler.logprobs(logits, verdicts):
            tables.to_host()
        for row in rows:
            state.release(row)
    return operations


def test_nothing_waits_for_the_device():
    waits = {"_local_scalar_dense", "item", "is_nonzero", "equal", "nonzero", "masked_select", "repeat_interleave"}
    for name, args in whole_round(MIXED, 300).calls:
        assert name not in waits
        assert not name.startswith(("index_put", "_unique", "unique", "bincount"))
        assert name != "index" or all(index is None or index.dtype == torch.int64 for index in args[1])


def test_the_number_of_operations_grows_with_neither_the_batch_nor_the_output():
    assert len(whole_round(MIXED, 300).calls) == len(whole_round(MIXED * 8, 300, output_length=500).calls)


def test_a_greedy_batch_runs_only_the_argmax(as_on_a_gpu):
    logits, proposals = torch.zeros(4, 3, VOCAB, device=DEVICE), torch.ones((4, 2), dtype=torch.int64, device=DEVICE)
    with Operations() as bare:
        sampler_module.sample_and_accept(logits, proposals, None)
    ours = whole_round([Sampling(prompt_length=3, seed=7, stop_tokens=(1,))] * 4, VOCAB, grammar=False)
    assert [name for name, _ in ours.calls] == [name for name, _ in bare.calls]


@pytest.mark.parametrize("options", [{"top_p": 0.9}, {"top_k": 50}, {"top_k": 4000, "top_p": 0.9}, {"min_p": 0.1}])
def test_no_filter_sorts_the_vocabulary(options):
    for name, args in whole_round([Sampling(temperature=1.0, **options)], 5000, grammar=False).calls:
        assert name not in {"sort", "argsort", "kthvalue", "median"}
        assert name != "topk" or args[0].shape[-1] < 5000 / 5


def test_tables_have_room_only_for_the_requests_that_need_them():
    vocab, params = 10_000, Sampling(presence_penalty=1.0, logit_bias=((1, 1.0),), min_new_tokens=1, stop_tokens=(2,))
    with Operations() as operations:
        state = SamplingRows(1024, vocab, DEVICE)
        for row in range(0, 1024, 4):
            state.assign([row, row + 1, 1024], [params, Sampling(temperature=1.0), params], [[1]] * 3)
            state.release(row)
    assert operations.largest_bytes == 2 * vocab * 4
