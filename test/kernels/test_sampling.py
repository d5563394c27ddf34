"""On a GPU these run the compiled kernel, and elsewhere Triton's interpreter."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

from sgl_kernel_nebula import sampling
from sgl_kernel_nebula.sampling import BLOCK, NO_PROPOSAL, Noise, gumbel_torch, noise_key, sample_torch, sample_triton

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # the interpreter's numpy, on infinities


@settings(max_examples=40)
@given(
    st.integers(1, 3),
    st.integers(1, 5),
    st.sampled_from([1, 50, BLOCK, 2 * BLOCK + 3]),
    st.booleans(),
    st.integers(0, 99),
)
def test_the_kernel_equals_its_twin(requests, width, vocab, noisy, seed):
    torch.manual_seed(seed)
    logits = (torch.randn(requests, width, vocab + 5, device=DEVICE) * 3 - seed % 20)[..., :vocab]
    noise = None
    if noisy:
        keys = [[noise_key(seed + row, column) for column in range(width)] for row in range(requests)]
        floors = logits.quantile(0.5 if seed % 2 else 0.0, dim=-1)
        noise = Noise(
            torch.tensor([0.7, 0.0, 2.0], device=DEVICE)[:requests], torch.tensor(keys, device=DEVICE), floors
        )
    proposals = sample_torch(logits, torch.zeros(requests, width - 1, device=DEVICE), noise)[:, : width - 1]
    proposals = proposals.masked_fill(torch.rand(proposals.shape, device=DEVICE) < 0.3, NO_PROPOSAL)
    assert torch.equal(sample_triton(logits, proposals, noise), sample_torch(logits, proposals, noise))


@pytest.mark.parametrize("sample", [sample_triton, sample_torch])
def test_ties_nans_and_the_first_mismatch(sample):
    logits = torch.full((1, 4, 2 * BLOCK), -1.0, device=DEVICE)
    logits[0, 0, [9, 3, BLOCK + 1]] = torch.tensor([0.0, -0.0, 0.0], device=DEVICE)
    logits[0, 1, [0, BLOCK + 7]] = torch.tensor([torch.nan, -0.5], device=DEVICE)
    logits[0, 2] = -torch.inf
    logits[0, 3, 5] = torch.inf
    assert sample(logits, torch.tensor([[3, 1, 0]], device=DEVICE), None).tolist() == [[3, BLOCK + 7, 0, 5, 1]]


def test_noise_is_gumbel_and_unrelated_across_tokens_positions_and_seeds():
    noise = gumbel_torch(torch.tensor([[noise_key(seed, at) for at in range(32)] for seed in range(32)]), 1024)
    assert stats.kstest(noise.flatten().numpy(), "gumbel_r").pvalue > 0.001
    for axis in range(3):
        neighbours = torch.stack([noise.flatten(), noise.roll(1, axis).flatten()])
        assert abs(torch.corrcoef(neighbours)[0, 1]) < 4 / noise.numel() ** 0.5


def test_rare_tokens_of_a_large_vocabulary_are_drawn_at_their_rate():
    logits = torch.zeros(2000, 1, 20_000)
    logits[..., 0] = torch.tensor(3 * 19_999.0).log()
    keys = torch.tensor([[noise_key(seed, 0)] for seed in range(2000)])
    tokens = sample_torch(logits, torch.zeros(2000, 0), Noise(torch.ones(2000), keys, torch.zeros(2000, 1)))[:, 0]
    assert stats.binomtest(int((tokens != 0).sum()), 2000, 0.25).pvalue > 0.001


@pytest.mark.parametrize("width", [1, 4])
@pytest.mark.parametrize("odd_value", [0.0, -torch.inf, torch.nan])
def test_a_cpus_greedy_choice_equals_the_twins(width, odd_value):
    logits = torch.randint(3, (40, width, 9), generator=torch.Generator().manual_seed(0)).float()[..., :7]  # with ties
    logits[::3, :, 0] = odd_value
    proposals = logits[:, :-1].argmax(-1)
    proposals[::2, 1:2] = sampling.NO_PROPOSAL
    expected = sampling.sample_torch(logits, proposals, None)
    assert torch.equal(sampling.sample_and_accept(logits, proposals, None), expected)
    assert torch.equal(sampling.choose(logits[:, 0], None), expected[:, 0])
