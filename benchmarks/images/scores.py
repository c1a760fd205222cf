"""FactorVAE's disentanglement score, with the category as one more dimension."""

import torch
from torch import Tensor

from benchmarks.images.data import FACTOR_SIZES, Draw, random_factors
from benchmarks.images.models import Run
from scvi_cplmix._nn.arms import normal, state_divergence

VOTES_PER_FACTOR = 160
IMAGES_PER_VOTE = 100
MIN_DIVERGENCE = 0.1


def disentanglement(method: Run, draw: Draw, votes_per_factor: int = VOTES_PER_FACTOR) -> float:
    """How well the dimension that varies least, when one factor is fixed, names that factor."""
    generator = torch.Generator().manual_seed(0)
    types, mean, scale = method.infer(draw(random_factors(5000, generator)))
    active = state_divergence(normal(mean, scale.log())).mean(0) > MIN_DIVERGENCE
    overall = _spreads(types, mean[:, active])
    votes = torch.zeros(len(overall), len(FACTOR_SIZES))
    for factor in range(len(FACTOR_SIZES)):
        for _ in range(votes_per_factor):
            factors = random_factors(IMAGES_PER_VOTE, generator)
            factors[:, factor] = factors[0, factor].item()
            types, mean, _ = method.infer(draw(factors))
            relative = (_spreads(types, mean[:, active]) / overall).nan_to_num(torch.inf)
            votes[relative.argmin(), factor] += 1
    return float(votes.max(1).values.sum() / votes.sum())


def _spreads(types: Tensor, states: Tensor) -> Tensor:
    """The variance of each continuous dimension, then the category's Gini spread."""
    n = len(types)
    gini = (n**2 - types.bincount().square().sum()) / (2 * n * (n - 1))
    return torch.cat([(states - states.mean(0)).square().mean(0), gini[None]])
