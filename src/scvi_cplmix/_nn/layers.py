"""Layers that hold one set of weights for each arm, and run all arms in one product."""

from collections.abc import Sequence
from contextvars import ContextVar
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.distributed.nn.functional import all_reduce

N_PROCESSES = ContextVar("N_PROCESSES", default=1)
"""How many processes share the step in hand. A process group of the user's own does not count."""


def minibatch_moments(values: Tensor) -> tuple[Tensor, Tensor]:
    """Mean and variance over the cells of a minibatch, pooled over all processes."""
    moments = torch.stack([values, values.square()]).mean(-2, keepdim=True)
    if N_PROCESSES.get() > 1:
        moments = all_reduce(moments) / N_PROCESSES.get()
    mean, mean_square = moments
    return mean, (mean_square - mean.square()).clamp_min(0)


class ArmLinear(nn.Module):
    """A linear map for each arm. An input with no arm axis goes to every arm."""

    def __init__(self, n_arms: int, n_in: int, n_out: int):
        super().__init__()
        bound = n_in**-0.5
        self.weight = nn.Parameter(torch.empty(n_arms, n_in, n_out).uniform_(-bound, bound))
        self.bias = nn.Parameter(torch.zeros(n_arms, 1, n_out))

    def forward(self, x: Tensor) -> Tensor:
        """Apply each arm's map."""
        return torch.baddbmm(self.bias, x.expand(len(self.weight), -1, -1), self.weight)


class ArmBatchNorm(nn.Module):
    """Batch normalisation for each arm, with no scale or shift of its own."""

    mean: Tensor
    variance: Tensor

    def __init__(self, n_arms: int, n_features: int):
        super().__init__()
        self.register_buffer("mean", torch.zeros(n_arms, 1, n_features))
        self.register_buffer("variance", torch.ones(n_arms, 1, n_features))

    def forward(self, x: Tensor) -> Tensor:
        """Standardise by the minibatch while training, and by running statistics after."""
        mean, variance = self.mean, self.variance
        if self.training:
            mean, variance = minibatch_moments(x.float())
            self.mean.lerp_(mean.detach(), 0.1)
            self.variance.lerp_(variance.detach(), 0.1)
        return (x - mean) * (variance + 1e-5).rsqrt()


def arm_layers(n_arms: int, widths: Sequence[int], *, batch_norm: bool = False) -> nn.Sequential:
    """Linear, ReLU and optionally batch normalisation, from each width to the next."""
    layers: list[nn.Module] = []
    for n_in, n_out in pairwise(widths):
        layers += [ArmLinear(n_arms, n_in, n_out), nn.ReLU()]
        if batch_norm:
            layers.append(ArmBatchNorm(n_arms, n_out))
    return nn.Sequential(*layers)
