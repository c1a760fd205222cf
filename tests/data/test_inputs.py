"""Data as people have it gives the result of clean data."""

import anndata
import numpy as np
import pandas as pd
import pytest
import scanpy as sc
from hypothesis import given
from hypothesis import strategies as st
from scipy import sparse

from scvi_cplmix import CplMixVI, InputError
from scvi_cplmix._data import matrix
from tests.helpers import (
    ari,
    assert_same_probabilities,
    log_normalised,
    small,
    trained,
    untrained,
    with_matrix,
)

LAYOUTS = [
    np.asarray,
    np.asfortranarray,
    sparse.csr_matrix,
    sparse.csc_matrix,
    sparse.csr_array,
    sparse.csc_array,
]
DTYPES = [np.int16, np.uint16, np.int32, np.int64, np.uint64, np.float32, np.float64]


def on_disk(layout, opener, suffix="h5ad"):
    def open_it(adata, folder):
        stored, path = with_matrix(adata, layout(adata.X.toarray())), folder / f"cells.{suffix}"
        getattr(stored, f"write_{suffix}")(path)
        return opener(path), {}

    return open_it


def backed(path):
    return anndata.read_h5ad(path, backed="r")


def in_layer(adata, _):
    return anndata.AnnData(obs=adata.obs, var=adata.var, layers={"n": adata.X}), {"layer": "n"}


def in_raw(adata, _):
    adata.raw = adata.copy()
    adata = adata[:, :50].copy()
    adata.X = -adata.X
    return adata, {"use_raw": True}


def only_raw(adata, folder):
    adata = in_raw(adata, folder)[0]
    adata.X = None
    return adata, {}


def with_stored_zeros_and_duplicates(adata, _):
    x = adata.X
    data = np.column_stack([x.data - 1, np.ones(x.nnz)]).ravel()
    return with_matrix(
        adata, sparse.csr_matrix((data, x.indices.repeat(2), 2 * x.indptr), x.shape)
    ), {}


def cpm(adata, _):
    sc.pp.normalize_total(adata, target_sum=1e6)
    return adata, {}


FORMS = {
    "dense int64": lambda a, _: (with_matrix(a, a.X.toarray().astype(np.int64)), {}),
    "csc_array": lambda a, _: (with_matrix(a, sparse.csc_array(a.X, dtype=np.float64)), {}),
    "stored zeros": with_stored_zeros_and_duplicates,
    "view": lambda a, _: (anndata.concat([a, a[:9]], index_unique="-")[:300], {}),
    "layer": in_layer,
    "raw": in_raw,
    "only raw": only_raw,
    "backed csr": on_disk(sparse.csr_matrix, backed),
    "backed csc": on_disk(sparse.csc_matrix, backed),
    "backed dense": on_disk(np.asarray, backed),
    "backed view": on_disk(sparse.csr_matrix, lambda path: backed(path)[:300]),
    "lazy h5ad": on_disk(sparse.csr_matrix, anndata.experimental.read_lazy),
    "lazy zarr": on_disk(sparse.csr_matrix, anndata.experimental.read_lazy, "zarr"),
    "cpm": cpm,
    "log": lambda a, _: (log_normalised(a), {}),
    "log2 cpm": lambda a, _: (log_normalised(a, 1e6, base=2), {}),
    "log10 median": lambda a, _: (log_normalised(a, None, base=10), {}),
    "log counts": lambda a, _: (with_matrix(a, a.X.log1p()), {}),
}


@pytest.mark.parametrize("form", FORMS)
def test_forms_of_the_same_counts_train_and_map_alike(
    adata, tmp_path, model, probabilities, form, monkeypatch
):
    monkeypatch.setattr(matrix, "VALUES_PER_CHUNK", 200 * 128)
    changed, setup = FORMS[form](adata, tmp_path)
    retrained = trained(changed, setup)
    assert_same_probabilities(retrained, probabilities)
    np.testing.assert_allclose(retrained.get_state()[:, 0], model.get_state()[:, 0], atol=0.02)
    rows = [290, 3, 150, 3]
    assert list(retrained.get_cell_type_assignments(indices=rows)) == list(
        probabilities.idxmax(axis=1).iloc[rows]
    )
    if not setup:
        assert_same_probabilities(model, probabilities, changed)


