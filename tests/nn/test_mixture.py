"""The arms and the objective against closed forms."""

import math
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
import torch
from sklearn.decomposition import PCA
from torch.distributions import Categorical, Normal, kl_divergence

from scvi_cplmix._config import RECIPES
from scvi_cplmix._features.cells import Cells
from scvi_cplmix._nn import arms as bound
from scvi_cplmix._nn.augmenter import IdentityAugmenter, NeighbourAugmenter
from scvi_cplmix._nn.coupling import perturbed_aitchison
from scvi_cplmix._nn.dense_arms import DenseArms, squared_error
from scvi_cplmix._nn.layers import ArmBatchNorm, ArmLinear
from scvi_cplmix._nn.linear_arms import LinearArms
from scvi_cplmix._nn.mixture import Mixture


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


def as_cells(x):
    return Cells(x, x, torch.zeros(len(x)))


def test_each_arm_has_its_own_linear_map():
    layer, x = ArmLinear(3, 4, 5), torch.randn(3, 7, 4)
    expected = [x[arm] @ layer.weight[arm] + layer.bias[arm] for arm in range(3)]
    torch.testing.assert_close(layer(x), torch.stack(expected))
    torch.testing.assert_close(layer(x, 2), torch.stack(expected)[..., :2])


def test_batch_norm_matches_torch():
    x = 3 + 2 * torch.randn(2, 50, 4)
    expected = [torch.nn.BatchNorm1d(4, affine=False)(arm) for arm in x]
    torch.testing.assert_close(ArmBatchNorm(2, 4)(x), torch.stack(expected), atol=1e-4, rtol=0)


def test_divergences_match_torch():
    state = Normal(torch.randn(6, 3), torch.rand(6, 3) + 0.1)
    torch.testing.assert_close(bound.state_divergence(state), kl_divergence(state, Normal(0, 1)))
    q, p = Categorical(logits=torch.randn(6, 4)), Categorical(logits=torch.randn(4))
    torch.testing.assert_close(bound.type_divergence(q.logits, p.logits), kl_divergence(q, p))


def test_the_papers_likelihood_is_the_squared_error():
    x, mean = torch.randn(2, 5)
    expected = (x - mean).square() + math.log(math.pi) / 2
    torch.testing.assert_close(-squared_error(mean).log_prob(x), expected)


@pytest.mark.parametrize("n_arms", [1, 2, 3])
def test_the_papers_loss_is_equation_45(n_arms):
    arms, recipe = DenseArms(n_arms, 4, 2, 6), replace(RECIPES["paper"], coupling_weight=0.3)
    mixture = Mixture(arms, IdentityAugmenter(6), recipe).eval()
    copies = torch.randn(n_arms, 20, 6)
    with torch.no_grad():
        arms.type_head.weight *= 30
        torch.manual_seed(1)
        loss = mixture(as_cells(copies[0]), copies).loss
        torch.manual_seed(1)
        log_q, summary = arms.read(copies, copies)
        c = torch.nn.functional.gumbel_softmax(log_q, 1.0)
        state = arms.state(summary, c)
        error = (arms.decode(c, state.rsample()).mean - copies).square().sum(-1)
    own = (error + kl_divergence(state, Normal(0, 1)).sum(-1)).mean(1)
    entropy = Categorical(logits=log_q).entropy().mean(1)
    expected = max(n_arms - 1, 1) * own.sum() - (n_arms == 1) * entropy[0]
    for a in range(n_arms):
        for b in range(a):
            expected += (
                0.3 * perturbed_aitchison(log_q[a], log_q[b]).mean() - entropy[a] - entropy[b]
            )
    constants = n_arms * max(n_arms - 1, 1) * (math.log(4) + 3 * math.log(math.pi))
    assert float(loss) == pytest.approx(float(expected) + constants, rel=1e-4)


def test_a_seated_arm_is_probabilistic_pca_and_its_bound_is_tight():
    x = torch.randn(4000, 2) @ torch.randn(2, 8) + 0.5 * torch.randn(4000, 8) + 1
    mixture = Mixture(LinearArms(1, 3, 2, 8), IdentityAugmenter(8), RECIPES["default"])
    mixture.initialise(as_cells(x), torch.zeros(len(x), dtype=torch.long))
    exact = -PCA(2).fit(x.numpy()).score(x.numpy())
    assert float(mixture.evidence_loss(as_cells(x))) == pytest.approx(exact, abs=0.1)


def test_unused_slots_take_no_probability_and_come_back_from_a_state_dict():
    x = torch.randn(60, 5) + 6 * torch.eye(5)[torch.arange(60) % 2]
    arms, fresh = LinearArms(2, 9, 2, 5), LinearArms(2, 9, 2, 5)
    arms.initialise(as_cells(x), torch.arange(60) % 2)
    fresh.load_state_dict(arms.state_dict())
    log_types = fresh.read(x, x).log_types
    assert log_types.shape == (2, 60, 2)
    np.testing.assert_array_equal(log_types.argmax(-1)[0], np.arange(60) % 2)


@pytest.mark.parametrize("n_arms", [1, 2, 3])
def test_pooled_votes_give_the_exact_chance_of_each_type(n_arms):
    side = 2 * torch.eye(5)[0] + 0.3 * torch.randn(2000, 5)
    mixture = Mixture(LinearArms(n_arms, 2, 1, 5), NeighbourAugmenter(5), RECIPES["default"])
    mixture.initialise(as_cells(torch.cat([side, -side])), torch.arange(4000) // 2000)
    alike = 0.3 * torch.eye(5)[[0] * 4000]
    copies = mixture.augmenter.relatives(alike[0])
    chance = Normal(copies.loc[0], copies.scale[0]).cdf(torch.tensor(0.0)).item()
    pooled = mixture.pooled_votes(as_cells(alike))
    assert float(pooled.float().mean()) == pytest.approx(chance, abs=0.01)
    assert mixture.votes(as_cells(alike)).unique(dim=0).shape[0] == 1


def test_the_network_loads_neither_scvi_nor_anndata():
    code = "import sys, scvi_cplmix._nn.mixture; print({'scvi', 'anndata'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"
