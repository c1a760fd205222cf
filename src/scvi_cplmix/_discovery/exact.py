"""Reaches the number of types that the user asked for."""

import numpy as np
from sklearn.cluster import KMeans
from sklearn.mixture import GaussianMixture

from scvi_cplmix._config import MIN_TYPE_SIZE
from scvi_cplmix._discovery.consensus import Tree
from scvi_cplmix._discovery.labels import (
    compact,
    cross_table,
    drop_small,
    handed_over,
    one_hot,
    unit_rows,
)

CRUMB = 0.03
SIZE_WEIGHT = 0.15
ALIKE_ABOVE = 0.6
"""Where a merge scores this high, the tree's order means nothing."""
N_TRIALS = 4
SETTLING_RIDGE = 0.06


def cut(tree: Tree, points: np.ndarray, n_types: int, domains: bool) -> np.ndarray:
    """The type of each cell. The tree decides as far as it can."""
    natural = tree.groups_at(0)
    if natural.max() >= n_types:
        # Among domains, a thin layer beside a large one is usual.
        types = _joined(tree, natural, points, n_types, 0 if domains else SIZE_WEIGHT)
    else:
        types = _parted(tree, natural, points, n_types)
    if domains and types.any():
        types = settle(types, points)
    return divide(types, points, n_types)


def _joined(
    tree: Tree, groups: np.ndarray, points: np.ndarray, n_types: int, size_weight: float
) -> np.ndarray:
    """Dissolve groups into their siblings. In a near tie the smaller goes: less is at stake."""
    sums, sizes = one_hot(tree.labels) @ points, np.bincount(tree.labels)
    while groups.max() >= n_types:
        scores = np.full((groups.max() + 1,) * 2, -np.inf)
        np.maximum.at(scores, np.ix_(groups, groups), tree.scores)
        np.fill_diagonal(scores, -np.inf)
        gone = (scores.max(1) - size_weight * np.log(np.bincount(groups, sizes))).argmax()
        centres = unit_rows(one_hot(groups) @ sums)
        likeness = np.where(scores[gone] == scores[gone].max(), centres @ centres[gone], -2)
        groups = compact(np.where(groups == gone, likeness.argmax(), groups))
    return groups[tree.labels]


def _parted(tree: Tree, groups: np.ndarray, points: np.ndarray, n_types: int) -> np.ndarray:
    """Go down the tree for up to `n_types`, as far as its order means anything."""
    n_apart, natural = int(tree.groups_at(ALIKE_ABOVE).max()) + 1, groups[tree.labels]
    for n_groups in range(min(n_types, n_apart), n_apart + 1):
        types = tree.groups_of(n_groups)[tree.labels]
        # Within a type, the first to come off are often a few cells that no arm could place.
        shares = cross_table(types, natural) / np.bincount(natural)
        is_crumb = shares.max(1) < CRUMB * shares.max(0)[shares.argmax(1)]
        if (~is_crumb).sum() >= n_types:
            break
    by_size = np.argsort(-np.bincount(types) * ~is_crumb, kind="stable")
    return handed_over(types, points, np.sort(by_size[: min(n_types, (~is_crumb).sum())]))


def settle(labels: np.ndarray, points: np.ndarray) -> np.ndarray:
    """Move borders by fitting a Gaussian mixture with one covariance, starting from `labels`.

    Features that are averaged over a graph make clusters follow patches of tissue, not domains.
    """
    points = points.astype(float)
    n_features = points.shape[1]
    sizes = np.bincount(labels)
    centres = one_hot(labels) @ points / sizes[:, None]
    within = np.cov((points - centres[labels]).T)
    ridge = SETTLING_RIDGE * within.trace() + 1e-9
    mixture = GaussianMixture(
        len(sizes),
        covariance_type="tied",
        reg_covar=ridge,
        init_params="random_from_data",
        weights_init=sizes / sizes.sum(),
        means_init=centres,
        precisions_init=np.linalg.inv(within + ridge * np.eye(n_features)),
        random_state=0,
    )
    return drop_small(mixture.fit_predict(points), points)


def divide(labels: np.ndarray, points: np.ndarray, n_types: int) -> np.ndarray:
    """Cut the largest groups by k-means, until there are `n_types`."""
    parts = _halve_largest(labels, points, n_types)
    for label in np.unique(labels[parts != labels]):
        rows = labels == label
        names, features = np.unique(parts[rows]), points[rows]
        if len(np.unique(features, axis=0)) >= len(names):
            found = KMeans(len(names), n_init=N_TRIALS, random_state=0).fit_predict(features)
            if np.bincount(found).min() >= MIN_TYPE_SIZE:
                parts[rows] = names[found]
    return parts


def _halve_largest(labels: np.ndarray, points: np.ndarray, n_types: int) -> np.ndarray:
    """Cut the largest group across its longest axis, until there are `n_types`."""
    labels = labels.copy()
    for new in range(labels.max() + 1, n_types):
        rows = np.flatnonzero(labels == np.bincount(labels).argmax())
        centred = points[rows] - points[rows].mean(0)
        position = centred @ np.linalg.eigh(centred.T @ centred)[1][:, -1]
        labels[rows[np.argsort(position)[len(rows) // 2 :]]] = new
    return labels