@pytest.mark.parametrize("cells_per_chunk", [1, 300])
def test_cpm_that_are_whole_by_chance_become_counts_too(adata, cells_per_chunk, monkeypatch):
    monkeypatch.setattr(matrix, "VALUES_PER_CHUNK", 200 * cells_per_chunk)
    counts = adata.X.toarray().astype(float)
    counts[0, 0] += 20_000 - counts[0].sum()
    model = untrained(with_matrix(adata, counts * (1e6 / counts.sum(1, keepdims=True))))
    recovered = sparse.vstack([c for _, c in model._dataset.all_genes(np.arange(300))])
    np.testing.assert_array_equal(recovered.toarray(), counts)


def test_lazy_files_with_batches_take_results(tmp_path):
    adata = small(n_batches=2)
    lazy, _ = FORMS["lazy zarr"](adata, tmp_path)
    model = trained(lazy, {"batch_key": "batch", "continuous_covariate_keys": "state"})
    assert ari(model, adata.obs["cell_type"]) == 1
    model.annotate()
    assert list(np.asarray(lazy.obs["cplmix"])) == list(model.get_cell_type_assignments())
    assert model.get_type_report()["n_cells"].sum() == 300


def ambient_corrected(counts, rng):
    return (counts - rng.uniform(0, 0.6, counts.shape)).clip(0)


def rpkm(counts, rng):
    return 1e6 * counts / counts.sum(1, keepdims=True) / rng.uniform(0.5, 5, counts.shape[1])


def tpm(counts, rng):
    values = rpkm(counts, rng)
    return 1e6 * values / values.sum(1, keepdims=True)


@pytest.mark.parametrize(
    ("convert", "said"),
    [
        (ambient_corrected, "fractional counts"),
        (rpkm, "normalised values such as TPM or RPKM"),
        (tpm, "normalised values such as TPM or RPKM"),
        (lambda x, rng: np.log2(1 + tpm(x, rng)), "log2-normalised values"),
        (lambda x, rng: np.log1p(rpkm(x, rng)), "log-normalised values"),
        (lambda x, rng: np.log1p(1e4 * x / x.sum(1, keepdims=True)).round(2), "log-normalised"),
        (
            lambda x, rng: np.log1p(1e4 * x / x.sum(1, keepdims=True)).astype(np.float16),
            "log-normalised",
        ),
        (lambda x, rng: x / x.sum(1, keepdims=True), "normalised counts"),
    ],
)
def test_other_units_are_named_and_give_the_same_types(adata, convert, said, capsys):
    model = trained(with_matrix(adata, convert(adata.X.toarray(), np.random.default_rng(0))))
    assert f"taken for {said}" in " ".join(capsys.readouterr().out.split())
    assert ari(model, adata.obs["cell_type"]) == 1


@pytest.mark.parametrize(
    "convert",
    [
        lambda column: column.astype(str),
        lambda column: column.astype("string"),
        lambda column: column.cat.codes.astype(np.int64),
        lambda column: column.cat.codes.astype("Int64"),
        lambda column: column.cat.codes.astype(bool),
        lambda column: column.cat.set_categories(["unused", "batch 1", "batch 0"]),
    ],
)
def test_forms_of_a_batch_column_give_the_same_design(convert):
    adata = small(n_batches=2)
    expected = np.eye(2)[adata.obs["batch"].cat.codes]
    adata.obs["batch"] = convert(adata.obs["batch"])
    design = untrained(adata, {"categorical_covariate_keys": "batch"})._dataset.layout.design
    np.testing.assert_array_equal(design.known.toarray(), expected)


