"""Noise must not be shown as structure."""

import numpy as np
import pytest
from scipy import sparse
from sklearn.neighbors import kneighbors_graph

from scvi_cplmix import datasets
from tests.helpers import main_type, small, trained, with_matrix


def test_axes_of_pure_noise_are_unused_and_their_genes_weak():
    adata = datasets.simulate(240, 1500, 2, state_strength=0, depth=(3000, 3000))
    model = trained(adata)
    assert not model.get_state_axes()["used"].any()
    assert model.get_state_genes("0")["correlation"].abs().max() < 0.4


@pytest.mark.parametrize("shuffled", [False, True])
def test_states_are_smooth_only_over_a_graph_that_carries_them(shuffled):
    adata, rng = small(n_cells=800, n_types=1), np.random.default_rng(0)
    along = rng.permutation(adata.obs["state"]) if shuffled else adata.obs["state"]
    adata.obsp["links"] = links = kneighbors_graph(np.column_stack([along, 3 * rng.random(800)]), 6)
    state = trained(adata, {"graph_key": "links"}, n_types=1).get_state()
    morans_i = (state * (sparse.csr_array(links) @ state / 6)).mean(0) / state.var(0)
    assert morans_i.max() < 0.3 if shuffled else morans_i.max() > 0.95


def test_a_deep_type_with_few_genes_is_flagged():
    adata = small(n_cells=600, n_types=4)
    counts, is_poor = adata.X.toarray(), (adata.obs["cell_type"] == "type 0").to_numpy()
    counts[is_poor] *= 2 * (np.random.default_rng(0).random((is_poor.sum(), 200)) < 0.5)
    model = trained(with_matrix(adata, counts), max_steps=1, n_types=4)
    assert main_type(model, is_poor) in model.get_type_report().query("low_quality").index
    assert (
        main_type(model, adata.obs["cell_type"] == "type 1")
        not in model.get_type_report().query("low_quality").index
    )


def test_a_specific_marker_outranks_an_abundant_gene_that_all_types_have(adata):
    counts, rng = adata.X.toarray(), np.random.default_rng(0)
    is_first, depth = (adata.obs["cell_type"] == "type 0").to_numpy(), adata.X.sum(1).A1
    counts[:, 0] = rng.poisson(depth * np.where(is_first, 0.1, 0.05))
    counts[:, 1] = rng.poisson(depth * is_first * 0.0006)
    model = trained(with_matrix(adata, counts), max_steps=1)
    markers = model.get_markers().set_index(["type", "gene"]).loc[main_type(model, is_first)]
    assert markers.loc["gene0", "effect_size_rest"] > markers.loc["gene1", "effect_size_rest"]
    assert markers.index.get_loc("gene1") < markers.index.get_loc("gene0")
