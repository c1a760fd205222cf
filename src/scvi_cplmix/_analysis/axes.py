"""What each state axis of a type stands for."""

import numpy as np
import pandas as pd
import torch
from scipy import sparse

from scvi_cplmix._analysis import states
from scvi_cplmix._analysis.sums import VARIANCE_FLOOR, log_normalised
from scvi_cplmix._config import whole_number
from scvi_cplmix._data.covariates import Keys, as_list
from scvi_cplmix._data.genes import Genes
from scvi_cplmix._features.dense import dense
from scvi_cplmix._features.reader import CellReader
from scvi_cplmix._fitted.fitted import Fitted
from scvi_cplmix._messages import InputError, examples
from scvi_cplmix._taxonomy.levels import NO_TYPE

CELLS_PER_TYPE = 2000
MIN_SIGNAL = 1.2
TRAVERSAL = np.linspace(-2, 2, 21).round(1)


def table(fitted: Fitted, reader: CellReader) -> pd.DataFrame:
    """One row for each type and axis."""
    leaves, posterior = states.posterior(fitted, reader, None)
    return judged(
        fitted,
        reader,
        fitted.types.default.of_cells(leaves),
        states.positions(fitted, leaves, posterior),
    )


def judged(
    fitted: Fitted, reader: CellReader, types: np.ndarray, positions: np.ndarray
) -> pd.DataFrame:
    """The same, given each cell's type and its `positions`."""
    (rows, counts, cells, _), tables = reader.sample(_sample(reader, types)), {}
    for k, name in enumerate(fitted.types.names):
        axes, inside = states.axes_of(fitted, k), np.flatnonzero(types[rows] == k)
        own, signal = positions[rows[inside]], np.zeros(len(axes.used))
        if len(inside) > 2:
            part = cells.take(torch.from_numpy(inside))
            kept = fitted.network.rna.corrected_expression(
                dense(counts[inside]),
                fitted.network.rna.offsets(part),
                reader.missing,
            )
            signal = _signal(kept.numpy(), own)
        tables[name] = pd.DataFrame(
            {
                "variance_explained": axes.variance_explained.numpy(),
                "depth_correlation": _correlation(own, cells.log_depth.numpy()[inside]),
                "signal": signal,
                "used": axes.used.numpy() & (signal > MIN_SIGNAL),
            }
        )
    return pd.concat(tables, names=["type", "axis"])


def _sample(reader: CellReader, types: np.ndarray) -> np.ndarray:
    """Distinct cells, at most `CELLS_PER_TYPE` of each type."""
    shuffled = pd.Series(types)[np.random.default_rng(0).permutation(reader.dataset.distinct_rows)]
    return np.sort(shuffled[shuffled != NO_TYPE].groupby(shuffled).head(CELLS_PER_TYPE).index)


def _signal(expression: np.ndarray, positions: np.ndarray) -> np.ndarray:
    """How closely the genes follow each axis, over the most that any axis could get from noise.

    The sum of their squared correlations is at most the top eigenvalue of their correlation
    matrix, whose limit in noise is known (Marchenko and Pastur 1967).
    """
    genes = _standardised(expression[:, expression.std(0) > 1e-6])
    correlations = _standardised(positions).T @ genes / len(genes)
    return np.square(correlations).sum(1) / (1 + np.sqrt(genes.shape[1] / (len(genes) - 1))) ** 2


def _standardised(columns: np.ndarray) -> np.ndarray:
    return (columns - columns.mean(0)) / columns.std(0).clip(1e-9)


def genes(fitted: Fitted, reader: CellReader, cell_type: str, axis: int) -> pd.DataFrame:
    """All genes, ranked by how closely they follow the axis in held-out cells.

    The axis was fitted to these very genes, so in the same cells some follow it by construction.
    So half of the cells weigh the genes, and in the other half each gene is set against the
    weighted sum of the rest.
    """
    rows, position = _along(fitted, reader, cell_type, axis)
    chosen = np.sort(np.random.default_rng(0).permutation(len(rows))[: 2 * CELLS_PER_TYPE])
    position, rows = position[chosen], rows[chosen]
    values = sparse.vstack(
        [log_normalised(counts) for _, counts in reader.dataset.all_genes(rows)], format="csr"
    ).astype(float)
    is_read = np.isin(np.arange(values.shape[1]), reader.layout.columns)
    return ranked(values, position, is_read, reader.dataset.genes)


def ranked(
    values: sparse.csr_array, position: np.ndarray, is_read: np.ndarray, features: Genes
) -> pd.DataFrame:
    """The table of :func:`genes`, for any features of which the model reads some."""
    position, n_cells = _standardised(position), len(position)
    variance = (values.power(2).mean(0) - values.mean(0) ** 2).clip(0)
    held_out = np.zeros(values.shape[1])
    for fitting in np.arange(n_cells) % 2 == [[0], [1]] if n_cells > 3 else []:
        weight = (
            _standardised(position[fitting])
            @ values[fitting]
            / fitting.sum()
            / (variance + VARIANCE_FLOOR)
            * is_read
        )
        held_out += _against_the_rest(values[~fitting], weight) / 2
    columns = {
        "correlation": held_out,
        "slope": position @ values / n_cells,
        "symbol": features.symbols.to_numpy(),
    }
    table = pd.DataFrame(columns, features.names.rename("gene"))
    return table.sort_values("correlation", key=np.abs, ascending=False, kind="stable")


def _against_the_rest(values: sparse.csr_array, weight: np.ndarray) -> np.ndarray:
    """The correlation of each gene with the weighted sum of all others."""
    score = values @ weight
    variance = (values.power(2).mean(0) - values.mean(0) ** 2).clip(0)
    with_all = (score - score.mean()) @ values / len(score)
    of_rest = score.var() - 2 * weight * with_all + weight**2 * variance
    return (with_all - weight * variance) / np.sqrt((variance * of_rest).clip(1e-12))


def traversal(fitted: Fitted, cell_type: str, axis: int) -> pd.DataFrame:
    """Decoded expression along the axis."""
    axes = states.axes_of(fitted, fitted.types.position(cell_type))
    step = axes.steps[_axis(fitted, axis)]
    path = axes.centre + torch.from_numpy(TRAVERSAL).float()[:, None] * step
    decoded = fitted.projection.to_expression(path).numpy()
    return pd.DataFrame(decoded, pd.Index(TRAVERSAL, name="position"), fitted.schema.genes)


def expression(
    fitted: Fitted, reader: CellReader, cell_type: str, axis: int, genes: Keys
) -> pd.DataFrame:
    """Observed expression of the type's cells, by their position on the axis."""
    rows, position = _along(fitted, reader, cell_type, axis)
    index, projection, columns = (
        pd.Index(position, name="position"),
        fitted.projection,
        reader.layout.columns,
    )
    if genes is None:
        parts = [
            projection.expression(counts, reader.missing) for _, counts in reader.count_chunks(rows)
        ]
        return pd.DataFrame(torch.cat(parts).cpu().numpy(), index, fitted.schema.genes)
    wanted = reader.dataset.genes.look_up(names := as_list(genes))
    if (wanted < 0).any():
        raise InputError(
            f"The data have no gene or column {examples(np.array(names)[wanted < 0])}."
        )
    scaled = [
        counts[:, wanted].toarray() / counts[:, columns[columns >= 0]].sum(1)[:, None]
        for _, counts in reader.dataset.all_genes(rows)
    ]
    return pd.DataFrame(
        np.log1p(float(projection.target) * np.concatenate(scaled)),
        index,
        reader.dataset.genes.names[wanted],
    )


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
