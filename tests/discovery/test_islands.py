"""Gaps in the space of all genes, and the look at all cells of large data."""

import numpy as np
import pytest
import torch
from sklearn.cluster import KMeans
from sklearn.metrics import adjusted_rand_score

from benchmarks.metrics import score_partition
from scvi_cplmix import CplMixVI, Recipe, TypeRule, datasets
from scvi_cplmix._discovery import islands
from scvi_cplmix._features import reader
from tests.helpers import ari, train, trained, with_matrix

N_GENES = 1000


def noise(n_cells):
    return torch.randn(n_cells, N_GENES, generator=torch.Generator().manual_seed(0))


def test_clusters_of_noise_and_of_a_gradient_are_one_island():
    for spread in (0, 40):
        points = noise(600)
        points[:, 0] += torch.linspace(0, spread, 600)
        clusters = KMeans(8, n_init=1, random_state=0).fit_predict(points.numpy()).astype(int)
        assert not islands.joined(points, islands.refined(points, clusters)).any()


def test_ten_cells_beside_two_thousand_are_an_island():
    points, truth = noise(2010), (np.arange(2010) < 10).astype(int)
    points[:10, :150] += 1
    pieces = np.where(truth, 4, np.arange(2010) % 4)
    assert adjusted_rand_score(truth, islands.joined(points, pieces)) == 1


@pytest.fixture(scope="module")
def atlas():
    """A sample of 500 has two cells of each rare type."""
    shares = [1900] * 3 + [25] * 12
    adata = datasets.simulate(6000, 600, 15, hierarchy=True, type_strength=1.5, proportions=shares)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(reader, "MAX_SAMPLE_CELLS", 500)
        return trained(adata, max_steps=5)


def macro_f1(model, adata):
    labels = model.get_cell_type_assignments(adata).cat.codes
    return score_partition(adata.obs["cell_type"], labels)["macro_f1"]


def test_types_that_the_sample_lacks_are_found_and_kept(atlas, tmp_path, monkeypatch):
    monkeypatch.setattr(reader, "MAX_SAMPLE_CELLS", 500)
    assert len(atlas.train_indices) < 1000
    assert len(atlas.type_names) == 15
    atlas.save(tmp_path / "atlas")
    for model in (atlas, train(CplMixVI.load(tmp_path / "atlas", atlas.adata), 5)):
        assert macro_f1(model, atlas.adata) > 0.97
    assert set(atlas.get_type_tree().query("default")["separation"]) == {"gap"}
    assert atlas.get_cell_type_assignments(soft=True).max(axis=1).mean() > 0.9


def test_the_genes_part_what_the_arms_join(monkeypatch):
    """By this rule the arms merge all cells into one type."""
    monkeypatch.setattr(reader, "MAX_SAMPLE_CELLS", 400)
    adata = datasets.simulate(2000, 400, 4, type_strength=1.5)
    model = trained(adata, max_steps=5, recipe=Recipe(type_rule=TypeRule(intercept=20)))
    assert ari(model, adata.obs["cell_type"]) > 0.99
    shallow = np.random.default_rng(0).binomial(adata.X.toarray().astype(int), 0.2)
    assert ari(model, adata.obs["cell_type"], with_matrix(adata, shallow)) > 0.95
    capped = trained(adata, max_steps=1, recipe=model._fitted.settings.recipe, max_types=3)
    assert len(capped.type_names) == 3


def test_a_batch_effect_within_one_type_makes_no_type(monkeypatch):
    monkeypatch.setattr(reader, "MAX_SAMPLE_CELLS", 600)
    adata = datasets.simulate(3000, 400, 3, n_batches=2, type_strength=1.5)
    counts, obs = adata.X.toarray(), adata.obs
    counts[((obs["cell_type"] == "type 0") & (obs["batch"] == "batch 1")).to_numpy(), :15] *= 8
    adata = with_matrix(adata, counts)
    merging = Recipe(type_rule=TypeRule(intercept=20))
    assert len(trained(adata.copy(), max_steps=1, recipe=merging).type_names) > 3
    model = trained(adata, {"batch_key": "batch"}, max_steps=1, recipe=merging)
    assert ari(model, obs["cell_type"]) > 0.99
