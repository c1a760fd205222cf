"""What a cell's type and state decode to."""

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from scvi_cplmix._analysis.per_cell import per_cell
from scvi_cplmix._features.cells import Cells
from scvi_cplmix._features.reader import CellReader
from scvi_cplmix._fitted.fitted import Fitted
from scvi_cplmix._seeding import seeded


def latent(fitted: Fitted, reader: CellReader, indices: ArrayLike | None) -> np.ndarray:
    """The :func:`embedding` of each cell."""

    def infer(cells: Cells) -> list[Tensor]:
        return [embedding(fitted, cells, fitted.leaves(cells))]

    return np.nan_to_num(per_cell(fitted, reader, indices, infer)[1][0])


def decoded(fitted: Fitted, cells: Cells, leaves: Tensor) -> Tensor:
    """The state features that the first arm reconstructs."""
    mixture, categories = fitted.mixture, fitted.types.categories[leaves]
    return mixture.decode(categories, mixture.states(cells, categories)[..., 0])


def embedding(fitted: Fitted, cells: Cells, leaves: Tensor) -> Tensor:
    """Halfway between the cells' features and their reconstruction."""
    rna = fitted.network.rna
    corrected = cells._replace(state_features=rna.projected(cells.type_features))
    halfway, width = cells.type_features / rna.scale, corrected.state_features.shape[1]
    halfway[:, :width].lerp_(decoded(fitted, corrected, leaves), 0.5)
    return torch.nn.functional.normalize(halfway, dim=1)


def loss_term(fitted: Fitted, reader: CellReader, indices: ArrayLike | None, name: str) -> Tensor:
    """A term of each cell's negative evidence bound, as the arms' mean with no augmentation."""
    with seeded(0, fitted.device):
        values = per_cell(
            fitted, reader, indices, lambda cells: [fitted.mixture.loss_terms(cells, name)]
        )[1][0]
    return torch.from_numpy(values)
