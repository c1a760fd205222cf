"""The tree: its three levels, its other cuts, and the arms' support."""

import itertools

import numpy as np
import pandas as pd
import pytest
from scipy.cluster.hierarchy import cophenet
from scipy.spatial.distance import squareform

from scvi_cplmix import datasets
from tests.helpers import main_type, refused, trained


@pytest.fixture(scope="module")
def blood():
    return trained(datasets.pbmc(), max_steps=5)


def is_nested(coarse, fine):
    return (pd.crosstab(fine, coarse).gt(0).sum(axis=1) == 1).all()


def test_the_levels_are_nested_and_annotate_writes_them():
    adata = datasets.simulate(1200, 300, 6, hierarchy=True, type_strength=0.8)
    model = trained(adata, max_steps=1)
    levels = [model.get_cell_type_assignments(level=x) for x in ("coarse", "default", "fine")]
    assert levels[0].nunique() < levels[1].nunique() < levels[2].nunique()
    assert all(is_nested(*pair) for pair in itertools.pairwise(levels))
    assert (levels[2].str.partition("_")[0] == levels[1].astype(str)).all()
    model.annotate(adata)
    for key, labels in zip(("cplmix_coarse", "cplmix", "cplmix_fine"), levels, strict=True):
        assert (adata.obs[key] == labels).all()
        assert len(set(adata.uns[f"{key}_colors"])) == labels.nunique()


def test_every_cut_down_to_the_leaves_is_nested(blood):
    n_fine = blood.get_cell_type_assignments(level="fine").nunique()
    cuts = [blood.get_cell_type_assignments(n_types=n) for n in range(1, n_fine + 1)]
    assert [cut.nunique() for cut in cuts] == list(range(1, n_fine + 1))
    assert all(is_nested(*pair) for pair in itertools.pairwise(cuts))
    np.testing.assert_allclose(
        blood.get_cell_type_assignments(soft=True, level="fine").sum(axis=1), 1, atol=1e-5
    )


def test_the_tree_joins_each_lineage_before_it_joins_others(blood):
    heights = pd.DataFrame(
        squareform(cophenet(blood.get_taxonomy())), blood.type_names, blood.type_names
    )
    t_cells, monocytes, dendritic, b_cells = (
        main_type(blood, blood.adata.obs["cell_type"] == name)
        for name in ("CD4+/CD25 T Reg", "CD14+ Monocyte", "Dendritic", "CD19+ B")
    )
    assert heights.loc[monocytes, dendritic] < heights.loc[monocytes, [t_cells, b_cells]].min()


def test_fine_types_of_a_gradient_are_called_stretches_and_are_less_stable(model):
    graded = trained(datasets.simulate(1500, 300, 1, state_strength=0.8), max_steps=1)
    report = graded.get_type_report(level="fine")
    assert graded.type_names == ["0"]
    assert len(report) > 1
    assert set(report["separation"]) == {"gradient"}
    # The arms all cut an even gradient near its middle, so only the separation gives it away.
    assert report["stability"].max() < 0.99 < model.get_type_report()["stability"].min()


def test_bad_levels_are_refused(model):
    with refused("`level` is one of"):
        model.get_cell_type_assignments(level="finest")
    with refused("not both"):
        model.get_cell_type_assignments(level="fine", n_types=2)


def test_codes_fitted_to_the_cells_do_not_turn_real_gradients_into_gaps(blood):
    truth = blood.adata.obs["cell_type"]
    t_cells = main_type(blood, truth == "CD4+/CD25 T Reg")
    killers = blood.get_cell_type_assignments(level="fine")[truth == "CD56+ NK"].mode()[0]
    report = blood.get_type_report(level="fine").drop(killers)
    among = report[report.index.str.startswith(f"{t_cells}_") & (report["nearest_type"] != killers)]
    assert len(among) > 1
    assert set(among["separation"]) == {"gradient"}
