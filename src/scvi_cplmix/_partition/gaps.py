"""Whether a gap or a gradient parts two groups of cells."""

from typing import NamedTuple

import numpy as np

from scvi_cplmix._features.cells import Cells

GAP_BELOW = 0.5
SOFTENING = 0.5
SHRINKAGE = 0.3
PRIOR_CELLS = 50
BANDWIDTH = 0.15
N_STATIONS = 21


class Points(NamedTuple):
    """The cells on one side."""

    features: np.ndarray
    log_depth: np.ndarray

    @classmethod
    def of(cls, cells: Cells) -> "Points":
        """The features in which gaps are measured."""
        type_features = cells.type_features.cpu().double().numpy()
        length = np.linalg.norm(type_features, axis=1, keepdims=True)
        # Scaling to unit length would tear a gap into a gradient that runs through the origin.
        softened = type_features / np.hypot(length, SOFTENING * np.median(length) + 1e-9)
        return cls(softened, cells.log_depth.cpu().double().numpy())

    def take(self, rows: np.ndarray) -> "Points":
        """Some of the cells."""
        return Points(self.features[rows], self.log_depth[rows])


def bridge_density(a: Points, b: Points, standard_errors: float = 0) -> float:
    """The lowest density of cells between two groups, as a share of the lower peak beside it.

    Near 0 a gap parts the groups, and at 1 a gradient joins them. Density is measured along the
    line that best separates the two. A dip counts as far as it exceeds some `standard_errors`.
    """
    on_a, on_b = _held_out_positions(*_at_equal_depth(a, b))
    start, end = np.median(on_a), np.median(on_b)
    if end <= start:
        return 1.0
    positions = (np.concatenate([on_a, on_b]) - start) / (end - start)
    offsets = positions[:, None] - np.linspace(0, 1, N_STATIONS)
    density = np.exp(-0.5 * (offsets / BANDWIDTH) ** 2).sum(0) + 0.5
    peak = np.minimum(np.maximum.accumulate(density), np.maximum.accumulate(density[::-1])[::-1])
    # A Gaussian kernel's sum has 1/√2 of the variance of a Poisson count with its mean.
    log_error = np.sqrt((1 / density + 1 / peak) / np.sqrt(2))
    return float(min((density / peak * np.exp(standard_errors * log_error)).min(), 1))


def _at_equal_depth(a: Points, b: Points) -> tuple[np.ndarray, np.ndarray]:
    """Remove the trend with depth that the groups show within themselves."""
    depth = np.concatenate([group.log_depth - group.log_depth.mean() for group in (a, b)])
    slope = depth @ np.concatenate([a.features, b.features]) / (depth @ depth + 1)
    return a.features - np.outer(a.log_depth, slope), b.features - np.outer(b.log_depth, slope)


def _held_out_positions(a: np.ndarray, b: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each cell's score on the shrunken Fisher discriminant fitted without that cell.

    In many dimensions a discriminant finds a gap between any two small groups that it has seen.
    """
    difference = b.mean(0) - a.mean(0)
    residuals = a - a.mean(0), b - b.mean(0)
    scatter = sum(residual.T @ residual for residual in residuals)
    n_features = len(difference)
    ridge = np.trace(scatter) / n_features * (SHRINKAGE + PRIOR_CELLS / (len(a) + len(b))) + 1e-6
    precision = np.linalg.inv(scatter + ridge * np.eye(n_features))
    direction = precision @ difference

    def scores(residual: np.ndarray, side: int) -> np.ndarray:
        # Without the cell, its group's mean moves by -pull * residual and the scatter loses
        # (1 + pull) * residual²: Sherman and Morrison give the new precision.
        pull = 1 / max(len(residual) - 1, 1)
        leverage = ((residual @ precision) * residual).sum(1)
        along = residual @ direction
        cell_on_difference = (1 + pull / 2) * along + side * (difference @ direction) / 2
        cell_on_residual = (1 + pull / 2) * leverage + side * along / 2
        gain = (1 + pull) * (along - side * pull * leverage) / (1 - (1 + pull) * leverage)
        return cell_on_difference + cell_on_residual * (gain - side * pull)

    return scores(residuals[0], -1), scores(residuals[1], 1)
