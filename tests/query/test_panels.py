"""Queries with few of the reference's genes, and of another species."""

import numpy as np
import pandas as pd
import pytest
from scipy import sparse
from sklearn.linear_model import LogisticRegression

from scvi_cplmix import CplMixVI, datasets
from tests.helpers import log_normalised, refused, trained, with_efficiencies, with_matrix

pytestmark = pytest.mark.filterwarnings("ignore:.*(as a panel|outer join)")
UNREAD = slice(300, 360)


@pytest.fixture(scope="module")
def cells():
    return datasets.simulate(2400, 500, 5, type_strength=0.8, depth=(800, 2500))


@pytest.fixture(scope="module")
def reference(cells, tmp_path_factory):
    """It reads the first 300 genes, and has no data at hand."""
    setup = {"labels_key": "cell_type", "mask_var": np.arange(500) < 300}
    trained(cells[::2].copy(), setup).save(folder := tmp_path_factory.mktemp("reference"))
    return CplMixVI.load(folder)


@pytest.fixture
def query(cells):
    return cells[1::2].copy()


def accuracy(model, query, **options):
    labels = model.get_cell_type_assignments(query, **options)
    return (labels.astype(str) == query.obs["cell_type"]).mean()


@pytest.mark.parametrize("genes", [UNREAD, slice(280, 300)])
def test_a_panel_is_labelled_as_by_a_regression_on_its_genes(cells, reference, query, genes):
    known, panel = log_normalised(cells[::2, genes], 100), query[:, genes].copy()
    peer = LogisticRegression(max_iter=300).fit(known.X, known.obs["cell_type"])
    with pytest.warns(UserWarning, match="of the reference's 500 genes.*read as a panel"):
        reference.annotate(panel)
    is_right = panel.obs["cplmix"].astype(str) == panel.obs["cell_type"]
    assert is_right.mean() > peer.score(log_normalised(panel, 100).X, panel.obs["cell_type"]) - 0.02
    # With a few weak genes, one half can hardly confirm the other, so the error is towards doubt.
    assert -0.08 < panel.obs["cplmix_probability"].mean() - is_right.mean() < 0.04
    assert panel.obs["cplmix_unknown"].mean() < 0.03


def test_an_assay_may_detect_each_gene_better_or_worse(reference, query):
    panel = query[:, 300:].copy()
    even, uneven = (accuracy(reference, with_efficiencies(panel, spread)) for spread in (0, 1))
    assert uneven > even - 0.03


def test_background_and_one_loud_gene_do_not_decide(reference, query):
    panel = query[:, 300:].copy()
    counts, clean = panel.X.toarray(), accuracy(reference, panel)
    noisy = counts + np.random.default_rng(0).poisson(2, counts.shape)
    reference.annotate(noisy := with_matrix(panel, noisy))
    is_right = noisy.obs["cplmix"].astype(str) == noisy.obs["cell_type"]
    assert noisy.obs["cplmix_probability"].mean() == pytest.approx(is_right.mean(), abs=0.06)
    assert is_right.mean() > clean - 0.15
    counts[:, panel.to_df().groupby(panel.obs["cell_type"]).mean().std().argmax()] *= 50
    assert accuracy(reference, with_matrix(panel, counts)) > clean - 0.03


def test_a_query_that_joins_two_assays_is_refused(reference, query):
    counts = query.X.toarray()
    counts[600:, :350] = 0
    with refused("About \\d+% of the cells.*joined from an assay"):
        reference.annotate(with_matrix(query, counts))


def test_a_sorted_population_keeps_its_type(reference, query):
    panel = query[:, 300:].copy()
    among_all = reference.predict(panel)
    for name in reference.type_names:
        is_own = (panel.obs["cell_type"] == name).to_numpy()
        alone = accuracy(reference, panel[is_own].copy())
        assert alone > (among_all[is_own] == name).mean() - 0.03


@pytest.mark.parametrize("n_cells", [25, 1200])
def test_a_panel_that_was_padded_with_zeros_is_the_same_panel(reference, query, n_cells):
    query = query[:n_cells]
    padded = with_matrix(query, sparse.csr_matrix(query.X.multiply(np.arange(500) >= 200)))
    np.testing.assert_allclose(
        reference.predict(padded, soft=True),
        reference.predict(query[:, 200:], soft=True),
        atol=0.02,
    )


