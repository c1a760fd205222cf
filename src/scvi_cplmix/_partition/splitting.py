"""Cuts cells into groups: the first clusters, and the parts of a group that hides several types."""

import numpy as np
import torch
from scipy import sparse
from sklearn.cluster import KMeans
from sklearn.mixture import GaussianMixture

from scvi_cplmix._config import MIN_TYPE_SIZE
from scvi_cplmix._partition import merging
from scvi_cplmix._partition.gaps import Points
from scvi_cplmix._partition.neighbours import leiden, nearest_neighbours, shared_neighbour_graph

CLUSTER_RESOLUTION = 2.0
N_TRIALS = 4
N_LOCAL_AXES = 10
MIN_SPLIT_SIZE = 40
SPLIT_CLUSTERS_BELOW = 0.7
SPLIT_TYPES_BELOW = 0.55  # stricter, since no merge follows to mend a wrong cut
SETTLING_RIDGE = 0.06


def clusters(graph: sparse.csr_array, cells: Points, at_least: int, at_most: int) -> np.ndarray:
    """Cut the neighbour graph into pieces that are finer than types."""
    labels = drop_small(leiden(graph, CLUSTER_RESOLUTION, N_TRIALS), cells)
    for resolution in CLUSTER_RESOLUTION * 1.5 ** np.arange(1, 6):
        if labels.max() + 1 >= at_least:
            break
        labels = max(labels, drop_small(leiden(graph, resolution, N_TRIALS), cells), key=np.max)
    return drop_small(split_at_gaps(labels, cells, SPLIT_CLUSTERS_BELOW), cells, at_most)


def split_at_gaps(labels: np.ndarray, cells: Points, threshold: float) -> np.ndarray:
    """Part each group wherever its pieces' merge score is below `threshold`."""
    result, n_found = np.empty_like(labels), 0
    for label in range(labels.max() + 1):
        rows = np.flatnonzero(labels == label)
        is_large = len(rows) >= MIN_SPLIT_SIZE
        parts = _parts(cells.take(rows), threshold) if is_large else np.zeros_like(rows)
        result[rows] = n_found + parts
        n_found += parts.max() + 1
    return result


def _parts(members: Points, threshold: float) -> np.ndarray:
    # Close siblings differ along a few axes, which the noise of all others hides from the graph.
    centred = members.features - members.features.mean(0)
    local = centred @ _main_axes(centred, N_LOCAL_AXES)
    graph = shared_neighbour_graph(nearest_neighbours(torch.from_numpy(local).float()))
    pieces = drop_small(leiden(graph, 1.0), members)
    links = merging.links_between(pieces, graph)
    merges = merging.merge_order(pieces, members, links, np.zeros_like(links), threshold)
    return merging.apply_merges(pieces, merges, merging.count_above(merges, threshold))


def drop_small(labels: np.ndarray, cells: Points, at_most: int | None = None) -> np.ndarray:
    """Hand the cells of tiny groups, and of all but the largest `at_most`, to the nearest other."""
    sizes = np.bincount(labels)
    kept = np.argsort(-sizes, kind="stable")[: max((sizes >= MIN_TYPE_SIZE).sum(), 1)][:at_most]
    renumbered = np.full(len(sizes), -1)
    renumbered[kept] = np.arange(len(kept))
    result = renumbered[labels]
    homeless = result < 0
    directions = merging.unit_rows(merging.sums_by_label(labels, cells)[kept])
    result[homeless] = (cells.features[homeless] @ directions.T).argmax(1)
    return result


def settle(labels: np.ndarray, cells: Points) -> np.ndarray:
    """Move borders by fitting a Gaussian mixture with one covariance, starting from `labels`.

    Features that are averaged over a graph make clusters follow patches of tissue, not domains.
    """
    n_features = cells.features.shape[1]
    sizes = np.bincount(labels)
    centres = merging.sums_by_label(labels, cells) / sizes[:, None]
    within = np.cov((cells.features - centres[labels]).T)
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
    return drop_small(mixture.fit_predict(cells.features), cells)


def divide(labels: np.ndarray, cells: Points, n_types: int) -> np.ndarray:
    """Cut the largest groups by k-means, until there are `n_types`."""
    parts = _halve_largest(labels, cells, n_types)
    for label in np.unique(labels[parts != labels]):
        rows = labels == label
        names, features = np.unique(parts[rows]), cells.features[rows]
        if len(np.unique(features, axis=0)) >= len(names):
            found = KMeans(len(names), n_init=N_TRIALS, random_state=0).fit_predict(features)
            if np.bincount(found).min() >= MIN_TYPE_SIZE:
                parts[rows] = names[found]
    return parts


def _halve_largest(labels: np.ndarray, cells: Points, n_types: int) -> np.ndarray:
    """Cut the largest group across its longest axis, until there are `n_types`."""
    labels = labels.copy()
    for new in range(labels.max() + 1, n_types):
        rows = np.flatnonzero(labels == np.bincount(labels).argmax())
        centred = cells.features[rows] - cells.features[rows].mean(0)
        position = centred @ _main_axes(centred, 1)[:, 0]
        labels[rows[np.argsort(position)[len(rows) // 2 :]]] = new
    return labels


def _main_axes(centred: np.ndarray, n_axes: int) -> np.ndarray:
    return np.linalg.eigh(centred.T @ centred)[1][:, -n_axes:]
