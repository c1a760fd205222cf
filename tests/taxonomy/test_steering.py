"""Splitting, dropping and naming types, and labels that the user brings."""

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import adjusted_rand_score

from scvi_cplmix import CplMixVI, datasets
from tests.helpers import ari, main_type, refused, small, train, trained, untrained, with_matrix


@pytest.fixture
def own(adata, model):
    """A copy of the shared model that a test may edit."""
    return CplMixVI.load_query_data(adata, model)


def reopened(model, folder):
    model.save(folder, overwrite=True)
    return CplMixVI.load(folder, model.adata)


def test_a_split_finds_hidden_types_and_leaves_the_others_alone(tmp_path):
    cells = datasets.simulate(1200, 300, 4, n_batches=2)
    adata, query = cells[:900].copy(), cells[900:].copy()
    model = trained(adata, {"batch_key": "batch"}, 5, n_types=3)
    before, colors = model.get_cell_type_assignments(), model.type_colors
    parts = model.split_type("0")
    assert list(parts.index) == ["0_0", "0_1"]
    assert parts["supported"].all()
    for edited in (model, reopened(model, tmp_path), train(model, 2)):
        after = edited.get_cell_type_assignments()
        assert (after.str.partition("_")[0] == before.astype(str)).all()
        assert after.value_counts()[parts.index].tolist() == parts["n_cells"].tolist()
        assert ari(edited, query.obs["cell_type"], query) > 0.97
        assert [edited.type_colors[name] for name in ("0_0", "1", "2")] == list(colors.values())
        assert len(set(edited.type_colors.values())) == 4
    assert adjusted_rand_score(before, model.get_cell_type_assignments(n_types=3)) == 1
    assert np.diag(model.get_consensus()).min() > 0.7
    model.split_type("0_1", n_types=3)
    assert len(model.get_type_report()) == 6


def test_noise_is_split_only_on_demand_and_is_not_supported():
    model = trained(small(n_cells=600, state_strength=0, depth=(3000, 3000)), max_steps=1)
    with pytest.warns(UserWarning, match="agree on no split"):
        model.split_type("1")
    assert model.type_names == ["0", "1", "2"]
    assert not model.split_type("1", n_types=3)["supported"].any()
    assert model.type_names == ["0", "2", "1_0", "1_1", "1_2"]


def test_dropped_cells_have_no_type_marker_or_state(adata, own, tmp_path):
    before, colors = own.get_cell_type_assignments(), own.type_colors
    own.drop_types("1")
    model, query, is_junk = reopened(own, tmp_path), adata.copy(), (before == "1").to_numpy()
    model.annotate(query)
    for key in ("cplmix", "cplmix_coarse", "cplmix_fine", "cplmix_probability"):
        np.testing.assert_array_equal(query.obs[key].isna(), is_junk)
    assert list(query.obs["cplmix"].dropna()) == list(before[~is_junk])
    np.testing.assert_array_equal(np.isnan(model.get_state()).all(1), is_junk)
    assert model.type_colors == {name: colors[name] for name in "02"}
    pd.testing.assert_frame_equal(model.get_markers(), model.get_markers(adata[~is_junk]))
    assert list(model.get_type_report().index) == list(model.get_consensus()) == ["0", "2"]
    model.rename_types({"1": "back"})
    assert model.type_names == ["0", "back", "2"]


