"""The coupled arms model the counts, and give a shallow copy of a cell the cell's type."""

import anndata
import numpy as np
import pytest
import torch
from scipy import sparse, stats

from scvi_cplmix import CplMixVI, Recipe, TypeRule, datasets
from scvi_cplmix._fitting import thinning
from scvi_cplmix._train.reconstruction import Counts
from tests.helpers import ari, refused, small, train, trained, untrained


def test_the_likelihood_is_scipys_negative_binomial_around_the_decoded_counts(adata, model):
    reader, decoders = model._read(None), model._fitted.projection
    sample = reader.sample(np.arange(300))
    rows = torch.tensor([7, 2, 250])
    codes = sample.cells.state_features[rows]
    found = Counts.of(model._fitted.network, reader, sample).observed(rows).log_likelihood(codes)
    counts = adata.X[rows.numpy()].toarray()
    means = decoders.decode(codes).detach().numpy() * counts.sum(1, keepdims=True)
    shape = decoders.arms.shape.detach().numpy()
    expected = stats.nbinom.logpmf(counts, shape, shape / (shape + means)).sum(-1)
    np.testing.assert_allclose(found, expected, rtol=1e-4)


def test_history_holds_a_bound_of_counts_that_knows_the_batch():
    adata = small(n_cells=900, n_batches=2)
    model = train(untrained(adata, {"batch_key": "batch"}), train_size=0.8)
    of_codes = -float(model.get_elbo(indices=model.validation_indices))
    # The cells were drawn from types and states, so those explain them at least as well.
    assert 0.9 * of_codes < model.history["elbo_validation"].iloc[-1, 0] < of_codes


def test_the_counts_alone_teach_the_arms_their_states():
    adata = datasets.simulate(1500, 300, 2, state_strength=0.8)
    bounds = {}
    for name in ("frozen", "learning"):
        model = train(untrained(adata, n_types=2), 1, train_size=0.8)
        weights = model._fitted.mixture.arms.state_parameters()
        with torch.no_grad():
            model._fitted.mixture.arms.loadings.zero_()
        for weight in weights * (name == "frozen"):
            weight.requires_grad_(False)
        train(model, 100, train_size=0.8, plan_kwargs={"lr": 0.02})
        bounds[name] = model.history["elbo_validation"].iloc[-1, 0]
    assert bounds["learning"] < bounds["frozen"] - 10


def test_thinned_copies_raise_the_accuracy_of_shallow_cells(monkeypatch):
    adata = datasets.pbmc()
    counts = np.tile(adata.X.toarray().astype(int), (4, 1))
    shallow = anndata.AnnData(np.random.default_rng(0).binomial(counts, 0.05), var=adata.var)
    errors = {}
    for copies in ("thinned", "whole"):
        model = trained(adata, max_steps=None, n_types=10)
        errors[copies] = (model.predict(shallow) != np.tile(model.predict(), 4)).mean()
        monkeypatch.setattr(thinning, "thinned", lambda counts, *_: counts)
    assert errors["thinned"] < 0.85 * errors["whole"]


@pytest.mark.parametrize("value", [40.0, 39.5])
def test_thinning_keeps_a_share_of_deep_cells_and_all_of_shallow_ones(value):
    counts = np.vstack([np.full((2000, 100), value), np.eye(100) * value])
    kept = thinning.thinned(sparse.csr_array(counts), np.random.default_rng(0)).toarray()
    assert (kept <= counts).all()
    np.testing.assert_array_equal(kept[2000:], counts[2000:])
    # The mean of a log-uniform share from 0.05 to 0.5.
    assert kept[:2000].mean() / value == pytest.approx(0.45 / np.log(10), rel=0.05)


def test_the_type_rule_decides_the_types_and_is_saved(adata, tmp_path):
    rule = TypeRule(n_neighbours=np.int64(8), intercept=20)
    model = trained(adata, max_steps=1, recipe=Recipe(type_rule=rule))
    assert ari(model, adata.obs["cell_type"]) == 0
    model.annotate()
    model.save(tmp_path / "model", save_anndata=True)
    assert CplMixVI.load(tmp_path / "model")._fitted.type_rule == rule


@pytest.mark.parametrize(
    "options", [{"n_neighbours": 100}, {"resolution": 0}, {"links": np.nan}, {"step": "1"}]
)
def test_a_bad_type_rule_is_refused(options):
    with refused(next(iter(options))):
        TypeRule(**options)