def test_genes_are_matched_by_name(adata, model, probabilities, tmp_path):
    extra = small(seed=1)
    extra.var_names = ["other"] * 200
    model.save(tmp_path / "model")
    wider = anndata.AnnData(
        sparse.hstack([extra.X, adata.X], "csr"), var=pd.concat([extra.var, adata.var])
    )
    for query in (adata[:, ::-1], wider):
        assert_same_probabilities(model, probabilities, query)
        assert_same_probabilities(CplMixVI.load(tmp_path / "model", query), probabilities)


def test_missing_genes_are_reported(adata, model):
    with pytest.warns(UserWarning, match="150 of the model's 200 genes"):
        assert ari(model, adata.obs["cell_type"], adata[:, 50:]) > 0.95


@pytest.mark.parametrize("indices", [[7, 2, 7], np.arange(300) % 3 == 0, [], [-1], range(5)])
def test_indices(model, probabilities, indices):
    rows = np.arange(300)[indices if len(indices) else slice(0)]
    found = model.get_cell_type_assignments(indices=indices, soft=True)
    pd.testing.assert_frame_equal(found, probabilities.iloc[rows], atol=1e-5)
    np.testing.assert_allclose(model.get_state(indices=indices), model.get_state()[rows], atol=1e-3)


def test_genes_come_from_the_mask_then_the_column_then_the_data():
    adata = small(n_genes=2500)
    chosen = untrained(adata).get_var_names()
    means = sc.get.aggregate(log_normalised(adata), "cell_type", "mean").layers["mean"]
    assert len(chosen) == 2000
    assert set(adata.var_names[means.std(0).argsort()[-100:]]) < set(chosen)
    adata.var["highly_variable"] = np.arange(2500) < 30
    assert untrained(adata).get_var_names() == list(adata.var_names[:30])
    assert untrained(adata, {"mask_var": np.arange(2500) >= 2490}).get_var_names() == list(
        adata.var_names[-10:]
    )


@pytest.mark.parametrize(("n_cells", "n_genes"), [(20, 200), (143, 200), (257, 200), (300, 33)])
def test_small_data(n_cells, n_genes):
    adata = small(n_cells=n_cells, n_genes=n_genes, n_types=2, type_strength=2.5, seed=2)
    adata.obs["batch"] = ["alone"] + ["rest"] * (n_cells - 1)
    assert ari(trained(adata, {"batch_key": "batch"}), adata.obs["cell_type"]) > 0.9


def test_empty_cells_keep_their_rows_and_stay_unassigned(adata):
    counts = adata.X.toarray()
    counts[[0, 17], :150] = 0
    adata = with_matrix(adata, counts)
    model = trained(adata, {"mask_var": np.arange(200) < 150})
    with pytest.warns(UserWarning, match="2 cells have no counts") as caught:
        model.annotate()
    assert len(caught) == 1
    assert list(np.flatnonzero(adata.obs["cplmix"].isna())) == [0, 17]
    assert np.isfinite(adata.obsm["X_cplmix"]).all()
    with pytest.warns(UserWarning, match="no counts"):
        assert model.get_type_report()["n_cells"].sum() == 298


