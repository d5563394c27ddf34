from types import SimpleNamespace

import pytest
import torch
from sglang.srt.layers.quantization.unquant import UnquantizedLinearMethod
from sglang.srt.utils import common

from sglang_nebula.compat import memory
from sglang_nebula.compat.cpu.linear import pack_weights
from sglang_nebula.compat.hooks import install_hooks

WEIGHTS = 128 * 40


@pytest.fixture
def tied():
    """Two layers that share weights from a 16-bit checkpoint."""
    model = torch.nn.Sequential(*(torch.nn.Linear(40, 128, bias=False) for _ in range(2))).requires_grad_(False)
    model[0].weight.data = model[0].weight.bfloat16().float()
    model[1].weight = model[0].weight
    for layer in model:
        layer.quant_method = UnquantizedLinearMethod()
    return model


def reported_bytes(model, device="cpu", load=lambda runner: None):
    runner = SimpleNamespace(model=model, device=device)
    memory._load_and_measure(load, runner)
    return runner.weight_load_mem_usage * 2**30


def test_each_piece_of_a_models_memory_counts_once(tied):
    tied.register_buffer("view", tied[0].weight.data[1:])
    tied.register_buffer("table", torch.ones(10))
    tied.register_buffer("placeholder", torch.ones(1000, device="meta"))
    tied[1].absorbed = torch.ones(7)
    assert reported_bytes(tied) == 4 * (WEIGHTS + 10 + 7)


def test_packed_weights_count_as_they_are_stored(tied):
    pack_weights(tied)
    assert reported_bytes(tied) == 2 * WEIGHTS


def test_a_second_model_on_a_gpu_counts_only_what_its_load_allocates(monkeypatch):
    allocations = [5000]
    monkeypatch.setattr(torch.cuda, "memory_allocated", lambda: sum(allocations))
    assert reported_bytes(None, "cuda", lambda runner: allocations.append(300)) == 300


def test_sglang_sizes_a_cpus_pool_by_the_free_memory_that_our_budget_sees(monkeypatch):
    install_hooks(memory.HOOKS)
    monkeypatch.setattr(memory, "free_host_bytes", lambda: 3 * 2**30)
    monkeypatch.setattr(common, "get_cpu_ids_by_node", lambda: ["0"])
    assert common.get_available_gpu_memory("cpu", 0) == 3
