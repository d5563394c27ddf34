"""On a GPU these run the compiled kernel, and elsewhere Triton's interpreter."""

import mmap

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from sgl_kernel_nebula.kv_copy import KVPlanes, copy_kv_torch, copy_kv_triton, gather_kv, page_slots

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
DTYPES = [torch.float16, torch.bfloat16, torch.float32, torch.float8_e4m3fn, torch.float8_e5m2]
NUM_PAGES = 8


def random_bytes(*shape):
    return torch.randint(256, shape, dtype=torch.uint8, device=DEVICE)


@st.composite
def pools_and_plans(draw):
    page_size, dtype = draw(st.sampled_from([1, 2, 5, 16])), draw(st.sampled_from(DTYPES))
    shape = NUM_PAGES * page_size, draw(st.integers(1, 3)), draw(st.sampled_from([1, 7, 64, 80, 128, 520]))
    buffers = [
        random_bytes(*shape[:2], shape[2] * dtype.itemsize).view(dtype) for _ in range(2 * draw(st.integers(1, 3)))
    ]
    pages, slots = draw(st.permutations(range(NUM_PAGES))), []
    for request in range(draw(st.integers(0, 4))):
        owned = page_slots(pages[2 * request : 2 * request + 2], page_size)
        start = draw(st.integers(0, len(owned)))
        slots += owned[start : start + draw(st.integers(0, 6))]
    return buffers, torch.tensor(slots, dtype=torch.int64, device=DEVICE)


@settings(max_examples=60)
@given(pools_and_plans())
def test_gather_equals_its_twin_and_plain_indexing(case):
    buffers, slots = case
    planes = KVPlanes(buffers)
    expected = torch.stack([buffer.view(torch.uint8)[slots].flatten(1) for buffer in buffers], dim=1)
    for copy in (copy_kv_triton, copy_kv_torch):
        staging = random_bytes(len(slots) + 1, *planes.token_shape)
        guard = staging[-1].clone()
        copy(planes, slots, staging[:-1], gather=True)
        assert torch.equal(staging[:-1], expected)
        assert torch.equal(staging[-1], guard)


@settings(max_examples=60)
@given(pools_and_plans())
def test_scatter_equals_its_twin_and_touches_no_other_slot(case):
    buffers, slots = case
    staging = random_bytes(len(slots), *KVPlanes(buffers).token_shape)
    expected = torch.stack([buffer.view(torch.uint8).flatten(1) for buffer in buffers], dim=1)
    expected[slots] = staging
    for copy in (copy_kv_triton, copy_kv_torch):
        planes = KVPlanes([buffer.clone() for buffer in buffers])
        copy(planes, slots, staging, gather=False)
        assert torch.equal(torch.stack(planes.rows, dim=1), expected)


def test_a_slot_past_four_gibibytes_is_addressed_correctly():
    size = (1 << 32) + (1 << 20)
    if DEVICE == "cuda":
        memory = torch.empty(size, dtype=torch.uint8, device=DEVICE)
    else:
        memory = torch.frombuffer(mmap.mmap(-1, size), dtype=torch.uint8)  # untouched pages cost nothing
    pool = memory.view(-1, 2048)
    pool[-1] = random_bytes(2048)
    staging = random_bytes(1, 1, 2048)
    last = torch.tensor([len(pool) - 1], dtype=torch.int32, device=DEVICE)
    copy_kv_triton(KVPlanes([pool]), last, staging, gather=True)
    assert torch.equal(staging[0, 0], pool[-1])


def test_layouts_that_the_kernel_would_misread_are_refused():
    buffer = torch.zeros(4, 2, 8)
    with pytest.raises(ValueError, match="one shape"):
        KVPlanes([buffer, torch.zeros(4, 2, 4)])
    with pytest.raises(ValueError, match="contiguous"):
        KVPlanes([buffer.transpose(0, 1)])
    with pytest.raises(ValueError, match="staging"):
        gather_kv(KVPlanes([buffer]), torch.tensor([0, 1]), torch.zeros(1, 1, 64, dtype=torch.uint8))


@pytest.mark.parametrize("copy", [copy_kv_triton, copy_kv_torch])
def test_a_group_of_layers_uses_only_its_own_part_of_each_staged_token(copy):
    planes, slots = KVPlanes([random_bytes(8, 40_000) for _ in range(2)]), torch.tensor([5, 2, 7], device=DEVICE)
    staging = random_bytes(3, 16 + planes.token_bytes + 32)
    expected, own = staging.clone(), staging[:, 16:-32].unflatten(1, planes.token_shape)
    expected[:, 16:-32] = torch.cat([rows[slots] for rows in planes.rows], 1)
    copy(planes, slots, own, gather=True)
    assert torch.equal(staging, expected)
    copy(planes, slots - 1, own, gather=False)
    assert all(torch.equal(rows[slots - 1], rows[slots]) for rows in planes.rows)
