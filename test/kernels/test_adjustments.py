"""Penalties and masks. On a GPU these run the compiled kernels, and elsewhere Triton's interpreter."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from sgl_kernel_nebula import masks, penalties

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def tensor(values):
    return torch.tensor(values, device=DEVICE)


@settings(max_examples=30)
@given(st.sampled_from([1, 7, 2 * penalties.BLOCK + 3]), st.integers(1, 4), st.integers(0, 3))
def test_the_penalty_kernel_equals_its_twin_to_the_bit(vocab, width, num_before):
    ours = torch.randn(3, width, vocab + 5, device=DEVICE)
    twins, before = ours.clone(), ours.clone()
    counts = torch.randint(-3, 4, (4, vocab + 2), device=DEVICE).clamp(min=0).float()
    recent = torch.randint(-1, vocab + 2, (2, num_before + width - 1), device=DEVICE)
    chosen = penalties.Penalties(tensor([2, 0]), tensor([1, 3]), tensor([[0.3, -0.7, 1.3], [-1.1, 0.0, 0.6]]))
    penalties.penalize_triton(ours[..., :vocab], chosen, counts, recent)
    penalties.penalize_torch(twins[..., :vocab], chosen, counts, recent)
    assert torch.equal(ours, twins)
    assert torch.equal(ours[1], before[1])


@settings(max_examples=30)
@given(st.sampled_from([1, 13, 2 * masks.BLOCK + 3]), st.integers(1, 4), st.integers(0, 3))
def test_the_mask_kernel_equals_its_twin(vocab, width, first_offset):
    ours = torch.randn(4, width, vocab + 5, device=DEVICE)
    twins, before = ours.clone(), ours.clone()
    bitmasks = torch.randint(256, (4, vocab // 8 + 2), dtype=torch.uint8, device=DEVICE)
    spans = tensor([[3, 1, 1, 3], [0, 0, 0, 5], [2, 3, 1, 1]])
    masks.mask_triton(ours[..., :vocab], spans, bitmasks, first_offset)
    masks.mask_torch(twins[..., :vocab], spans, bitmasks, first_offset)
    assert torch.equal(ours, twins)
    assert torch.equal(ours[1], before[1])


def test_a_table_narrower_than_the_logits_is_refused():
    logits = torch.zeros(1, 1, 9, device=DEVICE)
    with pytest.raises(ValueError, match="a bit for each token"):
        masks.apply_masks(logits, tensor([[0, 0, 0, 1]]), tensor([[255]]).byte(), 0)
    chosen = penalties.Penalties(tensor([0]), tensor([0]), tensor([[1.0, 1.0, 1.0]]))
    with pytest.raises(ValueError, match="a count for each token"):
        penalties.penalize(logits, chosen, logits[0, :, :8], tensor([[0]]))
