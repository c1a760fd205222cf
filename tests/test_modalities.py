"""Arms of several modalities that share the type."""

import anndata
import numpy as np
import pandas as pd
import pytest
from mudata import MuData
from scipy import sparse

from scvi_cplmix import CplMixVI, datasets
from tests.helpers import (
    ari,
    ari_after_learning,
    assert_same_probabilities,
    main_type,
    refused,
    train,
    trained,
    untrained,
)

PROTEIN = {"modality_keys": {"protein": "protein"}}
pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")


def cite_seq(n_cells=800, n_batches=1):
    """Four types. RNA cannot tell 0 from 1, and protein cannot tell 2 from 3."""
    adata, rng = (
        datasets.simulate(
            n_cells, 200, 3, proportions=[2, 1, 1], type_strength=1.5, n_batches=n_batches
        ),
        np.random.default_rng(0),
    )
    truth = adata.obs["cell_type"].cat.codes.to_numpy() + 1
    truth[(truth == 1) & (rng.random(n_cells) < 0.5)] = 0
    levels = np.log(20) + 2.0 * (np.arange(12) // 3 == np.array([0, 1, 2, 2])[truth, None])
    levels[:, 9:] += 0.4 * adata.obs["state"].to_numpy()[:, None]
    levels += rng.normal(0, 0.7 * (n_batches > 1), (n_batches, 12))[
        adata.obs["batch"].cat.codes
    ] + rng.normal(0, 0.25, levels.shape)
    adata.obsm["protein"] = pd.DataFrame(
        rng.poisson(np.exp(levels)), adata.obs_names, [f"CD{k}" for k in range(12)]
    )
    adata.obs["truth"] = truth
    return adata


@pytest.fixture(scope="module")
def joint():
    return trained(cite_seq(), PROTEIN)


def test_types_that_neither_modality_parts_alone_are_found(joint):
    truth = joint.adata.obs["truth"]
    assert ari_after_learning(joint, truth) > 0.97
    assert len(trained(cite_seq(), max_steps=1).type_names) == 3
    report, names = joint.get_type_report(), [main_type(joint, truth == k) for k in range(4)]
    assert (
        report.loc[names[:2], "protein_support"].min()
        > 0.9
        > 0.7
        > report.loc[names[:2], "rna_support"].max()
    )
    assert report.loc[names[2:], "rna_support"].min() > 0.9
    assert (
        names[1] == report.loc[names[0], "rna_confuses_with"]
        or names[0] == report.loc[names[1], "rna_confuses_with"]
    )


def test_a_shuffled_modality_supports_nothing_and_changes_nothing():
    adata = cite_seq()
    adata.obsm["protein"] = np.random.default_rng(1).permutation(adata.obsm["protein"].to_numpy())
    with pytest.warns(UserWarning, match="supports no type"):
        model = trained(adata, PROTEIN)
    assert ari(model, adata.obs["cell_type"]) == 1
    assert (model.get_type_report()["protein_support"] == 0).all()


def test_either_modality_alone_labels_a_new_cell(joint):
    adata = cite_seq()
    labels, truth = joint.get_cell_type_assignments(), adata.obs["truth"]
    only_protein = anndata.AnnData(
        obs=adata.obs, obsm={"protein": adata.obsm["protein"].iloc[:, ::-1]}
    )
    joint.annotate(only_protein)
    assert (only_protein.obs["cplmix"].astype(str) == labels)[truth < 2].mean() > 0.97
    assert only_protein.obs["cplmix_probability"].between(0, 1).all()
    del adata.obsm["protein"]
    assert (joint.get_cell_type_assignments(adata) == labels)[truth >= 2].all()


def test_markers_states_and_predictions_of_a_modality(joint):
    adata = joint.adata
    first, last = (main_type(joint, adata.obs["truth"] == k) for k in (0, 3))
    assert set(joint.get_markers(modality="protein", as_dict=True)[first]) == {"CD0", "CD1", "CD2"}
    inside = (joint.get_cell_type_assignments() == last).to_numpy()
    assert (
        abs(
            np.corrcoef(joint.get_state(modality="protein")[inside, 0], adata.obs["state"][inside])[
                0, 1
            ]
        )
        > 0.7
    )
    assert set(joint.get_state_genes(last, modality="protein").index[:3]) == {"CD9", "CD10", "CD11"}
    predicted = joint.predict_modality("protein")
    assert predicted["CD6"][inside].mean() > predicted["CD6"][adata.obs["truth"] < 2].mean() + 1.5
    assert np.corrcoef(predicted["CD9"][inside], adata.obs["state"][inside])[0, 1] > 0.5
    marker, rna = joint.get_markers(as_dict=True)[last][0], joint.predict_modality("rna")
    assert rna[marker][inside].mean() > rna[marker][adata.obs["truth"] < 2].mean()


@pytest.mark.parametrize("kind", ["protein", "continuous", "peaks"])
def test_kinds_with_batches_and_cells_that_lack_the_modality(kind, tmp_path):
    adata, rng = cite_seq(1000, n_batches=2), np.random.default_rng(2)
    values, has_it = adata.obsm["protein"].to_numpy(float), np.arange(1000) % 5 > 0
    if kind == "continuous":
        values = np.where(
            rng.random(values.shape) < 0.03, np.nan, np.log(values + 1) * 10.0 ** np.arange(-6, 6)
        )
    if kind == "peaks":
        shares = values.repeat(100, 1) / values.sum(1, keepdims=True)
        adata.obsm["other"] = sparse.csr_matrix(rng.poisson(4 * shares) * has_it[:, None])
    else:
        adata.obsm["other"] = np.where(has_it[:, None], values, np.nan)
    model = trained(adata, {"modality_keys": {"other": kind}, "batch_key": "batch"})
    assert ari(model, adata.obs["truth"][has_it], adata[has_it]) > 0.9
    assert model.get_cell_type_assignments().notna().all()
    model.save(tmp_path / "model")
    loaded = CplMixVI.load(tmp_path / "model", adata)
    assert_same_probabilities(loaded, model.get_cell_type_assignments(soft=True))
    assert ari(train(loaded, 3), adata.obs["truth"][has_it], adata[has_it]) > 0.9
    query = adata[has_it & (adata.obs["batch"] == "batch 1")].copy()
    query.obs["batch"] = "new"
    assert ari(train(CplMixVI.load_query_data(query, model)), query.obs["truth"]) > 0.85


def test_a_mudata_is_aligned_by_name_and_takes_the_results(joint, tmp_path):
    adata = cite_seq()
    protein = anndata.AnnData(adata.obsm.pop("protein").astype(float))
    mdata = MuData({"rna": adata, "prot": protein[::-1].copy()})
    CplMixVI.setup_mudata(mdata, sample_key="batch")
    model = train(CplMixVI(mdata))
    model.annotate()
    assert model.adata is mdata
    assert list(mdata.obs["cplmix"][adata.obs_names]) == list(joint.get_cell_type_assignments())
    model.save(tmp_path / "model", save_anndata=True)
    assert list(CplMixVI.load(tmp_path / "model").get_cell_type_assignments()) == list(
        mdata.obs["cplmix"]
    )
    partly = MuData({"rna": adata[:600].copy(), "prot": protein[200:].copy()})
    CplMixVI.setup_mudata(partly)
    found = train(CplMixVI(partly)).get_cell_type_assignments()
    assert found.notna().all()
    assert found[adata.obs_names[600:][adata.obs["truth"][600:] == 0]].nunique() == 1


def test_antibodies_among_the_genes_and_backed_rna(joint, tmp_path):
    adata = cite_seq()
    var = pd.DataFrame(
        {"feature_types": ["Gene Expression"] * 200 + ["Antibody Capture"] * 12},
        [*adata.var_names, *adata.obsm["protein"]],
    )
    anndata.AnnData(
        sparse.hstack([adata.X, adata.obsm["protein"].to_numpy()], "csr", "float32"), adata.obs, var
    ).write_h5ad(tmp_path / "cells.h5ad")
    model = trained(anndata.read_h5ad(tmp_path / "cells.h5ad", backed="r"), PROTEIN)
    assert_same_probabilities(model, joint.get_cell_type_assignments(soft=True))


def test_bad_modalities_are_named(joint):
    adata = cite_seq(100)
    adata.obsm["clr"] = np.log1p(adata.obsm["protein"])
    for keys, message in (
        ({"adt": "protein"}, "obsm has no 'adt'"),
        ({"clr": "protein"}, "as after CLR"),
        ({"protein": "adt"}, "one of 'protein'"),
        (["protein"], "maps keys"),
    ):
        with refused(message):
            CplMixVI.setup_anndata(adata, modality_keys=keys)
    with refused("default recipe"):
        untrained(adata, PROTEIN, recipe="paper", n_types=2)
    with refused("does not tell what that modality is"):
        CplMixVI.setup_mudata(MuData({"rna": adata, "ephys": anndata.AnnData(adata.obsm["clr"])}))
    with refused("`modality` is one of 'rna', 'protein'"):
        joint.get_markers(modality="atac")
    model = untrained(adata, PROTEIN)
    adata.obsm["protein"] += 1
    with refused("Modality 'protein' has changed"):
        train(model)
