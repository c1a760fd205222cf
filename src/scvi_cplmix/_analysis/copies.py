"""The augmenter's copies of cells, and the arms' votes on them."""

import pandas as pd
import torch
from anndata import AnnData
from numpy.typing import ArrayLike
from torch import Tensor

from scvi_cplmix._analysis.per_cell import categorical, per_cell
from scvi_cplmix._features.cells import Cells
from scvi_cplmix._features.reader import CellReader
from scvi_cplmix._fitted.fitted import Fitted, with_evidence
from scvi_cplmix._seeding import seeded
from scvi_cplmix._taxonomy.levels import NO_TYPE, Level

CELLS_PER_VOTE = 512


def expression(
    fitted: Fitted, reader: CellReader, indices: ArrayLike | None, seed: int
) -> pd.DataFrame:
    """One copy of each cell, as cells by genes."""
    reader.require_model_genes("The augmenter")

    def infer(cells: Cells) -> list[Tensor]:
        return [
            fitted.projection.to_expression(
                fitted.network.rna.projected(_copies(fitted, cells).type_features)
            )
        ]

    with seeded(seed, fitted.device):
        index, (copies,) = per_cell(fitted, reader, indices, infer)
    return pd.DataFrame(copies, index, fitted.schema.genes)


def beside_cells(fitted: Fitted, reader: CellReader, seed: int) -> tuple[AnnData, AnnData]:
    """The type features of the cells, and of one copy of each."""
    reader.require_model_genes("The augmenter")
    level = fitted.types.default

    def infer(cells: Cells) -> list[Tensor]:
        sides = cells, _copies(fitted, cells)
        types = [fitted.groups(side, level) for side in sides]
        return [torch.stack([side.type_features for side in sides], 1), torch.stack(types, 1)]

    with seeded(seed, fitted.device):
        index, (values, types) = per_cell(fitted, reader, None, infer)
    filled = types[:, 0] != NO_TYPE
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


def votes(fitted: Fitted, cells: Cells, level: Level, *, pooled: bool = False) -> Tensor:
    """The types that the arms give to copies of their own: cells by draws by arms.

    All cells share the same noise, so a cell's result never depends on its company. For votes
    that are `pooled` over cells, each has its own, so that luck averages out.
    """
    mixture, routing = fitted.mixture, fitted.types.routing.towards(level.of_leaf)
    n_draws, n_copies = mixture.fixed_noise.shape[:2]

    def vote(part: Cells) -> Tensor:
        noise = mixture.fixed_noise.flatten(0, 1)
        noise = torch.randn_like(noise.expand(-1, part.n_cells, -1)) if pooled else noise
        copies, of_categories = (x.cpu() for x in mixture.votes(part, noise))
        of_categories = with_evidence(of_categories, part.evidence.cpu())
        as_cells = Cells.plain(copies.flatten(0, 1))._replace(
            local=part.local.cpu().repeat(len(noise), 1), era=part.era.cpu().repeat(len(noise))
        )
        leaves = routing.leaves(of_categories.flatten(0, 1), as_cells)
        return level.of_leaf[leaves].view(n_draws, n_copies, part.n_cells).permute(2, 0, 1)

    with seeded(0, fitted.device):
        return mixture.in_chunks(vote, cells, at_once=CELLS_PER_VOTE)


def agreement(votes: Tensor) -> Tensor:
    """For each cell, how often two arms give its copies the same type."""
    return (votes == votes.roll(1, -1)).float().mean((1, 2))


def _copies(fitted: Fitted, cells: Cells) -> Cells:
    mixture = fitted.mixture
    copies = mixture.in_chunks(lambda x: mixture.augmenter.sample(x, 1)[0], cells.type_features)
    return cells._replace(type_features=copies)
