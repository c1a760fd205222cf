"""A MuData is read as it is now, however its modalities are named, ordered and annotated."""

import anndata
import mudata
import numpy as np
import pandas as pd
import pytest
from mudata import MuData
from scipy import sparse

from scvi_cplmix import CplMixVI, pl
from tests.helpers import assert_same_probabilities, log_normalised, refused, small, train

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")
SAMPLES = np.arange(300) % 6
GROUPS = np.where(SAMPLES < 3, "a", "b")
SWAPPED = np.where(SAMPLES < 3, "b", "a")


def parts():
    rna = small(n_batches=2)
    truth = rna.obs["cell_type"].cat.codes.to_numpy()
    counts = np.random.default_rng(0).poisson(20 + 90 * (np.arange(9) // 3 == truth[:, None]))
    table = pd.DataFrame(counts, rna.obs_names, [f"CD{k}_A" for k in range(9)], "float32")
    rna.obs["sample"], rna.obs["group"] = SAMPLES, GROUPS
    return rna, anndata.AnnData(table)


def joined(rna="rna", protein="prot"):
    return MuData(dict(zip((rna, protein), parts(), strict=True)))


def fitted(mdata, **setup):
    CplMixVI.setup_mudata(mdata, **setup)
    return train(CplMixVI(mdata), 3)


@pytest.fixture(scope="module")
def clean():
    return fitted(joined(), batch_key="batch", sample_key="sample")


@pytest.fixture(scope="module")
def expected(clean):
    return clean.get_cell_type_assignments(soft=True)


def assert_same_by_name(model, expected, mdata=None):
    found = model.get_cell_type_assignments(mdata, soft=True)
    np.testing.assert_allclose(found.loc[expected.index], expected, atol=1e-4)


@pytest.mark.parametrize("where", ["mdata", "rna"])
def test_a_corrected_column_turns_the_effect_round(where):
    mdata = joined()
    if where == "mdata":
        mdata.obs["group"] = mdata["rna"].obs.pop("group")
    model = fitted(mdata, sample_key="sample")
    before = model.differential_abundance("group")["effect"]
    (mdata if where == "mdata" else mdata["rna"]).obs["group"] = SWAPPED
    assert before.abs().max() > 0.1
    np.testing.assert_allclose(model.differential_abundance("group")["effect"], -before, atol=1e-9)


def test_copies_of_a_column_that_differ_are_named(clean):
    mdata = joined()
    mdata["prot"].obs["group"] = SWAPPED
    with pytest.warns(UserWarning, match=r"\['rna'\].obs\['group'\] and .*'prot'.* differ"):
        of_rna = clean.differential_abundance("group", mdata)["effect"]
    of_protein = clean.differential_abundance("prot:group", mdata)["effect"]
    np.testing.assert_allclose(of_protein, -of_rna, atol=1e-9)
    mdata.obs["rna:group"] = SWAPPED
    with refused("is a copy of .* but they differ"):
        clean.differential_abundance("rna:group", mdata)


def test_labels_hidden_in_the_mudata_are_not_taken_from_a_modality():
    mdata = joined()
    mdata.obs["cell_type"] = mdata["rna"].obs["cell_type"].where(lambda x: x == "type 0")
    with pytest.warns(UserWarning, match="differ"):
        names = fitted(mdata, labels_key="cell_type").type_names
    assert [name for name in names if name.startswith("type")] == ["type 0"]


@pytest.mark.parametrize(
    "change",
    [
        lambda mdata: setattr(mdata["rna"], "X", mdata["rna"].X * 2),
        lambda mdata: setattr(mdata["prot"], "X", mdata["prot"].X + 1),
        lambda mdata: mdata.mod.update(rna=mdata["rna"][10:].copy()),
        lambda mdata: setattr(mdata["rna"], "obs", mdata["rna"].obs.assign(batch="batch 0")),
        lambda mdata: mdata.mod.pop("prot"),
    ],
)
def test_changes_since_setup_are_noticed(change):
    model = fitted(mdata := joined(), batch_key="batch")
    change(mdata)
    with refused("has changed since|no longer has"):
        model.annotate()


def test_reordered_modalities_leave_each_cell_its_label(clean, expected, tmp_path):
    model = fitted(mdata := joined(), batch_key="batch")
    mdata.mod["rna"], mdata.mod["prot"] = mdata["rna"][::-1].copy(), mdata["prot"][::-1].copy()
    assert_same_by_name(model, expected)
    model.annotate()
    mdata.obsm["rows"] = np.arange(300)[:, None]
    model.save(tmp_path, save_anndata=True)
    assert_same_by_name(model, expected)
    loaded = CplMixVI.load(tmp_path)
    assert_same_by_name(loaded, expected)
    assert list(loaded.adata.obs["cplmix"][expected.index]) == list(expected.idxmax(axis=1))
    rows = pd.Series(loaded.adata.obsm["rows"][:, 0], loaded.adata.obs_names)
    assert list(rows[expected.index]) == list(range(300))
    mdata = MuData(dict(mdata.mod))
    model.adata = mdata
    assert_same_by_name(model, expected)


def test_the_mudata_itself_is_saved(tmp_path):
    rna, protein = parts()
    receptors = anndata.AnnData(obs=pd.DataFrame({"clone": "a"}, rna.obs_names[:50]))
    model = fitted(mdata := MuData({"gex": rna, "adt": protein, "airr": receptors}))
    model.annotate()
    model.save(tmp_path, save_anndata=True)
    for saved in (mudata.read_h5mu(tmp_path / "mdata.h5mu"), CplMixVI.load(tmp_path).adata):
        assert list(saved.mod) == ["gex", "adt", "airr"]
        assert list(saved.obs["cplmix"]) == list(mdata.obs["cplmix"])
        np.testing.assert_array_equal(saved.obsm["X_cplmix"], mdata.obsm["X_cplmix"])


@pytest.mark.parametrize("names", [("gex", "adt"), ("RNA", "Antibody Capture"), ("mrna", "panel")])
def test_a_query_may_call_its_modalities_otherwise(clean, expected, names):
    query = joined(*names)
    assert_same_probabilities(clean, expected, query)
    own = clean.get_state(modality="prot")
    np.testing.assert_allclose(clean.get_state(query, modality="prot"), own, atol=1e-4)


@pytest.mark.parametrize("key", ["protein_expression", "ADT", "panel", None])
def test_a_query_may_be_an_anndata(clean, key):
    rna, protein = parts()
    protein.var_names = protein.var_names.str.replace("_", "-")  # as Seurat writes them
    if key is None:
        protein.var["feature_types"] = "Antibody Capture"
        rna = anndata.concat([rna, protein], axis=1, join="outer", merge="first")
    else:
        rna.obsm["protein_predicted"] = protein.to_df() / 7
        rna.obsm[key] = protein.to_df()
    own = clean.get_state(modality="prot")
    np.testing.assert_allclose(clean.get_state(rna, modality="prot"), own, atol=1e-4)


def test_a_query_whose_modalities_cannot_be_told_is_not_read_in_silence(clean):
    with refused("'activity' holds the model's genes"):
        clean.annotate(joined("activity"))
    query = joined(protein="panel")
    query["panel"].var_names = list("abcdefghi")
    with pytest.warns(UserWarning, match="no 'prot'.*'panel' could not be taken"):
        clean.annotate(query)
    with refused("none of the model's modalities"):
        clean.annotate(MuData({"panel": query["panel"]}))


def test_receptors_and_hashtags_change_nothing(expected):
    rna, protein = parts()
    cells = [*rna.obs_names[:50], "only a receptor", "another"]
    receptors = anndata.AnnData(obs=pd.DataFrame({"clone": "a"}, cells))
    tags = anndata.AnnData(pd.DataFrame(np.eye(2)[SAMPLES % 2], rna.obs_names, ["t1", "t2"]))
    mdata = MuData({"gex": rna, "airr": receptors, "prot": protein, "hto": tags})
    model = fitted(mdata, batch_key="batch", sample_key="sample")
    with pytest.warns(UserWarning, match="2 cells have no counts"):
        assert_same_by_name(model, expected)
    assert model.differential_abundance("group")["pvalue"].notna().all()
    with refused("'airr' has no matrix"):
        CplMixVI.setup_mudata(mdata, {"airr": "continuous"})


def test_the_advice_for_an_unclear_modality_keeps_the_clear_ones():
    rna, protein = parts()
    mdata = MuData({"rna": rna, "prot": protein, "ephys": log_normalised(protein)})
    advice = {"prot": "protein", "ephys": "continuous"}
    with refused(f"modality_keys={advice}"):
        CplMixVI.setup_mudata(mdata)
    assert "ephys_support" in fitted(mdata, modality_keys=advice).get_type_report()


@pytest.mark.parametrize("key", ["batch", "rna:batch", "number"])
def test_a_batch_may_lie_in_the_modalities(expected, key):
    rna, protein = parts()
    rna.obs["number"] = rna.obs["batch"].cat.codes
    model = fitted(MuData({"prot": protein, "rna": rna[::-1].copy()}), batch_key=key)
    assert_same_by_name(model, expected)
    assert pl.compare(model, key, show=False).get_xlabel() == key


def test_each_modality_gives_the_batch_of_its_own_cells():
    rna, protein = parts()
    batches = rna.obs["batch"].cat.codes
    rna.obs["batch"] = batches
    with refused("lies in a modality, which may lack cells"):
        fitted(MuData({"rna": rna[:250].copy(), "prot": protein[40:].copy()}), batch_key="batch")
    protein.obs["batch"] = batches
    mdata = MuData({"rna": rna[:250].copy(), "prot": protein[40:].copy()})
    apart = fitted(mdata, batch_key="batch").get_cell_type_assignments(soft=True)
    mdata.obs["whole"] = batches
    assert_same_by_name(fitted(mdata, batch_key="whole"), apart)


@pytest.mark.parametrize("setup", [{"use_raw": True}, {"layer": "umi"}])
def test_counts_may_lie_anywhere(clean, expected, setup):
    rna, protein = parts()
    protein.layers["positive"] = (protein.X > 50).astype("float32")
    protein.layers["counts"], protein.X = protein.X, np.log1p(protein.X) - 3
    rna.raw, rna.layers["umi"] = rna.copy(), rna.X.copy()
    rna.X = rna.X.toarray() - 1
    mdata = MuData({"prot": protein, "rna": rna[::-1].copy()})
    assert_same_by_name(fitted(mdata, batch_key="batch", **setup), expected)
    assert_same_by_name(clean, expected, mdata)


@pytest.mark.parametrize("key", ["links", "rna:links"])
def test_a_graph_may_lie_in_a_modality(key):
    rna, protein = parts()
    order = rna.obs["state"].to_numpy().argsort()
    links = sparse.csr_matrix((np.ones(299), (order[1:], order[:-1])), (300, 300))
    mdata = MuData({"prot": protein, "rna": rna})
    mdata.obsp["links"] = links
    states = fitted(mdata, graph_key="links").get_state()
    rna.obsp["links"] = links
    model = fitted(MuData({"prot": protein, "rna": rna[::-1].copy()}), graph_key=key)
    np.testing.assert_allclose(model.get_state(), states, atol=1e-4)


def test_cell_names_that_do_not_match_are_the_cause(clean):
    rna, protein = parts()
    rna.obs_names += "-1"
    mdata = MuData({"rna": rna, "prot": protein})
    for call in (CplMixVI.setup_mudata, clean.annotate):
        with refused("share no cell name: one has 'cell0-1'.* the other 'cell0'"):
            call(mdata)
    protein.obs_names += "-2"
    with refused(r"call `mdata.update\(\)`"):
        CplMixVI.setup_mudata(mdata)
    protein.obs_names = [*rna.obs_names[:5], *protein.obs_names[5:]]
    with refused("Only 5 cells have both .* same name"):
        CplMixVI.setup_mudata(MuData({"rna": rna, "prot": protein}))


@pytest.mark.parametrize("case", ["hashtags", "removed since raw was set"])
def test_features_that_are_no_antibodies_of_the_panel_change_nothing(expected, case):
    rna, protein = parts()
    stem = "Hashtag{}_TotalSeqB" if case == "hashtags" else "removed{}"
    more = pd.DataFrame(900 * np.eye(6)[SAMPLES], rna.obs_names).rename(columns=stem.format)
    wider = anndata.AnnData(more.join(protein.to_df()))
    if case != "hashtags":
        protein.raw, wider = wider, log_normalised(protein)
        wider.raw = protein.raw.to_adata()
    model = fitted(MuData({"rna": rna, "prot": wider}), batch_key="batch")
    assert list(model.predict_modality("prot")) == list(protein.var_names)
    assert_same_by_name(model, expected)


@pytest.mark.parametrize("key", ["chosen", "rna:own", None])
def test_a_gene_mask_may_lie_in_either_var(key):
    mdata = joined()
    genes = list(mdata["rna"].var_names[:40])
    mdata["rna"].var["own"] = mdata["rna"].var_names.isin(genes)
    mdata.var[key or "highly_variable"] = mdata.var_names.isin(genes)
    CplMixVI.setup_mudata(mdata, mask_var=key)
    assert CplMixVI(mdata).get_var_names() == genes


def test_plots_of_states_pass_over_cells_without_rna():
    rna, protein = parts()
    model = fitted(MuData({"rna": rna[:250].copy(), "prot": protein}))
    n_cells = (model.get_cell_type_assignments()[rna.obs_names[:250]] == "0").sum()
    drawn = pl.states(model, "0", color="gene3", show=False)
    assert len(drawn.collections[0].get_offsets()) == n_cells
    drawn = pl.traversal(model, "0", groupby="group", show=False)[0]
    assert sum(len(dots.get_offsets()) for dots in drawn.collections) == n_cells


def test_cells_that_left_every_modality_are_noticed():
    mdata = joined()
    mdata.mod["rna"], mdata.mod["prot"] = mdata["rna"][7:].copy(), mdata["prot"][7:].copy()
    with pytest.warns(UserWarning, match="7 of mdata.obs_names are in no modality"):
        CplMixVI.setup_mudata(mdata)
