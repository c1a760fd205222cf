"""The embedding: each cell's code, less the effects of batches and covariates."""

import numpy as np
from numpy.typing import ArrayLike
from torch import Tensor

from scvi_cplmix._analysis.per_cell import per_cell_with_counts
from scvi_cplmix._features.cells import Cells
from scvi_cplmix._features.reader import CellReader
from scvi_cplmix._fitted.fitted import Fitted


def latent(
    fitted: Fitted, reader: CellReader, indices: ArrayLike | None, give_mean: bool
) -> np.ndarray:
    """The embedding of each cell: at the mean of every arm's q(z|x), or at a draw from it."""
    model = None if give_mean else fitted.count_model("`give_mean=False`")
    if model is not None:
        reader.require_model_genes("`give_mean=False`")

    def infer(cells: Cells, counts: Tensor) -> list[Tensor]:
        result = of_features(fitted, cells.type_features)
        if model is not None:
            posterior = model.posterior(counts, reader.missing)
            result = result + (model.codes(posterior.sample()) - model.codes(posterior.loc)).mean(0)
        return [result]

    return np.nan_to_num(per_cell_with_counts(fitted, reader, indices, infer)[1][0])


def of_features(fitted: Fitted, type_features: Tensor) -> Tensor:
    """The embedding of cells with these type features. It knows nothing of their types."""
    return fitted.network.rna.projected(type_features)
