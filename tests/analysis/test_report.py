"""The report, markers, names, the taxonomy and states."""

import itertools

import anndata
import numpy as np
import pandas as pd
import pytest
import scanpy as sc
from sklearn.metrics import adjusted_rand_score

from scvi_cplmix import CplMixVI, InputError, datasets
from tests.helpers import log_normalised, small, trained, with_matrix

FLAGS = ["doublet", "one_batch", "low_quality"]


def test_planted_artefacts_are_flagged_and_clean_types_are_not():
    adata = datasets.simulate(1500, 400, 5, proportions=[3, 3, 3, 3, 1])
    truth, counts = adata.obs["cell_type"].cat.codes.to_numpy(), adata.X.toarray()
    counts[truth == 4] = np.random.default_rng(0).binomial(counts[truth == 4].astype(int), 0.2)
    depth = counts.sum(1)
    first, second = (counts[truth == k][depth[truth == k].argsort()[::4][:80]] for k in (0, 1))
    planted = anndata.AnnData(np.vstack([counts, first + second]))
    truth = np.append(truth, [5] * 80)
    model = trained(planted, max_steps=200)
    report, fine = (
        model.get_type_report(level="fine"),
        model.get_cell_type_assignments(level="fine"),
    )
    name = [fine[truth == k].mode()[0] for k in range(6)]
    assert report["n_cells"].sum() == 1580
    assert report["largest_batch_share"].isna().all()
    assert list(report.query("doublet").index) == [name[5]]
    assert set(report.loc[name[5], "doublet_of"].split(" + ")) == {name[0], name[1]}
    assert list(report.query("low_quality").index) == [name[4]]
    assert not report.loc[name[:4], FLAGS].any().any()


def test_related_types_are_not_taken_for_doublets():
    adata = datasets.simulate(1500, 600, 15, hierarchy=True, n_batches=2, proportions=range(5, 20))
    report = trained(adata, {"batch_key": "batch"}, n_types=15).get_type_report()
    assert not report[FLAGS].any().any()
    assert report["largest_batch_share"].between(0.5, 0.7).all()


def test_gaps_and_gradients_are_told_apart(adata, model):
    report = model.get_type_report()
    assert list(report["separation"]) == ["gap"] * 3
    assert report["agreement"].min() > 0.9
    depth = (
        pd.Series(adata.X.sum(1).A1).groupby(model.get_cell_type_assignments().to_numpy()).median()
    )
    np.testing.assert_allclose(report["median_depth"], depth)
    cut = trained(small(n_cells=600, n_types=1, state_strength=0.8), n_types=2).get_type_report()
    assert list(cut["separation"]) == ["gradient"] * 2
    assert list(cut["nearest_type"]) == ["1", "0"]


def test_markers_match_scanpy_on_all_genes(adata):
    model = trained(adata, {"mask_var": np.arange(200) < 120})
    logged, markers = log_normalised(adata), model.get_markers().set_index(["type", "gene"])
    model.annotate(logged)
    nearest = markers.loc["0", "nearest_type"].iloc[0]
    for side, reference in (("rest", "rest"), ("nearest", nearest)):
        sc.tl.rank_genes_groups(
            logged, "cplmix", groups=["0"], reference=reference, method="t-test"
        )
        expected = sc.get.rank_genes_groups_df(logged, "0").set_index("names")["logfoldchanges"]
        found = markers.loc["0", f"log2_fold_change_{side}"][expected.index]
        np.testing.assert_allclose(found, expected, atol=1e-2)
    inside, outside = (
        logged[(logged.obs["cplmix"] == "0") == side].to_df() for side in (True, False)
    )
    d = (inside.mean() - outside.mean()) / np.sqrt(
        (inside.var(ddof=0) + outside.var(ddof=0)) / 2 + 0.01
    )
    np.testing.assert_allclose(markers.loc["0", "effect_size_rest"][d.index], d, atol=1e-3)
    np.testing.assert_allclose(markers.loc["0", "detected"][d.index], (inside > 0).mean())
    best = model.get_markers(as_dict=True)
    assert best["0"] == list((d * (1 - outside.mean() / inside.mean()).abs()).nlargest(3).index)
    assert sc.pl.dotplot(logged, best, "cplmix", return_fig=True).dot_size_df.shape == (3, 9)