def test_markers_name_the_clear_types_only(adata):
    counts, truth = adata.X.toarray(), adata.obs["cell_type"].cat.codes.to_numpy()
    counts[:, :6] = 30 * (truth[:, None] == [0, 0, 1, 1, 2, 9]) + np.random.default_rng(0).poisson(
        0.1, (300, 6)
    )
    model = trained(with_matrix(adata, counts), max_steps=1)
    first, second, third = (main_type(model, truth == k) for k in range(3))
    markers = {
        "A": ["gene0", "gene1", "CD4"],
        "B": "gene2",
        "also B": ["gene3"],
        "absent": ["gene5"],
        "C": ["gene4"],
    }
    model.rename_types({third: "mine"})
    with pytest.warns(UserWarning, match="left out: 'CD4'"):
        evidence = model.name_types(markers)
    assert set(model.type_names) == {"A", second, "mine"}
    assert evidence.loc[first, ["best_match", "markers_on", "named"]].tolist() == [
        "A",
        "gene0, gene1",
        True,
    ]
    assert evidence.loc["mine", "best_match"] == "C"


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda m: m.split_type("T"), "no type 'T'"),
        (lambda m: m.split_type("0", n_types=50), "too small to split"),
        (lambda m: m.split_type("0", n_types=1), "at least 2"),
        (lambda m: m.drop_types(["0", "T"]), "no type 'T'"),
        (lambda m: m.drop_types(m.type_names), "At least one"),
        (lambda m: m.name_types({"A": ["gene0"], "B": ["MS4A1"]}), "None of the markers of 'B'"),
        (lambda m: m.name_types(["gene0"]), "must be a dict"),
    ],
)
def test_a_bad_edit_changes_nothing(own, probabilities, edit, message):
    with refused(message):
        edit(own)
    pd.testing.assert_frame_equal(own.get_cell_type_assignments(soft=True), probabilities)


@pytest.mark.filterwarnings("ignore:The model collapsed")
@pytest.mark.parametrize("options", [{}, {"recipe": "paper", "n_types": 3}])
def test_training_again_keeps_ids_and_colours(adata, options):
    model = trained(adata, max_steps=60, **options)
    before, colors = model.get_cell_type_assignments(), model.type_colors
    after = train(model, 1, plan_kwargs={"lr": 1e-5}).get_cell_type_assignments()
    assert (after.astype(str) == before.astype(str)).mean() > 0.8
    assert model.type_colors.items() >= colors.items()


def with_labels(adata, per_type, names, unlabelled=None):
    truth = adata.obs["cell_type"].astype(str)
    is_given = (truth.groupby(truth).cumcount() < per_type) & truth.isin(names)
    adata.obs["known"] = truth.map(names).where(is_given, unlabelled)
    return truth


@pytest.mark.parametrize("unlabelled", [None, "?"])
def test_labels_anchor_their_types_and_other_cells_form_new_ones(unlabelled):
    adata, names = (
        small(n_cells=600, n_types=4),
        {"type 0": "L2/3 IT", "type 1": "007", "type 2": "007"},
    )
    truth = with_labels(adata, 5, names, unlabelled)
    adata.obs.loc[truth.index[truth == "type 0"][-1], "known"] = "007"
    model = trained(adata, {"labels_key": "known", "unlabeled_category": unlabelled})
    (new,) = set(model.type_names) - set(names.values())
    assert list(model.get_cell_type_assignments()) == list(truth.map(names).fillna(new))


def test_labels_part_types_that_overlap():
    adata = datasets.simulate(900, 300, 3, type_strength=0.6, state_strength=0.1, depth=(500, 1000))
    truth = with_labels(adata, 10, {f"type {k}": f"type {k}" for k in range(3)})
    found = trained(adata, {"labels_key": "known"}).get_cell_type_assignments()
    assert (found.astype(str) == truth).mean() > 0.85


def test_wrong_labels_among_many_are_overruled(adata):
    truth, rng = adata.obs["cell_type"].astype(str), np.random.default_rng(0)
    adata.obs["known"] = truth.where(rng.random(300) > 0.08, rng.permutation(truth))
    assert (
        trained(adata, {"labels_key": "known"}).get_cell_type_assignments().astype(str) == truth
    ).all()


def test_bad_labels_are_refused(adata):
    with refused("no column 'known'"):
        untrained(adata, {"labels_key": "known"})
    with refused("needs a `labels_key`"):
        untrained(adata, {"unlabeled_category": "?"})
    with refused("Leave out `n_types`"):
        untrained(adata, {"labels_key": "cell_type"}, n_types=3)
