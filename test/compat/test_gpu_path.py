"""The passes that a GPU would run, through SGLang's own graph runner and attention backends, on a CPU."""

import pkgutil
import random
from types import SimpleNamespace
from typing import NamedTuple

import pytest
import torch
import transformers
from sglang.srt.model_executor.forward_batch_info import ForwardMode
from sglang.srt.model_executor.runner.decode_cuda_graph_runner import DecodeCudaGraphRunner
from sglang.srt.runtime_context import get_context
from sglang.srt.speculative import spec_info

from sglang_nebula.compat.algorithm import NAME
from sglang_nebula.compat.heads import tap_exit
from sglang_nebula.compat.loading import load_second_model
from sglang_nebula.compat.model import SrtModel
from sglang_nebula.compat.speculative_worker import SpeculativeWorker
from sglang_nebula.draft.model_proposer import ModelProposer
from sglang_nebula.heads.format import Base, HeadError, PredictorConfig, PredictorShape
from sglang_nebula.heads.hints import LengthHints
from sglang_nebula.heads.length import LengthPredictor
from sglang_nebula.heads.storage import mark_tokens, save_head
from sglang_nebula.launch.supported import MAX_DEPTH
from sglang_nebula.policy.costs import Curve, Profile
from sglang_nebula.policy.worker.slots import Row
from sglang_nebula.protocol.rounds import PROMISED, Chain
from sglang_nebula.protocol.sampling import LogprobQuery, Sampling
from sglang_nebula.target.verifier import UNREAD, Rounds, Verifier
from sglang_nebula.worker.model import Segments, Verdicts
from support import gpu_stand_ins
from support.gpu_stand_ins import BACKENDS
from support.host_work import HostWork
from support.models import VOCAB, teacher_forced
from support.toy import draft_request, drafts_of, job_for, lookahead_for, row_of

pytestmark = [
    pytest.mark.skipif(torch.cuda.is_available(), reason="a GPU runs the real thing in test_on_gpu"),
    pytest.mark.filterwarnings("ignore::RuntimeWarning"),
]
PREFIXES = [7, 20, 1]  # three requests, which a graph pads to four


class Text(NamedTuple):
    row: Row
    tokens: list[int]


def segments_of(texts, starts, widths, padded_to=0):
    chains = [text.tokens[start : start + width] for text, start, width in zip(texts, starts, widths, strict=True)]
    chains = [chain + [0] * (padded_to - len(chain)) for chain in chains]
    tokens = torch.tensor([token for chain in chains for token in chain])
    return Segments([text.row.index for text in texts], list(starts), list(map(len, chains)), tokens)


@pytest.fixture
def gpu_model(runner, monkeypatch):
    """Prefills three requests into shuffled slots, then switches to a GPU backend."""
    gpu_stand_ins.install(monkeypatch)

    def build(backend, depth, *, graphs, is_target, with_decode=False):
        rng = random.Random(depth)
        slots = rng.sample(range(1, 513), 192)
        texts = [Text(Row(row + 1, slots[row::3]), rng.choices(range(1000), k=64)) for row in range(3)]
        on_cpu = SrtModel(runner, depth)
        on_cpu.map_slots([text.row for text in texts])
        on_cpu.extend(segments_of(texts, [0] * 3, PREFIXES))

        width = depth + 1 if is_target else None
        get_context().override("test", speculative_num_draft_tokens=width, speculative_num_steps=width and depth)
        algorithm = spec_info.SpeculativeAlgorithm.from_string(NAME if is_target else None)
        monkeypatch.setattr(runner, "spec_algorithm", algorithm)
        backend_class = pkgutil.resolve_name(BACKENDS[backend])
        monkeypatch.setattr(runner, "_get_attention_backend", lambda: backend_class(runner))
        monkeypatch.setattr(runner, "attn_backend", backend_class(runner))
        if graphs:
            monkeypatch.setattr(ForwardMode, "is_cpu_graph", ForwardMode.is_cuda_graph)
            monkeypatch.setattr(runner, "decode_cuda_graph_runner", DecodeCudaGraphRunner(runner))
        if graphs and with_decode:
            capture = lambda: setattr(runner, "decode_cuda_graph_runner", DecodeCudaGraphRunner(runner))  # noqa: E731
            monkeypatch.setattr(runner, "init_decode_cuda_graph", capture)
        return SrtModel(runner, depth), texts

    with torch.no_grad():
        yield build


