"""The CPU's packed weights. Its attention is checked by every test that runs a model."""

from types import SimpleNamespace

import pytest
import torch
from sglang.srt.layers.quantization.unquant import UnquantizedLinearMethod

from sglang_nebula.compat.cpu.linear import PackedWeight, pack_weights


def weight_from(dtype, scale):
    generator = torch.Generator().manual_seed(0)
    spread = 2.0 ** torch.randint(-12, 1, (96, 40), generator=generator)
    return (torch.randn(96, 40, generator=generator) * spread * scale).to(dtype).float()


@pytest.mark.parametrize("rows", [1, 5, 41])
@pytest.mark.parametrize(
    ("dtype", "scale"),
    [(torch.bfloat16, 1e-9), (torch.bfloat16, 1e9), (torch.float16, 1.0), (torch.float32, 1.0), (torch.float32, 0.0)],
)
def test_packing_loses_nothing_and_takes_16_bits_when_it_can(dtype, scale, rows):
    weight, x = weight_from(dtype, scale), torch.randn(rows, 40)
    bias = torch.randn(96) * scale
    packed = PackedWeight(SimpleNamespace(weight=weight.clone(), quant_method=None), is_head=True, is_table=True)
    assert packed._in_16_bits == (dtype is not torch.float32 or not scale)
    expected = torch.nn.functional.linear(x.double(), weight.double(), bias.double()).float()
    torch.testing.assert_close(packed.apply(None, x, bias), expected, rtol=0, atol=5e-6 * scale)
    assert torch.equal(packed.embedding(None, torch.tensor([7, 0])), weight[[7, 0]])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_the_original_is_freed_and_weights_can_still_be_read_and_updated(dtype):
    weight, x = weight_from(dtype, 1.0), torch.randn(3, 40)
    layer = torch.nn.Linear(40, 96, bias=False).requires_grad_(False)
    layer.weight.data, layer.quant_method = weight.clone(), UnquantizedLinearMethod()
    layer.load_weights = lambda new: layer.weight.copy_(new)
    pack_weights(layer)
    assert layer.weight.numel() == 0
    assert torch.equal(layer.state_dict()["weight"], weight)
    layer.load_weights(-weight)
    assert layer.weight.numel() == 0
    torch.testing.assert_close(layer.quant_method.apply(layer, x), -x @ weight.T)
