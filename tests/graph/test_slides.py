"""Graphs that link cells of several slides."""

import anndata
import numpy as np
import pytest
from scipy import sparse
from sklearn.neighbors import kneighbors_graph

from tests.helpers import ari, refused, trained, untrained

GRID = np.indices((24, 24)).reshape(2, -1).T
ROWS, COLUMNS = (GRID // 8).T


def slides(*domains):
    """One slide for each layout of three domains, all on the same coordinates."""
    rng, truth = np.random.default_rng(0), np.concatenate(domains)
    rates = np.exp(rng.normal(0, 1, 200) + (rng.random((3, 200)) < 0.1) * rng.normal(size=(3, 200)))
    adata = anndata.AnnData(rng.poisson(rates[truth]).astype("float32"))
    adata.obs["truth"], adata.obs["slide"] = truth, np.arange(len(truth)) // len(GRID)
    places = np.tile(GRID, (len(domains), 1)) + rng.normal(0, 0.05, (len(truth), 2))
    adata.obsp["links"] = kneighbors_graph(places, 6)
    apart = [kneighbors_graph(part, 6) for part in np.split(places, len(domains))]
    adata.obsp["apart"] = sparse.block_diag(apart, format="csr")
    return adata


@pytest.mark.parametrize("prior", ["type", "state"])
@pytest.mark.parametrize("key", ["batch_key", "sample_key"])
def test_slides_on_top_of_each_other_are_refused(key, prior):
    with refused("join cells of different 'slide'.*library_key='slide'"):
        untrained(slides(ROWS, COLUMNS), {"graph_key": "links", key: "slide"}, graph_prior=prior)


def test_also_many_slides_with_no_link_within_any():
    rng = np.random.default_rng(1)
    layouts = [rng.permutation(3)[(ROWS, COLUMNS)[k % 2]] for k in range(8)]
    with refused("join cells of different 'slide'"):
        untrained(
            slides(*layouts), {"graph_key": "links", "batch_key": "slide"}, graph_prior="type"
        )


def test_the_advice_works_and_queries_are_checked_too():
    adata, setup = slides(ROWS, COLUMNS), {"graph_key": "apart", "sample_key": "slide"}
    model = trained(adata, setup, 3, graph_prior="type", n_types=3)
    assert ari(model, adata.obs["truth"]) > 0.9
    query = slides(COLUMNS, ROWS)
    query.obsp["apart"] = query.obsp["links"]
    with refused("join cells of different 'slide'"):
        model.annotate(query)


@pytest.mark.parametrize("design", ["aligned sections", "fields of view", "mixed donors", "pairs"])
@pytest.mark.filterwarnings("error:.* of the links")
def test_links_across_batches_that_are_meant_are_kept(design):
    adata = slides(ROWS, ROWS) if design in ("aligned sections", "pairs") else slides(ROWS)
    if design == "fields of view":
        adata.obs["slide"] = GRID // 12 @ [2, 1]
    if design == "mixed donors":
        adata.obs["slide"] = np.random.default_rng(0).integers(4, size=len(GRID))
    if design == "pairs":
        adata.obsp["links"] = sparse.eye(2 * len(GRID), k=len(GRID), format="csr")
    setup = {"graph_key": "links", "sample_key": "slide"}
    model = trained(adata, setup, 3, graph_prior="type", n_types=3)
    assert ari(model, adata.obs["truth"]) > 0.85


def test_slides_that_overlap_in_part_get_a_warning():
    adata = slides(ROWS, COLUMNS)
    places = np.vstack([GRID, GRID + np.array([0.5, 19.5])])
    adata.obsp["links"] = kneighbors_graph(places, 6)
    with pytest.warns(UserWarning, match="join cells of different 'slide'"):
        untrained(adata, {"graph_key": "links", "batch_key": "slide"}, graph_prior="type")


def test_clones_may_change_between_samples():
    adata, rng = slides(ROWS, COLUMNS), np.random.default_rng(0)
    clones = 20 * np.tile(ROWS, 2) + rng.integers(20, size=adata.n_obs)
    adata.obsp["links"] = sparse.csr_matrix(clones[:, None] == clones)
    model = trained(adata, {"graph_key": "links", "sample_key": "slide"}, 3)
    assert ari(model, adata.obs["truth"]) > 0.9
