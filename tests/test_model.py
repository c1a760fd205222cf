"""Construction, the main results, and new cells."""

import gc
import weakref
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from scvi.model.base import BaseModelClass
from sklearn.decomposition import PCA
from sklearn.metrics import adjusted_rand_score, roc_auc_score, silhouette_score

from scvi_cplmix import RECIPES, CplMixVI, InputError, Recipe, datasets
from tests.helpers import ari_after_learning, log_normalised, small, trained, untrained


def test_assignments_are_categories_numbered_by_size():
    adata = small(proportions=[1, 3, 2])
    model = trained(adata)
    types, soft = model.get_cell_type_assignments(), model.get_cell_type_assignments(soft=True)
    assert isinstance(model, BaseModelClass)
    assert types.index.equals(adata.obs_names)
    assert types.value_counts(sort=False).to_dict() == {"0": 150, "1": 100, "2": 50}
    np.testing.assert_allclose(soft.sum(axis=1), 1, atol=1e-5)
    assert (soft.idxmax(axis=1) == types).all()


def test_the_seed_alone_decides_the_result(adata, model):
    np.testing.assert_array_equal(trained(adata).get_state(), model.get_state())
    assert not np.array_equal(trained(adata, seed=1).get_state(), model.get_state())


@pytest.mark.parametrize("n_types", [1, 2, 3, 7, 40])
def test_n_types_gives_exactly_that_many(adata, n_types):
    sizes = trained(adata, n_types=n_types).get_cell_type_assignments().value_counts()
    assert len(sizes) == n_types
    assert sizes.min() >= 2


@pytest.mark.parametrize("n_arms", [1, 2, 7])
def test_any_number_of_arms(adata, n_arms):
    model = trained(adata, n_arms=n_arms)
    assert ari_after_learning(model, adata.obs["cell_type"]) == 1
    assert ("coupling_train" in model.history) == (n_arms > 1)
    assert np.diag(model.get_consensus()).min() > 0.9


def test_a_run_at_the_ceiling_says_so(adata):
    with pytest.warns(UserWarning, match="ceiling of 2 types"):
        assert trained(adata, max_types=2).type_names == ["0", "1"]


@pytest.mark.filterwarnings("ignore:The model collapsed")
@pytest.mark.parametrize("coupling", ["perturbed_aitchison", "aitchison"])
def test_the_papers_recipe_learns(adata, coupling):
    model = trained(
        adata, max_steps=150, n_types=3, recipe=replace(RECIPES["paper"], coupling=coupling)
    )
    error = model.history["reconstruction_loss_train"].to_numpy()
    assert error[-1] < error[0] / 2
    assert model.get_state().shape == (300, 2)
    assert model.get_augmented_expression().shape == (300, 200)


def test_collapse_is_reported(adata):
    with pytest.warns(UserWarning, match=r"collapsed: only \d+ of the 50 types"):
        trained(adata, max_steps=2, n_types=50, recipe="paper")


def test_the_embedding_separates_types(adata, model):
    features, truth = (
        PCA(50).fit_transform(log_normalised(adata).X.toarray()),
        adata.obs["cell_type"],
    )
    score = silhouette_score(model.get_latent_representation(), truth)
    assert score > max(0.35, silhouette_score(features, truth))


def test_decoded_and_augmented_expression_resemble_the_cells_type(adata, model):
    counts = adata.X.toarray()
    logged = np.log1p(counts / counts.sum(1, keepdims=True) * np.median(counts.sum(1)))
    means = pd.DataFrame(logged).groupby(adata.obs["cell_type"].cat.codes.to_numpy()).mean()
    decoded = np.log1p(model.get_normalized_expression(library_size=np.median(counts.sum(1))))
    for table in (decoded, model.get_augmented_expression()):
        distances = np.linalg.norm(table.to_numpy()[:, None] - means.to_numpy(), axis=2)
        assert (distances.argmin(1) == adata.obs["cell_type"].cat.codes).mean() > 0.98
        assert np.abs(table.mean().to_numpy() - logged.mean(0)).max() < 0.25
    assert not table.equals(model.get_augmented_expression(seed=1))


def test_a_new_batch_maps_and_a_new_type_is_novel():
    adata = datasets.simulate(1500, 400, 5, n_batches=3, private_type=True)
    is_query = (adata.obs["batch"] == "batch 2").to_numpy()
    model, query = trained(adata[~is_query].copy(), {"batch_key": "batch"}), adata[is_query].copy()
    before, is_new = query.X.copy(), query.obs["cell_type"] == "type 4"
    model.annotate(query)
    assert adjusted_rand_score(query.obs["cell_type"][~is_new], query.obs["cplmix"][~is_new]) == 1
    assert roc_auc_score(is_new, query.obs["cplmix_novelty"]) > 0.85
    assert (before != query.X).nnz == 0
    del query.obs["batch"]
    assert (model.get_cell_type_assignments(query) == query.obs["cplmix"]).all()
    some = model.get_cell_type_assignments(query, [5, 1], soft=True)
    np.testing.assert_allclose(
        some, model.get_cell_type_assignments(query, soft=True).iloc[[5, 1]], atol=1e-5
    )


def test_setup_changes_nothing_and_keeps_nothing_alive(model):
    adata = small()
    CplMixVI.setup_anndata(adata, batch_key="batch")
    model.get_cell_type_assignments(adata)
    assert (list(adata.obs), list(adata.var), dict(adata.uns)) == (
        ["cell_type", "state", "batch"],
        [],
        {},
    )
    alive = weakref.ref(adata)
    del adata
    gc.collect()
    assert alive() is None


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"n_types": 61}, "at most 60 types"),
        ({"n_types": 0}, "`n_types` must be"),
        ({"n_types": 2.5}, "whole number"),
        ({"n_types": 9, "max_types": 5}, "more than `max_types`"),
        ({"max_types": 10**9}, "from 1 to 5,000"),
        ({"n_arms": 10**6}, "`n_arms` must be"),
        ({"n_states": 0}, "`n_states` must be"),
        ({"recipe": "paper"}, "pass `n_types`"),
        ({"recipe": "best"}, "'default', 'paper'"),
        ({"graph_prior": "type"}, "needs a graph"),
    ],
)
def test_bad_options_are_refused(adata, options, message):
    with pytest.raises(InputError, match=message):
        untrained(adata, **options)


@pytest.mark.parametrize(
    ("field", "message"),
    [
        ({"arms": "dense"}, "guided=False"),
        ({"arms": "Linear"}, "one of 'linear', 'dense'"),
        ({"augmenter": None}, "`augmenter` is one of"),
        ({"coupling": "kl"}, "`coupling` is one of"),
        ({"guided": "no"}, "`guided` is one of"),
        ({"coupling_weight": -1}, "positive number or 0"),
        ({"learning_rate": float("nan")}, "positive number"),
        ({"temperature": 0}, "positive number"),
        ({"batch_size": 1}, "whole number"),
        ({"n_epochs": 0.5}, "whole number"),
    ],
)
def test_a_recipe_is_checked_when_it_is_made(field, message):
    with pytest.raises(InputError, match=message):
        Recipe(**field)


def test_steps_out_of_order_are_named(adata):
    with pytest.raises(RuntimeError, match="Call `train"):
        untrained(adata).get_cell_type_assignments()
    with pytest.raises(InputError, match="setup_anndata"):
        CplMixVI(adata.copy())
    with pytest.raises(InputError, match="backed"):
        CplMixVI.setup_annbatch("file.h5ad")
