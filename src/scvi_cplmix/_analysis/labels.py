"""The type of each cell."""

import numpy as np
import pandas as pd
import torch
from numpy.typing import ArrayLike
from scipy.cluster import hierarchy
from torch import Tensor

from scvi_cplmix._analysis.per_cell import UNASSIGNED, categorical, per_cell
from scvi_cplmix._config import whole_number
from scvi_cplmix._features.cells import Cells, group_sums
from scvi_cplmix._features.reader import CellReader
from scvi_cplmix._fitted.catalogue import Catalogue
from scvi_cplmix._fitted.fitted import Fitted
from scvi_cplmix._partition import merging

N_NAMES_IN_LABEL = 3


def assignments(
    fitted: Fitted, reader: CellReader, indices: ArrayLike | None, soft: bool, n_types: int | None
) -> pd.Series | pd.DataFrame:
    """Labels, or with `soft` their probabilities."""
    names, coarse = _cut(fitted.types, n_types)

    def infer(cells: Cells) -> list[Tensor]:
        probabilities = fitted.probabilities(cells)
        if soft:
            return [group_sums(probabilities.T, coarse, len(names)).T]
        return [coarse[probabilities.argmax(1)]]

    index, (result,) = per_cell(fitted, reader, indices, infer)
    if soft:
        return pd.DataFrame(result, index, names)
    return pd.Series(categorical(result, names), index, name="cplmix")


def types_of(fitted: Fitted, reader: CellReader) -> np.ndarray:
    """The position of each cell's type among the names."""
    group = fitted.types.type_of_leaf

    def infer(cells: Cells) -> list[Tensor]:
        return [group[fitted.leaves(cells)]]

    return per_cell(fitted, reader, None, infer)[1][0]


def types_of_leaves(catalogue: Catalogue, types: np.ndarray) -> np.ndarray:
    """The same, from the cells' leaves."""
    return np.append(catalogue.type_of_leaf.numpy(), UNASSIGNED)[types]


def nearest_types(catalogue: Catalogue) -> np.ndarray:
    """Each group's most similar other group. A lone group is its own."""
    directions = merging.unit_rows(catalogue.type_centres().numpy())
    return (directions @ directions.T - 3 * np.eye(len(directions))).argmax(1)


def _cut(types: Catalogue, n_types: int | None) -> tuple[list[str], Tensor]:
    """The names at one level of the taxonomy, and each type's place among them."""
    names, group = types.names, types.type_of_leaf
    if n_types is None or whole_number("n_types", n_types, 1, len(names)) == len(names):
        return names, group
    branch = torch.from_numpy(hierarchy.cut_tree(types.linkage(), n_types)[:, 0]).long()
    by_size = group_sums(types.sizes, branch[group], n_types).argsort(stable=True, descending=True)
    labels = [_joined([names[k] for k in (branch == b).nonzero()[:, 0]]) for b in by_size]
    return labels, by_size.argsort()[branch[group]]


def _joined(names: list[str]) -> str:
    n_more = len(names) - N_NAMES_IN_LABEL
    return "+".join(names[:N_NAMES_IN_LABEL]) + f" and {n_more} more" * (n_more > 0)
