"""Measures how far batches are shifted, from the populations that they share.

Within one population, a batch effect cannot be told from another mix of subtypes. What tells them
apart is that a batch effect recurs in distant populations. So a batch moves only if it does.
"""

from typing import NamedTuple

import numpy as np

N_POPULATIONS = 16
CELLS_PER_POPULATION = 16
N_ANCHORS = 12
"""Every batch is compared with this many of the largest."""
CELLS_FOR_A_VOTE = 5
"""Populations count nearly alike once they hold this many, or a large one would decide."""
DISTANT = 0.5
"""The squared distance between two populations, over the variance within one."""
SLACK = 0.25
"""Slices of one population lie this close, so each of them may match."""
ALIKE = 0.6
"""How well the way from one population to another must agree in two batches."""
RECURRING = 0.25
"""The share of the deviations between two batches that must recur."""
MIN_EXPLAINED, CLEARLY_EXPLAINED = 0.15, 1.3
"""The spread of the matched populations, over the variance within one."""
N_ROUNDS = 5


class Populations(NamedTuple):
    """Clusters of each batch, found without a look at any other. Some rows are empty."""

    sizes: np.ndarray
    """Batches by populations."""
    means: np.ndarray
    variance: float
    """Of a cell around the mean of its population, summed over features."""

    @classmethod
    def of(cls, x: np.ndarray, members: list[np.ndarray]) -> "Populations":
        """From the rows of each batch."""
        sizes = np.zeros((len(members), N_POPULATIONS), np.float32)
        means, scatter = np.zeros((*sizes.shape, x.shape[1]), np.float32), 0.0
        for batch, rows in enumerate(members):
            if len(rows):
                membership = _k_means(x[rows])
                sizes[batch] = membership.sum(0)
                means[batch] = membership.T @ x[rows] / sizes[batch, :, None].clip(1)
                scatter += np.square(x[rows] - membership @ means[batch]).sum()
        return cls(sizes, means, float(scatter / max((sizes - 1).clip(0).sum(), 1)) + 1e-9)


