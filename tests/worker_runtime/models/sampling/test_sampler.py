import pytest
import torch

from worker_runtime.backend import Sampling
from worker_runtime.models.sampling import cpu_sampling, sampler
from worker_runtime.models.staging import Staging

PROBABILITIES = torch.tensor([0.05, 0.4, 0.1, 0.25, 0.2])
DRAWS = 3000
STAGING = Staging(torch.device("cpu"))


def sample(logits, samplings, positions=None):
    logits = logits.expand(len(samplings), -1)
    positions = positions or [0] * len(samplings)
    STAGING.begin()
    return sampler.sample(logits, samplings, positions, cpu_sampling.pick, STAGING)


@pytest.mark.parametrize(
    ("sampling", "weights"),
    [
        (Sampling(1), PROBABILITIES),
        (Sampling(0.5), PROBABILITIES**2),
        (Sampling(1e300), [1, 1, 1, 1, 1]),
        (Sampling(1, top_k=2), [0, 0.4, 0, 0.25, 0]),
        (Sampling(1, top_k=2**31 - 1), PROBABILITIES),
        (Sampling(1, top_p=0.7), [0, 0.4, 0, 0.25, 0.2]),
        # Top-p comes after both the temperature and top-k.
        (Sampling(0.5, top_p=0.7), [0, 0.16, 0, 0.0625, 0]),
        (Sampling(1, top_k=3, top_p=0.7), [0, 0.4, 0, 0.25, 0]),
    ],
)
def test_tokens_follow_the_distribution(sampling, weights):
    # Fifty seeds at sixty positions: were either ignored, the counts would be far too coarse.
    samplings = [sampling._replace(seed=i % 50 - 25) for i in range(DRAWS)]
    tokens = sample(PROBABILITIES.log(), samplings, [i // 50 for i in range(DRAWS)])
    counts, weights = tokens.bincount(minlength=5), torch.as_tensor(weights)
    expected = DRAWS * weights / weights.sum()
    kept = expected > 0
    assert not counts[~kept].any()
    chi_squared = ((counts - expected)[kept] ** 2 / expected[kept]).sum()
    assert chi_squared < 18.5  # exceeded once in a thousand, at four degrees of freedom


def test_a_long_tail_of_rare_tokens_gets_its_share():
    logits = torch.full((20001,), 0.3 / 20000).log()
    logits[0] = torch.tensor(0.7).log()
    tokens = sample(logits, [Sampling(1)] * 500, list(range(500)))
    assert (tokens > 0).float().mean().item() == pytest.approx(0.3, abs=0.06)


@pytest.mark.parametrize(
    "sampling",
    [
        Sampling(0, top_p=0.9),
        Sampling(5e-324, top_p=0.9, seed=-(2**63)),
        Sampling(1e-30, top_k=3, seed=2**63 - 1),
        Sampling(100, top_k=1),
        Sampling(100, top_p=5e-324),
    ],
)
def test_extreme_settings_give_the_likeliest_token(sampling):
    logits = torch.tensor([-1e4, 30.0, -torch.inf, 29.0])
    tokens = sample(logits, [Sampling(1), *[sampling] * 20], list(range(21)))
    assert tokens[1:].tolist() == [1] * 20


def test_a_token_does_not_depend_on_batch_mates_or_on_rounding():
    generator = torch.Generator().manual_seed(0)
    logits = torch.randn(70, 5000, generator=generator)
    kinds = [Sampling(), Sampling(1), Sampling(0.8, 40), Sampling(2, 0, 0.9), Sampling(1, 900, 0.5)]
    samplings = [kinds[row % 5]._replace(seed=row) for row in range(70)]
    alone = [sample(row, [s]).item() for row, s in zip(logits, samplings, strict=True)]
    rounded = logits + 1e-5 * torch.randn(logits.shape, generator=generator)
    assert sample(rounded, samplings).tolist() == alone
