"""The doublet score of each cell."""

import anndata
import numpy as np
import pytest
from scipy import sparse

from scvi_cplmix import datasets
from scvi_cplmix._query import doublets
from tests.helpers import trained

N_SINGLE, N_PAIRS = 900, 60


@pytest.fixture(scope="module")
def planted():
    """Single cells, then sums of two types, those sums at half depth, and cells at triple depth."""
    adata = datasets.simulate(1400, 300, 4, depth=(1500, 3000))
    counts, truth = adata.X.toarray().astype(int), adata.obs["cell_type"].to_numpy(str)
    spare = np.arange(N_SINGLE, 1400).reshape(2, -1)
    pairs = spare[:, truth[spare[0]] != truth[spare[1]]][:, :N_PAIRS]
    sums = counts[pairs].sum(0)
    sums[N_PAIRS // 2 :] = np.random.default_rng(0).binomial(sums[N_PAIRS // 2 :], 0.5)
    deep = datasets.simulate(1400, 300, 4, depth=(6000, 9000)).X[-30:].toarray()
    cells = anndata.AnnData(sparse.csr_matrix(np.vstack([counts[:N_SINGLE], sums, deep])))
    model = trained(anndata.AnnData(cells.X[:N_SINGLE]))
    names = model.predict()
    name_of = {own: names[np.argmax(truth == own)] for own in set(truth)}
    parents = [" + ".join(sorted(name_of[x] for x in pair)) for pair in truth[pairs].T]
    return model, cells, parents


def scored(model, cells):
    model.annotate(cells := cells.copy())
    return cells.obs["cplmix_doublet_score"].to_numpy(), cells.obs["cplmix_doublet_of"]


def test_doublets_are_found_and_named_whatever_their_depth(planted):
    model, cells, parents = planted
    scores, names = scored(model, cells)
    single, whole, thinned, deep = np.split(scores > 0.5, N_SINGLE + np.array([0, 30, 60]))
    assert single.mean() < 0.01
    assert not deep.any()
    assert whole.mean() > 0.9
    assert thinned.mean() > 0.75  # half of the molecules show less of the smaller cell
    assert (names[N_SINGLE : N_SINGLE + N_PAIRS] == parents).mean() > 0.85
    assert list(names.notna()) == list(scores > 0.5)


def test_an_untrained_network_finds_none(planted, monkeypatch):
    monkeypatch.setattr(doublets, "LEARNING_RATE", 1e-9)
    assert (scored(*planted[:2])[0] > 0.5).mean() < 0.01


def test_doublets_in_the_training_data_are_found_too(planted):
    cells = planted[1].copy()
    scores = scored(trained(cells), cells)[0]
    assert (scores[N_SINGLE : N_SINGLE + N_PAIRS] > 0.5).mean() > 0.85


def test_a_sorted_population_has_no_likely_doublet(planted):
    model, cells = planted[0], planted[1][:N_SINGLE]
    assert scored(model, cells[model.predict(cells) == "0"])[0].max() <= 0.5


def test_too_few_cells_get_no_score(planted):
    scores, names = scored(planted[0], planted[1][:30])
    assert np.isnan(scores).all()
    assert names.isna().all()
