"""Decides which groups of cells are one type.

Labels are arrays of integers from 0 up, one for each cell.
"""

from typing import NamedTuple

import numpy as np
from scipy import sparse

from scvi_cplmix._partition.gaps import GAP_BELOW, Points, bridge_density

MERGE_ABOVE = 1.35
ALIKE_ABOVE = 2.5
CONFUSION_WEIGHT = 2.0
WEIGHT_ACROSS_GAP = 0.6
MIN_LINK_SHARE = 0.003
MAIN_NEIGHBOUR_SHARE = 0.8
FLAT_AT_BORDER = 0.83
FLAT_OVERALL = 0.9
FLAT_ANYWHERE = 0.92
WIDE_BORDER = 0.03
LINK_WEIGHT = 4.0
SHORT_BORDER = 0.02


class Merge(NamedTuple):
    """One step in merging: `absorbed` joins `kept`."""

    kept: int
    absorbed: int
    score: float


class _Borders:
    """What lies between each pair of groups, kept up to date as groups merge.

    Gaps are measured once, between the groups as given, and averaged along the border of merged
    ones. Measured anew, the gap to a large, mixed group would blur, and that group would swallow
    its neighbours one by one.
    """

    def __init__(
        self, labels: np.ndarray, cells: Points, links: np.ndarray, confusions: np.ndarray
    ):
        self.labels, self.cells = labels.copy(), cells
        self.links, self.confusions = links.astype(float), (confusions + confusions.T).astype(float)
        touching = _share(links) > MIN_LINK_SHARE
        self.length = self.links * touching
        self.bridged = self.length * bridge_densities(labels, cells, touching)
        self.short_border = SHORT_BORDER * self.links.sum(1).mean() + 1e-9
        directions = unit_rows(sums_by_label(labels, cells))
        self.similarity = directions @ directions.T
        self.open = np.triu(np.ones(links.shape, bool), 1)

    def next_merge(self, threshold: float, *, join_gradients: bool) -> Merge:
        """The pair with the best score, or the closest pair if no score reaches `threshold`."""
        bridge = self.bridged / self.length.clip(1)
        # Copies blur close types, so where the cells show a gap the arms' confusion counts less.
        confused = _share(self.confusions) * np.where(bridge < GAP_BELOW, WEIGHT_ACROSS_GAP, 1)
        score = bridge + CONFUSION_WEIGHT * (_share(self.links) + confused)
        if join_gradients and score[self.open].max() < threshold:
            score[self._stretches_of_a_gradient(bridge)] = threshold
        rank = score if score[self.open].max() >= threshold else self._closeness()
        pair = np.unravel_index(np.where(self.open, rank, -np.inf).argmax(), rank.shape)
        return Merge(int(pair[0]), int(pair[1]), float(score[pair]))

    def _closeness(self) -> np.ndarray:
        """Ranks groups that stay apart by default, for when fewer types are asked for."""
        # A few stray cells between two large groups are no bridge, so short borders count less.
        bridge = self.bridged / (self.length + self.short_border)
        totals = self.links.sum(1).clip(1)
        mutual = self.links / np.sqrt(np.outer(totals, totals))
        return self.similarity + bridge / 4 + LINK_WEIGHT * (_share(self.links) + 3 * mutual)

    def _stretches_of_a_gradient(self, bridge: np.ndarray) -> np.ndarray:
        """Pairs with no gap at all. The stretches of a clear gradient are seldom confused."""
        outward = self.links - np.diag(self.links.diagonal())
        chained = (_share(outward) >= MAIN_NEIGHBOUR_SHARE) & (self.length > 0) & self.open
        overall = bridge_densities(self.labels, self.cells, chained, standard_errors=1)
        # A curved gradient piles up at its ends when seen along one line, so the border counts too.
        in_chain = chained & ((overall >= FLAT_OVERALL) | (bridge >= FLAT_AT_BORDER))
        return in_chain | ((bridge >= FLAT_ANYWHERE) & (_share(self.links) >= WIDE_BORDER))

    def apply(self, merge: Merge) -> None:
        """Join two groups."""
        kept, absorbed, _ = merge
        for table in (self.links, self.confusions, self.length, self.bridged):
            table[kept] += table[absorbed]
            table[:, kept] += table[:, absorbed]
            table[absorbed] = table[:, absorbed] = 0
        # Of their closest clusters, since a long or curved group is not well told by its centre.
        self.similarity[kept] = self.similarity[:, kept] = self.similarity[[kept, absorbed]].max(0)
        self.labels[self.labels == absorbed] = kept
        self.open[absorbed] = self.open[:, absorbed] = False


