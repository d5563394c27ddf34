"""The CPU's packed weights and its kernels, each against torch in float64."""

from types import SimpleNamespace

import pytest
import torch
from sglang.srt.layers.quantization.unquant import UnquantizedLinearMethod

from sglang_nebula.compat.cpu import kernels
from sglang_nebula.compat.cpu.linear import PackedWeight, pack_weights
from sglang_nebula.compat.cpu.llvm import compiled
from sglang_nebula.compat.cpu.program import Launch, Program


@pytest.fixture(params=[1, 3], ids="{} threads".format)
def threads(request):
    before = torch.get_num_threads()
    torch.set_num_threads(request.param)
    yield
    torch.set_num_threads(before)


def pack(weight, *panel):
    return PackedWeight(SimpleNamespace(weight=weight.clone(), quant_method=None), *panel)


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
    packed = pack(weight)
    assert (packed._panels.dtype is torch.float16) == (dtype is not torch.float32 or not scale)
    expected = torch.nn.functional.linear(x.double(), weight.double(), bias.double()).float()
    torch.testing.assert_close(packed.apply(None, x, bias), expected, rtol=0, atol=5e-6 * scale)
    assert torch.equal(packed.embedding(None, torch.tensor([7, 0, 95])), weight[[7, 0, 95]])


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


def test_one_weight_that_needs_32_bits_is_enough_to_keep_them():
    weight = torch.randn(4096, 128).bfloat16().float()
    weight[-1, -1] = 1 + 2**-20
    assert torch.equal(pack(weight).unpack(), weight)


@pytest.mark.usefixtures("threads")
@pytest.mark.parametrize("panel", [kernels.Panel(8, 2), kernels.Panel(16, 4)], ids=["AVX2", "AVX-512"])
@pytest.mark.parametrize(("outputs", "inputs"), [(128, 40), (131, 7), (1, 1)])
def test_a_rows_product_is_the_same_in_a_batch_of_any_size(panel, outputs, inputs):
    weight, x = torch.randn(outputs, inputs).half().float(), torch.randn(200, 2 * inputs)[:, ::2]
    packed = pack(weight, panel)
    whole = packed.apply(None, x)
    torch.testing.assert_close(whole, (x.double() @ weight.double().T).float(), rtol=0, atol=1e-5)
    for rows in (*range(14), 96, 97):
        assert torch.equal(packed.apply(None, x[:rows]), whole[:rows])
    assert torch.equal(packed.apply(None, x.view(4, 50, inputs)), whole.view(4, 50, outputs))


@pytest.mark.parametrize("x", [torch.ones(2, 39), torch.ones(2, 40).half()])
def test_a_product_refuses_what_it_would_read_out_of_bounds(x):
    with pytest.raises(ValueError, match="takes 40 float32 inputs"):
        pack(torch.ones(16, 40)).apply(None, x)


@pytest.mark.usefixtures("threads")
def test_silu_is_exact_to_rounding_over_the_whole_range():
    gates = torch.cat((torch.linspace(-100, 100, 3995), torch.tensor([0, -1e30, 1e30, 1e-30, torch.nan]))).view(2, -1)
    x, out = torch.cat((gates, torch.randn_like(gates)), 1), torch.empty_like(gates)
    Program([Launch(compiled(kernels.silu_and_multiply), {"x": x, "out": out, "width": 2000})]).run(2)
    expected = torch.nn.functional.silu(gates.double()) * x[:, 2000:]
    torch.testing.assert_close(out, expected.float(), rtol=5e-7, atol=1e-31, equal_nan=True)


@pytest.mark.usefixtures("threads")
@pytest.mark.parametrize(("heads", "kv_heads", "size", "scale"), [(9, 3, 64, 0.125), (2, 2, 16, 8.0), (4, 1, 128, 0.1)])
def test_attention_reads_only_each_tokens_own_context(heads, kv_heads, size, scale):
    widths_and_ends = [(1, 1), (1, 8), (1, 9), (16, 16), (5, 19), (3, 300)]
    table = torch.zeros(len(widths_and_ends), 304, dtype=torch.int32)
    keys, values = torch.randn(2, 400, kv_heads, size)
    keys[0] = values[0] = torch.nan
    qkv, tiles, expected = torch.randn(27, heads + 2 * kv_heads, size), [len(table)], []
    for row, (width, end) in enumerate(widths_and_ends):
        table[row, :end] = torch.randperm(399)[:end] + 1
        tiles += row, len(expected), width, end
        for seen in range(end - width + 1, end + 1):
            k, v = (each[table[row, :seen]].double().repeat_interleave(heads // kv_heads, 1) for each in (keys, values))
            scores = torch.einsum("hd,shd->hs", qkv[len(expected), :heads].double(), k) * scale
            expected.append(torch.einsum("hs,shd->hd", scores.softmax(1), v))
    out = torch.empty(27, heads, size)
    arguments = {"qkv": qkv, "out": out, "keys": keys, "values": values, "table": table, "tiles": torch.tensor(tiles)}
    arguments |= {"table_width": 304, "scale": scale}
    Program([Launch(compiled(kernels.attend, heads, kv_heads, size), arguments)]).run(27)
    torch.testing.assert_close(out, torch.stack(expected).float(), rtol=0, atol=1e-5 * max(scale, 1))
