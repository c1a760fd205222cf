"""What the model of counts gives its users."""

from pathlib import Path

import anndata
import numpy as np
import pytest
import torch
from scipy import stats
from scipy.spatial.distance import cdist
from scvi.criticism import PosteriorPredictiveCheck

from scvi_cplmix import CplMixVI, datasets
from tests.helpers import refused, train, trained, untrained


@pytest.fixture(scope="module")
def planted():
    """Three types in two batches, and their true shares. The model reads 150 of 200 genes."""
    rng, types, batches = np.random.default_rng(0), np.arange(900) % 3, np.arange(900) // 450
    own = (rng.random((3, 200)) < 0.2) * rng.normal(0, 2, (3, 200))
    rates = np.exp(rng.normal(0, 1, 200) + own[types] + rng.normal(0, 0.3, (2, 200))[batches])
    shares = rates / rates[:, :150].sum(1, keepdims=True)
    adata = anndata.AnnData(rng.poisson(600 * shares).astype("float32"))
    adata.var_names = [f"gene{k}" for k in range(200)]
    adata.obs["batch"] = batches
    return trained(adata, {"mask_var": np.arange(200) < 150, "batch_key": "batch"}, 1), shares


def distance(found, shares):
    return np.square(np.sqrt(np.asarray(found)) - np.sqrt(shares)).sum(1).mean()


def test_any_gene_is_denoised(planted):
    model, shares = planted
    counts = model.adata.X
    observed = counts / counts[:, :150].sum(1, keepdims=True)
    found = model.get_normalized_expression(gene_list=model.adata.var_names[::-1]).iloc[:, ::-1]
    assert list(found) == list(model.adata.var_names)
    for genes in (slice(150), slice(150, None)):
        errors = [distance(np.asarray(x)[:, genes], shares[:, genes]) for x in (found, observed)]
        assert errors[0] < errors[1] / 10
    np.testing.assert_allclose(found.iloc[:, :150], model.get_normalized_expression(), rtol=1e-5)


def test_a_marker_stays_off_outside_of_its_type(planted):
    model, shares = planted
    found, shares = model.get_normalized_expression().to_numpy(), shares[:, :150]
    is_off = (shares < shares.max(0) / 30) & (shares.max(0) > 0.01)
    assert is_off.sum() > 1000
    assert found[is_off].sum() / shares[is_off].sum() == pytest.approx(1, abs=0.15)


def test_cells_are_decoded_as_they_would_be_in_another_batch(planted):
    model, shares = planted
    moved = model.get_normalized_expression(None, range(450), 1, model.adata.var_names)
    assert distance(moved, shares[450:]) < distance(shares[:450], shares[450:]) / 4


def test_the_bounds_are_of_counts_and_in_order(planted):
    model, shares = planted
    rows, counts = np.arange(60), model.adata.X[:60, :150]
    truth = stats.poisson.logpmf(counts, shares[:60, :150] * counts.sum(1, keepdims=True)).sum(1)
    elbo = float(model.get_elbo(indices=rows))
    few, many = (model.get_marginal_ll(indices=rows, n_mc_samples=n) for n in (5, 200))
    assert 1.1 * truth.mean() < elbo < few < many < truth.mean()
    assert model.get_marginal_ll(indices=rows, n_mc_samples=5, return_mean=False).shape == (60,)


def test_draws_scatter_around_the_mean(planted):
    model, rows = planted[0], range(50)
    mean = model.get_normalized_expression(indices=rows)
    torch.manual_seed(0)
    draws = model.get_normalized_expression(indices=rows, n_samples=20, return_mean=False)
    assert draws.shape == (20, 50, 150)
    assert distance(draws.mean(0), mean.to_numpy()) < distance(draws[0], mean.to_numpy()) / 2
    assert not np.array_equal(*(model.get_latent_representation(None, rows, False) for _ in "ab"))
    torch.manual_seed(0)
    averaged = model.get_normalized_expression(indices=rows, n_samples=20)
    np.testing.assert_allclose(averaged, draws.mean(0), rtol=1e-4)
    codes = model.get_latent_representation()
    noise = model.get_latent_representation(give_mean=False) - codes
    assert 0 < noise.std() < codes.std()
    assert abs(noise.mean()) < 0.1 * noise.std()


def test_the_likelihoods_parameters_are_those_that_counts_are_drawn_from(planted):
    model = planted[0]
    found = model.get_likelihood_parameters(indices=[0, 1])
    draws = model.posterior_predictive_sample(indices=[0, 1], n_samples=4000)
    np.testing.assert_allclose(draws.mean(2), found["mean"], rtol=0.05, atol=0.06)
    variance = found["mean"] + found["mean"] ** 2 / found["dispersions"]
    np.testing.assert_allclose(draws.var(2), variance, rtol=0.15, atol=0.08)
    assert model.get_likelihood_parameters(None, [0, 1], 3)["dispersions"].shape == (3, 2, 150)


