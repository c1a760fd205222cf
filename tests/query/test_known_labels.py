"""How far a label reaches, and what its probability means."""

import numpy as np
import pytest
import torch
from sklearn.linear_model import LogisticRegression

from scvi_cplmix import datasets
from scvi_cplmix._discovery.discriminant import logistic_regression
from scvi_cplmix._features.cells import Cells
from tests.helpers import trained


@pytest.mark.parametrize("n_strays", [0, 2, 8])
@pytest.mark.parametrize("labelled_share", [1, 0.3])
def test_stray_labels_do_not_name_a_type_that_was_left_out(n_strays, labelled_share):
    adata = datasets.simulate(1200, 200, 3, type_strength=1.5)
    truth = adata.obs["cell_type"].astype(object)
    is_left_out = truth == "type 2"
    known = truth.where(~is_left_out & (np.random.default_rng(0).random(1200) < labelled_share))
    known[truth.index[is_left_out][:n_strays]] = "type 0"
    adata.obs["known"] = known
    found = trained(adata, {"labels_key": "known"}).get_cell_type_assignments().astype(str)
    assert (found == truth)[~is_left_out].mean() > 0.99
    assert (found[is_left_out] == "2").mean() > 0.97


def test_a_batch_without_labels_takes_those_of_the_other():
    adata = datasets.simulate(1200, 200, 3, type_strength=1.5, n_batches=2)
    adata.obs["known"] = adata.obs["cell_type"].where(adata.obs["batch"] == "batch 0")
    model = trained(adata, {"labels_key": "known", "batch_key": "batch"})
    assert (model.predict() == adata.obs["cell_type"]).mean() > 0.99


@pytest.mark.parametrize(("share", "least_accuracy"), [(1, 0.5), (0.1, 0.4)])
def test_the_probability_is_the_chance_of_being_right(share, least_accuracy):
    depth = 200 / share, 400 / share
    adata = datasets.simulate(3000, 200, 4, type_strength=0.4, depth=depth)
    model, query = (
        trained(adata[:1500].copy(), {"labels_key": "cell_type"}, None),
        adata[1500:].copy(),
    )
    query.X = np.random.default_rng(0).binomial(query.X.toarray().astype(int), share**1.5)
    model.annotate(query)
    is_right = query.obs["cplmix"].astype(str) == query.obs["cell_type"]
    stated = query.obs["cplmix_probability"]
    assert least_accuracy < is_right.mean() < 0.9
    for half in (stated < stated.median(), stated >= stated.median()):
        assert stated[half].mean() == pytest.approx(is_right[half].mean(), abs=0.07)


def test_an_arm_learns_nothing_of_the_types_from_cells_that_it_goes_without(model):
    mixture = model.module.network.mixture
    features = torch.randn(8, mixture.arms.centre.shape[-1])
    unseen = torch.zeros(5, 8, dtype=torch.bool)
    unseen[0] = True
    loss = mixture(Cells.plain(features), features.expand(5, -1, -1), None, unseen).loss
    (gradient,) = torch.autograd.grad(loss, mixture.arms.type_encoder.logits.weight)
    assert list(gradient.flatten(1).any(1)) == [False, True, True, True, True]


def test_the_regression_agrees_with_scikit_learns():
    rng = np.random.default_rng(0)
    labels = np.arange(900) % 3
    features = (rng.normal(size=(900, 6)) + np.eye(3, 6)[labels]).astype(np.float32)
    targets = np.where(np.arange(900) < 600, labels, -1)
    torch.manual_seed(0)
    weight, bias = logistic_regression(torch.tensor(features), torch.tensor(targets)[None], 3)
    expected = LogisticRegression(C=0.3).fit(features[:600], labels[:600]).predict_proba(features)
    found = (torch.tensor(features) @ weight + bias)[0].softmax(1)
    assert np.abs(found.numpy() - expected).mean() < 0.015  # its steps are noisy
