"""Predicts genes that a query lacks, from the reference's profiles that its cells resemble."""

import numpy as np
import pandas as pd
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from scvi_cplmix._analysis.per_cell import per_chunk
from scvi_cplmix._features.cells import Cells
from scvi_cplmix._features.reader import CellReader
from scvi_cplmix._fitted.fitted import Fitted
from scvi_cplmix._messages import InputError, examples
from scvi_cplmix._query.reading import PanelReader
from scvi_cplmix._query.shared_genes import SharedGenes


def predicted(
    fitted: Fitted,
    reader: CellReader,
    indices: ArrayLike | None,
    genes: list[str],
    size: float | None,
) -> tuple[pd.Index, pd.Index, np.ndarray]:
    """Cells, genes and expected counts. The model's genes add up to `size`, or as in the cell."""
    profiles = fitted.types.profiles
    columns = profiles.genes.look_up(genes)
    if (columns < 0).any():
        unknown = np.array(genes, object)[columns < 0]
        raise InputError(f"The reference has no gene {examples(unknown)}, to predict it from.")
    if not isinstance(reader, PanelReader):
        reader = PanelReader(fitted, reader, SharedGenes.of(profiles, reader.dataset))
    totals = profiles.shares(fitted.profile_columns).sum(1, keepdim=True)
    shares = profiles.shares(columns) / totals
    in_panel = profiles.shares(reader.shared.known).sum(1, keepdim=True) / totals

    def infer(rows: np.ndarray, cells: Cells, _: Tensor) -> list[Tensor]:
        posterior = reader.posterior(rows)
        if size is not None:
            return [posterior @ shares * size]
        return [posterior @ (shares / in_panel) * torch.exp(cells.log_depth)[:, None]]

    index, (values,) = per_chunk(fitted, reader, indices, infer)
    return index, profiles.genes.names[columns], values
