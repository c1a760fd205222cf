"""How far two arms are from agreeing on a cell's type.

Each measure takes the log-probabilities of the first and of the second arm of every pair,
``(n_pairs, n_cells, n_types)``, and returns ``(n_pairs, n_cells)``.
"""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from scvi_cplmix._nn.layers import minibatch_moments

RARITY_BONUS = 0.7
MIN_SHARE = 0.01
MIN_VARIANCE = 1e-8


def agreement(log_a: Tensor, log_b: Tensor, bonus: float = RARITY_BONUS) -> Tensor:
    """Minus the log-probability that both arms draw the same type, with rare types worth more.

    With no bonus it pays to put all cells in one type; with a bonus of 1, to make types equal.
    """
    share, _ = minibatch_moments((_exp(log_a) + _exp(log_b)) / 2)
    both = log_a + log_b - bonus * (share + MIN_SHARE).log()
    largest = both.detach().amax(-1, keepdim=True)
    return -(_exp(both - largest).sum(-1).log() + largest[..., 0])


def _exp(values: Tensor) -> Tensor:
    # Results that are too small for a normal float take a CPU many times as long.
    return values.clamp_min(-30).exp()


def aitchison(log_a: Tensor, log_b: Tensor) -> Tensor:
    """The squared Aitchison distance, ‖clr(a) − clr(b)‖²."""
    ratio = log_a - log_b
    return (ratio - ratio.mean(-1, keepdim=True)).square().sum(-1)


def perturbed_aitchison(log_a: Tensor, log_b: Tensor) -> Tensor:
    """The paper's d_σ²: each log-probability is divided by its probability's minibatch spread."""

    def standardised(log_q: Tensor) -> Tensor:
        _, variance = minibatch_moments(log_q.exp())
        return log_q * (variance + MIN_VARIANCE).rsqrt()

    return (standardised(log_a) - standardised(log_b)).square().sum(-1)


COUPLINGS: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "agreement": agreement,
    "balanced_agreement": partial(agreement, bonus=1.0),
    "aitchison": aitchison,
    "perturbed_aitchison": perturbed_aitchison,
}


def arm_pairs(per_arm: Tensor) -> tuple[Tensor, Tensor]:
    """The first and the second member of every pair of arms."""
    first, second = torch.triu_indices(len(per_arm), len(per_arm), 1, device=per_arm.device)
    return per_arm.index_select(0, first), per_arm.index_select(0, second)
