"""What `annotate` writes, and that scanpy and AnnData accept it."""

import anndata
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
import scanpy as sc

from scvi_cplmix import InputError
from scvi_cplmix._analysis import annotate
from tests.helpers import small, trained

OBS_KEYS = {
    "t",
    "t_probability",
    "t_agreement",
    "t_runner_up",
    "t_novelty",
    "t_coarse",
    "t_fine",
    "t_unknown",
    "t_candidate",
    "t_doublet_score",
    "t_doublet_of",
}


def test_it_writes_its_own_keys_and_no_others(adata, model, probabilities):
    before = adata.copy()
    model.annotate(adata, key_added="t")
    assert set(adata.obs) - set(before.obs) == OBS_KEYS
    assert (set(adata.obsm), set(adata.uns)) == (
        {"X_t", "X_t_state"},
        {"t", "t_colors", "t_runner_up_colors", "t_coarse_colors", "t_fine_colors"}
        | {"dendrogram_t", "dendrogram_t_coarse", "dendrogram_t_fine"},
    )
    pd.testing.assert_frame_equal(adata.obs[before.obs.columns], before.obs)
    np.testing.assert_allclose(adata.obs["t_probability"], probabilities.max(axis=1), atol=1e-6)
    second = probabilities.columns[probabilities.to_numpy().argsort(1)[:, -2]]
    assert list(adata.obs["t_runner_up"]) == list(second)
    assert adata.obs["t_novelty"].median() == pytest.approx(1, abs=0.05)
    np.testing.assert_array_equal(adata.obsm["X_t_state"], model.get_state())


def test_a_failure_writes_nothing(adata, model, monkeypatch):
    with pytest.raises(InputError, match="'/'"):
        model.annotate(adata, "a/b")
    monkeypatch.setattr(annotate, "_params", lambda _: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        model.annotate(adata)
    assert (list(adata.obs), list(adata.obsm), list(adata.uns)) == (
        ["cell_type", "state", "batch"],
        [],
        [],
    )


@pytest.mark.parametrize("n_types", [1, 120])
def test_results_survive_both_formats(tmp_path, n_types):
    adata = small(n_cells=1200, n_types=n_types, n_batches=2)
    model = trained(adata, {"batch_key": "batch"}, max_steps=4, n_types=n_types)
    model.rename_types({"0": "L2/3 IT"})
    model.annotate()
    assert len(set(adata.uns["cplmix_colors"])) == n_types
    adata.write_h5ad(tmp_path / "a.h5ad")
    adata.write_zarr(tmp_path / "a.zarr")
    for read in (anndata.read_h5ad(tmp_path / "a.h5ad"), anndata.read_zarr(tmp_path / "a.zarr")):
        pd.testing.assert_frame_equal(read.obs.astype(str), adata.obs.astype(str))
        assert list(read.obs["cplmix"].cat.categories) == model.type_names
        assert list(read.uns["cplmix_colors"]) == list(adata.uns["cplmix_colors"])
        assert read.uns["cplmix"]["params"]["batch_key"] == "batch"
        np.testing.assert_array_equal(read.obsm["X_cplmix"], adata.obsm["X_cplmix"])


@pytest.mark.filterwarnings("ignore")
def test_scanpy_accepts_many_types_and_a_reused_key():
    adata = small(n_cells=1200, n_types=120)
    adata.layers["counts"] = adata.X.copy()
    sc.pp.log1p(adata)
    for n_types in (4, 120):
        model = trained(adata, {"layer": "counts"}, max_steps=4, n_types=n_types)
        model.annotate()
        adata.obsm["X_pca"], adata.obsm["X_umap"] = (
            adata.obsm["X_cplmix"],
            adata.obsm["X_cplmix"][:, :2],
        )
        sc.tl.rank_genes_groups(adata, "cplmix", n_genes=2)
        assert list(adata.uns["rank_genes_groups"]["names"].dtype.names) == model.type_names
        sc.pl.dotplot(adata, ["gene0", "gene1"], "cplmix", dendrogram=True, show=False)
        colors = sc.pl.umap(adata, color="cplmix", show=False).collections[0].get_facecolors()
        assert len(np.unique(colors, axis=0)) == n_types
        plt.close("all")


def test_a_query_has_no_unused_category_and_keeps_the_colours(adata, model):
    query = adata[model.get_cell_type_assignments() != "0"].copy()
    model.annotate(query)
    assert list(query.obs["cplmix"].cat.categories) == ["1", "2"]
    assert list(query.uns["cplmix_colors"]) == [model.type_colors["1"], model.type_colors["2"]]
