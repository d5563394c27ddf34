"""On a GPU these run the compiled kernel, and elsewhere Triton's interpreter."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from sgl_kernel_nebula.floors import BLOCK, Filters, find_floors, floors_torch, floors_triton

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # the interpreter's numpy, on infinities
both = pytest.mark.parametrize("find", [floors_triton, floors_torch])

SHAPES = {
    "flat": lambda noise: noise * 0.01 - 7,
    "peaked": lambda noise: noise * 4,
    "tied": lambda noise: (noise * 2).round(),  # with zeros of both signs
    "bfloat16": lambda noise: (noise * 3 + 10).bfloat16().float(),
    "masked": lambda noise: noise.masked_fill((noise < 2) & (noise < noise.amax(-1, keepdim=True)), -torch.inf),
}


def kept_by(find, logits, limits):
    """`limits` has a temperature, top-k, top-p and min-p for each request, or None."""
    vocab, requests = logits.shape[-1], [index for index, each in enumerate(limits) if each]
    max_kept = max((k for _, k, p, _ in filter(None, limits) if k < vocab or p < 1), default=0)
    table = torch.tensor([limits[index] for index in requests], dtype=torch.float32, device=DEVICE)
    floors = find_floors(logits, None)
    find(logits, Filters(torch.tensor(requests, device=DEVICE), table, max_kept), floors)
    assert not floors.isnan().any()
    return (logits >= floors[..., None]) & (logits > -torch.inf)


def kept_by_sorting(logits, temperature, top_k, top_p, min_p, slack=0.0):
    ranked = logits.double().sort(descending=True).values
    probs = (ranked / temperature).softmax(0)
    passes = probs.cumsum(0) - probs <= (max(top_p + slack, 0) if top_p < 1 else 2)
    passes &= ranked >= ranked[0] + temperature * (math.log(min_p) - slack if min_p else -math.inf)
    passes[top_k:], passes[0] = False, True
    return (logits >= ranked[passes][-1]) & (logits > -torch.inf)


@both
@settings(max_examples=60)
@given(
    st.sampled_from([1, 50, BLOCK, 2 * BLOCK + 3]),
    st.sampled_from(list(SHAPES)),
    st.lists(
        st.tuples(
            st.sampled_from([0.1, 1.0, 2.5]),
            st.sampled_from([1, 2, 40, 200, 5000, 1 << 20]),
            st.sampled_from([1.0, 0.0, 1e-6, 0.5, 0.9, 0.999]),
            st.sampled_from([0.0, 0.0, 0.02, 1.0]),
        ),
        min_size=1,
        max_size=2,
    ),
    st.integers(0, 99),
)
def test_the_floor_keeps_what_sorting_keeps(find, vocab, shape, limits, seed):
    torch.manual_seed(seed)
    limits = [None, *((temperature, min(k, vocab), p, min_p) for temperature, k, p, min_p in limits)]
    logits = torch.full((len(limits), 2, vocab + 5), 99.0, device=DEVICE)[..., :vocab]
    logits.copy_(SHAPES[shape](torch.randn(logits.shape, device=DEVICE)))
    kept = kept_by(find, logits, limits)
    assert torch.equal(kept[0], logits[0] > -torch.inf)
    for request in range(1, len(limits)):
        for row, ours in zip(logits[request], kept[request], strict=True):
            # A probability that is within rounding of its limit may fall on either side.
            fewest, most = (kept_by_sorting(row, *limits[request], slack) for slack in (-1e-5, 1e-5))
            assert (fewest <= ours).all()
            assert (ours <= most).all()


@both
@pytest.mark.parametrize("spacing", [1, 512, BLOCK])
def test_the_likeliest_tokens_may_share_a_lane_or_a_group(find, spacing):
    logits = torch.randn(2, 1, 4 * BLOCK, device=DEVICE)
    logits[:, 0, : 4 * spacing : spacing] = torch.tensor([0.1, 0.4, 0.2, 0.3], device=DEVICE).log() + 30
    kept = kept_by(find, logits, [(1.0, 3, 1.0, 0.0), (1.0, 9, 0.6, 0.0)])
    assert (kept[0, 0].nonzero().flatten() / spacing).tolist() == [1, 2, 3]
    assert (kept[1, 0].nonzero().flatten() / spacing).tolist() == [1, 3]


@both
@pytest.mark.parametrize("limits", [(1.0, 2, 1.0, 0.0), (1.0, 4, 0.7, 0.0), (1.0, 4, 1.0, 0.3)])
def test_nans_and_infinities(find, limits):
    rows = [[torch.nan, 1, 0.5, -1], [-torch.inf] * 4, [torch.nan] * 4, [0, torch.inf, torch.inf, 1]]
    kept = kept_by(find, torch.tensor([rows], device=DEVICE), [limits])
    assert kept[0].int().tolist() == [[0, 1, 1, 0], [0] * 4, [0] * 4, [0, 1, 1, 0]]
