"""What each state axis of a type stands for."""

import numpy as np
import pandas as pd
import torch

from scvi_cplmix._analysis import states
from scvi_cplmix._analysis.per_cell import per_cell
from scvi_cplmix._analysis.sums import log_normalised
from scvi_cplmix._config import whole_number
from scvi_cplmix._features.reader import CellReader
from scvi_cplmix._fitted.fitted import Fitted
from scvi_cplmix._messages import InputError

TRAVERSAL = np.linspace(-2, 2, 21).round(1)


def table(fitted: Fitted, reader: CellReader) -> pd.DataFrame:
    """One row for each type and axis."""
    types, posterior = states.posterior(fitted, reader, None)
    positions, groups = (
        states.positions(fitted, types, posterior),
        fitted.types.default.of_cells(types),
    )
    _, (log_depth,) = per_cell(fitted, reader, None, lambda cells: [cells.log_depth])
    tables = {}
    for group, name in enumerate(fitted.types.names):
        axes, inside = states.axes_of(fitted, group), groups == group
        tables[name] = pd.DataFrame(
            {
                "variance_explained": axes.variance_explained.numpy(),
                "depth_correlation": _correlation(positions[inside], log_depth[inside]),
                "used": axes.used.numpy(),
            }
        )
    return pd.concat(tables, names=["type", "axis"])


def genes(fitted: Fitted, reader: CellReader, cell_type: str, axis: int) -> pd.DataFrame:
    """All genes, ranked by how closely they follow the axis."""
    rows, position = _along(fitted, reader, cell_type, axis)
    position = (position - position.mean()) / max(position.std(), 1e-12)
    moments = np.zeros((3, len(reader.dataset.genes.names)))
    for wanted, counts in reader.dataset.all_genes(rows):
        values = log_normalised(counts)
        on_axis = position[np.searchsorted(rows, wanted)]
        moments += values.sum(0), values.power(2).sum(0), on_axis @ values
    mean, mean_square, slope = moments / len(rows)
    spread = np.sqrt((mean_square - mean**2).clip(1e-12))
    table = pd.DataFrame(
        {"correlation": slope / spread, "slope": slope},
        reader.dataset.genes.names.rename("gene"),
    )
    table["symbol"] = reader.dataset.genes.symbols.to_numpy()
    return table.sort_values("correlation", key=np.abs, ascending=False, kind="stable")


def traversal(fitted: Fitted, cell_type: str, axis: int) -> pd.DataFrame:
    """Decoded expression along the axis."""
    axes = states.axes_of(fitted, fitted.types.position(cell_type))
    step = axes.steps[_axis(fitted, axis)]
    path = axes.centre + torch.from_numpy(TRAVERSAL).float()[:, None] * step
    decoded = fitted.projection.to_expression(path).numpy()
    return pd.DataFrame(decoded, pd.Index(TRAVERSAL, name="position"), fitted.schema.genes)


def expression(fitted: Fitted, reader: CellReader, cell_type: str, axis: int) -> pd.DataFrame:
    """Observed expression of the type's cells, by their position on the axis."""
    rows, position = _along(fitted, reader, cell_type, axis)
    parts = [fitted.projection.expression(c, reader.missing) for _, c in reader.count_chunks(rows)]
    index = pd.Index(position, name="position")
    return pd.DataFrame(torch.cat(parts).numpy(), index, fitted.schema.genes)


def _axis(fitted: Fitted, axis: int) -> int:
    return whole_number("axis", axis, 0, fitted.settings.n_states - 1)


def _along(
    fitted: Fitted, reader: CellReader, cell_type: str, axis: int
) -> tuple[np.ndarray, np.ndarray]:
    """The rows of a type's cells, and their positions on an axis."""
    group, axis = fitted.types.position(cell_type), _axis(fitted, axis)
    types, posterior = states.posterior(fitted, reader, None)
    rows = np.flatnonzero(fitted.types.default.of_cells(types) == group)
    if not len(rows):
        raise InputError(f"These data hold no cells of type {cell_type!r}.")
    return rows, states.positions(fitted, types[rows], posterior[rows])[:, axis].astype(float)


def _correlation(columns: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Pearson's r of each column with `values`; 0 where either is constant."""
    if len(values) < 2:
        return np.full(columns.shape[1], np.nan)
    columns, values = columns - columns.mean(0), values - values.mean()
    return values @ columns / (np.linalg.norm(columns, axis=0) * np.linalg.norm(values) + 1e-12)
