"""Makes a tree, and adds to one the types that are found later."""

from collections.abc import Iterable
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from scvi_cplmix._discovery.consensus import linkage
from scvi_cplmix._taxonomy import levels
from scvi_cplmix._taxonomy.tree import Node, Tree

WITHIN_TYPES = 0.1
"""A factor on the heights below the types, which keeps them under those above in a dendrogram."""


class Sapling(NamedTuple):
    """A type that is to join a tree."""

    number: int
    label: str
    stability: float
    leaf_stability: np.ndarray
    distances: np.ndarray
    """Between its leaves."""

    @classmethod
    def plain(cls, number: int, label: str) -> "Sapling":
        """A type that is its own leaf, and that no arms have judged."""
        return cls(number, label, np.nan, np.zeros(1), np.zeros((1, 1)))


class Growth:
    """Adds nodes to a tree, or makes a new one. New leaves follow the old, type by type."""

    def __init__(self, tree: Tree):
        self.tree = tree
        self.nodes = dict(tree.nodes)
        self.leaves = list(tree.leaves)
        self.n_ids = tree.n_ids

    def add_type(self, sapling: Sapling) -> str:
        """A type with its leaves, which hangs nowhere yet."""
        node = f"t{sapling.number}"
        if len(sapling.leaf_stability) == 1:
            self.nodes[node] = Node()
            self.leaves.append(node)
        else:
            leaves = [self._add(Node(stability=float(x))) for x in sapling.leaf_stability]
            self.leaves += leaves
            self.link(leaves, linkage(WITHIN_TYPES * sapling.distances), node)
        # A later type's number may be the colour of a leaf by now.
        colour = self._next_number() if self.tree.nodes else sapling.number
        self.update(node, is_type=True, was_type=True, label=sapling.label, colour=colour)
        self.update(node, stability=float(sapling.stability))
        return node

    def link(self, nodes: list[str], merges: np.ndarray, root: str | None = None) -> list[str]:
        """Join nodes as scipy's `merges` say, and return the joins. The last gets the id `root`."""
        joined = list(nodes)
        for first, second, height, n_nodes in merges:
            parent = self._add(Node(height=float(height)), root if n_nodes == len(nodes) else None)
            for child in (joined[int(first)], joined[int(second)]):
                self.update(child, parent=parent)
            joined.append(parent)
        return joined[len(nodes) :]

    def hang_beside(self, node: str, sibling: str, height: float) -> None:
        """Give both a new parent in the sibling's place, at no more than the old one's height."""
        above = self.nodes[sibling].parent
        if above is not None:
            height = min(height, self.nodes[above].height)
        parent = self._add(Node(above, height))
        for child in (node, sibling):
            self.update(child, parent=parent)

    def update(self, node: str, **changes: object) -> None:
        """Change some fields of a node."""
        self.nodes[node] = replace(self.nodes[node], **changes)  # type: ignore[arg-type]

    def result(self) -> Tree:
        """The tree as it stands."""
        return replace(self.tree, nodes=dict(self.nodes), leaves=self.leaves[:], n_ids=self.n_ids)

    def _add(self, node: Node, name: str | None = None) -> str:
        if name is None:
            node = replace(node, colour=self._next_number())
            name = f"n{node.colour}"
        self.nodes[name] = node
        return name

    def _next_number(self) -> int:
        self.n_ids += 1
        return self.n_ids - 1


def planted(types: list[Sapling], distances: np.ndarray, class_height: float) -> Tree:
    """A tree over some types, given the `distances` between them."""
    growth = Growth(Tree({}, [], class_height, n_ids=len(types)))
    growth.link([growth.add_type(sapling) for sapling in types], linkage(distances))
    return with_class_labels(growth.result())


def with_class_labels(tree: Tree) -> Tree:
    """The classes get numbers. One of a single type goes by that type's name."""
    growth = Growth(tree)
    groups = [node for node in levels.classes(tree) if not tree.nodes[node].is_type]
    for number, node in enumerate(groups):
        growth.update(node, label=f"class {number}")
    return growth.result()


def with_parts(tree: Tree, whole: str, parts: list[Sapling], distances: np.ndarray) -> Tree:
    """A type becomes a group of new ones, which join each other before any other."""
    place = tree.nodes[whole]
    inside = {node for node in tree.nodes if whole in tree.lineage(node)}
    rest = replace(
        tree,
        nodes={node: value for node, value in tree.nodes.items() if node not in inside},
        leaves=[leaf for leaf in tree.leaves if leaf not in inside],
        given={node: name for node, name in tree.given.items() if node not in inside - {whole}},
    )
    ceiling = tree.class_height
    if place.parent is not None:
        ceiling = min(ceiling, tree.nodes[place.parent].height)
    growth = Growth(rest)
    nodes = [growth.add_type(part) for part in parts]
    scale = min(0.99 * ceiling / max(distances.max(), 1e-9), 1)
    growth.link(nodes, linkage(scale * distances), whole)
    growth.nodes[whole] = replace(place, height=growth.nodes[whole].height)
    growth.update(whole, is_type=False, was_type=False, is_join=False)
    growth.update(nodes[0], colour=place.colour)
    return growth.result()


def with_new_class(tree: Tree, near_leaf: int) -> Tree:
    """With one more type, beside the class of a leaf. So all classes stay as they are."""
    number = tree.next_type_number
    (label,) = unused([str(number)], tree.names.values())
    coarse = levels.cut(tree, "coarse")
    sibling = coarse.nodes[coarse.of_leaf[near_leaf]]
    growth = Growth(tree)
    node = growth.add_type(Sapling.plain(number, label))
    growth.hang_beside(node, sibling, 1.01 * tree.class_height)
    return growth.result()


def unused(labels: Iterable[str], taken: Iterable[str]) -> list[str]:
    """The labels, with a mark on any that is taken. A user's name may look like ours."""
    taken = set(taken)
    marked = []
    for label in labels:
        while label in taken:
            label += "'"
        marked.append(label)
    return marked
