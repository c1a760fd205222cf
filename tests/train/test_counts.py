"""The arms learn the counts, and the types rest on what they learn."""

import copy

import anndata
import numpy as np
import pytest
import torch
from scipy import sparse
from torch.distributions import kl_divergence

from scvi_cplmix import Recipe, datasets
from scvi_cplmix._features import reader
from scvi_cplmix._train import counts
from tests.helpers import ari, small, train, trained, untrained, with_matrix

FROZEN = Recipe(n_count_steps=0)


def test_the_steps_follow_the_gradient_of_the_bound(adata, model):
    arms = copy.deepcopy(model._fitted.projection.arms)
    values = torch.from_numpy(adata.X[:40].toarray()).view(5, 8, -1)
    masked, log_depth = values.log1p() - 2, values[..., :1].log1p()
    torch.manual_seed(0)
    counts._accumulate_gradients(arms, values, masked, log_depth)
    by_hand = {name: weight.grad.clone() for name, weight in arms.named_parameters()}
    arms.zero_grad()
    torch.manual_seed(0)
    posterior = arms.posterior(masked @ arms.components, log_depth)
    means = arms.logits(posterior.rsample()).softmax(-1) * values.sum(-1, keepdim=True)
    log_prob = arms.likelihood.log_prob(values, means, arms.shape)
    (kl_divergence(posterior, arms.prior).sum() - log_prob.sum()).backward()
    for name, weight in arms.named_parameters():
        if name != "log_shape":  # it learns from a few of the cells
            assert (weight.grad - by_hand[name]).norm() < 1e-3 * weight.grad.norm(), name


def test_an_arm_learns_nothing_from_the_cells_that_it_goes_without(adata, model):
    unseen = np.arange(300) % 5 == np.arange(5)[:, None]
    changed, weights = adata.X.toarray(), []
    changed[unseen[0]] = changed[unseen[0], ::-1]
    for matrix in (adata.X.toarray(), changed):
        torch.manual_seed(0)
        learner = copy.deepcopy(model._fitted.projection)
        lessons = [counts.Lessons(sparse.csr_array(matrix), unseen)] * 5
        counts.learn(learner, lessons, 10, torch.device("cpu"), show_progress=False)
        weights.append(learner.arms.genes.weight)
    assert [torch.equal(*pair) for pair in zip(*weights, strict=True)] == [True] + [False] * 4


def test_learning_parts_shallow_types_that_frozen_arms_cannot():
    adata = datasets.simulate(2500, 1000, 6, type_strength=0.9, depth=(60, 300))
    learned, frozen = (trained(adata, None, 1, n_types=6, recipe=r) for r in (Recipe(), FROZEN))
    truth = adata.obs["cell_type"]
    assert ari(learned, truth) > ari(frozen, truth) + 0.04


def test_learning_raises_the_bound_of_new_cells_and_finds_the_dispersion():
    rng = np.random.default_rng(0)
    rates = np.exp(rng.normal(2, 0.7, (3, 100)))[np.arange(1200) % 3]
    shape = np.where(np.arange(100) < 50, 1.0, 30.0)
    adata = anndata.AnnData(rng.poisson(rng.gamma(shape, rates / shape)).astype("float32"))
    learned, frozen = (trained(adata[:1000].copy(), None, 1, recipe=r) for r in (Recipe(), FROZEN))
    assert learned.get_elbo(adata[1000:]) > frozen.get_elbo(adata[1000:]) + 10
    found = learned.get_likelihood_parameters(indices=[0])["dispersions"][0]
    # With half as many latent dimensions as genes, z takes up some of the noise.
    assert np.median(found[:50]) < 4 < 12 < np.median(found[50:])


def test_two_depths_are_not_two_types():
    adata = datasets.simulate(1500, 500, 3, state_strength=0, depth=(15_000, 25_000))
    shares = np.where(np.arange(1500) % 2, 0.1, 1)[:, None]
    thinned = np.random.default_rng(0).binomial(adata.X.toarray().astype(int), shares)
    assert ari(trained(with_matrix(adata, thinned)), adata.obs["cell_type"]) == 1


@pytest.mark.parametrize("train_size", [1.0, 0.9])
def test_the_arms_stream_all_cells_from_disk_but_the_held_out(monkeypatch, tmp_path, train_size):
    read, learn = [], counts.learn

    def recorded(blocks):
        for block in blocks:
            read.append(block.counts.toarray())
            yield block

    monkeypatch.setattr(reader, "MAX_SAMPLE_CELLS", 200)
    monkeypatch.setattr(counts, "MAX_STEPS", 3)
    monkeypatch.setattr(
        counts, "learn", lambda model, blocks, *rest: learn(model, recorded(blocks), *rest)
    )
    (adata := small(n_cells=1500)).write_h5ad(tmp_path / "cells.h5ad")
    backed = anndata.read_h5ad(tmp_path / "cells.h5ad", "r")
    model = train(untrained(backed, recipe=Recipe(n_count_steps=20)), 1, train_size=train_size)
    learned_from = np.delete(adata.X.toarray(), model.validation_indices, 0)
    assert set(map(bytes, np.vstack(read))) == set(map(bytes, learned_from))
    assert max(map(len, read)) < 450
    assert ari(model, adata.obs["cell_type"]) == 1
