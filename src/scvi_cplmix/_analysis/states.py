"""Each cell's state within its type."""

from collections.abc import Iterator

import numpy as np
import pandas as pd
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from scvi_cplmix._analysis.per_cell import per_cell
from scvi_cplmix._data.selection import row_numbers
from scvi_cplmix._features.cells import Cells
from scvi_cplmix._features.reader import CellReader
from scvi_cplmix._fitted.fitted import Fitted
from scvi_cplmix._graph.pooling import pooled_states
from scvi_cplmix._graph.prior import StatePrior
from scvi_cplmix._taxonomy.levels import NO_TYPE
from scvi_cplmix._taxonomy.summaries import StateAxes

CELLS_PER_BLOCK = 50_000


def state(fitted: Fitted, reader: CellReader, indices: ArrayLike | None) -> np.ndarray:
    """The :func:`positions` of the chosen cells."""
    return positions(fitted, *posterior(fitted, reader, indices))


def posterior(
    fitted: Fitted, reader: CellReader, indices: ArrayLike | None
) -> tuple[np.ndarray, np.ndarray]:
    """Each cell's leaf, and the mean and scale of its state. Linked cells pool their states."""

    def infer(cells: Cells) -> list[Tensor]:
        leaves = fitted.leaves(cells)
        return [leaves, fitted.mixture.states(cells, fitted.types.categories[leaves])]

    if not _is_pooled(fitted, reader):
        leaves, posterior = per_cell(fitted, reader, indices, infer)[1]
        return leaves, posterior
    rows = row_numbers(indices, reader.dataset.names)
    leaves, posterior = per_cell(fitted, reader, None, infer)[1]
    return leaves[rows], pooled(fitted, reader, leaves, posterior)[rows]


def pooled(
    fitted: Fitted, reader: CellReader, leaves: np.ndarray, posterior: np.ndarray
) -> np.ndarray:
    """The posterior of all cells, after linked cells have pulled on each other's means."""
    prior, own = fitted.network.graph_prior, posterior[..., 0]
    if isinstance(prior, StatePrior) and reader.layout.graph is not None:
        is_shared = prior.is_shared.cpu()[fitted.types.categories].numpy()[leaves]
        np.copyto(
            own,
            pooled_states(own, _state_spaces(fitted, leaves), reader.layout.graph),
            where=is_shared,
        )
    return posterior


def _is_pooled(fitted: Fitted, reader: CellReader) -> bool:
    return reader.layout.graph is not None and isinstance(fitted.network.graph_prior, StatePrior)


def _state_spaces(fitted: Fitted, leaves: np.ndarray) -> np.ndarray:
    """A number that cells share if their states can be compared, or `NO_TYPE`."""
    catalogue = fitted.types
    pairs = torch.stack([catalogue.categories, catalogue.default.of_leaf], 1)
    spaces = pairs.unique(dim=0, return_inverse=True)[1].where(pairs[:, 1] != NO_TYPE, NO_TYPE)
    return np.append(spaces.numpy(), NO_TYPE)[leaves]


def positions(fitted: Fitted, leaves: np.ndarray, posterior: np.ndarray) -> np.ndarray:
    """States on the fixed axes of each cell's type."""
    positions = np.full(posterior.shape[:2], np.nan, np.float32)
    for axes, rows in _blocks(fitted, fitted.types.default.of_cells(leaves)):
        categories = fitted.types.categories[torch.from_numpy(leaves[rows])]
        decoded = fitted.mixture.decode(categories, torch.from_numpy(posterior[rows, :, 0]))
        positions[rows] = axes.positions(decoded).numpy()
    return positions


def comparable(fitted: Fitted, leaves: np.ndarray, posterior: np.ndarray) -> np.ndarray:
    """The posterior, with that of a type that joins several categories moved onto its own axes."""
    types = fitted.types
    groups = types.default.of_cells(leaves)
    spaces = pd.Series(_state_spaces(fitted, leaves)).groupby(groups).transform("nunique")
    joined = np.where(spaces > 1, leaves, NO_TYPE)
    if (joined == NO_TYPE).all():
        return posterior
    mean = positions(fitted, joined, posterior)
    variance = np.zeros_like(mean)
    for axis in range(posterior.shape[1]):
        moved = posterior.copy()
        moved[:, axis, 0] += posterior[:, axis, 1]
        variance += (positions(fitted, joined, moved) - mean) ** 2
    on_own_axes = np.stack([mean, np.sqrt(variance)], -1)
    return np.where((joined == NO_TYPE)[:, None, None], posterior, on_own_axes)


def axes_of(fitted: Fitted, group: int) -> StateAxes:
    """A type's axes, each pointing towards the gene that changes most."""
    axes, decode = (
        fitted.types.summaries.state_axes(fitted.types.default.of_leaf == group),
        fitted.projection.to_expression,
    )
    return axes.oriented(decode(axes.centre + axes.steps) - decode(axes.centre - axes.steps))


def _blocks(fitted: Fitted, groups: np.ndarray) -> Iterator[tuple[StateAxes, np.ndarray]]:
    for group in np.unique(groups[groups != NO_TYPE]):
        axes, rows = axes_of(fitted, int(group)), np.flatnonzero(groups == group)
        for start in range(0, len(rows), CELLS_PER_BLOCK):
            yield axes, rows[start : start + CELLS_PER_BLOCK]
