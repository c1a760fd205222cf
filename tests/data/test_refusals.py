"""What cannot be used is refused before training, with its cause and its fix."""

import numpy as np
import pandas as pd
import pytest
import scanpy as sc
from scipy import sparse

from scvi_cplmix import CplMixVI
from tests.helpers import log_normalised, refused, small, train, trained, untrained, with_matrix


def test_scaled_values_point_to_the_counts(adata):
    scaled = with_matrix(adata, sc.pp.scale(adata.X.toarray()))
    with refused("negative values.*Load the counts again"):
        CplMixVI.setup_anndata(scaled)
    scaled.layers["umi"], scaled.layers["also scaled"], scaled.raw = (
        adata.X,
        scaled.X,
        log_normalised(adata),
    )
    with refused(r"\['umi'\] holds counts: pass `layer='umi'`. adata.raw holds log.*use_raw=True"):
        CplMixVI.setup_anndata(scaled)


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
def test_non_finite_values_are_counted_and_placed(adata, value):
    counts = adata.X.toarray()
    counts[299, [5, 199]] = value
    with refused("2 NaN or infinite values, in cells 'cell299' and genes 'gene5', 'gene199'"):
        CplMixVI.setup_anndata(with_matrix(adata, counts))


def test_empty_and_tiny_data(adata):
    with refused("all zero"):
        CplMixVI.setup_anndata(with_matrix(adata, np.zeros(adata.shape)))
    with refused("at least 20 cells"):
        CplMixVI.setup_anndata(adata[:19])
    with refused("from 5 to 40,000 genes"):
        CplMixVI.setup_anndata(adata, mask_var=np.arange(200) < 4)


@pytest.mark.parametrize("n_logged", [3, 150, 297])
@pytest.mark.parametrize("noise", [0, 0.3])
def test_counts_mixed_with_logs_name_the_batch(adata, n_logged, noise):
    values = adata.X.toarray()
    values[:n_logged] = np.log1p(
        values[:n_logged] * np.random.default_rng(0).uniform(1 - noise, 1, 200)
    )
    mixed = with_matrix(adata, values)
    mixed.obs["batch"] = np.where(np.arange(300) < n_logged, "logged", "counted")
    with refused("mixes counts and log.*batches 'counted'"):
        CplMixVI.setup_anndata(mixed, batch_key="batch")


def test_a_query_in_units_that_cannot_be_converted(adata, model):
    values = adata.X.toarray() / np.random.default_rng(0).uniform(0.5, 5, 200)
    tpm = with_matrix(adata, 1e6 * values / values.sum(1, keepdims=True))
    with refused("TPM or RPKM, but the model was trained on counts"):
        model.get_cell_type_assignments(tpm)
    with refused("looks like counts, but the model was trained on values such as TPM"):
        trained(tpm).annotate(adata)


@pytest.mark.parametrize(
    ("column", "role", "message"),
    [
        (["a", None] * 150, "batch_key", "missing values in 150 cells, such as 'cell1'"),
        (pd.array([1, None] * 150, "Int64"), "categorical_covariate_keys", "missing values"),
        ([0.5, np.nan] * 150, "continuous_covariate_keys", "missing values"),
        ([0.5, np.inf] * 150, "continuous_covariate_keys", "infinite"),
        ([0.5, 1.5] * 150, "batch_key", "holds floats.*continuous covariate"),
        (["low", "high"] * 150, "continuous_covariate_keys", "holds text such as 'low'"),
    ],
)
def test_bad_covariates(adata, column, role, message):
    adata.obs["x"] = column
    with refused(message):
        CplMixVI.setup_anndata(adata, **{role: "x"})


@pytest.mark.parametrize(
    ("setup", "message"),
    [
        ({"layer": "counts"}, r"no adata.layers\['counts'\]"),
        ({"use_raw": True}, "no adata.raw"),
        ({"batch_key": "donor"}, "no column 'donor'"),
        ({"batch_key": ["batch"]}, "one column"),
        ({"mask_var": "hv"}, "no column"),
        ({"mask_var": [True]}, "each of the 200 genes"),
        ({"graph_key": "spatial"}, "no graph 'spatial'"),
    ],
)
def test_wrong_names(adata, setup, message):
    with refused(message):
        CplMixVI.setup_anndata(adata, **setup)


