"""One ordered pass through the data, with a result for each cell."""

from collections.abc import Callable

import numpy as np
import pandas as pd
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from scvi_cplmix._data.matrix import row_numbers
from scvi_cplmix._features.cells import Cells
from scvi_cplmix._features.reader import CellReader
from scvi_cplmix._fitted.fitted import Fitted
from scvi_cplmix._messages import warn

UNASSIGNED = -1


def per_cell(
    fitted: Fitted,
    reader: CellReader,
    indices: ArrayLike | None,
    infer: Callable[[Cells], list[Tensor]],
) -> tuple[pd.Index, list[np.ndarray]]:
    """The names of the chosen cells, and the results of `infer` for them, in their order."""
    _ = fitted.types
    positions = row_numbers(indices, reader.dataset.n_cells)
    rows, order = np.unique(positions, return_inverse=True)
    width = fitted.projection.n_features
    blank = Cells(torch.zeros(1, width), torch.zeros(1, width), torch.zeros(1))
    results = [
        np.full((len(rows), *like.shape[1:]), np.nan, np.float32)
        if like.is_floating_point()
        else np.full((len(rows), *like.shape[1:]), UNASSIGNED)
        for like in infer(blank)
    ]
    n_empty = len(rows)
    for filled, cells in reader.chunks(rows):
        n_empty -= len(filled)
        for result, part in zip(results, infer(cells) if len(filled) else [], strict=False):
            result[np.searchsorted(rows, filled)] = part.numpy()
    if n_empty and not reader.has_reported_empty_cells:
        reader.has_reported_empty_cells = True
        warn(f"{n_empty:,} cells have no counts in the model's genes, and stay unassigned.")
    in_order = np.array_equal(rows, positions)
    index = pd.Index(reader.dataset.adata.obs_names)[positions]
    return index, [result if in_order else result[order] for result in results]


def categorical(codes: np.ndarray, names: list[str]) -> pd.Categorical:
    """Labels with no unused category, since scanpy cannot rank the genes of one."""
    return pd.Categorical.from_codes(codes, pd.Index(names)).remove_unused_categories()