@pytest.mark.filterwarnings("ignore::UserWarning")
@given(
    shape=st.tuples(st.sampled_from([3, 20, 21, 64, 129]), st.sampled_from([2, 5, 6, 33, 90])),
    depth=st.sampled_from([0.5, 4, 60, 3000]),
    layout=st.sampled_from(LAYOUTS),
    dtype=st.sampled_from(DTYPES),
    n_types=st.sampled_from([None, None, 1, 4]),
    n_batches=st.sampled_from([1, 2, 15]),
    n_distinct=st.sampled_from([1, 2, 1000, 1000, 1000]),
    seed=st.integers(0, 99),
)
def test_any_data_give_valid_results_or_our_error(
    shape, depth, layout, dtype, n_types, n_batches, n_distinct, seed
):
    n_cells, n_genes = shape
    adata = small(
        n_cells=n_cells, n_genes=n_genes, n_batches=n_batches, depth=(depth, 2 * depth), seed=seed
    )
    counts = adata.X.toarray()[np.arange(n_cells) % n_distinct]
    adata = with_matrix(adata, layout(counts.astype(dtype)))
    try:
        model = trained(adata, {"batch_key": "batch"}, max_steps=4, n_types=n_types)
    except InputError:
        assert len(np.unique(counts[counts.any(1)], axis=0)) < 20 or (counts.sum(0) > 0).sum() < 5
        return
    model.annotate()
    filled = counts.sum(1) > 0
    assert (adata.obs["cplmix"].notna() == filled).all()
    assert np.isfinite(adata.obs.filter(regex="probability|agreement|novelty")[filled]).all().all()
    assert np.isfinite(adata.obsm["X_cplmix_state"][filled]).all()
    assert model.get_type_report()["n_cells"].sum() == filled.sum()
    rng = np.random.default_rng(seed)
    rows, columns = rng.permutation(n_cells), rng.permutation(n_genes)
    expected = model.get_cell_type_assignments(soft=True).iloc[rows]
    assert_same_probabilities(model, expected, with_matrix(adata, counts)[rows, columns])


def per_10k(counts):
    return 1e4 * counts / counts.sum(1, keepdims=True)


@pytest.mark.parametrize(
    "convert",
    [
        lambda x: np.log1p(per_10k(x)).round(2),
        lambda x: np.log1p(per_10k(x)).astype(np.float16),
        lambda x: np.log1p(per_10k(x)).astype(np.float16).round(2),
        lambda x: np.log2(1 + per_10k(x)).round(3),
        np.sqrt,
        lambda x: np.sqrt(per_10k(x)),
        lambda x: np.arcsinh(x / 5),
        lambda x: np.log1p(np.log1p(per_10k(x))),
        lambda x: np.log1p(x / np.exp(np.log1p(x).mean(1, keepdims=True))),
    ],
)
def test_transformed_counts_are_recovered(adata, model, convert):
    counts = adata.X.toarray().astype(float)
    query = with_matrix(adata, convert(counts))
    recovered = sparse.vstack([c for _, c in untrained(query)._dataset.all_genes(np.arange(300))])
    assert np.abs(recovered.toarray() - counts).sum() < 0.01 * counts.sum()
    assert (model.get_cell_type_assignments(query) == model.get_cell_type_assignments()).all()


def test_stated_units_settle_what_cannot_be_told(adata):
    values = rpkm(adata.X.toarray(), np.random.default_rng(0))
    twice = with_matrix(adata, np.log1p(np.log1p(values)))
    with pytest.raises(InputError, match=r"logarithm twice.*pass `units`"):
        CplMixVI.setup_anndata(twice)
    model = trained(twice, {"units": "log1p_twice"}, 1)
    for query in (
        twice.copy(),
        with_matrix(adata, tpm(adata.X.toarray(), np.random.default_rng(0))),
    ):
        assert ari(model, adata.obs["cell_type"], query) == 1


def test_a_query_is_read_from_the_matrix_that_will_do(adata, model, probabilities):
    adata.raw = adata.copy()
    adata.X = sc.pp.scale(adata.X.toarray())
    assert_same_probabilities(model, probabilities, adata)


def test_a_series_of_cells_is_matched_by_its_index(adata, model):
    wanted = adata.obs["cell_type"] == "type 1"
    for mask in (
        wanted[::-1],
        wanted.astype(str).sort_values(),
        wanted.reset_index(drop=True)[::-1],
    ):
        assert list(model.get_cell_type_assignments(indices=mask).index) == list(
            wanted.index[wanted]
        )
    with pytest.raises(InputError, match="lacks 10 cells"):
        model.get_state(indices=wanted[10:])


def test_copies_of_cells_count_once(adata, probabilities):
    rows = np.r_[:300, np.random.default_rng(0).integers(300, size=900)]
    model = trained(anndata.AnnData(adata.X[rows], var=adata.var))
    found = model.get_cell_type_assignments(adata, soft=True)
    np.testing.assert_allclose(np.sort(found), np.sort(probabilities), atol=1e-4)