def test_the_embedding_keeps_a_continuum_whole_and_ignores_the_types():
    adata = datasets.simulate(900, 300, 1, state_strength=0.8)
    whole, cut = (trained(adata, None, 1, n_types=n).get_latent_representation() for n in (1, 4))
    np.testing.assert_array_equal(whole, cut)
    first = adata.obs["state"].to_numpy().argmin()
    assert stats.spearmanr(cdist(cut[[first]], cut)[0], adata.obs["state"])[0] > 0.9


def test_an_older_model_denoises_and_says_what_it_cannot_do():
    model = CplMixVI.load(Path(__file__).parents[1] / "saved" / "format_2_edited")
    kept = model.get_cell_type_assignments().notna().to_numpy()
    found = model.get_normalized_expression(library_size="latent")[kept]
    observed = model.adata[kept, found.columns].to_df()
    assert np.corrcoef(found.mean(), observed.mean())[0, 1] > 0.99
    assert model.get_elbo().isfinite()
    with refused("needs a model of counts.*Train a new model"):
        model.get_marginal_ll()


def test_scvis_checks_take_all_genes_of_the_data(planted):
    model = planted[0]
    assert model.posterior_predictive_sample().shape == (900, 150)
    check = PosteriorPredictiveCheck(model.adata, {"ours": model}, n_samples=3)
    check.coefficient_of_variation("cells")
    table = check.metrics["cv_gene"]
    for genes in (table[:150], table[150:]):
        assert np.corrcoef(genes["ours"], genes["Raw"])[0, 1] > 0.95


@pytest.mark.filterwarnings("ignore:Batches")
@pytest.mark.parametrize("is_added", [False, True])
def test_a_new_batchs_own_effect_on_one_type_is_not_carried_over(is_added):
    rng, types, batches = np.random.default_rng(0), np.arange(900) % 3, np.arange(900) // 450
    own = (rng.random((3, 150)) < 0.2) * rng.normal(0, 2, (3, 150))
    effect = rng.normal(0, 0.3, 150) * np.array([2, 1, 1])[types, None] * batches[:, None]
    rates = np.exp(rng.normal(0, 1, 150) + own[types] + effect)
    shares = rates / rates.sum(1, keepdims=True)
    adata = anndata.AnnData(rng.poisson(1000 * shares).astype("float32"), {"batch": batches})
    model, query = trained(adata, {"batch_key": "batch"}, 1), adata[450:].copy()
    query.obs["batch"] = "new"
    if is_added:
        model = train(CplMixVI.load_query_data(query, model))
    moved = model.get_normalized_expression(query, transform_batch=1)[::3]
    assert distance(moved, shares[450::3]) < distance(shares[:450:3], shares[450::3]) / 20


def test_other_genes_of_a_few_cells_are_those_of_the_training_data(planted):
    model, options = planted[0], {"gene_list": ["gene160", "gene3"], "transform_batch": 1}
    expected = model.get_normalized_expression(indices=[0, 1], **options)
    found = model.get_normalized_expression(model.adata[:2].copy(), **options)
    np.testing.assert_allclose(found, expected, rtol=1e-3)
    query = model.adata[:450].copy()
    query.var_names = [*query.var_names[:199], "only here"]
    with refused("at least 20 cells, also in each `transform_batch`"):
        model.get_normalized_expression(query, gene_list="only here", transform_batch=1)


@pytest.mark.filterwarnings("ignore:The data hold")
def test_missing_genes_take_no_counts_from_the_measured_ones(planted):
    model = planted[0]
    query = model.adata[:, 50:150]
    found = model.get_normalized_expression(query, library_size="latent")[query.var_names]
    assert found.to_numpy().sum() / query.X.sum() == pytest.approx(1, abs=0.05)


def test_held_out_cells_are_saved_and_none_are_refused(planted, adata, tmp_path):
    with refused("train with a `train_size` below 1"):
        planted[0].get_elbo(indices=planted[0].validation_indices)
    model = train(untrained(adata), 1, train_size=0.8)
    model.save(tmp_path)
    assert len(model.validation_indices) == 60
    assert list(CplMixVI.load(tmp_path).validation_indices) == list(model.validation_indices)


def test_drawn_counts_follow_the_columns_of_the_data_or_are_refused(planted):
    adata = planted[0].adata.copy()
    adata.raw = adata
    adata = adata[:, ::-2].copy()
    model = trained(adata, {"use_raw": True}, 1)
    drawn = model.posterior_predictive_sample(adata)
    assert np.corrcoef(drawn.mean(0), adata.X.mean(0))[0, 1] > 0.99
    spiked = planted[0].adata.copy()
    spiked.var_names = [*spiked.var_names[:-1], "ERCC-00002"]
    with refused("ERCC-00002.*set aside"):
        planted[0].posterior_predictive_sample(spiked)
