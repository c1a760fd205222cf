"""Whether a gap or a gradient parts two clusters."""

import numpy as np
import torch
from torch import Tensor

from scvi_cplmix._discovery.labels import one_hot

GAP_BELOW = 0.5
SOFTENING = 0.5
SHRINKAGE = 0.3
BANDWIDTH = 0.15
STATIONS = np.linspace(0, 1, 21, dtype=np.float32)


def softened(type_features: Tensor, softening: float = SOFTENING) -> np.ndarray:
    """Nearly the direction of each cell, since length says more about depth than about type."""
    features = type_features.cpu().numpy()
    length = np.linalg.norm(features, axis=1, keepdims=True)
    # Scaling to unit length would tear a gap into a gradient that runs through the origin.
    return features / np.hypot(length, softening * np.median(length) + 1e-9)


def lifted(features: Tensor) -> Tensor:
    """With one more, constant, coordinate. By cosine alone, a gradient is torn at the origin."""
    height = SOFTENING * features.norm(dim=1).median()
    return torch.cat([features, height.expand(len(features), 1)], 1)


def bridge_densities(features: np.ndarray, labels: np.ndarray, wanted: np.ndarray) -> np.ndarray:
    """For each wanted pair of clusters, the lowest density between them over the lower peak.

    Near 0 a gap parts the two, and at 1 a gradient joins them. Density is measured along their
    shrunken Fisher discriminant. Pairs that are not wanted get 0.
    """
    sizes = np.bincount(labels, minlength=len(wanted))
    means = one_hot(labels, len(wanted)) @ features / sizes.clip(1)[:, None].astype(np.float32)
    residuals = features - means[labels]
    scatter = (residuals.T @ residuals).astype(float)
    scatter += (SHRINKAGE * scatter.diagonal().mean() + 1e-9) * np.eye(len(scatter))
    precision = np.linalg.inv(scatter).astype(np.float32)
    scores = features @ (precision @ means.T)
    # A cell is left out of its own mean. In many dimensions, any two small groups would show a gap.
    leverage = ((residuals @ precision) * residuals).sum(1)
    scores[np.arange(len(labels)), labels] -= leverage / (sizes[labels] - 1).clip(1)
    by_cluster = np.split(scores[labels.argsort(kind="stable")], sizes.cumsum()[:-1])
    table = np.zeros(wanted.shape)
    for a, b in zip(*np.nonzero(np.triu(wanted | wanted.T, 1)), strict=True):
        table[a, b] = table[b, a] = dip(
            *(by_cluster[k][:, b] - by_cluster[k][:, a] for k in (a, b))
        )
    return table


def dip(first: np.ndarray, second: np.ndarray) -> float:
    """The bridge density of two groups, from their positions on an axis from one to the other."""
    start, end = (np.partition(side, len(side) // 2)[len(side) // 2] for side in (first, second))
    if end <= start:
        return 1.0
    positions = (np.concatenate([first, second]) - start) / (end - start)
    density = np.exp(-0.5 * np.square((positions[:, None] - STATIONS) / BANDWIDTH)).sum(0) + 0.5
    peak = np.minimum(np.maximum.accumulate(density), np.maximum.accumulate(density[::-1])[::-1])
    return float((density / peak).min())
