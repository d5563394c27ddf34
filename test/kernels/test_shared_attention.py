"""On a GPU these run the compiled kernels, and elsewhere Triton's interpreter."""

import pytest
import torch

from sgl_kernel_nebula.shared_attention import Contexts, attend_torch, attend_triton

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # the interpreter's numpy, on infinities
# Each group's shared length, and its rows' own. The last has more rows than one program serves at 16 heads a KV head.
GROUPS = [(0, [1]), (600, [1, 2, 19]), (5, [3]), (70, [1, 4, 2, 2, 9])]


@pytest.mark.parametrize("attend", [attend_triton, attend_torch])
@pytest.mark.parametrize(("heads", "kv_heads", "dim"), [(6, 2, 24), (16, 1, 16)])
def test_each_row_attends_to_its_groups_context_and_to_its_own_slots(attend, heads, kv_heads, dim):
    generator = torch.Generator().manual_seed(0)
    keys, values = torch.randn(2, 1000, kv_heads, dim, generator=generator)
    free, own_slots, columns = (1 + torch.randperm(999, generator=generator)).tolist(), [], []
    keys[0] = values[0] = torch.nan  # which every cell past a row's end points to
    for shared, owns in GROUPS:
        context = [free.pop() for _ in range(shared)]
        for place, own in enumerate(owns):
            own_slots.append(context + [free.pop() for _ in range(own)])
            columns.append((20 - len(columns), shared + own, place, len(owns) - 1 - place, shared))
    table = torch.zeros(21, 640, dtype=torch.int32)
    for (row, *_), slots in zip(columns, own_slots, strict=True):
        table[row, : len(slots)] = torch.tensor(slots)
    queries = torch.randn(len(columns), heads, dim, generator=generator)

    contexts = Contexts(table.to(DEVICE), *torch.tensor(columns, device=DEVICE).T.contiguous())
    results = attend(queries.to(DEVICE), keys.to(DEVICE), values.to(DEVICE), contexts, 0.3).cpu()
    for query, slots, result in zip(queries, own_slots, results, strict=True):
        k, v = (each[slots].repeat_interleave(heads // kv_heads, 1) for each in (keys, values))
        expected = torch.einsum("ph,phd->hd", (0.3 * (k * query).sum(-1)).softmax(0), v)
        torch.testing.assert_close(result, expected, atol=1e-2 if DEVICE == "cuda" else 1e-5, rtol=0)
