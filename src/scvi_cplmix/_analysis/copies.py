"""The augmenter's copies of cells, and the arms' votes on them."""

import pandas as pd
import torch
from anndata import AnnData
from numpy.typing import ArrayLike
from torch import Tensor

from scvi_cplmix._analysis.per_cell import UNASSIGNED, categorical, per_cell
from scvi_cplmix._features.cells import Cells
from scvi_cplmix._features.reader import CellReader
from scvi_cplmix._fitted.fitted import Fitted
from scvi_cplmix._seeding import seeded


def expression(
    fitted: Fitted, reader: CellReader, indices: ArrayLike | None, seed: int
) -> pd.DataFrame:
    """One copy of each cell, as cells by genes."""

    def infer(cells: Cells) -> list[Tensor]:
        return [fitted.projection.to_expression(_copies(fitted, cells).type_features)]

    with seeded(seed, fitted.device):
        index, (copies,) = per_cell(fitted, reader, indices, infer)
    return pd.DataFrame(copies, index, fitted.schema.genes)


def beside_cells(fitted: Fitted, reader: CellReader, seed: int) -> tuple[AnnData, AnnData]:
    """The type features of the cells, and of one copy of each."""
    group = fitted.types.type_of_leaf

    def infer(cells: Cells) -> list[Tensor]:
        sides = cells, _copies(fitted, cells)
        types = [group[fitted.probabilities(side).argmax(1)] for side in sides]
        return [torch.stack([side.type_features for side in sides], 1), torch.stack(types, 1)]

    with seeded(seed, fitted.device):
        index, (values, types) = per_cell(fitted, reader, None, infer)
    filled = types[:, 0] != UNASSIGNED
    cells, copies = (
        AnnData(
            values[filled, side],
            pd.DataFrame(
                {"type": categorical(types[filled, side], fitted.types.names)}, index[filled]
            ),
        )
        for side in (0, 1)
    )
    return cells, copies


def votes(fitted: Fitted, cells: Cells, *, pooled: bool = False) -> Tensor:
    """The groups that the arms give to copies of the cells: cells by draws by arms."""
    types, mixture = fitted.types, fitted.mixture
    n_slots = mixture.arms.n_types
    weights = torch.zeros(n_slots).index_copy(0, types.slots, types.boost)
    group = torch.zeros(n_slots, dtype=torch.long).index_copy(0, types.slots, types.type_of_leaf)
    return group[(mixture.pooled_votes if pooled else mixture.votes)(cells, weights)]


def agreement(votes: Tensor) -> Tensor:
    """For each cell, how often two arms give its copies the same type."""
    return (votes == votes.roll(1, -1)).float().mean((1, 2))


def _copies(fitted: Fitted, cells: Cells) -> Cells:
    mixture = fitted.mixture
    copies = mixture.in_chunks(lambda x: mixture.augmenter.sample(x, 1)[0], cells.type_features)
    return Cells(copies, copies, cells.log_depth)
