"""One ordered pass through the data, with a result for each cell."""

from collections.abc import Callable

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from torch import Tensor

from scvi_cplmix._data.selection import row_numbers
from scvi_cplmix._features.cells import Cells
from scvi_cplmix._features.reader import CellReader
from scvi_cplmix._fitted.fitted import Fitted
from scvi_cplmix._messages import warn
from scvi_cplmix._taxonomy.levels import NO_TYPE


def per_chunk(
    fitted: Fitted,
    reader: CellReader,
    indices: ArrayLike | None,
    infer: Callable[[np.ndarray, Cells, Tensor], list[Tensor]],
    without_rna: Callable[[Tensor], list[Tensor]] | None = None,
) -> tuple[pd.Index, list[np.ndarray]]:
    """The names of the chosen cells, and the results of `infer` for them, in their order.

    `infer` takes the rows, features and counts of a chunk. `without_rna` gives the first few
    results for cells that have only other modalities, from their probabilities of the leaves.
    """
    _ = fitted.types
    positions = row_numbers(indices, reader.dataset.names)
    rows, order = np.unique(positions, return_inverse=True)
    results = [
        np.full((len(rows), *like.shape[1:]), np.nan, np.float32)
        if like.is_floating_point()
        else np.full((len(rows), *like.shape[1:]), NO_TYPE)
        for like in infer(np.zeros(1, int), *reader.blank(1))
    ]
    is_empty = np.ones(len(rows), bool)
    for filled, cells, counts in reader.chunks(rows):
        places = np.searchsorted(rows, filled)
        is_empty[places] = False
        for result, part in zip(
            results, infer(filled, cells, counts) if len(filled) else [], strict=False
        ):
            result[places] = part.numpy()
    if reader.evidence is not None:
        elsewhere = is_empty & reader.evidence[rows].any(1).numpy()
        is_empty &= ~elsewhere
        if without_rna is not None and elsewhere.any():
            for result, part in zip(
                results,
                without_rna(fitted.leaves_without_rna(reader.evidence[rows[elsewhere]])),
                strict=False,
            ):
                result[elsewhere] = part.numpy()
    if (n_empty := is_empty.sum()) and not reader.has_reported_empty_cells:
        reader.has_reported_empty_cells = True
        warn(f"{n_empty:,} cells have no counts in the model's genes, and stay unassigned.")
    in_order = np.array_equal(rows, positions)
    index = reader.dataset.names[positions]
    return index, [result if in_order else result[order] for result in results]


def per_cell_with_counts(
    fitted: Fitted,
    reader: CellReader,
    indices: ArrayLike | None,
    infer: Callable[[Cells, Tensor], list[Tensor]],
    without_rna: Callable[[Tensor], list[Tensor]] | None = None,
) -> tuple[pd.Index, list[np.ndarray]]:
    """The same, for results that do not depend on the cells' rows."""
    return per_chunk(fitted, reader, indices, lambda _, *chunk: infer(*chunk), without_rna)


def per_cell(
    fitted: Fitted,
    reader: CellReader,
    indices: ArrayLike | None,
    infer: Callable[[Cells], list[Tensor]],
    without_rna: Callable[[Tensor], list[Tensor]] | None = None,
) -> tuple[pd.Index, list[np.ndarray]]:
    """The same, for results that follow from the features alone."""
    return per_cell_with_counts(fitted, reader, indices, lambda cells, _: infer(cells), without_rna)


def categorical(codes: np.ndarray, names: list[str]) -> pd.Categorical:
    """Labels with no unused category, since scanpy cannot rank the genes of one."""
    return pd.Categorical.from_codes(codes, pd.Index(names)).remove_unused_categories()
