"""Reaches a number of types that the user asked for, where no border in the data leads to it."""

import numpy as np
from sklearn.cluster import KMeans
from sklearn.mixture import GaussianMixture

from scvi_cplmix._config import MIN_TYPE_SIZE
from scvi_cplmix._partition.labels import drop_small, one_hot

N_TRIALS = 4
SETTLING_RIDGE = 0.06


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
