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

from benchmarks.training import follow
from scvi_cplmix._config import RECIPES
from scvi_cplmix._features.cells import Cells
from scvi_cplmix._fitted.progress import Progress
from scvi_cplmix._nn import arms as bound
from scvi_cplmix._nn.arms import Arms
from scvi_cplmix._nn.augmenter import IdentityAugmenter
from scvi_cplmix._nn.coupling import perturbed_aitchison
from scvi_cplmix._nn.dense_arms import DenseArms, squared_error
from scvi_cplmix._nn.layers import ArmBatchNorm, ArmLinear
from scvi_cplmix._nn.linear_arms import LinearArms
from scvi_cplmix._nn.mixture import Mixture
from scvi_cplmix._train.schedule import Schedule


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


def test_each_arm_has_its_own_linear_map():
    layer, x = ArmLinear(3, 4, 5), torch.randn(3, 7, 4)
    expected = [x[arm] @ layer.weight[arm] + layer.bias[arm] for arm in range(3)]
    torch.testing.assert_close(layer(x), torch.stack(expected))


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
        loss = mixture(Cells.plain(copies[0]), copies).loss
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


def test_an_initialised_arm_is_probabilistic_pca_and_its_bound_is_tight():
    x = torch.randn(4000, 2) @ torch.randn(2, 8) + 0.5 * torch.randn(4000, 8) + 1
    mixture = Mixture(LinearArms(1, 1, 2, 8, 8), IdentityAugmenter(8), RECIPES["default"])
    labels = torch.zeros(len(x), dtype=torch.long)
    mixture.initialise(Cells.plain(x), labels, labels[None])
    exact = -PCA(2).fit(x.numpy()).score(x.numpy())
    assert float(mixture.loss_terms(Cells.plain(x), "elbo").mean()) == pytest.approx(exact, abs=0.1)


def test_training_from_a_random_start_reaches_probabilistic_pca():
    x = torch.randn(2000, 1) @ torch.randn(1, 6) + 0.5 * torch.randn(2000, 6)
    recipe = replace(RECIPES["default"], guided=False, augmenter="identity")
    mixture = Mixture(LinearArms(1, 1, 1, 6, 6), IdentityAugmenter(6), recipe)
    progress = Progress(steps_planned=400)
    list(follow(Schedule(mixture, Cells.plain(x), progress, 256), 0.02))
    exact = -PCA(1).fit(x.numpy()).score(x.numpy())
    assert float(mixture.loss_terms(Cells.plain(x), "elbo").mean()) == pytest.approx(exact, abs=0.1)


def test_each_arm_starts_from_its_own_labels():
    labels = torch.arange(60) % 2
    x, arms = torch.randn(60, 5) + 6 * torch.eye(5)[labels], LinearArms(2, 2, 2, 5, 5)
    targets = torch.stack([labels, 1 - labels])
    arms.initialise_types(x, targets.where(torch.arange(60) < 40, -1))
    np.testing.assert_array_equal(arms.read(x, x).log_types.argmax(-1), targets)


def test_coupling_trains_arms_that_start_apart_towards_one_labelling():
    x = torch.randn(600, 5) + 3 * torch.eye(5)[torch.arange(600) % 2]
    borders = torch.stack([x[:, 0] - x[:, 1] + shift > 0 for shift in (-2.5, 2.5)]).long()
    agreement = {}
    for weight in (0, 100):
        recipe = replace(RECIPES["default"], augmenter="identity", coupling_weight=weight)
        mixture = Mixture(LinearArms(2, 2, 1, 5, 5), IdentityAugmenter(5), recipe)
        mixture.initialise(Cells.plain(x), borders[0], borders)
        schedule = Schedule(mixture, Cells.plain(x), Progress(steps_planned=150), 128, borders)
        list(follow(schedule, 3e-3))
        agreement[weight] = torch.eq(*mixture.arms.read(x, x).log_types.argmax(-1)).float().mean()
    assert agreement[100] > 0.9 > 0.75 > agreement[0]


def test_the_network_loads_neither_scvi_nor_anndata():
    code = "import sys, scvi_cplmix._nn.mixture; print({'scvi', 'anndata'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"


def test_the_first_arm_alone_gives_what_all_arms_do():
    arms, cells = LinearArms(3, 4, 2, 6, 6), Cells.plain(torch.randn(30, 6))
    for weight in arms.parameters():
        torch.nn.init.normal_(weight)
    types, states = torch.arange(30) % 4, torch.randn(30, 2)
    quick, general = arms.first_state(cells, types), Arms.first_state(arms, cells, types)
    torch.testing.assert_close((quick.loc, quick.scale), (general.loc, general.scale))
    torch.testing.assert_close(arms.first_mean(types, states), Arms.first_mean(arms, types, states))