def test_cuts_are_nested_and_recover_the_planted_families():
    adata = datasets.simulate(1500, 600, 15, hierarchy=True)
    model = trained(adata, n_types=15)
    cuts = [model.get_cell_type_assignments(n_types=n) for n in range(1, 16)]
    assert [cut.nunique() for cut in cuts] == list(range(1, 16))
    for coarse, fine in itertools.pairwise(cuts):
        assert (pd.crosstab(fine, coarse).gt(0).sum(axis=1) == 1).all()
    assert adjusted_rand_score(adata.obs["cell_type"].cat.codes // 5, cuts[2]) > 0.98
    assert (
        model.get_cell_type_assignments(n_types=3, soft=True).idxmax(axis=1) == cuts[2]
    ).mean() > 0.99
    with pytest.raises(InputError, match="from 1 to"):
        model.get_cell_type_assignments(n_types=200)


def test_names_are_saved_and_appear_everywhere(adata, probabilities, tmp_path):
    model, names = trained(adata), ["L2/3 IT", "007"]
    model.rename_types({0: "L2/3 IT", "1": "007", "2": "L2/3 IT"})
    model.save(tmp_path / "model")
    model = CplMixVI.load(tmp_path / "model", adata)
    model.annotate()
    for shown in (
        adata.obs["cplmix"].cat.categories,
        model.get_type_report().index,
        model.get_markers(as_dict=True),
        model.get_consensus().columns,
        model.get_state_axes().index.unique("type"),
    ):
        assert list(shown) == names
    soft = model.get_cell_type_assignments(soft=True)
    np.testing.assert_allclose(soft["L2/3 IT"], probabilities["0"] + probabilities["2"], atol=1e-5)
    assert len(model.get_state_genes("L2/3 IT")) == 200
    for bad in ({"2": "B", "9": "C"}, {"2": None}):
        with pytest.raises(InputError):
            model.rename_types(bad)
    model.rename_types({"007": "L2/3 IT", "L2/3 IT": "A", "2": "B"})
    assert model.type_names == ["A", "L2/3 IT", "B"]


@pytest.fixture(scope="module")
def graded():
    """One type in which gene 0 rises and gene 1 falls along a gradient."""
    rng = np.random.default_rng(0)
    position = rng.uniform(-1, 1, 600)
    slopes = np.r_[2, -1.2, rng.normal(0, 0.2, 98)]
    adata = with_matrix(
        small(n_cells=600, n_genes=100), rng.poisson(20 * np.exp(position[:, None] * slopes))
    )
    return adata, position


def test_state_axes_have_a_fixed_order_and_sign(graded):
    adata, position = graded
    for seed in (0, 1):
        model = trained(adata, n_types=1, seed=seed)
        state, axes = model.get_state(), model.get_state_axes().loc["0"]
        assert np.corrcoef(state[:, 0], position)[0, 1] > 0.95
        assert state[:, 0].std() == pytest.approx(1, abs=0.02)
        assert axes["variance_explained"].is_monotonic_decreasing
        assert axes["used"].iloc[0]
        assert not axes["used"].iloc[-1]
        depth = np.corrcoef(state[:, 0], np.log(adata.X.sum(1)))[0, 1]
        assert axes["depth_correlation"].iloc[0] == pytest.approx(depth, abs=1e-3)


def test_state_genes_and_the_traversal_follow_the_gradient(graded):
    model = trained(graded[0], n_types=1)
    genes, path = model.get_state_genes("0"), model.get_state_traversal("0")
    assert list(genes.index[:2]) == ["gene0", "gene1"]
    assert list(np.sign(genes["slope"].iloc[:2])) == [1, -1]
    observed = model.get_state_expression("0")["gene0"]
    decoded = np.interp(observed.index, path.index, path["gene0"])
    assert np.abs(decoded - observed).mean() < 0.3 * observed.std()
    with pytest.raises(InputError, match="`axis`"):
        model.get_state_genes("0", 5)
