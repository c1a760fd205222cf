"""Turns the table of leaves of formats 1 and 2 into a tree, with the same groups at each level."""

from dataclasses import asdict, replace
from typing import Any

import numpy as np
import pandas as pd

from scvi_cplmix._discovery.consensus import linkage
from scvi_cplmix._discovery.labels import one_hot
from scvi_cplmix._taxonomy import growth, levels
from scvi_cplmix._taxonomy.growth import Growth, Sapling
from scvi_cplmix._taxonomy.merging import as_one_type
from scvi_cplmix._taxonomy.tree import Tree

OUR_NAMES = r"\d+(_\d+)+'*"
"""Those of the parts of a numbered type. Whether "Tumor_1" came from a split was not recorded."""


def to_tree(catalogue: dict[str, Any]) -> None:
    """Replace the table's columns in a saved catalogue."""
    leaves = pd.DataFrame({key: catalogue.pop(key) for key in ("leaf_names", "ids", "dropped")})
    leaves["name"] = leaves["leaf_names"].map(str)
    leaves["node"] = "t" + leaves["ids"].astype(str)
    leaves["size"] = catalogue["summaries"]["sizes"].clamp_min(1).numpy()
    leaves[list(levels.LEVELS)] = catalogue.pop("stability").numpy()
    distances = catalogue.pop("distances").double().numpy()
    grown = Growth(Tree({}, [], catalogue.pop("coarse_height"), int(leaves["ids"].max()) + 1))
    given = _add_types(grown, leaves, distances)
    joined = _link_types(grown, leaves, distances)
    dropped = leaves.loc[leaves["dropped"], "node"].unique().tolist()
    tree = replace(grown.result(), given=given, dropped=dropped)
    for name, nodes in joined.items():
        others = {node: old for node, old in tree.given.items() if node not in nodes}
        tree = as_one_type(replace(tree, given=others), nodes, name)
    catalogue["tree"] = asdict(_with_classes(tree, leaves))


def _add_types(grown: Growth, leaves: pd.DataFrame, distances: np.ndarray) -> dict[str, str]:
    """Each with its leaves, in their old order. Returns the names that the user gave."""
    given = {}
    is_ours = leaves["name"].str.fullmatch(OUR_NAMES)
    is_ours |= leaves["name"].str.rstrip("'") == leaves["ids"].astype(str)
    for node, own in leaves.groupby("node", sort=False):
        number, name = int(own["ids"].iloc[0]), own["name"].iloc[0]
        if not is_ours[own.index[0]]:
            given[node] = name
        stability = np.average(own["default"], weights=own["size"])
        within = distances[np.ix_(own.index, own.index)]
        label = str(number) if node in given else name
        grown.add_type(Sapling(number, label, stability, own["fine"].to_numpy(), within))
    added = leaves.groupby("node", sort=False).ngroup().to_numpy().argsort(kind="stable")
    grown.leaves = [grown.leaves[k] for k in added.argsort()]
    return given


def _link_types(grown: Growth, leaves: pd.DataFrame, distances: np.ndarray) -> dict[str, list[str]]:
    """The first type of each name stands for all. Returns the names that have several."""
    kept = leaves[~leaves["dropped"]]
    weights = one_hot(pd.factorize(kept["name"])[0]).toarray() * kept["size"].to_numpy()
    weights /= weights.sum(1, keepdims=True)
    of_name = kept.groupby("name", sort=False)["node"].unique()
    hosts = [nodes[0] for nodes in of_name]
    to_hosts = distances[:, kept.index] @ weights.T
    grown.link(hosts, linkage(weights @ to_hosts[kept.index]))
    for row, node in leaves["node"].drop_duplicates().items():
        if node not in hosts:
            # At this height, no node that is left with one child can pass for a class.
            grown.hang_beside(node, hosts[to_hosts[row].argmin()], grown.tree.class_height)
    return {name: list(nodes) for name, nodes in of_name.items() if len(nodes) > 1}


def _with_classes(tree: Tree, leaves: pd.DataFrame) -> Tree:
    grown = Growth(growth.with_class_labels(tree))
    for node in set(levels.classes(tree)) - set(tree.types):
        own = leaves.loc[tree.rows[node]]
        grown.update(node, stability=float(np.average(own["coarse"], weights=own["size"])))
    return grown.result()
