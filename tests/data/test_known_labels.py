"""Labels as R, spreadsheets and people write them."""

import numpy as np
import pandas as pd
import pytest

from scvi_cplmix import CplMixVI
from tests.helpers import ari, refused, trained

BLANKS = [
    "NA", "na", "N/A", "#N/A", "n.a.", "<NA>", "NaN", "NONE", "null", "", " ", "-", "?", "-1",
    "Unknown", "UNKNOWN ", "unassigned", "Not assigned", "unlabelled", "Unlabeled", "no_label",
    "(blank)", "#NV", "#VALUE!", "n.d.", "-999",
]  # fmt: skip


def with_labels(adata, names, blanks):
    truth = adata.obs["cell_type"].cat.codes.to_numpy()
    known = np.array(names, object)[truth]
    adata.obs["known"] = np.where(np.arange(300) < 30, known, np.resize(blanks, 300).astype(object))
    return truth


@pytest.mark.parametrize("dtype", [object, "category", "string"])
def test_every_usual_spelling_means_no_label(adata, dtype):
    truth = with_labels(adata, ["NB", "Na+", "Naive"], BLANKS)
    adata.obs["known"] = adata.obs["known"].astype(dtype)
    model = trained(adata, {"labels_key": "known"}, 1)
    assert sorted(model.type_names) == ["NB", "Na+", "Naive"]
    assert ari(model, truth) == 1


@pytest.mark.parametrize("blank", [-1, np.nan, -(2**31)])
def test_numbered_labels(adata, blank):
    with_labels(adata, [7, 8, 9], [blank])
    adata.obs["known"] = pd.to_numeric(adata.obs["known"])
    assert sorted(trained(adata, {"labels_key": "known"}, 1).type_names) == ["7", "8", "9"]


def test_the_unlabelled_category_matches_in_any_case_and_spaces_do_not_count(adata):
    with_labels(adata, ["T", "B", "NK"], ["to do", "To Do "])
    adata.obs.loc[adata.obs_names[:15], "known"] += " "
    model = trained(adata, {"labels_key": "known", "unlabeled_category": "TO DO"}, 1)
    assert sorted(model.type_names) == ["B", "NK", "T"]


def test_an_unlabelled_category_that_no_cell_has_is_noticed(adata):
    with_labels(adata, ["T", "B", "NK"], ["to do"])
    adata.obs["known"] = pd.Categorical(adata.obs["known"]).add_categories("todo")
    with refused("'todo', which no cell has.*commonest values are 'to do'"):
        CplMixVI.setup_anndata(adata, labels_key="known", unlabeled_category="todo")
    with pytest.warns(UserWarning, match="'Unknown', which no cell has"):
        CplMixVI.setup_anndata(adata, labels_key="cell_type", unlabeled_category="Unknown")


def test_a_column_with_no_label_and_a_sample_called_na_are_noticed(adata):
    adata.obs["known"] = "NA"
    with pytest.warns(UserWarning, match="No cell has a label"):
        CplMixVI.setup_anndata(adata, labels_key="known")
    with pytest.warns(UserWarning, match="holds 'NA', which is read as a group"):
        CplMixVI.setup_anndata(adata, sample_key="known")
