"""From the arms' partition to nodes of the tree."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from scvi_cplmix._discovery import consensus, stability
from scvi_cplmix._discovery.labels import one_hot
from scvi_cplmix._discovery.partition import Partition
from scvi_cplmix._taxonomy.growth import Growth, Sapling
from scvi_cplmix._taxonomy.tree import Tree


class Leaves(NamedTuple):
    """The leaves that hold cells in the end, in the order of their types."""

    types: np.ndarray
    """From 0 up."""
    origins: np.ndarray
    """The number of each in the partition."""
    sizes: Tensor
    centres: Tensor


def by_size(types: Tensor, sizes: Tensor) -> tuple[Tensor, np.ndarray]:
    """The order of leaves with the largest type first, and then the rank of each leaf's type."""
    types = types.unique(return_inverse=True)[1]
    rank = types.bincount(sizes).argsort(descending=True, stable=True).argsort()[types].numpy()
    order = np.lexsort((-sizes.numpy(), rank))
    return torch.from_numpy(order), rank[order]


def saplings(
    found: Partition, leaves: Leaves, first_number: int, labels: Sequence[str]
) -> tuple[list[Sapling], np.ndarray]:
    """The types with their leaves, and the distances between the types."""
    scores = found.scores[np.ix_(leaves.origins, leaves.origins)]
    of_type, of_leaf = found.stability[leaves.origins].T
    types = []
    for k, label in enumerate(labels):
        rows = np.flatnonzero(leaves.types == k)
        distances = np.exp(-scores[np.ix_(rows, rows)])
        types.append(Sapling(first_number + k, label, of_type[rows[0]], of_leaf[rows], distances))
    weights = one_hot(leaves.types).toarray() * leaves.sizes.clamp_min(1).numpy()
    weights /= weights.sum(1, keepdims=True)
    centres = weights @ leaves.centres.numpy()
    return types, consensus.type_distances(weights @ scores @ weights.T, centres)


def with_stability(
    tree: Tree, found: Partition, codes: Tensor, leaves: Tensor, earlier: Tree | None = None
) -> Tree:
    """Of the nodes between the levels, unless they are `earlier` ones. `leaves` are the cells'."""
    known = {*tree.leaves, *tree.types, *(earlier.nodes if earlier else ())}
    nodes = [node for node in tree.nodes if node not in known]
    groups = np.zeros((len(nodes), len(tree.leaves)), bool)
    for mask, node in zip(groups, nodes, strict=True):
        mask[tree.all_rows[node]] = True
    values = stability.of_groups(found.arms, codes.numpy(), leaves.numpy(), groups)
    growth = Growth(tree)
    for node, value in zip(nodes, values.tolist(), strict=True):
        growth.update(node, stability=value)
    return growth.result()
