"""The tree as a table, and as scanpy's dendrogram."""

from typing import Any

import numpy as np
import pandas as pd
from scipy.cluster import hierarchy

from scvi_cplmix._analysis import connectivity, labels
from scvi_cplmix._analysis.connectivity import Points
from scvi_cplmix._analysis.sums import Sums
from scvi_cplmix._discovery.consensus import cosine_distances
from scvi_cplmix._features.reader import CellReader
from scvi_cplmix._fitted.fitted import Fitted
from scvi_cplmix._taxonomy import levels
from scvi_cplmix._taxonomy.catalogue import Catalogue
from scvi_cplmix._taxonomy.levels import LEVELS, NO_TYPE, Level
from scvi_cplmix._taxonomy.tree import Tree


def table(fitted: Fitted, reader: CellReader) -> pd.DataFrame:
    """One row for each node. A node is followed by all that lie under it."""
    types = fitted.types
    tree = types.tree
    nodes = _depth_first(tree)
    leaves = labels.leaves_of(fitted, reader)
    leaves[types.default.of_cells(leaves) == NO_TYPE] = NO_TYPE
    sizes = np.bincount(leaves[leaves != NO_TYPE], minlength=types.n_leaves)
    siblings = {node: _sibling(tree, node) for node in nodes}
    bridges = _bridges(fitted, reader, leaves, siblings)
    columns = {
        "name": [tree.names[node] for node in nodes],
        "parent": [tree.nodes[node].parent or "" for node in nodes],
        **{str(level): np.isin(nodes, types.level(level).nodes) for level in LEVELS},
        "n_cells": [sizes[tree.rows[node]].sum() for node in nodes],
        "stability": types.stability(nodes),
        "separation": connectivity.separation(bridges),
        "bridge_density": bridges,
        "parting_genes": _parting_genes(tree, reader, leaves, siblings),
    }
    return pd.DataFrame(columns, pd.Index(nodes, name="node"))


def _depth_first(tree: Tree) -> list[str]:
    order = []
    waiting = list(tree.children[None])
    while waiting:
        order.append(waiting.pop())
        waiting += reversed(tree.children[order[-1]])
    return order


def _sibling(tree: Tree, node: str) -> str | None:
    """After an edit a node may be an only child. Then it has its parent's sibling."""
    for above in tree.lineage(node):
        for other in tree.children[tree.nodes[above].parent]:
            if other != above:
                return other
    return None


def _parting_genes(
    tree: Tree, reader: CellReader, leaves: np.ndarray, siblings: dict[str, str | None]
) -> list[str]:
    sums = Sums.of(reader.dataset, leaves, len(tree.leaves))
    genes = []
    for node, sibling in siblings.items():
        others = [] if sibling is None else tree.rows[sibling]
        genes += sums.pooled(tree.rows[node]).genes_above(sums.pooled(others), reader.dataset.genes)
    return genes


def _bridges(
    fitted: Fitted, reader: CellReader, leaves: np.ndarray, siblings: dict[str, str | None]
) -> np.ndarray:
    """Between each node and its sibling: that of their most connected types, or fine types."""
    types = fitted.types
    rows, cells = reader.collect(connectivity.sample_rows(reader, types.default.of_cells(leaves)))
    points = Points.of(fitted, cells)
    cuts = types.default, types.level("fine")
    tables = [connectivity.between_groups(fitted, points, leaves[rows], x) for x in cuts]
    bridges = np.full(len(siblings), np.nan)
    for k, (node, sibling) in enumerate(siblings.items()):
        if sibling is not None:
            within = int(types.tree.type_of(sibling) not in (None, sibling))
            sides = (cuts[within].of_leaf[types.tree.rows[x]].numpy() for x in (node, sibling))
            bridges[k] = np.fmax.reduce(tables[within][np.ix_(*sides)], axis=None)
    return bridges


def dendrogram(types: Catalogue, level: Level, key: str, names: list[str]) -> dict[str, Any]:
    """What :func:`scanpy.tl.dendrogram` stores, for those `names` of a level that `obs` has."""
    place_of = {name: k for k, name in enumerate(level.names)}
    places = [place_of[name] for name in names]
    linkage = levels.linkage(types.tree, [level.nodes[k] for k in places])
    drawn = hierarchy.dendrogram(linkage, labels=names, no_plot=True)
    centres = level.means(types.summaries.centres, types.summaries.sizes)[places].numpy()
    return {
        "linkage": linkage,
        "groupby": [key],
        "categories_ordered": drawn["ivl"],
        "categories_idx_ordered": drawn["leaves"],
        "dendrogram_info": drawn,
        "correlation_matrix": 1 - cosine_distances(centres).astype(np.float32),
    }
