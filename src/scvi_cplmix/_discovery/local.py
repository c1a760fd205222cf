"""Genes and components that are chosen among some of the cells, to look at them again."""

import numpy as np
import torch
from scipy import sparse
from torch import Tensor

from scvi_cplmix._data.gene_choice import most_variable
from scvi_cplmix._features.projection import main_axes

N_GENES = 800
N_AXES = 10


def local_axes(counts: sparse.csr_array, expression: Tensor) -> Tensor:
    """Genes by axes: the components of these cells, in the genes that vary most among them."""
    genes = torch.from_numpy(np.flatnonzero(most_variable(counts, N_GENES))).to(expression.device)
    chosen = expression.gather(1, genes.expand(len(expression), -1))
    axes, weight, size = main_axes(chosen.sub_(chosen.mean(0)), N_AXES)
    return axes.new_zeros(counts.shape[1], axes.shape[1]).index_copy(
        0, genes, axes * weight[:, None] / size
    )


def balanced(*blocks: Tensor) -> Tensor:
    """Blocks of features side by side, each centred and of the same weight."""
    centred = [block - block.mean(0) for block in blocks]
    return torch.cat([x / x.square().sum(1).mean().sqrt().clamp_min(1e-6) for x in centred], 1)