@pytest.mark.parametrize("measured", [slice(300, 480), slice(0, 480)])
def test_genes_that_the_query_lacks_are_predicted(reference, query, measured):
    lacking = [query.var_names[0], *query.var_names[480:]]
    predicted = reference.get_normalized_expression(
        query[:, measured].copy(), gene_list=lacking, library_size="latent"
    )
    assert list(predicted) == lacking
    truth = query.obs["cell_type"].to_numpy()
    observed, predicted = (x.groupby(truth).sum() for x in (query.to_df()[lacking], predicted))
    assert np.median(np.abs(np.log((predicted + 5) / (observed + 5)))) < 0.12
    assert (
        np.corrcoef(*(np.log1p(x).diff().values[1:].ravel() for x in (observed, predicted)))[0, 1]
        > 0.9
    )


def test_a_new_type_in_a_panel_is_unknown(study):
    model, panel = study[0], study[1][:, :150].copy()
    model.annotate(panel)
    is_new = panel.obs["cell_type"].cat.codes >= 4
    assert panel.obs["cplmix_unknown"][is_new].mean() > 0.9
    assert panel.obs["cplmix_unknown"][~is_new].mean() < 0.05


def test_a_panel_that_cannot_tell_the_types_apart_is_refused(adata):
    counts = adata.X.toarray()
    counts[:, :40] = np.random.default_rng(0).poisson(counts.mean(1, keepdims=True), (300, 40))
    adata = with_matrix(adata, counts)
    model = trained(adata[:200].copy())
    with refused("40 of the reference's 200 genes.*cannot tell its types apart"):
        model.annotate(adata[200:, :40].copy())


def test_edits_hold_for_a_panel(cells, query):
    model, panel = trained(cells[::2].copy()), query[:, :200].copy()
    before = model.get_cell_type_assignments(panel)
    model.split_type("0", 2)
    model.drop_types("1")
    after = model.get_cell_type_assignments(panel)
    assert after[before == "1"].isna().mean() > 0.98
    assert set(after[before == "0"].value_counts().index[:2]) == {"0_0", "0_1"}
    assert (after[before == "2"] == "2").mean() > 0.98


def test_what_needs_the_encoders_is_refused(reference, query):
    panel = query[:, UNREAD].copy()
    extended = CplMixVI.load_query_data(panel, reference)
    for call in (extended.train, extended.get_elbo, extended.get_type_connectivity):
        with refused("at least half of the model's genes"):
            call()


def test_the_tables_take_a_panel(reference, query):
    model = CplMixVI.load_query_data(query[:, UNREAD].copy(), reference)
    assert model.get_type_report()["n_cells"].sum() == query.n_obs
    assert set(model.get_markers()["gene"]) == set(query.var_names[UNREAD])
    assert np.isfinite(model.get_state()).all()
    assert model.get_type_tree()["n_cells"].max() == query.n_obs


FORMS = {
    "dict": lambda own, known: dict(zip(own, known, strict=True)),
    "series": lambda own, known: pd.Series(own, known),
    "frame": lambda own, known: pd.DataFrame({"id": range(500), "a": known, "b": own}),
    "paralogs": lambda own, known: pd.DataFrame(
        {"a": [*own, "lost", None], "b": [*known, *known[:2]]}
    ),
}


@pytest.mark.parametrize("form", FORMS)
def test_another_species_is_mapped_through_its_orthologs(reference, query, form):
    known = list(query.var_names)
    query = with_efficiencies(query, spread=0.7)
    query.var_names = own = [f"Mm{k}" for k in np.random.default_rng(0).permutation(500)]
    with refused("pass `orthologs`"):
        reference.annotate(query)
    orthologs = FORMS[form](own, known)
    assert accuracy(reference, query, orthologs=orthologs) > 0.97
    reference.annotate(query, orthologs=orthologs)
    assert list(query.var_names) == own
    assert query.obs["cplmix_unknown"].mean() < 0.03


def test_a_table_that_pairs_no_genes_is_refused(reference, query):
    with refused("pairs only 0 genes"):
        reference.annotate(query, orthologs={"a": "b"})
    with refused("a DataFrame, a Series or a dict"):
        reference.annotate(query, orthologs="orthologs.csv")


def test_a_few_names_that_both_species_share_make_no_panel(reference, query):
    query.var_names = [*query.var_names[:30], *query.var_names[30:].str.swapcase()]
    with refused("letter case.*orthologs"):
        reference.annotate(query)
