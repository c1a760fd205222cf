"""Differences between groups of samples: in abundance, in state and in expression."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats

from scvi_cplmix import CplMixVI, datasets, pl
from tests.helpers import main_type, refused, small, trained, with_matrix

SETUP = {"sample_key": "sample", "state_covariate_keys": "condition"}
RESPONDING = [f"gene{k}" for k in range(15)]


@pytest.fixture(scope="module")
def trial():
    """Eight donors. The treatment thins type 0 to a third, and raises 15 genes in type 1."""
    adata, rng = datasets.simulate(4000, 200, 5, type_strength=1.5), np.random.default_rng(0)
    truth, donor, is_treated = (
        adata.obs["cell_type"].cat.codes.to_numpy(),
        rng.integers(8, size=4000),
        rng.random(4000) < 0.5,
    )
    counts = adata.X.toarray()
    counts[is_treated & (truth == 1), :15] += rng.poisson(
        counts.sum(1)[is_treated & (truth == 1), None] / 100,
        ((is_treated & (truth == 1)).sum(), 15),
    )
    adata = with_matrix(adata, counts)
    adata.obs["donor"], adata.obs["condition"] = donor, np.where(is_treated, "treated", "control")
    adata.obs["sample"] = adata.obs["donor"].astype(str) + adata.obs["condition"]
    kept = rng.random(4000) < rng.uniform(0.6, 1, (8, 5))[donor, truth] / np.where(
        is_treated & (truth == 0), 3, 1
    )
    model = trained(adata[kept].copy(), SETUP)
    return model, [main_type(model, truth[kept] == k) for k in range(5)]


def test_a_change_in_abundance_is_found_and_a_change_in_state_is_not_taken_for_one(trial):
    model, names = trial
    table = model.differential_abundance("condition", paired_by="donor")
    assert list(table.index) == model.type_names
    assert list(table.query("pvalue_adj < 0.05").index) == [names[0]]
    assert table.loc[names[0], "lower"] < -np.log2(3) < table.loc[names[0], "upper"] < 0
    flipped = model.differential_abundance("condition", paired_by="donor", reference="treated")
    np.testing.assert_allclose(flipped["effect"], -table["effect"], atol=1e-9)


def test_a_change_in_state_is_found_with_its_genes(trial):
    model, names = trial
    table = model.differential_state("condition", paired_by="donor")
    best = table.loc[table["effect"].abs().idxmax()]
    assert best.name[0] == names[1]
    assert best["pvalue_adj"] < 1e-4
    assert set(best["genes_up"].split(", ")) < set(RESPONDING)
    assert set(table.query("pvalue_adj < 0.01").index.unique("type")) == {names[1]}


@pytest.mark.parametrize(
    ("paired_by", "test"), [(None, stats.ttest_ind), ("donor", stats.ttest_rel)]
)
def test_the_state_test_is_a_t_test_on_the_samples_means(trial, paired_by, test):
    model, names = trial
    obs = model.adata.obs.assign(position=model.get_state()[:, 0])[
        model.get_cell_type_assignments() == names[1]
    ]
    means = obs.groupby(["condition", "donor"])["position"].mean()
    expected, found = (
        test(means["treated"], means["control"]),
        model.differential_state("condition", paired_by=paired_by).loc[(names[1], 0)],
    )
    np.testing.assert_allclose(
        found[["pvalue", "lower", "upper"]].astype(float),
        [expected.pvalue, *expected.confidence_interval()],
        rtol=1e-3,
    )


def test_donors_that_are_split_at_random_give_few_small_p_values(trial):
    model, rng, pvalues = trial[0], np.random.default_rng(0), []
    control = model.adata[model.adata.obs["condition"] == "control"].copy()
    for _ in range(30):
        control.obs["arm"] = (rng.permutation(8) % 2)[control.obs["donor"]]
        pvalues += [
            *model.differential_abundance("arm", control)["pvalue"],
            *model.differential_state("arm", control)["pvalue"],
        ]
    assert len(pvalues) > 200
    assert np.mean(np.array(pvalues) < 0.05) < 0.09


def test_three_groups_and_another_level(trial):
    model, data = trial[0], trial[0].adata.copy()
    data.obs["site"] = pd.Categorical.from_codes(data.obs["donor"] % 3, ["z", "a", "m"])
    table = model.differential_abundance("site", data, level="coarse")
    assert (set(table["reference"]), list(table["group"][:2])) == ({"z"}, ["a", "m"])
    assert len(table) == 2 * model.get_cell_type_assignments(level="coarse").nunique()
    assert model.differential_state("site", data, level="fine")["pvalue"].notna().all()


def test_pseudobulk_finds_the_responding_genes_and_the_markers(trial):
    model, names = trial
    table = model.differential_expression(
        groupby="condition", group1="treated", cell_type=names[1], paired_by="donor"
    )
    assert set(table.query("`is_de_fdr_0.05` and lfc_mean > 0.4").index) <= set(RESPONDING)
    assert set(table.index[:8]) < set(RESPONDING)
    cells = model.adata[
        (model.get_cell_type_assignments() == names[1])
        & (model.adata.obs["condition"] == "treated")
    ]
    np.testing.assert_allclose(
        table.loc["gene0", "raw_mean1"], cells[:, "gene0"].X.mean(), rtol=1e-5
    )
    between = model.differential_expression(group1=names[2], group2=names[3])
    assert (
        between.loc[model.get_markers(as_dict=True, n_genes=1)[names[2]], "pvalue_adj"] < 1e-5
    ).all()


@pytest.mark.parametrize("sample_key", [None, "condition"])
def test_without_replicates_there_are_effects_but_no_p_values(sample_key):
    adata = small()
    adata.obs["condition"] = np.arange(300) % 2
    model = trained(adata, {"sample_key": sample_key}, 1)
    for table, effect in (
        (model.differential_abundance, "effect"),
        (model.differential_state, "effect"),
        (model.differential_expression, "lfc_mean"),
    ):
        with pytest.warns(UserWarning, match="cells are not replicates"):
            result = table(groupby="condition")
        assert result["pvalue"].isna().all()
        assert result[effect].notna().all()


def test_a_condition_that_was_removed_as_a_batch_is_not_called_unchanged():
    adata = small(n_cells=600, n_batches=2)
    adata.obs["donor"] = np.arange(600) % 4
    model = trained(adata, {"batch_key": "batch", "sample_key": "donor"}, 1)
    with refused("has removed the effect.*state_covariate_keys='batch'"):
        model.differential_state("batch")
    with pytest.warns(UserWarning, match="cannot be told from a batch effect"):
        assert model.differential_abundance("batch")["pvalue"].notna().all()


def test_a_treatment_stays_in_the_state_when_its_samples_are_batches():
    adata = small(n_cells=900, n_batches=2, batch_strength=0.5)
    adata.obs["sample"] = adata.obs["batch"].astype(str) + (np.arange(900) % 3).astype(str)
    model = trained(
        adata, {"batch_key": "sample", "sample_key": "sample", "state_covariate_keys": "batch"}
    )
    assert (model.differential_state("batch").xs(0, level="axis")["effect"].abs() > 1.5).all()


def test_bad_comparisons_are_refused(trial):
    model = trial[0]
    for call, message in (
        (lambda: model.differential_abundance("dose"), "no column 'dose'"),
        (lambda: model.differential_abundance("condition", reference="sham"), "'sham' among them"),
        (lambda: model.differential_abundance("condition", paired_by="cell_type"), "one value of"),
        (lambda: model.differential_expression(group1="T"), "no group or type 'T'"),
    ):
        with refused(message):
            call()
    with refused("no column 'patient'"):
        CplMixVI.setup_anndata(small(), sample_key="patient")


def test_the_plots_show_the_changes(trial):
    model, names = trial
    places = {text.get_text(): text.xy for text in pl.changes(model, "condition", show=False).texts}
    assert min(places, key=lambda name: places[name][0]) == names[0]
    assert max(places, key=lambda name: places[name][1]) == names[1]
    (drawn,) = pl.traversal(model, names[1], genes="gene0", groupby="condition", show=False)
    control, treated = (points.get_offsets()[:, 1].mean() for points in drawn.collections)
    assert treated > control
    by_gene = pl.states(model, names[1], color="gene0", show=False).collections[0].get_array()
    np.testing.assert_allclose(
        np.sort(by_gene), np.sort(model.get_state_expression(names[1])["gene0"]), atol=1e-4
    )
