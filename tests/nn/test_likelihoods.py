import numpy as np
import pytest
import torch
from scipy import integrate, stats

from scvi_cplmix._nn.likelihoods import HurdleGamma, NegativeBinomial

RNG = np.random.default_rng(0)
MEANS, SHAPE = RNG.lognormal(0, 2, (7, 30)), RNG.lognormal(1, 1.5, 30)
COUNTS = RNG.poisson(MEANS).astype(float)


def test_the_negative_binomial_is_scipys():
    found = NegativeBinomial().log_prob(*map(torch.tensor, (COUNTS, MEANS, SHAPE)))
    expected = stats.nbinom.logpmf(COUNTS, SHAPE, SHAPE / (SHAPE + MEANS)).sum(1)
    np.testing.assert_allclose(found, expected, rtol=1e-6)


def test_its_slope_is_its_derivative():
    counts, shape = torch.tensor(COUNTS), torch.tensor(SHAPE)
    log_means = torch.tensor(MEANS).log().requires_grad_()
    NegativeBinomial().log_prob(counts, log_means.exp(), shape).sum().backward()
    slope = NegativeBinomial().slope(counts, torch.tensor(MEANS), shape)
    np.testing.assert_allclose(slope, log_means.grad, atol=1e-5)


@pytest.mark.parametrize(("mean", "shape"), [(0.2, 3.0), (4.0, 1.5), (30.0, 20.0)])
def test_the_hurdle_gamma_adds_up_to_one_and_has_its_mean(mean, shape):
    def density(value):
        arguments = (torch.tensor([x], dtype=torch.float64) for x in (value, mean, shape))
        return float(HurdleGamma().log_prob(*arguments).exp())

    assert density(0) == pytest.approx(stats.nbinom.pmf(0, shape, shape / (shape + mean)))
    assert density(0) + integrate.quad(density, 0, 400)[0] == pytest.approx(1, abs=1e-4)
    assert integrate.quad(lambda x: x * density(x), 0, 400)[0] == pytest.approx(mean, rel=1e-4)
