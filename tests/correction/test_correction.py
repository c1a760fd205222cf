"""A batch moves if, and only if, the cells that it shares with others show a shift."""

import numpy as np
import pandas as pd
import pytest
from scipy import sparse
from sklearn.neighbors import NearestNeighbors

from scvi_cplmix import datasets
from tests.helpers import ari, main_type, trained, with_matrix

BATCH = {"batch_key": "batch"}


@pytest.fixture(scope="module")
def population():
    return datasets.simulate(1500, 400, 6)


def in_batches(adata, batch, strength=0.0):
    """The same cells, with each gene of each batch scaled by a factor of its own."""
    rng, batch = np.random.default_rng(0), np.asarray(batch)
    factors = np.exp(rng.normal(0, strength, (batch.max() + 1, adata.n_vars)) - 2 * strength).clip(
        max=1
    )
    adata = with_matrix(
        adata, sparse.csr_matrix(rng.binomial(adata.X.toarray().astype(int), factors[batch]))
    )
    adata.obs["batch"] = batch
    return adata


def skewed(truth, n_batches, evenness):
    rng = np.random.default_rng(1)
    odds = rng.dirichlet(np.full(6, evenness), n_batches).T * rng.lognormal(0, 1, n_batches)
    return np.array([rng.choice(n_batches, p=odds[k] / odds[k].sum()) for k in truth])


def truth_of(adata):
    return adata.obs["cell_type"].cat.codes.to_numpy()


@pytest.mark.filterwarnings("ignore:Batches")
@pytest.mark.parametrize("mixed", [0.1, 0.5])
def test_batches_that_differ_only_in_composition_keep_their_types(population, mixed):
    truth, rng = truth_of(population), np.random.default_rng(0)
    adata = in_batches(
        population, np.where(rng.random(1500) < mixed, rng.permutation(truth), truth)
    )
    assert ari(trained(adata, BATCH, 1), truth) > 0.99


@pytest.mark.parametrize("n_batches", [2, 6])
def test_batches_that_share_nothing_are_not_moved_and_the_user_is_told(population, n_batches):
    adata = in_batches(population, truth_of(population) % n_batches)
    with pytest.warns(UserWarning, match="share too few populations.*not moved"):
        model = trained(adata, BATCH, 1)
    assert ari(model, truth_of(adata)) > 0.99
    elsewhere = adata.copy()
    elsewhere.obs["batch"] = 0
    np.testing.assert_allclose(
        model.get_latent_representation(), model.get_latent_representation(elsewhere), atol=1e-4
    )


@pytest.mark.filterwarnings("ignore:Batches")
@pytest.mark.parametrize(("n_batches", "evenness"), [(4, 0.7), (50, 1)])
def test_a_real_effect_is_removed_under_skewed_composition(population, n_batches, evenness):
    truth = truth_of(population)
    adata = in_batches(population, skewed(truth, n_batches, evenness), 0.45)
    assert ari(trained(adata, BATCH, 1), truth) > 0.9 > ari(trained(adata, None, 1), truth)


def test_a_covariate_that_follows_the_type_does_not_erase_it(population):
    adata = population.copy()
    counts, truth = adata.X.toarray(), truth_of(adata)
    markers = (counts[truth == 0].mean(0) / (counts.mean(0) + 1)).argsort()[-20:]
    adata.obs["share"] = counts[:, markers].sum(1) / counts.sum(1)
    assert ari(trained(adata, {"continuous_covariate_keys": "share"}, 1), truth) > 0.99


def test_a_sorted_query_keeps_its_type_under_a_new_batch_name(population):
    adata = in_batches(population, np.arange(1500) % 2)
    model, held_out = trained(adata[:1000].copy(), BATCH, 1), adata[1000:]
    for k in range(6):
        query = held_out[truth_of(held_out) == k].copy()
        query.obs["batch"] = 7
        assert (
            model.get_cell_type_assignments(query) == main_type(model, truth_of(adata)[:1000] == k)
        ).all()


def test_donors_that_differ_within_one_type_are_mixed_and_the_shift_is_shown(population):
    truth, donors = truth_of(population), np.arange(1500) % 4
    adata = in_batches(population, np.where(truth == 0, 1 + donors, 0), 0.12)
    adata.obs["batch"] = donors
    model, plain = trained(adata, BATCH, 1), trained(adata, None, 1)
    shares = []
    for codes in (x.get_latent_representation()[truth == 0] for x in (model, plain)):
        near = NearestNeighbors(n_neighbors=10).fit(codes).kneighbors()[1]
        shares.append((donors[truth == 0][near] == donors[truth == 0][:, None]).mean())
    assert shares[0] < 0.3 < 0.4 < shares[1]
    assert ari(model, truth) > 0.99


def test_the_shifts_that_are_shown_are_those_that_are_made(population):
    adata = in_batches(population, np.arange(1500) % 2, 0.45)
    model = trained(adata, BATCH, 1)
    shifts = model.get_batch_shifts().loc["batch"]
    assert list(shifts["n_cells"]) == [750, 750]
    swapped = adata.copy()
    swapped.obs["batch"] = 1 - swapped.obs["batch"]
    codes = model.get_latent_representation()
    spread = (codes - pd.DataFrame(codes).groupby(truth_of(adata)).transform("mean")).to_numpy()
    apart = np.linalg.norm(model.get_latent_representation(swapped) - codes) / np.linalg.norm(
        spread
    )
    assert shifts["shift"].sum() == pytest.approx(apart, rel=0.2)
    with pytest.warns(UserWarning, match="not moved"):
        model = trained(in_batches(population, truth_of(population) % 2), BATCH, 1)
    assert (model.get_batch_shifts()["shift"] == 0).all()
