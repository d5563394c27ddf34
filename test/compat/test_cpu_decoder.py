"""A decoder's layers as one program, against `transformers` and against SGLang's own `forward`."""

import random
from types import SimpleNamespace

import pytest
import torch
import transformers
from safetensors.torch import load_file

from sglang_nebula.compat.algorithm import algorithm_flags
from sglang_nebula.compat.cpu import decoder
from sglang_nebula.compat.cpu.platform import STOCK_LAYERS
from sglang_nebula.compat.loading import load_second_model
from sglang_nebula.compat.model import SrtModel
from sglang_nebula.policy.worker.slots import Row
from sglang_nebula.worker.model import Segments
from support.models import teacher_forced

pytestmark = [
    pytest.mark.skipif(torch.cuda.is_available(), reason="the CPU platform is not in use"),
    pytest.mark.usefixtures("runner"),
]
LLAMA_3_ROPE = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LLAMA_3_ROPE |= {"original_max_position_embeddings": 16, "rope_theta": 500.0}
TEXT = random.Random(0).choices(range(100), k=60)


def save_model(folder, config_class=transformers.LlamaConfig, dtype=torch.bfloat16, **options):
    """Norms and biases are random too, so that a missing or swapped one shows."""
    shape = {"hidden_size": 64, "intermediate_size": 192, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = config_class(vocab_size=100, num_hidden_layers=2, initializer_range=0.15, **shape | options)
    model = transformers.AutoModelForCausalLM.from_config(config)
    for weight in model.parameters():
        if weight.dim() == 1:
            weight.data += torch.randn_like(weight) * 0.3
    model.to(dtype).save_pretrained(folder)
    return str(folder)


class Loaded:
    """Another runner beside the process's own. It counts the passes that took SGLang's layers."""

    def __init__(self, path):
        flags = {"model_path": path, "device": "cpu", "mem_fraction_static": 0.99, "context_length": 64}
        flags |= algorithm_flags(2)
        plan = SimpleNamespace(server_args=flags | {"max_total_tokens": 1024}, ranks=1, pool_tokens=1024)
        own, self._scope = load_second_model(plan, "test", "")
        with self._scope():
            self.model = SrtModel(own, 2)
        for buffer in (*own.token_to_kv_pool.k_buffer, *own.token_to_kv_pool.v_buffer):
            buffer.fill_(torch.nan)
        self.path, self.module, self.stock_passes = path, own.model, 0
        self.slots = random.Random(1).sample(range(1, 1000), 600)
        self.model.map_slots([Row(row, self.slots[row::4][:60]) for row in (1, 2, 3)])
        layer = own.model.model.layers[0]
        forward = layer.forward

        def counted(*args, **kwargs):
            self.stock_passes += 1
            return forward(*args, **kwargs)

        layer.forward = counted

    @torch.no_grad()
    def check(self, kind, spans, texts=None):
        """`spans` maps a row to its start and width."""
        texts = [(texts or {}).get(row, TEXT[row:])[: start + width] for row, (start, width) in spans.items()]
        starts, widths = map(list, zip(*spans.values(), strict=True))
        tokens = torch.tensor([token for text, start in zip(texts, starts, strict=True) for token in text[start:]])
        with self._scope():
            logits = getattr(self.model, kind)(Segments(list(spans), starts, widths, tokens)).view(-1, 100)
        kept = [1] * len(spans) if kind == "extend" else widths
        expected = torch.cat([teacher_forced(self.path, *each) for each in zip(texts, kept, strict=True)])
        torch.testing.assert_close(logits, expected, rtol=0, atol=5e-5)

    def check_each_kind_of_pass(self):
        self.check("extend", {1: (0, 37), 2: (0, 1), 3: (0, 8)})
        self.check("extend", {3: (8, 17)})
        self.check("decode", {1: (37, 1)})
        self.check("decode", {2: (1, 18), 1: (38, 1), 3: (25, 2)})
        self.check("verify", {3: (27, 3), 1: (39, 3)})


@pytest.fixture(scope="module")
def llama(runner, tmp_path_factory):
    return Loaded(save_model(tmp_path_factory.mktemp("llama")))


@pytest.mark.parametrize(
    "options",
    [
        {"tie_word_embeddings": True, "attention_bias": True, "num_key_value_heads": 4},
        {"dtype": torch.float32, "rope_parameters": LLAMA_3_ROPE},
        {"config_class": transformers.Qwen2Config},
        {"config_class": transformers.Qwen3Config, "head_dim": 32},
    ],
    ids=["llama with biases", "llama 3 in float32", "qwen2", "qwen3"],
)
def test_known_decoders_run_as_one_program(tmp_path, options):
    loaded = Loaded(save_model(tmp_path, **options))
    loaded.check_each_kind_of_pass()
    assert loaded.stock_passes == 0


@pytest.mark.parametrize(
    "options",
    [
        {"head_dim": 8},
        {"intermediate_size": 100},
        {"config_class": transformers.GraniteConfig, "residual_multiplier": 0.5},
    ],
    ids=["narrow heads", "an odd width", "another class"],
)
def test_other_decoders_take_sglangs_layers(tmp_path, options):
    loaded = Loaded(save_model(tmp_path, **options))
    loaded.check_each_kind_of_pass()
    assert loaded.stock_passes == 5


def test_the_stock_layers_can_be_asked_for(tmp_path, monkeypatch):
    monkeypatch.setenv(STOCK_LAYERS, "1")
    loaded = Loaded(save_model(tmp_path))
    loaded.check_each_kind_of_pass()
    assert (loaded.stock_passes, loaded.module.lm_head.weight.shape[1]) == (5, 64)


def test_rows_may_share_slots_that_the_same_pass_writes(llama):
    llama.check("extend", {1: (0, 10)})
    shared = llama.slots[1::4][:12]
    llama.model.map_slots([Row(4, shared + llama.slots[0:12:4]), Row(5, shared[:11] + llama.slots[12:24:4])])
    texts = {4: [*TEXT[1:13], 7, 8], 5: [*TEXT[1:12], 9]}
    llama.check("decode", {4: (12, 2), 1: (10, 2), 5: (11, 1)}, texts)


@pytest.mark.parametrize("limits", [{"MAX_TOKENS": 16}, {"WIDE_CHUNK": 16, "LONG_CONTEXT": 20}], ids=", ".join)
def test_a_large_prefill_takes_sglangs_layers_on_the_same_kv(llama, monkeypatch, limits):
    llama.check("extend", {1: (0, 4)})
    for name, limit in limits.items():
        monkeypatch.setattr(decoder, name, limit)
    before = llama.stock_passes
    llama.check("extend", {1: (4, 17)})
    llama.check("decode", {1: (21, 16)})
    assert llama.stock_passes == before + 1


@pytest.mark.parametrize("register", ["register_forward_hook", "register_forward_pre_hook"])
@pytest.mark.parametrize("name", ["model", "model.embed_tokens", "model.layers.1.mlp.down_proj", "model.norm"])
def test_a_hook_sees_every_pass_and_slows_only_those_that_it_must(llama, name, register):
    calls, before = [], llama.stock_passes
    with getattr(llama.module.get_submodule(name), register)(lambda *_: calls.append(name)):
        llama.check("extend", {1: (0, 4)})
    llama.check("decode", {1: (4, 1)})
    assert calls == [name]
    assert llama.stock_passes - before == (name not in ("model", "model.embed_tokens"))


def test_an_update_of_the_weights_reaches_the_program(tmp_path):
    loaded = Loaded(save_model(tmp_path / "first"))
    loaded.check("extend", {1: (0, 4)})
    loaded.path = save_model(tmp_path / "second")
    loaded.module.load_weights(load_file(tmp_path / "second" / "model.safetensors").items())
    loaded.check_each_kind_of_pass()
    assert loaded.stock_passes == 0
