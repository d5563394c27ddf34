"""The passes that a GPU would run, through SGLang's own graph runner and attention backends, on a CPU."""

import pkgutil
import random
from itertools import count

import pytest
import torch
import transformers
from sglang.srt.model_executor.forward_batch_info import ForwardMode
from sglang.srt.model_executor.runner.decode_cuda_graph_runner import DecodeCudaGraphRunner
from sglang.srt.runtime_context import get_context
from sglang.srt.speculative import spec_info

from sglang_nebula.compat.algorithm import NAME, algorithm_flags
from sglang_nebula.compat.heads import tap_exit
from sglang_nebula.compat.loading import load_runner
from sglang_nebula.compat.model import SrtModel
from sglang_nebula.heads.format import Base, HeadError, PredictorConfig, PredictorShape
from sglang_nebula.heads.length import LengthPredictor
from sglang_nebula.heads.storage import mark_tokens, save_head
from sglang_nebula.launch.supported import MAX_DEPTH
from sglang_nebula.protocol.sampling import Sampling
from sglang_nebula.worker.model import Segment, decode_segments
from sglang_nebula.worker.sequences import Sequence
from support import gpu_stand_ins
from support.gpu_stand_ins import BACKENDS
from support.models import VOCAB, teacher_forced

pytestmark = [
    pytest.mark.skipif(torch.cuda.is_available(), reason="a GPU runs the real thing in test_on_gpu"),
    pytest.mark.filterwarnings("ignore::RuntimeWarning"),
]
PREFIXES = [7, 20, 1]  # three requests, which a graph pads to four


@pytest.fixture(scope="module")
def runner(models):
    sizes = {"max_total_tokens": 512, "max_running_requests": 4, "context_length": 64, "cuda_graph_bs_decode": [4]}
    flags = {"model_path": models.llama, "device": "cpu", "mem_fraction_static": 0.99, "log_level": "error"}
    return load_runner(flags | sizes | algorithm_flags(MAX_DEPTH))


@pytest.fixture
def gpu_model(runner, monkeypatch):
    """Prefills three requests into shuffled slots, then switches to a GPU backend."""
    gpu_stand_ins.install(monkeypatch)

    def build(backend, depth, *, graphs, is_target, with_decode=False):
        rng, rows = random.Random(depth), count(1)
        slots = iter(rng.sample(range(1, 513), 192))
        sequences = [
            Sequence(next(rows), Sampling(), rng.choices(range(1000), k=64), [next(slots) for _ in range(64)])
            for _ in PREFIXES
        ]
        prefills = [Segment(each, 0, each.tokens[:end]) for each, end in zip(sequences, PREFIXES, strict=True)]
        SrtModel(runner, depth).extend(prefills, score=False)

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
        return SrtModel(runner, depth), sequences

    with torch.no_grad():
        yield build


def assert_logits(models, logits, sequence, start):
    expected = teacher_forced(models.llama, sequence.tokens[: start + len(logits)])[start:]
    torch.testing.assert_close(logits, expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize("graphs", [False, True], ids=["eager", "graph"])
@pytest.mark.parametrize(
    ("backend", "depth"),
    [*((name, depth) for name in ("fa3", "flashinfer") for depth in range(1, MAX_DEPTH + 1)), ("triton", 4)],
)
def test_verify_gives_the_models_logits_at_every_width(models, runner, gpu_model, backend, depth, graphs):
    model, sequences = gpu_model(backend, depth, graphs=graphs, is_target=True)
    lengths = [depth + 1, 1, depth]
    segments = [
        Segment(each, start, each.tokens[start : start + length])
        for each, start, length in zip(sequences, PREFIXES, lengths, strict=True)
    ]
    logits = model.verify(segments)
    assert logits.shape[:2] == (3, depth + 1)
    for row, (sequence, start, tokens) in zip(logits, segments, strict=True):
        assert_logits(models, row[: len(tokens)], sequence, start)
    if graphs:
        assert runner.decode_cuda_graph_runner.backend.replays == 1
    if graphs and backend == "flashinfer":
        (wrapper,) = runner.attn_backend.prefill_cuda_graph_metadata[4]
        assert wrapper.host_bounds.tolist()[:4] == wrapper.bounds[:4]


@pytest.mark.parametrize("graphs", [False, True], ids=["eager", "graph"])
@pytest.mark.parametrize("backend", BACKENDS)
def test_a_target_decodes_unequal_chains_between_verifications(models, runner, gpu_model, backend, graphs):
    model, sequences = gpu_model(backend, 2, graphs=graphs, is_target=True, with_decode=True)
    starts = PREFIXES
    for lengths in ([3, 3, 3], [1, 2, 1], [3, 3, 3], [1, 1, 1]):
        segments = [
            Segment(each, start, each.tokens[start : start + length])
            for each, start, length in zip(sequences, starts, lengths, strict=True)
        ]
        logits = model.verify(segments) if lengths[0] == 3 else decode_segments(model, segments).split(lengths)
        for rows, segment in zip(logits, segments, strict=True):
            assert_logits(models, rows, segment.sequence, segment.start)
        starts = [start + length for start, length in zip(starts, lengths, strict=True)]
    if graphs:
        assert runner.decode_cuda_graph_runner.backend.replays == 2
        with model._decoding():
            plain = runner.decode_cuda_graph_runner
        assert (plain.capture_forward_mode, plain.backend.replays) == (ForwardMode.DECODE, 2)


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_draft_replays_decode_graphs_also_when_it_is_two_tokens_behind(models, runner, gpu_model, backend):
    model, (behind, level, _) = gpu_model(backend, 4, graphs=True, is_target=False)
    logits = model.decode([behind, behind, level], [7, 8, 20], torch.tensor([*behind.tokens[7:9], level.tokens[20]]))
    assert_logits(models, logits[:2], behind, 7)
    assert_logits(models, logits[2:], level, 20)
    for position in (9, 10, 11):
        assert_logits(
            models, model.decode([behind], [position], torch.tensor([behind.tokens[position]])), behind, position
        )
    assert runner.decode_cuda_graph_runner.backend.replays == 4
    if backend == "flashinfer":
        (wrapper,) = runner.attn_backend.decode_cuda_graph_metadata[4]
        assert len(set(wrapper.plan_buffers[-4:])) == 4, "a step overwrote a plan that may not be uploaded yet"


def test_the_graph_hooks_answer_only_for_us_and_are_still_needed(runner):
    ours, ngram = (spec_info.SpeculativeAlgorithm.from_string(name) for name in (NAME, "NGRAM"))
    create = spec_info.create_dummy_verify_input
    for width in range(2, MAX_DEPTH + 2):
        warm_up = create(ours, torch.ones(1), width, False)
        assert (warm_up.is_verify_input(), warm_up.num_tokens_per_req, warm_up.custom_mask) == (True, width, None)
    assert type(create(ngram, torch.ones(1), 5, False)).__name__ == "NgramVerifyInput"
    assert create.__wrapped__(ours, torch.ones(1), 5, False) is None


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

    model, sequences = gpu_model("fa3", 4, graphs=True, is_target=True)
    model.verify([Segment(each, at, each.tokens[at : at + 5]) for each, at in zip(sequences, PREFIXES, strict=True)])
    for each, at in zip(sequences, PREFIXES, strict=True):
        states = reference(torch.tensor([each.tokens[: at + 5]]), output_hidden_states=True).hidden_states[1][0]
        expected = predictor.ends_within(states)
        assert len(expected.unique()) > 1
        assert hints._by_slot[each.slots[: at + 5]].tolist() == expected.tolist()
