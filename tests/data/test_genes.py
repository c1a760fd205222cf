"""Genes are known by their ids and symbols, however a file holds them."""

import anndata
import numpy as np
import pandas as pd
import pytest
from scipy import sparse

from scvi_cplmix import CplMixVI
from tests.helpers import (
    ari,
    assert_same_probabilities,
    refused,
    trained,
    untrained,
    with_matrix,
)

SYMBOLS = [f"gene{k}" for k in range(200)]
IDS = [f"ENSG{k:011d}" for k in range(200)]
VERSIONED = [f"{name}.{k % 17 + 1}" for k, name in enumerate(IDS)]
NUMBERS = [str(k) for k in range(200)]
TABLES = {
    "feature_name": pd.DataFrame({"feature_name": pd.Categorical(SYMBOLS)}, IDS),
    "gene_symbols": pd.DataFrame({"gene_symbols": SYMBOLS}, VERSIONED),
    "gene_name": pd.DataFrame({"gene_name": SYMBOLS, "gene_id": VERSIONED}, NUMBERS),
    "gene_ids": pd.DataFrame({"gene_ids": IDS}, SYMBOLS),
    "some symbols missing": pd.DataFrame(
        {"gene_ids": IDS, "symbol": [None] * 9 + SYMBOLS[9:]}, SYMBOLS
    ),
    "some names missing": pd.DataFrame(
        {"gene_ids": IDS, "symbol": SYMBOLS}, ["nan"] * 9 + SYMBOLS[9:]
    ),
}


def with_var(adata, var):
    return anndata.AnnData(adata.X, adata.obs, var.copy())


@pytest.mark.filterwarnings("ignore:Variable names", "error:The data hold")
@pytest.mark.parametrize("table", TABLES)
def test_any_table_of_genes_trains_and_maps(adata, model, probabilities, table):
    named = with_var(adata, TABLES[table])
    assert_same_probabilities(model, probabilities, named[:, ::-1])
    retrained = trained(named)
    for query in (adata, with_var(adata, pd.DataFrame(index=VERSIONED))):
        assert_same_probabilities(retrained, probabilities, query[:, ::-1])
    assert list(retrained.get_markers(n_genes=2)["symbol"]) == list(
        model.get_markers(n_genes=2)["gene"]
    )


def test_mitochondrial_genes_are_found_by_their_symbols(adata):
    counts, is_dying = adata.X.toarray(), (adata.obs["cell_type"] == "type 0").to_numpy()
    counts[is_dying, 0] = counts[is_dying].sum(1) // 2
    var = pd.DataFrame({"feature_name": ["MT-CO1", *SYMBOLS[1:]]}, IDS)
    assert (
        trained(anndata.AnnData(counts, var=var), max_steps=1)
        .get_type_report()["low_quality"]
        .sum()
        == 1
    )


@pytest.mark.parametrize(
    ("raw_var", "n_kept"),
    [
        (pd.DataFrame({"_index": SYMBOLS}, NUMBERS), 50),
        (pd.DataFrame(index=IDS), 200),
        (pd.DataFrame({"gene_symbols": SYMBOLS}, IDS), 50),
    ],
)
def test_raw_with_other_names_takes_the_mask_and_gives_symbols(adata, raw_var, n_kept):
    converted = adata[:, :n_kept].copy()
    converted.raw = with_var(adata, raw_var)
    converted.var["highly_variable"] = np.arange(n_kept) < 40
    model = trained(converted, {"use_raw": True}, 1)
    assert len(model.get_var_names()) == 40
    assert model.get_markers(n_genes=1)["symbol"].str.startswith("gene").all()


def test_a_mask_that_cannot_be_carried_to_raw_is_refused(adata):
    converted = adata[:, :50].copy()
    converted.raw, converted.var["highly_variable"] = with_var(adata, pd.DataFrame(index=IDS)), True
    with refused("have other names in adata.raw"):
        CplMixVI.setup_anndata(converted, use_raw=True)


@pytest.mark.parametrize(
    ("column", "genes", "others"),
    [
        ("feature_types", "Gene Expression", "Antibody Capture"),
        ("feature_types", "Gene Expression", "Multiplexing Capture"),
        ("feature_type", "protein_coding", "CRISPR Guide Capture"),
        ("Feature Types", "GEX", "ADT"),
        ("modality", "rna", "Peaks"),
    ],
)
def test_things_that_are_not_genes_change_nothing(
    adata, probabilities, capsys, column, genes, others
):
    tags = 900.5 * np.eye(4)[np.arange(300) % 4] - 3
    var = pd.DataFrame(
        {column: [others] * 4 + [genes] * 200, "highly_variable": True}, [*"abcd", *SYMBOLS]
    )
    model = trained(anndata.AnnData(np.hstack([tags, adata.X.toarray()]), adata.obs, var))
    assert "not genes" in " ".join(capsys.readouterr().out.split())
    assert_same_probabilities(model, probabilities)
    assert set(model.get_markers()["gene"]) == set(SYMBOLS)
    assert model.get_type_report()["median_depth"].max() < np.median(adata.X.sum(1).A1) + 800


def test_genes_padded_with_zeros_count_as_missing(adata, model):
    with pytest.warns(UserWarning, match="missing genes"):
        expected = model.get_latent_representation(adata[:, 60:])
    padded = with_matrix(adata, sparse.csr_matrix(adata.X.multiply(np.arange(200) >= 60)))
    with pytest.warns(UserWarning, match="60 of the model's 200 genes are zero in all cells"):
        np.testing.assert_allclose(model.get_latent_representation(padded), expected, atol=1e-4)


@pytest.mark.filterwarnings("error")
def test_the_markers_that_a_sorted_query_lacks_are_not_missing(adata):
    counts, truth = adata.X.toarray(), adata.obs["cell_type"].cat.codes.to_numpy()
    counts[:, :150] *= truth[:, None] == np.arange(150) % 3
    model = trained(with_matrix(adata, counts), max_steps=1)
    for rows in (truth == 0, [0]):
        assert ari(model, truth[rows], with_matrix(adata, counts)[rows]) == 1


@pytest.mark.parametrize(
    "marks", [["True", "False"], ["TRUE", "FALSE"], [1.0, np.nan], [True, None]]
)
def test_masks_as_text_or_in_another_order(adata, marks):
    mask = pd.Series(np.where(np.arange(200) < 30, *np.array(marks, object)), SYMBOLS)
    adata.var["highly_variable"] = pd.Categorical(mask)
    for setup in ({}, {"mask_var": mask[::-1]}):
        assert untrained(adata, setup).get_var_names() == SYMBOLS[:30]
