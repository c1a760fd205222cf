"""An edit changes what it names, and nothing else."""

import warnings
from collections import Counter
from contextlib import suppress
from copy import deepcopy

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from scvi_cplmix import CplMixVI, InputError
from scvi_cplmix._taxonomy import edits, levels
from scvi_cplmix._taxonomy.growth import Sapling, planted
from tests.helpers import main_type, refused, small, trained, with_matrix

NAMES = ["A", "B", "3", "class 0", "0_a", "t1", "Tumor_1"]


def nodes_of(model):
    """From each id to the node's name, stability, colour and cells."""
    tree = model.get_type_tree()
    fine = model.get_cell_type_assignments(level="fine")
    cells = {node: set() for node in tree.index}
    for node, name in tree.query("fine")["name"].items():
        while node:
            cells[node] |= set(fine.index[fine == name])
            node = tree.loc[node, "parent"]
    colours = tree["name"].map(model.type_colors).where(tree["default"])
    table = tree[["name", "default", "stability"]].assign(colour=colours, cells=pd.Series(cells))
    assert (table["cells"].map(len) == tree["n_cells"]).all()
    return table


def random_edit(model, nodes, rng):
    """Make one, and return the cells that it may touch."""
    types = nodes[nodes["default"]]
    kind, name = rng.choice(["rename", "merge", "drop", "split"]), str(rng.choice(NAMES))
    chosen = (nodes if kind == "rename" else types).sample(1 + (kind == "merge"), random_state=rng)
    if kind == "rename":
        model.rename_types({chosen.index[0]: name})
        chosen = pd.concat([chosen, types[types["name"] == name]])
    elif kind == "merge":
        model.merge_types(chosen["name"], name)
    elif kind == "drop":
        model.drop_types(chosen["name"])
    else:
        model.split_type(chosen["name"].iloc[0], 2)
    return set().union(*chosen["cells"])


@pytest.mark.parametrize("seed", range(3))
def test_random_edits_saves_and_loads_leave_every_other_node_as_it_was(editable, tmp_path, seed):
    model, rng = editable, np.random.default_rng(seed)
    before = nodes_of(model)
    for step in range(10):
        touched = set()
        with suppress(InputError):
            touched = random_edit(model, before, rng)
        if rng.random() < 0.4:
            model.save(tmp_path / str(step))
            model = CplMixVI.load(tmp_path / str(step), model.adata)
        after = nodes_of(model)
        others = before.index[before["cells"].map(touched.isdisjoint)]
        pd.testing.assert_frame_equal(before.loc[others], after.loc[others])
        n_groups = int(rng.integers(1, model.get_type_tree()["fine"].sum() + 1))
        assert model.get_cell_type_assignments(level=n_groups).nunique() == n_groups
        assert len(model.get_taxonomy()) == len(model.type_names) - 1
        before = after
    assert set(before["name"]) & set(NAMES) - {"3", "class 0", "0_a"}


def test_any_node_can_be_named_and_fine_types_follow_their_type(editable):
    tree = editable.get_type_tree()
    part = tree.query("fine and not default")["name"].iloc[0]
    whole = part.partition("_")[0]
    halves = editable.get_cell_type_assignments(level=2)
    editable.rename_types({halves.iloc[0]: "Lymphoid", whole: "T", f"{whole}_b": "Treg"})
    assert list(editable.get_cell_type_assignments(level=2) == "Lymphoid") == list(
        halves == halves.iloc[0]
    )
    assert {"T_a", "Treg"} < set(editable.get_cell_type_assignments(level="fine"))
    with refused("two separate groups"):
        editable.rename_types({"Treg": next(x for x in editable.type_names if x != "T")})
    with refused("only a part of the type 'T'"):
        editable.drop_types("Treg")


def test_merged_types_can_be_parted_again(editable):
    before = editable.get_type_tree()
    labels = editable.get_cell_type_assignments().astype(str)
    editable.merge_types(["7", "2", "9"], "joined")
    merged = editable.get_cell_type_assignments().astype(str)
    assert (merged == labels.replace(dict.fromkeys("729", "joined"))).all()
    pair = [np.flatnonzero(labels == name)[0] for name in "27"]
    near = np.flatnonzero(labels == "2")[:2]
    apart, together = editable.get_pair_distances([pair, near])
    assert together < apart < np.inf
    editable.rename_types({"7": "7", "2": "2", "9": "9"})
    pd.testing.assert_frame_equal(editable.get_type_tree(), before)


def test_a_split_is_undone_by_merging_its_node(editable):
    before = editable.get_cell_type_assignments()
    editable.split_type("4", 2)
    editable.merge_types("4", "4")
    assert list(editable.get_cell_type_assignments()) == list(before)


