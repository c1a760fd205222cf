"""How well the arms' own trees bear out groups of cells, at whatever height."""

import numpy as np

from scvi_cplmix._discovery import consensus
from scvi_cplmix._discovery.consensus import Tree
from scvi_cplmix._discovery.labels import cross_table, one_hot


def of_groups(
    arms: list[Tree], codes: np.ndarray, leaves: np.ndarray, groups: np.ndarray
) -> np.ndarray:
    """The arms' mean of each group's best Jaccard index with any node of an arm's own tree.

    `leaves` and `codes` are those of the cells, and `groups` is a mask of groups by leaves.
    """
    if len(arms) == 1:
        return np.full(len(groups), np.nan)
    sizes = groups @ np.bincount(leaves, minlength=groups.shape[1]).astype(float)
    best = []
    for arm in arms:
        table = cross_table(arm.labels, leaves, (len(arm.scores), groups.shape[1]))
        of_nodes = _nodes(arm, codes) @ table.astype(float)
        shared = of_nodes @ groups.T
        best.append((shared / (of_nodes.sum(1)[:, None] + sizes - shared).clip(1)).max(0))
    return np.where(sizes > 0, np.mean(best, 0), np.nan)


def _nodes(arm: Tree, codes: np.ndarray) -> np.ndarray:
    """A mask of nodes by clusters: those of the arm's merges, and those above its types."""
    scores = arm.scores.clip(max=consensus.SUREST)
    types = arm.groups_at(0)
    first = np.unique(types, return_index=True)[1]
    sums = one_hot(types[arm.labels], len(first)) @ codes
    above = consensus.type_distances(scores[np.ix_(first, first)], sums)
    return np.vstack([_members(-scores), _members(above)[:, types]])


def _members(distances: np.ndarray) -> np.ndarray:
    """A mask of the nodes of an average linkage, by its rows."""
    members = list(np.eye(len(distances), dtype=bool))
    for first, second in consensus.linkage(distances)[:, :2].astype(int):
        members.append(members[first] | members[second])
    return np.array(members)