def _k_means(x: np.ndarray) -> np.ndarray:
    """One-hot clusters. They start from cells far apart, so that rare populations get one."""
    unit = x / np.linalg.norm(x, axis=1, keepdims=True).clip(1e-9)
    similarity = (unit @ unit.mean(0))[None]
    for _ in range(min(len(x) // CELLS_PER_POPULATION, N_POPULATIONS - 1)):
        similarity = np.vstack([similarity, unit @ unit[similarity.max(0).argmin()]])
    for _ in range(N_ROUNDS):
        membership = np.eye(N_POPULATIONS, dtype=np.float32)[similarity.argmax(0)]
        sums = membership.T @ unit
        similarity = sums @ unit.T / np.linalg.norm(sums, axis=1, keepdims=True).clip(1e-9)
    return membership


class Comparison(NamedTuple):
    """Each batch against one other."""

    shift: np.ndarray
    weight: np.ndarray
    """From 0 to 1. A batch that lies on the other already has a weight, and a shift of 0."""
    is_clear: np.ndarray


def against(own: Populations, other: np.ndarray, other_sizes: np.ndarray) -> Comparison:
    """Match each batch's populations with the `other` ones, and see what the matches share."""
    shift = np.zeros_like(own.means[:, 0])
    for _ in range(2):
        partner, is_mutual = _mutual_nearest(
            own.means - shift[:, None], own.sizes, other, other_sizes, own.variance
        )
        shared = own.sizes * other_sizes[partner] / (own.sizes + other_sizes[partner] + 1e-9)
        votes, matched = is_mutual * shared / (shared + CELLS_FOR_A_VOTE), other[partner]
        deviations = own.means - matched
        contrast, own_contrast = _contrasts(matched, matched), _contrasts(own.means, own.means)
        remoteness = (np.minimum(contrast, own_contrast) / own.variance - DISTANT).clip(0)
        pairs = votes[:, :, None] * votes[:, None] * remoteness
        # Two tissues differ by a common amount too, but their populations are not arranged alike.
        alike = pairs * (_contrasts(own.means, matched) > ALIKE * (contrast + own_contrast) / 2)
        shift = spatial_median(deviations, alike.sum(2))
    n_pairs, squares = pairs.sum((1, 2)) + 1e-9, np.square(deviations).sum(-1)
    recurring = (alike * (deviations @ deviations.mT)).sum((1, 2)) / n_pairs
    shares = own.sizes / own.sizes.sum(1, keepdims=True).clip(1)
    explained = (shares[:, None] @ ((alike > 0) * own_contrast) @ shares[..., None])[:, 0, 0]
    is_shifted = recurring > RECURRING * (pairs.sum(2) * squares).sum(1) / n_pairs
    is_shifted &= explained > MIN_EXPLAINED * own.variance
    excess = squares - own.variance / shared.clip(0.5)
    overlaps = (votes * excess).sum(1) < RECURRING * own.variance * votes.sum(1)
    evidence = np.where(is_shifted, alike.sum((1, 2)), overlaps)
    is_clear = ~is_shifted | (explained > CLEARLY_EXPLAINED * own.variance)
    return Comparison(shift * is_shifted[:, None], evidence / (1 + evidence), is_clear)


def among_batches(own: Populations) -> tuple[np.ndarray, np.ndarray]:
    """The shifts that best fit all comparisons, and a mask of the batches that had none."""
    sizes = own.sizes.sum(1)
    anchors = np.argsort(-sizes, kind="stable")[:N_ANCHORS]
    found = [against(own, own.means[anchor], own.sizes[anchor]) for anchor in anchors]
    shifts, evidence, is_clear = (np.stack(parts) for parts in zip(*found, strict=True))
    evidence[np.arange(len(anchors)), anchors] = 0
    # Among many comparisons, some find a faint shift by chance. A real one shows in most.
    is_shifted = shifts.any(2)
    is_usual = (is_shifted.mean(0) >= 0.5) | (is_shifted.mean(1, keepdims=True) >= 0.5)
    evidence *= is_clear | is_usual
    weights, pull = np.zeros((len(sizes), len(sizes))), np.einsum("ab,abf->bf", evidence, shifts)
    weights[anchors] = evidence
    pull[anchors] -= np.einsum("ab,abf->af", evidence, shifts)
    weights += weights.T
    # The small ridge lets large batches stay, and batches with no comparison stay at 0.
    ridge = 1e-3 * (sizes + 1) / sizes.max()
    shifts = np.linalg.solve(np.diag(weights.sum(1) + ridge) - weights, pull)
    return shifts.astype(np.float32), weights.sum(1) < 0.01


def _mutual_nearest(
    own: np.ndarray, sizes: np.ndarray, other: np.ndarray, other_sizes: np.ndarray, variance: float
) -> tuple[np.ndarray, np.ndarray]:
    """Each population's nearest other, and whether it has no clearly nearer one in return."""
    distance = np.square(own).sum(-1)[..., None] + np.square(other).sum(-1) - 2 * own @ other.T
    distance[(sizes[..., None] == 0) | (other_sizes == 0)] = np.inf
    partner = distance.argmin(2)
    return partner, distance.min(2) <= np.take_along_axis(
        distance.min(1), partner, 1
    ) + SLACK * variance


def _contrasts(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """⟨a_k − a_l, b_k − b_l⟩ for each pair of populations."""
    products = a @ b.mT
    own = products.diagonal(0, 1, 2)
    return own[:, :, None] + own[:, None] - products - products.mT


def spatial_median(points: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """By Weiszfeld's algorithm. A type that was matched with the wrong one hardly moves it."""
    pull = weights
    for _ in range(N_ROUNDS):
        median = (pull[:, None] @ points)[:, 0] / (pull.sum(1, keepdims=True) + 1e-9)
        pull = weights / (np.linalg.norm(points - median[:, None], axis=-1) + 1e-6)
    return median