def test_renaming_a_type_or_its_class_revives_no_other(editable):
    editable.rename_types({"3": "B"})
    editable.drop_types("B")
    is_junk = editable.get_cell_type_assignments().isna()
    editable.rename_types({"1": "B"})
    editable.rename_types({"B": "B cell", editable.get_type_tree().index[0]: "All"})
    assert editable.get_cell_type_assignments().isna().equals(is_junk)


@pytest.fixture(scope="module")
def two_kinds_of_b():
    adata = small(n_cells=400, n_types=4)
    counts, truth = adata.X.toarray(), adata.obs["cell_type"].cat.codes.to_numpy()
    counts[:, :3] = 30 * np.array([[1, 0, 0], [1, 0, 0], [0, 1, 0], [0, 0, 1]])[truth]
    model = trained(with_matrix(adata, counts), max_steps=1)
    model.rename_types({main_type(model, truth == 3): "Tumor_1"})
    return model


@pytest.mark.parametrize(("merge", "names"), [(False, {"B_0", "B_1"}), (True, {"B"})])
def test_markers_keep_types_apart_and_spare_given_names(two_kinds_of_b, merge, names):
    model = deepcopy(two_kinds_of_b)
    model.name_types({"B": "gene0", "T": "gene1", "Basal": "gene2"}, merge=merge)
    assert set(model.type_names) == {"T", "Tumor_1", *names}


def test_a_split_keeps_to_the_ceiling():
    model = trained(small(n_cells=600, n_types=6), max_steps=1, n_types=2, max_types=3)
    with refused("would pass the model's `max_types` of 3"):
        model.split_type("0", 3)
    with warnings.catch_warnings(action="ignore"):
        model.split_type("0")
    assert len(model.type_names) == 3
    with refused("would pass"):
        model.split_type("1")


def test_a_merge_keeps_the_nodes_and_names_beneath_it(editable):
    halves = editable.get_cell_type_assignments(level=2)
    labels = editable.get_cell_type_assignments()
    first, second = (list(labels[halves == half].unique()) for half in halves.cat.categories)
    editable.merge_types(first[:2], "T")
    editable.rename_types({halves.cat.categories[1]: "Myeloid"})
    before = nodes_of(editable)
    editable.merge_types(["T", "Myeloid"], "X")
    after = nodes_of(editable)
    is_inside = before["cells"].map(set(labels.index[labels.isin(first[:2] + second)]).issuperset)
    assert before.loc[is_inside, "cells"].equals(after.loc[before.index[is_inside], "cells"])
    assert {"T", "Myeloid"} < set(editable.get_cell_type_assignments(level=len(first)))


def test_a_name_that_could_mean_two_nodes_is_refused(editable):
    with refused("two separate groups"):
        editable.rename_types(
            {"0": editable.get_type_tree().query("fine and not default")["name"].iloc[0]}
        )
    editable.rename_types({"0": "t1"})
    with refused("name of node 't0', and the id of '1'"):
        editable.drop_types("t1")


@settings(max_examples=300)
@given(
    st.lists(st.tuples(st.sampled_from("mrd"), st.sets(st.integers(0, 7), min_size=1)), max_size=8)
)
def test_any_merges_renamings_and_drops_give_the_types_of_a_plain_model(steps):
    positions = np.random.default_rng(0).random(8)
    saplings = [Sapling.plain(k, str(k)) for k in range(8)]
    tree = planted(saplings, np.abs(positions[:, None] - positions), 0.2)
    name_of, dropped = {k: str(k) for k in range(8)}, set()
    for step, (kind, chosen) in enumerate(steps):
        name, ids = f"name {step}", [f"t{k}" for k in chosen]
        with suppress(InputError):
            if kind == "m":
                tree = edits.merged(tree, ids, name)
                name_of |= dict.fromkeys(chosen - dropped, name)
            elif kind == "d":
                tree = edits.without(tree, ids)
                dropped |= chosen
            else:
                tree = edits.renamed(tree, dict.fromkeys(chosen, name))
                name_of |= dict.fromkeys(chosen, name)
                dropped -= chosen
        level = levels.cut(tree, "default")
        found = {k: level.names[place] for k, place in enumerate(level.of_leaf) if place >= 0}
        assert found == {k: name for k, name in name_of.items() if k not in dropped}
        assert max(Counter(node.parent for node in tree.nodes.values()).values()) <= 2
        assert len(tree.children[None]) == 1
        assert all(len(levels.cut(tree, n).names) == n for n in range(1, len(found) + 1))
