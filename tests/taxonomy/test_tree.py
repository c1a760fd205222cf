"""The tree as a table, as a graph of gradients, and in scanpy."""

import io

import anndata
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import scanpy as sc
from scipy import sparse
from scipy.cluster import hierarchy
from scipy.spatial.distance import squareform
from sklearn.metrics import adjusted_rand_score

from scvi_cplmix import datasets
from tests.helpers import main_type, small, trained, with_matrix


def test_the_table_is_a_tree_whose_cuts_are_the_levels(families):
    tree = families.get_type_tree()
    assert tree["parent"].iloc[0] == ""
    assert tree["n_cells"].iloc[0] == 1200
    of_children = tree[1:].groupby("parent")["n_cells"].agg(["sum", "size"])
    assert (of_children["sum"] == tree.loc[of_children.index, "n_cells"]).all()
    assert (of_children["size"] == 2).all()
    assert tree["stability"].between(0, 1).all()
    for level in ("coarse", "default", "fine"):
        sizes = families.get_cell_type_assignments(level=level).value_counts()
        assert tree[tree[level]].set_index("name")["n_cells"].to_dict() == sizes.to_dict()


def test_the_top_of_the_tree_parts_the_planted_families(families):
    family = families.adata.obs["cell_type"].cat.codes // 5
    assert adjusted_rand_score(family, families.get_cell_type_assignments(level=2)) == 1
    tree = families.get_type_tree()
    top = tree[tree["parent"] == tree.index[0]]
    assert (top["stability"] > 0.95).all()
    assert set(top["separation"]) == set(tree.query("default")["separation"]) == {"gap"}


def test_parting_genes_are_above_the_siblings_and_no_others(adata):
    counts, truth = adata.X.toarray(), adata.obs["cell_type"].cat.codes.to_numpy()
    counts[:, :3] = 50 * np.eye(3)[truth]
    model = trained(with_matrix(adata, counts), max_steps=1)
    genes = model.get_type_tree().set_index("name")["parting_genes"]
    for k in range(3):
        assert genes[main_type(model, truth == k)].split(", ")[0] == f"gene{k}"


def test_every_method_with_a_level_takes_a_number(families):
    adata = families.adata.copy()
    adata.obs["group"] = np.arange(1200) % 2
    names = list(families.get_cell_type_assignments(level=4).cat.categories)
    assert len(names) == 4
    assert list(families.get_type_report(level=4).index) == names
    assert list(families.get_markers(level=4, as_dict=True)) == names
    assert list(families.get_type_connectivity(level=4)) == names
    assert list(families.differential_abundance("group", adata, level=4).index) == names
    assert set(families.differential_state("group", adata, level=4).index.unique(0)) == set(names)
    genes = families.differential_expression(adata, "group", cell_type=names[0], level=4)
    assert len(genes) == 2 * adata.n_vars


def test_the_parts_of_a_gradient_are_called_so_and_survive_a_csv_file():
    model = trained(datasets.simulate(1500, 300, 1, state_strength=0.8), max_steps=1)
    fine = model.get_cell_type_assignments(level="fine")
    assert set(model.get_type_tree()["separation"][1:]) == {"gradient"}
    assert list(pd.read_csv(io.StringIO(fine.to_csv(index=False)))["cplmix"]) == list(fine)


def test_connectivity_joins_the_neighbouring_stretches_of_a_gradient():
    adata = small(n_cells=1200, n_types=2, proportions=[5, 1], state_strength=0.6)
    model = trained(adata, max_steps=1, n_types=4)
    model.annotate(adata)
    apart = main_type(model, adata.obs["cell_type"] == "type 1")
    along = adata.obs.groupby("cplmix", observed=True)["state"].mean().drop(apart).sort_values()
    first, middle, last = along.index
    bridges = model.get_type_connectivity()
    np.testing.assert_array_equal(bridges, bridges.T)
    assert (bridges.loc[middle, [first, last]] > 0.5).all()
    assert bridges.loc[first, last] < 0.5
    assert bridges[apart].max() < 0.2
    adata.uns["paga"] = {"connectivities": sparse.csr_matrix(bridges), "groups": "cplmix"}
    sc.pl.paga(adata, threshold=0.5, show=False)
    assert len(adata.uns["paga"]["pos"]) == 4
    plt.close("all")


def test_scanpy_draws_our_tree_also_of_some_types(families, tmp_path):
    order = [families.type_names[k] for k in hierarchy.leaves_list(families.get_taxonomy())]
    labels = families.get_cell_type_assignments()
    some = families.adata[~labels.isin(order[::3])].copy()
    families.annotate(some)
    some.write_h5ad(tmp_path / "some.h5ad")
    some = anndata.read_h5ad(tmp_path / "some.h5ad")
    stored = some.uns["dendrogram_cplmix"]
    kept = some.obs["cplmix"].cat.categories
    heights = pd.DataFrame(
        cophenetic(families.get_taxonomy()),
        families.type_names,
        families.type_names,
    )
    np.testing.assert_allclose(cophenetic(stored["linkage"]), heights.loc[kept, kept])
    for key in ("cplmix", "cplmix_fine"):
        axes = sc.pl.dotplot(some, ["gene0"], key, dendrogram=True, show=False)["mainplot_ax"]
        drawn = [label.get_text() for label in axes.get_yticklabels()]
        assert drawn == list(some.uns[f"dendrogram_{key}"]["categories_ordered"])
    assert some.uns["dendrogram_cplmix"] is stored
    plt.close("all")


def cophenetic(linkage):
    return squareform(hierarchy.cophenet(linkage))
