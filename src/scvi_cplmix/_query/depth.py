"""How far the expression of a shallow cell is expected to lie below that of its leaf."""

import torch
from torch import Tensor
from torch.distributions import Poisson

from scvi_cplmix._fitted.fitted import Fitted

STEPS_PER_E_FOLD = 3
"""Depths are rounded to this many steps, so that many cells share one result."""
FEW_COUNTS = 6.0
N_TERMS = 24
"""Up to a mean of `FEW_COUNTS`, these terms hold all but a millionth of a Poisson's mass."""


def lost_to_depth(fitted: Fitted, leaves: Tensor, log_depth: Tensor) -> Tensor:
    """Cells by genes: the mean expression at the leaf's depth, less that at the cell's."""
    summaries, target = fitted.types.summaries, fitted.projection.target
    usual = summaries.depth_trends[:, 1]
    steps = (STEPS_PER_E_FOLD * (usual[leaves] - log_depth)).round().clamp_min(0).long()
    lost = torch.zeros(len(leaves), summaries.shares.shape[1])
    for leaf in leaves.unique():
        shares, inside = summaries.shares[leaf], leaves == leaf
        whole = mean_expression(shares, usual[leaf].exp(), target)
        for step in steps[inside].unique():
            depth = (usual[leaf] - step / STEPS_PER_E_FOLD).exp()
            lost[inside & (steps == step)] = whole - mean_expression(shares, depth, target)
    return lost


def mean_expression(shares: Tensor, depth: Tensor, target: Tensor) -> Tensor:
    """Log-normalised, of Poisson counts: exact for few, and to second order for more."""
    means, scale = shares * depth, target / depth
    counts = torch.arange(1.0, N_TERMS)
    chances = Poisson(means[:, None], validate_args=False).log_prob(counts).clamp_min(-50).exp()
    of_many = (scale * means).log1p() - means / (means + 1 / scale).square() / 2
    return (chances @ (scale * counts).log1p()).where(means < FEW_COUNTS, of_many)