def merge_order(
    labels: np.ndarray,
    cells: Points,
    links: np.ndarray,
    confusions: np.ndarray,
    threshold: float = MERGE_ABOVE,
) -> list[Merge]:
    """Merge groups down to one, those first that no gap parts and that are easily confused.

    `links` counts the neighbour graph's edges between groups, and `confusions` the arms' votes.
    All merges that reach `threshold` come first.
    """
    borders, merges, within_types = _Borders(labels, cells, links, confusions), [], True
    while borders.open.any():
        merges.append(borders.next_merge(threshold, join_gradients=within_types))
        borders.apply(merges[-1])
        within_types &= merges[-1].score >= threshold
    return merges


def count_above(merges: list[Merge], threshold: float) -> int:
    """The number of groups left when merging stops at the first score below `threshold`."""
    return 1 + len(merges) - int(np.cumprod([m.score >= threshold for m in merges]).sum())


def count_up_to(merges: list[Merge], n_types: int) -> int:
    """The number of groups to leave if `n_types` are wanted. It is less where no border guides.

    Where types overlap, one group swallows all clusters, and the last ones left are no types.
    """
    n_apart = count_above(merges, MERGE_ABOVE)
    undone = [merge.score for merge in merges[::-1][n_apart - 1 : n_types - 1]]
    return n_apart if undone and np.median(undone) >= ALIKE_ABOVE else n_types


def apply_merges(labels: np.ndarray, merges: list[Merge], n_types: int) -> np.ndarray:
    """Follow `merges` until `n_types` groups are left."""
    group = np.arange(len(merges) + 1)
    for merge in merges[: max(len(group) - n_types, 0)]:
        group[group == merge.absorbed] = merge.kept
    return np.unique(group, return_inverse=True)[1][labels]


def bridge_densities(
    labels: np.ndarray, cells: Points, wanted: np.ndarray, standard_errors: float = 0
) -> np.ndarray:
    """:func:`bridge_density` of each wanted pair of groups, and 0 elsewhere."""
    wanted = np.triu(wanted | wanted.T, 1)
    groups = {k: cells.take(labels == k) for k in np.flatnonzero(wanted.any(0) | wanted.any(1))}
    table = np.zeros(wanted.shape)
    for a, b in zip(*np.nonzero(wanted), strict=True):
        table[a, b] = table[b, a] = bridge_density(groups[a], groups[b], standard_errors)
    return table


def links_between(labels: np.ndarray, graph: sparse.csr_array) -> np.ndarray:
    """The number of edges from each group to each."""
    edges = graph.tocoo()
    return cross_table(labels[edges.row], labels[edges.col], labels.max() + 1)


def cross_table(first: np.ndarray, second: np.ndarray, n_types: int) -> np.ndarray:
    """How often each pair of labels occurs."""
    pairs = (first * n_types + second).ravel()
    return np.bincount(pairs, minlength=n_types**2).reshape(n_types, n_types)


def sums_by_label(labels: np.ndarray, cells: Points) -> np.ndarray:
    """The sum of each group's features."""
    membership = sparse.csr_array((np.ones(len(labels)), (labels, np.arange(len(labels)))))
    return membership @ cells.features


def unit_rows(rows: np.ndarray) -> np.ndarray:
    """The direction of each row."""
    return rows / np.linalg.norm(rows, axis=1, keepdims=True).clip(1e-12)


def _share(counts: np.ndarray) -> np.ndarray:
    """Each count as a share of the smaller of the two groups' totals."""
    totals = counts.sum(1).clip(1)
    return counts / np.minimum.outer(totals, totals)
