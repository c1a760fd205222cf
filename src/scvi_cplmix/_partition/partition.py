"""From a neighbour graph to clusters, and from clusters to types."""

import math
from dataclasses import dataclass

import numpy as np
from scipy import sparse

from scvi_cplmix._partition import merging, splitting
from scvi_cplmix._partition.gaps import Points
from scvi_cplmix._seeding import seeded

SPARE_CLUSTERS = 1.3


@dataclass
class Partition:
    """The type of each training cell, and how the types were reached."""

    labels: np.ndarray
    merge_scores: list[float]
    n_types_wanted: int = 0


@seeded(0)
def start(graph: sparse.csr_array, points: Points, n_types: int | None, at_most: int) -> np.ndarray:
    """Clusters that are finer than types."""
    at_least = min(math.ceil(SPARE_CLUSTERS * (n_types or 0)), at_most)
    return splitting.clusters(graph, points, at_least, at_most)


@seeded(0)
def revise(
    clusters: np.ndarray,
    voted: np.ndarray,
    graph: sparse.csr_array,
    points: Points,
    n_types: int | None,
    max_types: int,
    *,
    domains: bool,
) -> Partition:
    """Merge, split and drop clusters. `voted` counts how often the arms confuse them."""
    labels = splitting.drop_small(clusters, points)
    overlap = merging.cross_table(clusters, labels, len(voted))[:, : labels.max() + 1]
    moved = overlap / overlap.sum(1, keepdims=True).clip(1)
    links = merging.links_between(labels, graph)
    merges = merging.merge_order(labels, points, links, moved.T @ voted @ moved)
    scores = [merge.score for merge in merges]
    if n_types:
        labels = merging.apply_merges(labels, merges, merging.count_up_to(merges, n_types))
        if domains and labels.any():
            labels = splitting.settle(labels, points)
        return Partition(splitting.divide(labels, points, n_types), scores)
    labels = merging.apply_merges(labels, merges, merging.count_above(merges, merging.MERGE_ABOVE))
    labels = splitting.split_at_gaps(labels, points, splitting.SPLIT_TYPES_BELOW)
    n_wanted = int(labels.max()) + 1
    if n_wanted > max_types:
        links = merging.links_between(labels, graph)
        labels = merging.apply_merges(
            labels, merging.merge_order(labels, points, links, links), max_types
        )
    return Partition(labels, scores, n_wanted)
