"""What the arms agree on: the smallest groups that they share, and a tree over them."""

from typing import NamedTuple

import numpy as np
from scipy import sparse
from scipy.cluster import hierarchy
from scipy.spatial.distance import cdist, squareform

from scvi_cplmix._config import MIN_TYPE_SIZE, TypeRule
from scvi_cplmix._discovery.evidence import Evidence
from scvi_cplmix._discovery.labels import compact, cross_table, one_hot
from scvi_cplmix._discovery.merging import joining_scores

SAME_CLUSTER = 0.3
"""Clusters of different arms are one if their cells overlap by this cosine."""
SUREST = 5.0
APART = -1.5
"""Types with a lower score hardly touch, and a few stray links would decide their order."""


class Tree(NamedTuple):
    """Clusters of cells, and the score at which each pair of them falls together."""

    labels: np.ndarray
    scores: np.ndarray

    def groups_at(self, score: float) -> np.ndarray:
        """The group of each cluster, after all merges above `score`."""
        return compact((self.scores > score).argmax(1))

    def groups_of(self, n_groups: int) -> np.ndarray:
        """The group of each cluster, when at most that many are left."""
        return cut(-self.scores.clip(max=SUREST), n_groups)


def linkage(distances: np.ndarray) -> np.ndarray:
    """Average linkage of a square table, in scipy's format."""
    if len(distances) < 2:
        return np.zeros((0, 4))
    lowest = min(distances.min(), 0)  # scipy takes no negative distance
    merges = hierarchy.linkage(squareform(distances - lowest, checks=False), "average")
    return merges + np.array([0, 0, lowest, 0])


def cut(distances: np.ndarray, n_groups: int) -> np.ndarray:
    """The group of each row, when its :func:`linkage` has left that many. Cuts are nested."""
    group = np.arange(len(distances))
    for step, pair in enumerate(linkage(distances)[: max(len(group) - n_groups, 0), :2]):
        group[np.isin(group, pair)] = len(group) + step
    return compact(group)


def type_distances(scores: np.ndarray, centres: np.ndarray) -> np.ndarray:
    """How high two types join: their merge score decides if they touch, and else their codes."""
    return np.exp(-scores.clip(APART, 0)) * cosine_distances(centres)


def cosine_distances(centres: np.ndarray) -> np.ndarray:
    """Between all rows. A row of zeros is like any other."""
    return np.nan_to_num(cdist(centres, centres, "cosine")).clip(0)


def shared_clusters(arms: list[Evidence]) -> np.ndarray:
    """Group the arms' clusters by their overlap, and let the arms vote on each cell's group."""
    membership = sparse.vstack([one_hot(arm.labels) for arm in arms], format="csr")
    overlap = (membership @ membership.T).toarray()
    roots = np.sqrt(overlap.diagonal())
    merges = linkage((1 - overlap / np.outer(roots, roots)).clip(0))
    groups = (
        hierarchy.fcluster(merges, 1 - SAME_CLUSTER, "distance") - 1
        if len(merges)
        else np.zeros(1, int)
    )
    labels = compact((membership.T @ one_hot(groups).T).argmax(1))
    for _ in range(2):
        sizes = np.bincount(labels)
        kept = sizes >= min(MIN_TYPE_SIZE, int(sizes.max()))
        profiles = (one_hot(labels) @ membership.T).toarray()[kept] / sizes[kept, None]
        labels = compact((membership.T @ profiles.T.astype(np.float32)).argmax(1))
    return labels


def agree(arms: list[Evidence], labels: np.ndarray, rule: TypeRule) -> tuple[Tree, list[Tree]]:
    """The tree over the shared clusters `labels`, and each arm's own.

    Two clusters fall together at the arms' mean score for their cells. Scores are squashed first,
    so that one very sure arm cannot outvote the others.
    """
    own = [Tree(arm.labels, joining_scores(arm, rule)) for arm in arms]
    sizes, mean = np.bincount(labels).astype(float), np.zeros((labels.max() + 1,) * 2)
    for tree in own:
        shares, scores = (
            cross_table(labels, tree.labels) / sizes[:, None],
            tree.scores.clip(max=SUREST),
        )
        mean += shares @ (scores / np.hypot(1, scores)) @ shares.T / len(own)
    joined = _average_linkage(mean, sizes)
    scores = joined / np.sqrt(1 - joined**2)
    np.fill_diagonal(scores, np.inf)
    return Tree(labels, scores), own


def _average_linkage(similarity: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """The similarity at which each pair is joined. Unlike in scipy, rows weigh as their `sizes`."""
    joined, group = np.zeros_like(similarity), np.arange(len(sizes))
    np.fill_diagonal(similarity, -np.inf)
    for _ in range(len(sizes) - 1):
        kept, absorbed = pair = list(divmod(int(similarity.argmax()), len(sizes)))
        joined[np.ix_(group == kept, group == absorbed)] = similarity[kept, absorbed]
        group[group == absorbed] = kept
        similarity[kept] = similarity[:, kept] = sizes[pair] @ similarity[pair] / sizes[pair].sum()
        similarity[absorbed] = similarity[:, absorbed] = -np.inf
        sizes[kept] += sizes[absorbed]
    return joined + joined.T