def assert_logits(models, logits, text, start):
    expected = teacher_forced(models.llama, text.tokens[: start + len(logits)])[start:]
    torch.testing.assert_close(logits, expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize("graphs", [False, True], ids=["eager", "graph"])
@pytest.mark.parametrize(
    ("backend", "depth"),
    [*((name, depth) for name in ("fa3", "flashinfer") for depth in range(1, MAX_DEPTH + 1)), ("triton", 4)],
)
def test_verify_gives_the_models_logits_at_every_width(models, runner, gpu_model, backend, depth, graphs):
    model, texts = gpu_model(backend, depth, graphs=graphs, is_target=True)
    lengths = [depth + 1, 1, depth]
    logits = model.verify(segments_of(texts, PREFIXES, lengths, padded_to=depth + 1))
    assert logits.shape[:2] == (3, depth + 1)
    for rows, text, start, length in zip(logits, texts, PREFIXES, lengths, strict=True):
        assert_logits(models, rows[:length], text, start)
    if graphs:
        assert runner.decode_cuda_graph_runner.backend.replays == 1
    if graphs and backend == "flashinfer":
        (wrapper,) = runner.attn_backend.prefill_cuda_graph_metadata[4]
        assert wrapper.host_bounds.tolist()[:4] == wrapper.bounds[:4]


@pytest.mark.parametrize("graphs", [False, True], ids=["eager", "graph"])
@pytest.mark.parametrize("backend", BACKENDS)
def test_a_target_decodes_unequal_chains_between_verifications(models, runner, gpu_model, backend, graphs):
    model, texts = gpu_model(backend, 2, graphs=graphs, is_target=True, with_decode=True)
    starts = PREFIXES
    for lengths in ([3, 3, 3], [1, 2, 1], [2, 2, 2], [3, 3, 3], [1, 1, 1]):
        segments = segments_of(texts, starts, lengths)
        logits = model.verify(segments) if lengths[0] > 1 else model.decode(segments).split(lengths)
        for rows, text, start in zip(logits, texts, starts, strict=True):
            assert_logits(models, rows, text, start)
        starts = [start + length for start, length in zip(starts, lengths, strict=True)]
    if graphs:
        assert runner.decode_cuda_graph_runner.backend.replays == 2
        with model._decoding:
            plain = runner.decode_cuda_graph_runner
        assert (plain.capture_forward_mode, plain.backend.replays) == (ForwardMode.DECODE, 2)
        with model._verifying[2][0]:
            narrow = runner.decode_cuda_graph_runner
        assert (narrow.captured_req_width, narrow.backend.replays) == (2, 1)
    if graphs and backend == "flashinfer":
        (wrapper,) = runner.attn_backend.prefill_cuda_graph_metadata[4]
        assert len(set(wrapper.plan_buffers[-2:])) == 2, "a pass overwrote a plan that may not be uploaded yet"


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_draft_replays_decode_graphs_also_when_it_is_two_tokens_behind(models, runner, gpu_model, backend):
    model, (behind, level, _) = gpu_model(backend, 4, graphs=True, is_target=False)
    logits = model.decode(segments_of([behind, level], [7, 20], [2, 1]))
    assert_logits(models, logits[:2], behind, 7)
    assert_logits(models, logits[2:], level, 20)
    for position in (9, 10, 11):
        assert_logits(models, model.decode(segments_of([behind], [position], [1])), behind, position)
    assert runner.decode_cuda_graph_runner.backend.replays == 4
    if backend == "flashinfer":
        (wrapper,) = runner.attn_backend.decode_cuda_graph_metadata[4]
        assert len(set(wrapper.plan_buffers[-4:])) == 4, "a step overwrote a plan that may not be uploaded yet"


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_draft_model_beside_a_target_replays_decode_graphs_of_its_own(models, runner, gpu_model, backend):
    target, texts = gpu_model(backend, 2, graphs=True, is_target=True)
    flags = {"model_path": models.llama_draft, "device": "cpu", "mem_fraction_static": 0.99, "context_length": 64}
    flags |= {"max_total_tokens": 512, "cuda_graph_bs_decode": [4]}
    second, scope = load_second_model(SimpleNamespace(server_args=flags, ranks=1, pool_tokens=512), "draft", "")
    with scope():
        draft = SrtModel(second, 2)
        draft.map_slots([Row(text.row.index, text.row.slots) for text in texts])
        draft.extend(segments_of(texts, [0] * 3, PREFIXES))
        second.attn_backend = pkgutil.resolve_name(BACKENDS[backend])(second)
        second.decode_cuda_graph_runner = graphs = DecodeCudaGraphRunner(second)
    for step in range(2):
        with scope():
            logits = draft.decode(segments_of(texts[:1], [7 + step], [1]))
        expected = teacher_forced(models.llama_draft, texts[0].tokens[: 8 + step])[-1:]
        torch.testing.assert_close(logits, expected, atol=1e-3, rtol=0)
        assert_logits(models, target.verify(segments_of(texts[:1], [7 + 3 * step], [3]))[0], texts[0], 7 + 3 * step)
    assert (graphs.capture_forward_mode, graphs.backend.replays) == (ForwardMode.DECODE, 2)
    assert runner.decode_cuda_graph_runner.backend.replays == 2


@pytest.mark.parametrize("graphs", [False, True], ids=["eager", "graph"])
@pytest.mark.parametrize("backend", BACKENDS)
def test_a_verification_can_start_where_the_device_says(models, gpu_model, backend, graphs):
    model, texts = gpu_model(backend, 2, graphs=graphs, is_target=True)
    shifts = [2, 0, 1]
    segments = segments_of(texts, PREFIXES, [3] * 3)._replace(starts=list(map(int.__sub__, PREFIXES, shifts)))
    for rows, text, start in zip(model.verify(segments, torch.tensor(shifts)), texts, PREFIXES, strict=True):
        assert_logits(models, rows, text, start)


def test_one_graph_drafts_a_whole_round_as_single_passes_do(runner, gpu_model):
    model, (sampled, greedy, _) = gpu_model("fa3", 2, graphs=True, is_target=False)
    proposer, replays = ModelProposer(model, 2, VOCAB, confidences=True), []
    whole_rounds, single_passes = proposer._replay, runner.decode_cuda_graph_runner.backend
    for proposer._replay in (None, whole_rounds):
        drafts, single_passes.replays = [], 0
        noisy = Sampling(temperature=1.5, top_k=5, seed=3)
        requests = draft_request(sampled.tokens[:8], noisy), draft_request(greedy.tokens[:22])
        for outcomes, depth in [((), 2), ((), 1), ([(1, 0), (0, 2), (1, 1)], 2)]:
            first = lookahead_for(requests[0], outcomes, index=20, room=30, start=7, depth=depth, assumed=[9])
            second = job_for(requests[1], start=20, depth=depth)
            first.row, second.row = sampled.row, greedy.row
            drafts += drafts_of(proposer, [first, second])
        replays.append(drafts)
    assert [tokens for tokens, _ in replays[1]] == [tokens for tokens, _ in replays[0]]
    for (_, captured), (_, eager) in zip(*reversed(replays), strict=True):
        assert captured == pytest.approx(eager, abs=1e-4)
    assert (whole_rounds.__self__._graphs.replays, single_passes.replays) == (3, 0)


def test_a_graph_starts_a_queued_draft_from_verdicts_that_the_host_has_not_read(runner, gpu_model):
    model, texts = gpu_model("fa3", 2, graphs=True, is_target=False)
    proposer, noisy = ModelProposer(model, 2, VOCAB, confidences=True), Sampling(temperature=1.5, top_k=5, seed=3)
    graphs, drafts = proposer._replay, []
    for proposer._replay in (None, graphs):
        jobs, lines = [], []
        for text, length, accepted in zip(texts, (6, 19, 2), (2, 1, 0), strict=True):
            assumed = text.tokens[length : length + 2] if accepted else []
            request = draft_request(text.tokens[:length], noisy if accepted else None)
            jobs.append(job_for(request, start=length + len(assumed) - 1, assumed=assumed, depth=2))
            jobs[-1].row, jobs[-1].verdict = text.row, 2 - len(lines)
            lines.insert(0, [*assumed[:accepted], 77, *[0] * (2 - accepted), accepted])
        on_device = torch.tensor(lines)
        with HostWork(runner) as work, pytest.MonkeyPatch.context() as patch:
            replay = graphs.__self__._graphs.replay
            patch.setattr(graphs.__self__._graphs, "replay", work.as_one_launch("graph", replay))
            pending, _ = proposer.launch_queued(jobs, Verdicts(on_device, on_device.tolist))
        assert (work.waits, work.operations["graph"]) == (([], 1) if proposer._replay else (["tolist"], 0))
        drafts.append(pending.read()[0])
    for (tokens, confidences), (expected, expected_confidences) in zip(*reversed(drafts), strict=True):
        assert (tokens, confidences) == (expected, pytest.approx(expected_confidences, abs=1e-4))


def test_the_graph_hooks_answer_only_for_us_and_are_still_needed(runner):
    ours, ngram = (spec_info.SpeculativeAlgorithm.from_string(name) for name in (NAME, "NGRAM"))
    create = spec_info.create_dummy_verify_input
    for width in range(2, MAX_DEPTH + 2):
        warm_up = create(ours, torch.ones(1), width, False)
        assert (warm_up.is_verify_input(), warm_up.num_tokens_per_req, warm_up.custom_mask) == (True, width, None)
    assert type(create(ngram, torch.ones(1), 5, False)).__name__ == "NgramVerifyInput"
    assert create.__wrapped__(ours, torch.ones(1), 5, False) is None


def test_an_earlier_pass_does_not_let_sglang_change_its_tables_under_a_batch(runner, monkeypatch):
    """With no event from the batch itself, SGLang waits for all of it."""
    monkeypatch.setattr(runner, "shared_read_done_event", "of a draft, or of the calibration")
    worker = SpeculativeWorker(SimpleNamespace(model_runner=runner), SimpleNamespace(sample=id))
    worker.forward_batch_generation(SimpleNamespace(forward_mode=ForwardMode.EXTEND))
    assert worker.last_shared_read_runner.shared_read_done_event is None


EVERY_SETTING = Sampling(
    prompt_length=2,
    temperature=0.8,
    top_k=40,
    top_p=0.9,
    min_p=0.01,
    frequency_penalty=0.5,
    repetition_penalty=1.1,
    logit_bias=((7, 1.0),),
    min_new_tokens=50,
    stop_tokens=(2,),
    logprobs=LogprobQuery(top=2, token_ids=(3,)),
)


def target_steps(model, work, size, sampling):
    """A prefill, plain steps, and chains of each kind."""
    rows, kinds = list(range(1, size + 1)), []
    model.map_slots([row_of(row, 30) for row in rows])
    verifier = Verifier(model, model.decode_rows, LengthHints(LengthPredictor(64, PredictorShape()), 1024))
    masks = {index: [b"\xff" * 9] for index in range(size)} if sampling.logprobs else {}
    prefill, uneven = Segments(rows, [0] * size, [3] * size, torch.ones(3 * size).long()), [[5], [6, 7]] * (size // 2)
    drafts = torch.ones(1, 2).long()

    def step(rows, position, last_tokens, proposals):
        verifier.verify(Rounds(rows, [position] * size, last_tokens, proposals, masks))
        kinds.append(work.modes[-1])

    with work:
        for row in rows:
            verifier.assign(row, sampling, [1])
        verifier.sample(lambda: model.extend(prefill), Rounds(rows, [3] * size, [], [], masks))
        step(rows, 4, [1] * size, [[]] * size)
        step(rows, 5, [UNREAD] * size, [[]] * size)
        step(rows[::-1], 6, [UNREAD, 1] * (size // 2), [[]] * size)
        step(rows, 7, [1] * size, uneven)
        step(rows, 8, [1] * size, [[5] * 4] * size)
        verifier.pad_when_cheaper(Profile(Curve((1,), (1.0,)), Curve((1,), (1.0,)), 1.0, 1, 1.0, 1.0), size)
        step(rows, 9, [1] * size, uneven)
        verifier.verify(Rounds(rows, [9] * size, [1] * size, [[PROMISED]] * size, masks, (drafts, [0] * size)))
        verifier.verify_successor([9] * size, [[Chain(0, 1, [5], [])]] * size)
        for row in rows:
            verifier.release(row)
    assert kinds == [ForwardMode.DECODE] * 4 + [ForwardMode.TARGET_VERIFY] * 2


def drafter_steps(model, work, size, sampling):
    """A draft after a prefill, and then a lookahead."""
    proposer = ModelProposer(model, 4, VOCAB, confidences=True)
    requests = [draft_request(range(9), sampling) for _ in range(size)]
    for start, assumed, outcomes in [(0, [], []), (9, [4, 5], [(2, 0), (1, 1)])]:
        options = {"start": start, "assumed": assumed, "room": 10}
        jobs = [lookahead_for(each, outcomes, index=3 * i + 1, **options) for i, each in enumerate(requests)]
        for job in jobs:
            job.row.slots += range(1, 9)
        with work:
            pending = proposer.launch(jobs)
        for request, (tokens, _) in zip(requests, pending.read()[0][:size], strict=True):
            request.tokens.append(tokens[0])
    assert work.modes == [ForwardMode.EXTEND] + [ForwardMode.DECODE] * 9


@pytest.fixture
def host_work(runner, gpu_model):
    def record(steps, sampling):
        """For 2 requests, and for 32."""
        model, _ = gpu_model("fa3", 4, graphs=False, is_target=steps is target_steps)
        steps(model, HostWork(runner), 2, sampling)  # the first batch of each kind is built at greater cost
        works = HostWork(runner), HostWork(runner)
        for work, size in zip(works, (2, 32), strict=True):
            steps(model, work, size, sampling)
        return works

    return record


@pytest.mark.parametrize("sampling", [Sampling(), EVERY_SETTING], ids=["greedy", "every setting"])
@pytest.mark.parametrize("steps", [target_steps, drafter_steps])
def test_between_passes_nothing_waits_for_the_device_or_is_done_for_each_request(host_work, steps, sampling):
    few, many = host_work(steps, sampling)
    assert (few.waits, many.waits) == ([], [])
    assert many.operations == few.operations
    assert few.operations.total() > 100


@pytest.mark.parametrize(
    ("lapse", "wait"),
    [
        (lambda values: values.tolist(), "tolist"),
        (lambda values: range(values.max()), "_local_scalar_dense"),
        (lambda values: values[values > 0], "index"),
        (lambda values: values[[0, 1]], "a list as an index"),
        (lambda values: torch.tensor([1], device=values.device), "a copy from pageable memory"),
        (lambda values: [torch.zeros(1) for _ in range(len(values))], None),
    ],
)
def test_that_check_catches_each_kind_of_lapse(host_work, monkeypatch, lapse, wait):
    monkeypatch.setattr(SrtModel, "agree", lambda self, values: (lapse(values), values)[1])
    few, many = host_work(drafter_steps, Sampling())
    assert set(many.waits) == {wait} - {None}
    assert (many.operations.total() > few.operations.total()) == (wait is None)


def test_a_targets_graphs_write_the_length_hints_of_its_own_predictor(models, runner, gpu_model, tmp_path):
    """This leaves a hook on the runner, so it comes last."""
    reference, base = transformers.AutoModel.from_pretrained(models.llama), Base("tiny", "llama", 64, 2, VOCAB, 1)
    predictor, mark = LengthPredictor(64, PredictorShape()).eval(), reference.embed_tokens.weight[mark_tokens(base)]
    predictor.cutoffs.copy_(predictor(torch.randn(100, 64)).quantile(0.7, dim=0))
    config = PredictorConfig(base=base, shape=PredictorShape(), precisions=(1,) * 5)
    save_head(tmp_path, config, predictor, mark * 1.1)
    with pytest.raises(HeadError, match="other weights"):
        tap_exit(runner, tmp_path)
    save_head(tmp_path, config, predictor, mark)
    hints = tap_exit(runner, tmp_path)

    model, texts = gpu_model("fa3", 4, graphs=True, is_target=True)
    model.verify(segments_of(texts, PREFIXES, [5] * 3))
    for each, at in zip(texts, PREFIXES, strict=True):
        states = reference(torch.tensor([each.tokens[: at + 5]]), output_hidden_states=True).hidden_states[1][0]
        expected = predictor.ends_within(states)
        assert len(expected.unique()) > 1
        assert hints._by_slot[each.row.slots[: at + 5]].tolist() == expected.tolist()
