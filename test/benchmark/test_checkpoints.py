"""The checkpoints that the benchmarks build have the acceptance rate that they state."""

import json
import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import transformers
from safetensors.torch import load_file

from support.server import run_to_end

BENCHMARK = Path(__file__).parents[2] / "benchmark"
ACCEPTANCE = 0.8
DEPTH = 4


@pytest.fixture(scope="module")
def checkpoints():
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(BENCHMARK)
        import checkpoints

    return checkpoints


def load(folder, dtype=torch.float32):
    model, report = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=dtype, output_loading_info=True)
    assert not any(report.values()), report
    return model.requires_grad_(False)


def choices(model, tokens):
    return model(torch.tensor([tokens])).logits[0].argmax(-1).tolist()


def whole_cycle(checkpoints, vocab):
    tokens = checkpoints.cycle_tokens(vocab)
    text = checkpoints.continuation(vocab, tokens[0], len(tokens))
    assert sorted(text) == list(tokens)
    return text


@pytest.mark.parametrize(("preset", "acceptance"), [("tiny", ACCEPTANCE), ("one layer", 0.7), ("one layer", 0.0)])
def test_a_draft_agrees_with_its_target_at_the_stated_rate(checkpoints, tmp_path, preset, acceptance):
    target_shape, draft_shape = checkpoints.PRESETS.get(preset, [checkpoints.ONE_LAYER] * 2)
    target = load(checkpoints.build_model(tmp_path / "target", target_shape))
    draft = load(checkpoints.build_model(tmp_path / "draft", draft_shape, acceptance))
    text = whole_cycle(checkpoints, target_shape.vocab)
    verdicts = choices(target, text)
    assert verdicts == [*text[1:], text[0]]
    agreed = sum(mine == theirs for mine, theirs in zip(choices(draft, text), verdicts, strict=True))
    assert agreed / len(text) == pytest.approx(acceptance, abs=1 / len(text))


def test_a_checkpoint_in_several_shards_loads_with_its_tokenizer(checkpoints, tmp_path, monkeypatch):
    monkeypatch.setattr(checkpoints, "_SHARD_BYTES", 1 << 18)
    shape = checkpoints.PRESETS["tiny"][1]
    model = load(checkpoints.build_model(tmp_path, shape), torch.bfloat16)
    assert len(list(tmp_path.glob("*.safetensors"))) > 1
    text = whole_cycle(checkpoints, shape.vocab)[:50]
    assert choices(model, text)[:-1] == text[1:]
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path)
    assert len(tokenizer) == shape.vocab
    assert tokenizer.decode(tokenizer.encode("The capital of France is")) == "The capital of France is"


def test_the_eagle3_head_fills_sglangs_class_and_drafts_at_the_stated_rate(checkpoints, tmp_path):
    shape = checkpoints.PRESETS["tiny"][0]
    target = load(checkpoints.build_model(tmp_path / "target", shape))
    checkpoints.build_eagle3_head(tmp_path / "head", shape, ACCEPTANCE)
    text = torch.tensor(whole_cycle(checkpoints, shape.vocab))
    states = target(text[None], output_hidden_states=True).hidden_states
    features = torch.cat([states[layer][0] for layer in (2, shape.layers // 2, shape.layers - 3)], dim=-1)
    torch.save((text, features, target.get_input_embeddings().weight), tmp_path / "inputs.pt")

    # SGLang's layers need process-wide state.
    run_to_end(__file__, tmp_path, CUDA_VISIBLE_DEVICES="")
    assert json.loads((tmp_path / "rates").read_text()) == pytest.approx([ACCEPTANCE] * DEPTH, abs=2 / len(text))


def test_the_gpu_benchmark_says_when_there_is_no_gpu():
    command, environment = [sys.executable, BENCHMARK / "gpu.py"], os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    result = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    assert result.returncode == 1
    assert "needs an NVIDIA GPU" in result.stderr


def load_into_sglang(folder):
    """SGLang's loader skips a name that it does not know, so compare what it was given with what it has."""
    from sglang.srt.distributed import init_distributed_environment, initialize_model_parallel
    from sglang.srt.models.llama_eagle3 import LlamaForCausalLMEagle3
    from sglang.srt.runtime_context import SpawnRanks, publish
    from sglang.srt.server_args import ServerArgs

    args = ServerArgs(model_path=str(folder / "target"), device="cpu", attention_backend="torch_native")
    args.resolve_once()
    publish(args, role="scheduler", ranks=SpawnRanks(world_rank=0, dp_rank=None, gpu_id=0))
    init_distributed_environment(1, 0, f"file://{folder}/store", 0, "gloo")
    initialize_model_parallel()
    head = LlamaForCausalLMEagle3(transformers.AutoConfig.from_pretrained(folder / "head"))

    [file] = (folder / "head").glob("*.safetensors")
    tensors = load_file(file)
    # The embeddings come from the target.
    parameters = {name: each for name, each in head.named_parameters() if "embed_tokens" not in name}
    for each in parameters.values():
        each.fill_(torch.nan)
    head.load_weights(tensors.items())
    assert not [name for name, each in parameters.items() if each.isnan().any()]
    given = sum(each.numel() for each in tensors.values() if each.is_floating_point())
    assert given == sum(each.numel() for each in parameters.values())
    return head


class CausalAttention(torch.nn.Module):
    """Stands in for the attention backend, over one whole sequence."""

    def __init__(self, head_dim):
        super().__init__()
        self.head_dim = head_dim

    def forward(self, q, k, v, forward_batch):
        q, k, v = (each.unflatten(-1, (-1, self.head_dim)).transpose(0, 1) for each in (q, k, v))
        mixed = torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
        return mixed.transpose(0, 1).flatten(1)


@torch.no_grad()
def head_acceptance(folder):
    """The share of right proposals at each step of a round, given that those before were right."""
    head = load_into_sglang(folder)
    head.model.layers[0].self_attn.attn = CausalAttention(head.config.head_dim)
    text, states, embeddings = torch.load(folder / "inputs.pt")
    rates = []
    for step in range(1, DEPTH + 1):
        tokens, batch = text.roll(-step), SimpleNamespace(spec_info=SimpleNamespace(hidden_states=states))
        output, [states] = head.model(tokens, torch.arange(len(text)), batch, embeddings[tokens])
        proposals = head.hot_token_id[(output @ head.lm_head.weight.T).argmax(-1)]
        rates.append((proposals == tokens.roll(-1)).float().mean().item())
    return rates


if __name__ == "__main__":
    Path(sys.argv[1], "rates").write_text(json.dumps(head_acceptance(Path(sys.argv[1]))))
