"""Genes and components that are chosen among some of the cells, to look at them again."""

from typing import NamedTuple

import numpy as np
import torch
from scipy import sparse
from torch import Tensor

from scvi_cplmix._data.gene_choice import most_variable
from scvi_cplmix._discovery import evidence
from scvi_cplmix._discovery.neighbours import nearest_neighbours
from scvi_cplmix._discovery.partition import Views
from scvi_cplmix._features.projection import main_axes

N_GENES = 800
N_AXES = 10


class Look(NamedTuple):
    """Some cells, in the components that were found among them."""

    axes: Tensor
    """Genes by components."""
    positions: Tensor
    views: Views


def look_again(
    counts: sparse.csr_array,
    expression: Tensor,
    codes: Tensor | None,
    n_arms: int,
    n_axes: int = N_AXES,
) -> Look:
    """Each arm reads any `codes`, and components of its own cells and four fifths of the genes."""
    axes = _local_axes(counts, expression, n_axes)
    positions = expression @ axes
    beside = [] if codes is None else [codes]
    features = balanced(*beside, positions)
    unseen = evidence.left_out(len(features), n_arms)
    candidates = nearest_neighbours(features, evidence.N_CANDIDATES)
    if n_arms == 1:
        return Look(axes, positions, Views(features, [features], unseen, candidates, counts))
    of_arms = []
    for is_unseen, is_unread in zip(unseen, evidence.left_out(len(axes), n_arms), strict=True):
        seen = np.flatnonzero(~is_unseen)
        read = np.flatnonzero(~is_unread)
        own_axes = _local_axes(counts[seen][:, read], expression[seen][:, read], n_axes)
        of_arms.append(balanced(*beside, expression[:, read] @ own_axes))
    return Look(axes, positions, Views(features, of_arms, unseen, candidates, counts))


def _local_axes(counts: sparse.csr_array, expression: Tensor, n_axes: int) -> Tensor:
    """Genes by axes: the components of these cells, in the genes that vary most among them."""
    genes = torch.from_numpy(np.flatnonzero(most_variable(counts, N_GENES))).to(expression.device)
    chosen = expression.gather(1, genes.expand(len(expression), -1))
    axes, weight, size = main_axes(chosen.sub_(chosen.mean(0)), n_axes)
    return axes.new_zeros(counts.shape[1], axes.shape[1]).index_copy(
        0, genes, axes * weight[:, None] / size
    )


def balanced(*blocks: Tensor) -> Tensor:
    """Blocks of features side by side, each centred and of the same weight."""
    centred = [block - block.mean(0) for block in blocks]
    return torch.cat([x / x.square().sum(1).mean().sqrt().clamp_min(1e-6) for x in centred], 1)
