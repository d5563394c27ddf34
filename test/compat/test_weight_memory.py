import pytest
import torch
from sglang.srt.layers.quantization.unquant import UnquantizedLinearMethod

from sglang_nebula.compat.cpu.linear import pack_weights
from sglang_nebula.compat.weight_memory import weight_bytes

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


def test_shared_memory_counts_once_and_that_of_other_devices_not_at_all(tied):
    tied.register_buffer("view", tied[0].weight.data[1:])
    tied.register_buffer("table", torch.ones(10))
    tied.register_buffer("elsewhere", torch.ones(1000, device="meta"))
    assert weight_bytes(tied, "cpu") == 4 * (WEIGHTS + 10)


def test_packed_weights_count_as_they_are_stored(tied):
    pack_weights(tied)
    assert weight_bytes(tied, "cpu") == 2 * WEIGHTS
