"""Cuts through the tree. All of them are nested."""

import heapq
from typing import Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor

from scvi_cplmix._config import whole_number
from scvi_cplmix._features.cells import group_sums
from scvi_cplmix._messages import InputError
from scvi_cplmix._taxonomy.tree import Tree

LevelKey = Literal["coarse", "default", "fine"] | int
LEVELS: tuple[LevelKey, ...] = "coarse", "default", "fine"
NO_TYPE = -1


class Level(NamedTuple):
    """One cut through the tree."""

    nodes: list[str]
    names: list[str]
    of_leaf: Tensor
    """The place of each leaf among the nodes, or `NO_TYPE` if it was dropped."""

    def sums(self, per_leaf: Tensor) -> Tensor:
        """Add up the rows of the leaves within each node."""
        kept = self.of_leaf != NO_TYPE
        return group_sums(per_leaf[kept], self.of_leaf[kept], len(self.names))

    def means(self, per_leaf: Tensor, sizes: Tensor) -> Tensor:
        """The mean row of each node, over its cells."""
        weights = sizes.clamp_min(1)[:, None].to(per_leaf)
        return self.sums(per_leaf * weights) / self.sums(weights)

    def of_cells(self, leaves: np.ndarray) -> np.ndarray:
        """From the cells' leaves, where -1 stays -1."""
        return np.append(self.of_leaf.numpy(), NO_TYPE)[leaves]


def cut(tree: Tree, level: object) -> Level:
    """One of the `LEVELS`, or the cut that leaves this number of groups."""
    fine = [leaf for leaf in tree.leaves if leaf in tree.rows]
    named = {"default": tree.types, "coarse": classes(tree), "fine": fine}
    if isinstance(level, str):
        if level not in named:
            raise InputError(
                f"`level` is one of {', '.join(map(repr, LEVELS))}, or a number of groups, not "
                f"{level!r}."
            )
        return _level_of(tree, named[level])
    n_groups = whole_number("level", level, 1, len(fine))
    same_size = [nodes for nodes in named.values() if len(nodes) == n_groups]
    return _level_of(tree, same_size[0] if same_size else _highest(tree, n_groups))


def classes(tree: Tree) -> list[str]:
    """The nodes of the coarse level."""
    found = []
    for node in tree.types:
        above = [x for x in tree.lineage(node) if tree.nodes[x].height < tree.class_height]
        found.append(above[-1] if above else node)
    return list(dict.fromkeys(found))


def _highest(tree: Tree, n_groups: int) -> list[str]:
    """Open the highest node until there are enough, and none within a type before the rest."""

    def entry(node: str) -> tuple[bool, bool, float, str]:
        is_leaf = not tree.children[node]
        return is_leaf, tree.type_of(node) is not None, -tree.nodes[node].height, node

    front = [entry(root) for root in tree.children[None]]
    while len(front) < n_groups:
        for child in tree.children[heapq.heappop(front)[-1]]:
            heapq.heappush(front, entry(child))
    return [node for *_, node in front]


def _level_of(tree: Tree, nodes: list[str]) -> Level:
    """In the order of the types."""
    in_order = [row for node in tree.types for row in tree.rows[node]]
    rank = dict(zip(in_order, range(len(in_order)), strict=True))
    nodes = sorted(nodes, key=lambda node: min(rank[row] for row in tree.rows[node]))
    of_leaf = np.full(len(tree.leaves), NO_TYPE)
    for place, node in enumerate(nodes):
        of_leaf[tree.rows[node]] = place
    return Level(nodes, [tree.names[node] for node in nodes], torch.from_numpy(of_leaf))


def linkage(tree: Tree, nodes: list[str]) -> np.ndarray:
    """The tree above some nodes of one level, in scipy's format."""
    depth = {x: k for node in nodes for k, x in enumerate(reversed([*tree.lineage(node)]))}
    heights = dict.fromkeys(nodes, 0.0)
    above = sorted(depth.keys() - heights.keys(), key=lambda node: (-depth[node], node))
    sides = {node: [child for child in tree.children[node] if child in depth] for node in above}
    for node in above:
        heights[node] = max(tree.nodes[node].height, *(heights[child] for child in sides[node]))
    number = {node: k for k, node in enumerate(nodes)}
    sizes = dict.fromkeys(nodes, 1)
    merges: list[list[float]] = []
    for node in sorted(above, key=heights.__getitem__):
        sizes[node] = sum(sizes[child] for child in sides[node])
        joined = sorted(number[child] for child in sides[node])
        if len(joined) == 1:
            number[node] = joined[0]
        else:
            number[node] = len(nodes) + len(merges)
            merges.append([*joined, heights[node], sizes[node]])
    return np.array(merges, float).reshape(-1, 4)
