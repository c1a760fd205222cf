"""What a further modality adds to the partition, as far as it earns it."""

import numpy as np
import torch
from scipy.sparse.csgraph import connected_components
from torch import Tensor

from scvi_cplmix._discovery import gaps
from scvi_cplmix._discovery.labels import compact, cross_table, handed_over
from scvi_cplmix._discovery.neighbours import nearest_neighbours

STANDARD_ERRORS = 4
WEIGHT = 0.16
"""Of an axis that the RNA predicts perfectly, beside all of the RNA's features."""
MIN_PART, MIN_PART_SHARE = 20, 0.1
CLEAR_GAP = 0.35


def shared_axes(rna: Tensor, own: Tensor) -> Tensor:
    """The modality's features on the axes along which a cell resembles its neighbours in RNA.

    Each is weighted by that correlation, less chance. A modality of other cells gets no axes.
    """
    neighbours, own = nearest_neighbours(rna), own - own.mean(0)
    covariance, with_neighbours = own.T @ own / len(own), own.T @ own[neighbours].mean(1) / len(own)
    variances, axes = torch.linalg.eigh(
        covariance + (0.05 * covariance.diagonal().mean() + 1e-9) * torch.eye(own.shape[1])
    )
    whitening = axes / variances.sqrt()
    correlations, directions = torch.linalg.eigh(
        whitening.T @ (with_neighbours + with_neighbours.T) @ whitening / 2
    )
    earned = correlations - STANDARD_ERRORS * ((own.shape[1] + 1) / neighbours.numel()) ** 0.5
    return (
        (own @ whitening @ directions * earned)[:, earned > 0]
        * WEIGHT
        * rna.square().sum(1).mean().sqrt()
    )


def filled_in(values: Tensor, present: np.ndarray, rna: Tensor) -> Tensor:
    """For all cells. One that lacks the modality borrows from the most similar that has it."""
    directions, source = (
        torch.nn.functional.normalize(rna, dim=1),
        torch.from_numpy(present.cumsum() - 1),
    )
    known = directions[present]
    for rows in torch.from_numpy(np.flatnonzero(~present)).split(1024):
        source[rows] = (directions[rows] @ known.T).argmax(1)
    return values[source]


def divided(types: np.ndarray, own_types: np.ndarray, own: Tensor) -> np.ndarray:
    """Cut each type where the modality's own arms found two types with a clear gap between them."""
    points, parts = gaps.softened(own), np.zeros_like(types)
    for k, sizes in enumerate(cross_table(types, own_types)):
        large, rows = (
            np.flatnonzero(sizes >= max(MIN_PART, MIN_PART_SHARE * sizes.sum())),
            types == k,
        )
        if len(large) > 1:
            inside = handed_over(own_types[rows], points[rows], large)
            is_bridged = (
                gaps.bridge_densities(points[rows], inside, np.ones((len(large),) * 2, bool))
                >= CLEAR_GAP
            )
            parts[rows] = connected_components(is_bridged, directed=False)[1][inside]
    return compact(types * (parts.max() + 1) + parts)