def test_a_batch_for_each_cell_is_past_the_limit():
    adata = small(n_cells=2100, n_genes=10)
    adata.obs["barcode"] = adata.obs_names
    with refused("2,100 levels, and the limit is 2,000"):
        CplMixVI.setup_anndata(adata, batch_key="barcode")


@pytest.mark.filterwarnings("ignore:Variable names")
def test_repeated_gene_names_matter_only_if_used(adata, model):
    adata.var_names = ["gene1", *adata.var_names[1:]]
    for action in (CplMixVI.setup_anndata, model.get_state):
        with refused("repeated: 'gene1'.*var_names_make_unique"):
            action(adata)
    assert len(untrained(adata, {"mask_var": np.arange(200) > 1}).get_var_names()) == 198


@pytest.mark.parametrize(
    ("rename", "cause"),
    [
        (str.upper, "letter case"),
        (lambda name: f"ENSG{name[4:]:0>11}", "Ensembl"),
        ("x{}".format, "all its genes"),
    ],
)
def test_too_few_shared_genes_name_the_likely_cause(adata, model, rename, cause):
    adata.var_names = adata.var_names.map(rename)
    with refused(f"hold 0 of the model's 200 genes.*{cause}"):
        model.get_cell_type_assignments(adata)


def edit_one_value(adata):
    adata.X.data[-1] += 1


@pytest.mark.parametrize(
    "change",
    [sc.pp.log1p, edit_one_value, lambda adata: sc.pp.filter_cells(adata, min_counts=2000)],
)
def test_a_matrix_that_changed_since_setup(adata, change):
    adata.layers["counts"] = adata.X
    waiting, done = untrained(adata, {"layer": "counts"}), trained(adata, {"layer": "counts"})
    change(adata)
    for action in (
        lambda: train(waiting),
        done.annotate,
        done.get_markers,
        lambda: done.get_state(adata),
    ):
        with refused("has changed since `setup_anndata`"):
            action()


@pytest.mark.parametrize("indices", [[300], [0.5], ["cell1"], [True, False], [[1]]])
def test_bad_indices(model, indices):
    with refused("chosen by positions below 300"):
        model.get_cell_type_assignments(indices=indices)


def rename_genes(adata):
    adata.var_names = adata.var_names[::-1]


def swap_batches(adata):
    adata.obs["batch"] = adata.obs["batch"].to_numpy()[::-1]


def cut_links(adata):
    adata.obsp["links"] = sparse.eye(300, k=2, format="csr")


@pytest.mark.parametrize(
    ("change", "what"),
    [(rename_genes, "var_names"), (swap_batches, r"obs\['batch'\]"), (cut_links, "obsp")],
)
def test_other_changes_since_setup(change, what):
    adata = small(n_batches=2)
    adata.obs["batch"], adata.obsp["links"] = (
        adata.obs["batch"].astype(str),
        sparse.eye(300, k=1, format="csr"),
    )
    model = untrained(adata, {"batch_key": "batch", "graph_key": "links"})
    adata.strings_to_categoricals()
    model._data(None)
    change(adata)
    with refused(f"{what}.* has changed since"):
        train(model)


@pytest.mark.parametrize(
    ("convert", "cause"),
    [
        (lambda x: np.log1p(x) - np.log1p(x).mean(1, keepdims=True), "CLR"),
        (lambda x: np.log1p(x / np.exp(np.log1p(x).mean(0))), "CLR across cells"),
        (
            lambda x: sc.pp.scale(np.log1p(1e4 * x / x.sum(1, keepdims=True)), zero_center=False),
            "unit variance",
        ),
    ],
)
def test_values_that_cannot_be_undone_are_named_with_no_advice_that_cannot_be_taken(
    adata, model, convert, cause
):
    changed = with_matrix(adata, convert(adata.X.toarray()))
    with refused(cause):
        CplMixVI.setup_anndata(changed)
    with refused(cause) as caught:
        model.annotate(changed)
    assert "`" not in str(caught.value)
