"""Counts for models whose arms are Gaussian: the paper's recipe, and those of formats 1 and 2."""

import numpy as np
import torch
from torch import Tensor

from scvi_cplmix._features.cells import Cells
from scvi_cplmix._features.reader import CellReader
from scvi_cplmix._fitted.fitted import Fitted

CELLS_FOR_DISPERSION = 2000
USUAL_DISPERSION, PRIOR_WEIGHT = 0.1, 20


def shares(fitted: Fitted, cells: Cells, batches: list[int] | None = None) -> Tensor:
    """Each gene's expected share of a cell's counts, in its own batch or on average over `batches`.

    The mean shares of the cell's leaf are scaled by how its decoded expression differs from the
    leaf's.
    """
    rna, summaries, leaves = fitted.network.rna, fitted.types.summaries, fitted.leaves(cells)
    mixture, categories = fitted.mixture, fitted.types.categories[leaves]
    features = mixture.decode(categories, mixture.states(cells, categories)[..., 0])
    corrected = cells.type_features / rna.scale

    offsets = [rna.offsets(cells)]
    if batches is not None:
        offsets = [
            rna.correction.effect_of(batch, corrected)[:, : features.shape[1]] for batch in batches
        ]
        features = features - (cells.state_features - rna.projected(cells.type_features)) * bool(
            rna.correction.kept[0]
        )
    base = ((summaries.shares + 1e-9) / summaries.decoded_rates)[leaves]
    return torch.stack(
        [
            torch.nn.functional.normalize(base * rna.projection.to_rates(features + offset), 1, 1)
            for offset in offsets
        ]
    ).mean(0)


def shape(fitted: Fitted, reader: CellReader) -> np.ndarray:
    """The inverse of each gene's dispersion, by the method of moments."""
    excess, squares = torch.zeros(2, len(fitted.schema.genes))
    for _, cells, counts in reader.chunks(reader.dataset.sample_rows(CELLS_FOR_DISPERSION)):
        counts = counts.cpu()
        means = shares(fitted, cells) * counts.sum(1, keepdim=True)
        excess += (((counts - means).square() - counts) / (1 + means)).sum(0)
        squares += (means.square() / (1 + means)).sum(0)
    return (
        ((excess + PRIOR_WEIGHT * USUAL_DISPERSION) / (squares + PRIOR_WEIGHT))
        .clamp_min(1e-3)
        .reciprocal()
        .numpy()
    )
