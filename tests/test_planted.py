"""With all defaults, the model recovers what was planted."""

import numpy as np
import pytest
from scipy.stats import spearmanr
from sklearn.metrics import adjusted_rand_score, roc_auc_score

from scvi_cplmix import datasets
from tests.helpers import ari_after_learning, small, trained


def with_defaults(adata, setup=None):
    return trained(adata, setup, max_steps=None)


def test_one_population_is_one_type_with_no_state_but_depth():
    model = with_defaults(datasets.simulate(1500, 500, 1, state_strength=0))
    assert model.type_names == ["0"]
    axes = model.get_state_axes()
    assert (axes["depth_correlation"].abs() > 0.5)[axes["used"]].all()


def test_one_gradient_is_one_type_with_a_state_that_follows_it():
    adata = datasets.simulate(1500, 500, 1, state_strength=0.8)
    model = with_defaults(adata)
    assert model.type_names == ["0"]
    assert abs(spearmanr(model.get_state()[:, 0], adata.obs["state"])[0]) > 0.9


def test_a_type_of_half_a_percent_is_found():
    adata = datasets.simulate(4000, 500, 6, proportions=[19.9] * 5 + [0.5])
    model = with_defaults(adata)
    assert len(model.type_names) == 6
    assert (
        (model.get_cell_type_assignments() == "5") == (adata.obs["cell_type"] == "type 5")
    ).all()


def test_batches_do_not_split_types_and_a_private_type_survives():
    adata = datasets.simulate(1500, 500, 5, n_batches=2, batch_strength=0.6, private_type=True)
    model = with_defaults(adata, {"batch_key": "batch"})
    assert ari_after_learning(model, adata.obs["cell_type"]) > 0.98
    private = model.get_cell_type_assignments()[adata.obs["cell_type"] == "type 4"].mode()[0]
    assert list(model.get_type_report().query("one_batch").index) == [private]
    assert len(trained(adata).type_names) > 5


def test_overlapping_types_are_found_if_their_number_is_given():
    adata = datasets.simulate(2000, 300, 4, type_strength=0.85, depth=(100, 300))
    assert (
        ari_after_learning(trained(adata, max_steps=None, n_types=4), adata.obs["cell_type"]) > 0.7
    )


def test_real_blood_cells():
    adata = datasets.pbmc()
    assert adata.X.sum() == np.rint(adata.X.data).sum()
    assert ari_after_learning(with_defaults(adata), adata.obs["cell_type"]) > 0.4


def test_the_ceiling_does_not_change_the_count():
    adata = datasets.simulate(1200, 400, 12)
    assert [len(trained(adata, max_types=n).type_names) for n in (30, 60, 120)] == [12] * 3


@pytest.mark.parametrize("kind", ["categorical_covariate_keys", "continuous_covariate_keys"])
def test_covariates_do_not_split_types(kind):
    adata = small(n_cells=600, n_batches=2, batch_strength=0.6)
    adata.obs["dose"] = adata.obs["batch"].cat.codes * 2
    assert ari_after_learning(trained(adata, {kind: "dose"}), adata.obs["cell_type"]) > 0.98


def test_a_state_covariate_keeps_types_whole_and_becomes_an_axis():
    adata = small(n_cells=600, n_batches=2, batch_strength=0.6)
    scores = {}
    for role in ("state_covariate_keys", "batch_key"):
        model = trained(adata, {role: "batch"})
        types = model.get_cell_type_assignments()
        assert adjusted_rand_score(adata.obs["cell_type"], types) > 0.98
        inside = (types == "0").to_numpy()
        scores[role] = roc_auc_score(adata.obs["batch"][inside], model.get_state()[inside, 0])
    assert abs(scores["state_covariate_keys"] - 0.5) > 0.45
    assert abs(scores["batch_key"] - 0.5) < 0.2


def test_shallow_counts_keep_their_types():
    adata = datasets.simulate(1500, 1000, 6, depth=(150, 400))
    assert ari_after_learning(with_defaults(adata), adata.obs["cell_type"]) > 0.8
