"""The type of each cell."""

import numpy as np
import pandas as pd
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from scvi_cplmix._analysis.per_cell import categorical, per_cell
from scvi_cplmix._discovery.labels import unit_rows
from scvi_cplmix._features.cells import Cells
from scvi_cplmix._features.reader import CellReader
from scvi_cplmix._fitted.fitted import Fitted
from scvi_cplmix._taxonomy.catalogue import Catalogue
from scvi_cplmix._taxonomy.levels import NO_TYPE, Level


def assignments(
    fitted: Fitted, reader: CellReader, indices: ArrayLike | None, level: Level, soft: bool
) -> pd.Series | pd.DataFrame:
    """Labels, or with `soft` their probabilities."""

    def infer(cells: Cells) -> list[Tensor]:
        if not soft:
            return [fitted.groups(cells, level)]
        leaves, of_leaves = fitted.leaves_and_probabilities(cells, level)
        return [probabilities(of_leaves, leaves, level)]

    def without_rna(of_leaves: Tensor) -> list[Tensor]:
        return [
            probabilities(of_leaves, of_leaves.argmax(1), level)
            if soft
            else level.of_leaf[of_leaves.argmax(1)]
        ]

    index, (result,) = per_cell(fitted, reader, indices, infer, without_rna)
    if soft:
        return pd.DataFrame(result, index, level.names)
    return pd.Series(categorical(result, level.names), index, name="cplmix")


def probabilities(of_leaves: Tensor, leaves: Tensor, level: Level) -> Tensor:
    """Cells by names. The cells of dropped types are NaN."""
    weights = level.sums(of_leaves.T).T
    return (weights / weights.sum(1, keepdim=True)).where(
        level.of_leaf[leaves, None] != NO_TYPE, torch.nan
    )


def types_of(fitted: Fitted, reader: CellReader, level: Level) -> np.ndarray:
    """The place of each cell's type among the level's names. Cells without RNA have none."""
    return per_cell(fitted, reader, None, lambda cells: [fitted.groups(cells, level)])[1][0]


def leaves_of(fitted: Fitted, reader: CellReader) -> np.ndarray:
    """The leaf of each cell that has any modality."""
    return per_cell(
        fitted, reader, None, lambda cells: [fitted.leaves(cells)], lambda p: [p.argmax(1)]
    )[1][0]


def nearest_types(catalogue: Catalogue, level: Level) -> np.ndarray:
    """Each type's most similar other type. A lone type is its own."""
    directions = unit_rows(
        level.means(catalogue.summaries.centres, catalogue.summaries.sizes).numpy()
    )
    return (directions @ directions.T - 3 * np.eye(len(directions))).argmax(1)
