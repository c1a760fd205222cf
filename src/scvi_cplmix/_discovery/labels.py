"""Small operations on labels: arrays of integers from 0 up, one for each cell."""

import numpy as np
from scipy import sparse

from scvi_cplmix._config import MIN_TYPE_SIZE


def one_hot(labels: np.ndarray, n_labels: int | None = None) -> sparse.csr_array:
    """Labels by cells."""
    entries = np.ones(len(labels), np.float32), (labels, np.arange(len(labels)))
    return sparse.csr_array(entries, shape=(n_labels or labels.max() + 1, len(labels)))


def cross_table(
    first: np.ndarray, second: np.ndarray, shape: tuple[int, int] | None = None
) -> np.ndarray:
    """How often each pair of labels occurs."""
    n_rows, n_columns = shape or (first.max() + 1, second.max() + 1)
    pairs = (first * n_columns + second).ravel()
    return np.bincount(pairs, minlength=n_rows * n_columns).reshape(n_rows, n_columns)


def compact(labels: np.ndarray) -> np.ndarray:
    """The same groups, with no number left out."""
    return np.unique(labels, return_inverse=True)[1]


def members(labels: np.ndarray) -> list[np.ndarray]:
    """The places of the cells of each label."""
    return np.split(labels.argsort(kind="stable"), np.bincount(labels).cumsum()[:-1])


def unit_rows(rows: np.ndarray) -> np.ndarray:
    """The direction of each row."""
    return rows / np.linalg.norm(rows, axis=1, keepdims=True).clip(1e-12)


def drop_small(labels: np.ndarray, features: np.ndarray) -> np.ndarray:
    """Hand the cells of tiny groups to the nearest other."""
    sizes = np.bincount(labels)
    is_kept = sizes >= min(MIN_TYPE_SIZE, int(sizes.max()))
    return handed_over(labels, features, np.flatnonzero(is_kept))


def handed_over(labels: np.ndarray, features: np.ndarray, kept: np.ndarray) -> np.ndarray:
    """Only the `kept` groups, renumbered. The cells of the others join the nearest."""
    homeless, result = ~np.isin(labels, kept), np.searchsorted(kept, labels)
    result[homeless] = (
        features[homeless] @ unit_rows((one_hot(labels) @ features)[kept]).T
    ).argmax(1)
    return result


def best_overlaps(labels: np.ndarray, other: np.ndarray) -> np.ndarray:
    """For each group of `labels`, its largest Jaccard index with a group of `other`."""
    shared = cross_table(labels, other)
    return (shared / (shared.sum(1, keepdims=True) + shared.sum(0) - shared).clip(1)).max(1)
