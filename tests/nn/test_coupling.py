"""The couplings against their formulas, and the corrected propositions of the supplement."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from scvi_cplmix._nn import coupling

seeds = st.integers(0, 10_000)


def simplex(seed, n_draws):
    generator = torch.Generator().manual_seed(seed)
    return (2 * torch.randn(n_draws, 1, 16, 5, generator=generator).double()).log_softmax(-1)


def distance(a, b):
    return coupling.aitchison(a, b).sqrt()


def test_aitchison_is_the_mean_squared_log_ratio_of_all_pairs_of_parts():
    a, b = simplex(0, 2)
    ratios = (a[..., :, None] - a[..., None, :]) - (b[..., :, None] - b[..., None, :])
    torch.testing.assert_close(coupling.aitchison(a, b), ratios.square().sum((-1, -2)) / 10)


def test_perturbed_aitchison_divides_by_the_spread_of_the_probabilities():
    a, b = (x.numpy() for x in simplex(1, 2))
    expected = ((a / np.exp(a).std(1) - b / np.exp(b).std(1)) ** 2).sum(-1)
    found = coupling.perturbed_aitchison(*simplex(1, 2))
    np.testing.assert_allclose(found, expected, rtol=1e-4)


def test_agreement_is_the_chance_of_one_type_over_its_share():
    a, b = simplex(2, 2).exp()
    share = (a + b).mean(1) / 2 + coupling.MIN_SHARE
    expected = -(a * b / share**coupling.RARITY_BONUS).sum(-1).log()
    torch.testing.assert_close(coupling.agreement(a.log(), b.log()), expected)


def test_agreement_prefers_two_agreed_types_to_collapse_and_to_disagreement():
    two = (20 * torch.eye(2)).log_softmax(-1)[None]
    one = two[:, [0, 0]]
    costs = [
        coupling.agreement(*pair).mean() for pair in ((two, two), (one, one), (two, two.flip(1)))
    ]
    assert costs == sorted(costs)


@pytest.mark.parametrize("measure", coupling.COUPLINGS.values())
def test_gradients(measure):
    assert torch.autograd.gradcheck(
        measure, tuple(x.clone().requires_grad_() for x in simplex(3, 2))
    )


def test_every_pair_of_arms_comes_once():
    first, second = coupling.arm_pairs(torch.arange(4))
    assert list(zip(first.tolist(), second.tolist(), strict=True)) == [
        (0, 1), (0, 2), (0, 3), (1, 2), (1, 3), (2, 3),
    ]  # fmt: skip


@given(seeds)
def test_proposition_3_perturbation_moves_a_distance_by_at_most_its_own(seed):
    x, y, u, v = simplex(seed, 4)
    assert ((distance(x + u, y + v) - distance(x, y)).abs() <= distance(u, v) + 1e-9).all()


def test_proposition_3_as_printed_is_false():
    x, y = torch.tensor([[0.8, 0.2], [0.2, 0.8]]).log()
    growth = coupling.aitchison(2 * x, 2 * y) - coupling.aitchison(x, y)
    assert (float(growth), float(coupling.aitchison(x, y))) == pytest.approx(
        (11.53, 3.84), abs=0.01
    )


@given(seeds)
def test_proposition_4_gap_is_the_squared_sum_of_log_ratios(seed):
    x, y, u, v = simplex(seed, 4)
    r, w = x - y, u - v
    gap = (r + w).square().sum(-1) - coupling.aitchison(x + u, y + v)
    torch.testing.assert_close(gap, (r + w).sum(-1).square() / 5)
    assert (gap <= 5 * (r.abs().amax(-1) + w.abs().amax(-1)) ** 2).all()


@given(seeds)
def test_proposition_2_exact_difference_of_the_two_distances(seed):
    a, b = simplex(seed, 2)
    spread_a, spread_b = (x.exp().std(1, correction=0, keepdim=True) for x in (a, b))
    r, w = a - b, a * (1 / spread_a - 1) - b * (1 / spread_b - 1)
    expected = 2 * (r * w).sum(-1) + w.square().sum(-1) + r.sum(-1).square() / 5
    found = coupling.perturbed_aitchison(a, b) - coupling.aitchison(a, b)
    torch.testing.assert_close(found, expected, rtol=5e-3, atol=1e-3)
