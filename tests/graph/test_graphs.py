"""The graph priors, as users meet them."""

import anndata
import numpy as np
import pytest
from scipy import sparse
from sklearn.neighbors import kneighbors_graph

from scvi_cplmix import CplMixVI, InputError
from tests.helpers import ari, small, trained

GRAPH = {"graph_key": "links"}


def chain(n_cells):
    return sparse.eye(n_cells, k=1, format="csr")


def test_the_type_prior_finds_domains_that_are_mixes_of_types():
    adata, rng = small(n_cells=1200, n_types=2), np.random.default_rng(0)
    on_right = rng.random(1200) < np.where(adata.obs["cell_type"] == "type 0", 0.2, 0.8)
    places = rng.random((1200, 2)) + np.outer(on_right, [1, 0])
    adata.obsp["links"] = kneighbors_graph(places, 6)
    model = trained(adata, GRAPH, n_types=2, graph_prior="type")
    assert ari(model, on_right) > 0.7 > 0.45 > ari(trained(adata, n_types=2), on_right)
    rows = [900, 4]
    assert list(model.get_cell_type_assignments(indices=rows)) == list(
        model.get_cell_type_assignments().iloc[rows]
    )
    assert model.get_cell_type_assignments(anndata.AnnData(adata.X, var=adata.var)).notna().all()


def twins(n_pairs, seed):
    """Pairs that share two weak programmes, while each cell has four strong ones of its own."""
    genes, rng = np.random.default_rng(0).normal(size=(6, 80)), np.random.default_rng(seed)
    shared = np.tile(rng.normal(0, 0.15, (n_pairs, 2)), (2, 1))
    programmes = np.hstack([shared, rng.normal(0, 0.25, (2 * n_pairs, 4))])
    return anndata.AnnData(rng.poisson(50 * np.exp(programmes @ genes)))


@pytest.mark.parametrize("prior", [None, "state_pairwise"])
def test_the_state_prior_learns_what_linked_cells_share(prior):
    adata, held_out = twins(400, 1), twins(100, 2)
    adata.obsp["links"] = sparse.eye(800, k=400, format="csr")

    def share_matched(model):
        matches = model.get_best_matches(held_out, range(100), n_matches=10)
        return (matches["match"].astype(int) == matches["cell"].astype(int) + 100).sum() / 100

    options = {"n_types": 1, "n_states": 2, "max_steps": 400}
    linked, plain = trained(adata, GRAPH, graph_prior=prior, **options), trained(adata, **options)
    assert share_matched(linked) > max(0.5, 3 * share_matched(plain))


@pytest.mark.parametrize("prior", ["state", "state_pairwise"])
def test_best_matches_are_the_least_distances(adata, prior, tmp_path):
    adata.obsp["links"] = chain(300)
    trained(adata, GRAPH, graph_prior=prior).save(tmp_path / "model")
    model = CplMixVI.load(tmp_path / "model", adata)
    distances = model.get_pair_distances([[7, other] for other in range(300)])
    types = model.get_cell_type_assignments()
    np.testing.assert_array_equal(np.isfinite(distances), types == types.iloc[7])
    distances[7] = np.inf
    best = model.get_best_matches(indices=[7], n_matches=4)
    np.testing.assert_allclose(best["distance"], np.sort(distances)[:4], rtol=1e-4)
    assert list(best["match"]) == list(adata.obs_names[distances.argsort()[:4]])


def test_forms_of_one_graph_give_one_result(adata):
    links = chain(300).tolil()
    links[100, 101] = links[200, 201] = links[201, 202] = 0  # three components and a lone cell
    links = links.tocsr()
    states = []
    for form in (links, (links + links.T).toarray(), (0.3 * links.T + sparse.eye(300)).tocsc()):
        adata.obsp["links"] = form
        states.append(trained(adata, GRAPH).get_state())
    np.testing.assert_array_equal(states[0], states[1])
    np.testing.assert_array_equal(states[0], states[2])


@pytest.mark.parametrize("prior", ["state", "type"])
def test_no_edges_give_the_plain_model(adata, model, prior):
    adata.obsp["links"] = sparse.eye(300, format="csr")
    np.testing.assert_array_equal(
        trained(adata, GRAPH, graph_prior=prior).get_state(), model.get_state()
    )


@pytest.mark.parametrize("value", [np.nan, -1])
def test_bad_graphs_are_refused(adata, value):
    adata.obsp["links"] = value * chain(300)
    with pytest.raises(InputError, match="NaN, infinite or negative"):
        CplMixVI.setup_anndata(adata, **GRAPH)
    adata.obsp["links"] = np.ones((300, 300, 2))
    with pytest.raises(InputError, match="not cells × cells"):
        CplMixVI.setup_anndata(adata, **GRAPH)
