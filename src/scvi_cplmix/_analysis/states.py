"""Each cell's state within its type."""

from collections.abc import Iterator

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from scvi_cplmix._analysis import labels
from scvi_cplmix._analysis.per_cell import UNASSIGNED, per_cell
from scvi_cplmix._data.matrix import row_numbers
from scvi_cplmix._features.cells import Cells
from scvi_cplmix._features.reader import CellReader
from scvi_cplmix._fitted.catalogue import StateAxes
from scvi_cplmix._fitted.fitted import Fitted
from scvi_cplmix._graph.pooling import pooled_states
from scvi_cplmix._graph.prior import StatePrior

CELLS_PER_BLOCK = 50_000


def state(fitted: Fitted, reader: CellReader, indices: ArrayLike | None) -> np.ndarray:
    """The :func:`positions` of the chosen cells."""
    return positions(fitted, *posterior(fitted, reader, indices))


def posterior(
    fitted: Fitted, reader: CellReader, indices: ArrayLike | None
) -> tuple[np.ndarray, np.ndarray]:
    """Each cell's type, and the mean and scale of its state. Linked cells pool their states."""

    def infer(cells: Cells) -> list[Tensor]:
        types = fitted.leaves(cells)
        return [types, fitted.mixture.states(cells, fitted.types.slots[types])]

    graph = reader.layout.graph
    if graph is None or not isinstance(fitted.network.graph_prior, StatePrior):
        types, posterior = per_cell(fitted, reader, indices, infer)[1]
        return types, posterior
    rows = row_numbers(indices, reader.dataset.n_cells)
    types, posterior = per_cell(fitted, reader, None, infer)[1]
    posterior[..., 0] = pooled_states(posterior[..., 0], types, graph)
    return types[rows], posterior[rows]


def positions(fitted: Fitted, types: np.ndarray, posterior: np.ndarray) -> np.ndarray:
    """States on the fixed axes of each cell's group."""
    positions = np.full(posterior.shape[:2], np.nan, np.float32)
    for axes, rows in _blocks(fitted, labels.types_of_leaves(fitted.types, types)):
        slots = fitted.types.slots[torch.from_numpy(types[rows])]
        decoded = fitted.mixture.decode(slots, torch.from_numpy(posterior[rows, :, 0]))
        positions[rows] = axes.positions(decoded).numpy()
    return positions


def axes_of(fitted: Fitted, group: int) -> StateAxes:
    """A type's axes, each pointing towards the gene that changes most."""
    axes, decode = fitted.types.state_axes(group), fitted.projection.to_expression
    change = decode(axes.centre + axes.steps) - decode(axes.centre - axes.steps)
    largest = change.gather(1, change.abs().argmax(1, keepdim=True))
    return axes._replace(steps=axes.steps.where(largest >= 0, -axes.steps))


def _blocks(fitted: Fitted, groups: np.ndarray) -> Iterator[tuple[StateAxes, np.ndarray]]:
    for group in np.unique(groups[groups != UNASSIGNED]):
        axes, rows = axes_of(fitted, int(group)), np.flatnonzero(groups == group)
        for start in range(0, len(rows), CELLS_PER_BLOCK):
            yield axes, rows[start : start + CELLS_PER_BLOCK]
