"""Looks again inside a branch, with genes and components that are chosen there."""

import numpy as np
import torch
from scipy import sparse
from torch import Tensor

from scvi_cplmix._data.gene_choice import most_variable
from scvi_cplmix._features.cells import Cells
from scvi_cplmix._features.dense import dense
from scvi_cplmix._features.modality import Modality
from scvi_cplmix._features.projection import main_axes
from scvi_cplmix._partition.neighbours import communities, leiden, shared_neighbour_graph

N_GENES = 800
N_AXES = 10
MIN_BRANCH = 40
BRANCH_RESOLUTION = 0.15
RESOLUTION, MIN_RESOLUTION = 3.0, 0.5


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


def small_clusters(
    rna: Modality, counts: sparse.csr_array, cells: Cells, neighbours: Tensor
) -> np.ndarray:
    """Clusters that are finer than types, each found within one main branch.

    The work is done on the device of the `neighbours`.
    """
    branches = leiden(shared_neighbour_graph(neighbours), BRANCH_RESOLUTION)
    clusters, n_found = np.empty_like(branches), 0
    for branch in range(branches.max() + 1):
        rows = np.flatnonzero(branches == branch)
        found = np.zeros_like(rows)
        if len(rows) >= MIN_BRANCH:
            inside, own = cells.take(torch.from_numpy(rows)), counts[rows]
            expression = rna.corrected_expression(dense(own, neighbours.device), inside.effects)
            local = expression @ local_axes(own, expression)
            features = balanced(inside.type_features.to(local), local)
            found = communities(
                features, max(RESOLUTION * len(rows) / len(branches), MIN_RESOLUTION)
            )
        clusters[rows] = n_found + found
        n_found += found.max() + 1
    return clusters
