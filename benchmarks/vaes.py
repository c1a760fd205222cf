"""The paper's baselines, JointVAE (Dupont 2018) and CascadeVAE (Jeong and Song 2019).

Both are fully connected, like the arms that they are compared with. Their schedules are given as
shares of the run, so that a short run passes through all of them.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Self

import torch
from scipy.optimize import linear_sum_assignment
from torch import Tensor, nn
from torch.distributions import Bernoulli, Distribution, Normal
from torch.nn.functional import gumbel_softmax

from scvi_cplmix._nn.arms import normal, state_divergence, type_divergence
from scvi_cplmix._nn.dense_arms import squared_error

Likelihood = Callable[[Tensor], Distribution]
IMAGE_WIDTHS = (256, 256)
CELL_WIDTHS = (100, 100)


def bernoulli(logits: Tensor) -> Bernoulli:
    """The likelihood of pixels from 0 to 1."""
    return Bernoulli(logits=logits, validate_args=False)


def _network(widths: Sequence[int]) -> nn.Sequential:
    layers = [layer for sizes in pairwise(widths) for layer in (nn.Linear(*sizes), nn.ReLU())]
    return nn.Sequential(*layers[:-1])


class BaselineVAE(nn.Module, ABC):
    """A VAE with one category and a continuous code."""

    def __init__(
        self,
        n_features: int,
        n_types: int,
        n_states: int,
        widths: Sequence[int] = IMAGE_WIDTHS,
        likelihood: Likelihood = bernoulli,
        batch_size: int = 64,
        learning_rate: float = 5e-4,
    ):
        super().__init__()
        self.n_types, self.n_states, self.likelihood = n_types, n_states, likelihood
        self.batch_size, self.learning_rate = batch_size, learning_rate
        self.encoder = _network([n_features, *widths, 2 * n_states + n_types])
        self.decoder = _network([n_states + n_types, *reversed(widths), n_features])

    @classmethod
    def for_cells(cls, n_genes: int, n_types: int) -> Self:
        """With the supplement's two states and learning rate for scRNA-seq."""
        return cls(n_genes, n_types, 2, CELL_WIDTHS, squared_error, 256, 1e-3)

    def encode(self, x: Tensor) -> tuple[Normal, Tensor]:
        """q(s|x), and the logits of q(c|x)."""
        mean, log_scale, logits = self.encoder(x).split([self.n_states] * 2 + [self.n_types], -1)
        return normal(mean, log_scale), logits

    def error(self, x: Tensor, s: Tensor, c: Tensor) -> Tensor:
        """The negative log-likelihood of each row."""
        return -self.likelihood(self.decoder(torch.cat([s, c], -1))).log_prob(x).sum(-1)

    @abstractmethod
    def loss(self, x: Tensor, share_done: float) -> Tensor:
        """The loss of a minibatch."""

    @abstractmethod
    def categories(self, x: Tensor) -> Tensor:
        """The category of each row."""

    def fit(self, data: Tensor, n_epochs: float) -> Self:
        """Train with Adam."""
        optimizer = torch.optim.Adam(self.parameters(), self.learning_rate, fused=True)
        n_steps = math.ceil(n_epochs * len(data) / self.batch_size)
        for step in range(n_steps):
            optimizer.zero_grad()
            self.loss(data[torch.randint(len(data), (self.batch_size,))], step / n_steps).backward()
            optimizer.step()
        return self

    @torch.no_grad()
    def infer(self, data: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Categories, and the mean and scale of the continuous code."""
        parts = [(self.categories(x), self.encode(x)[0]) for x in data.split(2048)]
        return (
            torch.cat([categories for categories, _ in parts]),
            torch.cat([posterior.loc for _, posterior in parts]),
            torch.cat([posterior.scale for _, posterior in parts]),
        )


class JointVAE(BaselineVAE):
    """Independent heads for both codes, whose divergences are held at rising capacities."""

    gamma, state_capacity, type_capacity, ramp = 30.0, 5.0, 5.0, 0.3

    @classmethod
    def for_cells(cls, n_genes: int, n_types: int) -> Self:
        """With the supplement's γ and capacities for scRNA-seq."""
        vae = super().for_cells(n_genes, n_types)
        vae.gamma, vae.state_capacity, vae.type_capacity = 100.0, 10.0, 10.0
        return vae

    def loss(self, x: Tensor, share_done: float) -> Tensor:
        """Reconstruction, plus γ times each divergence's distance from its capacity."""
        posterior, logits = self.encode(x)
        opened, log_k = min(share_done / self.ramp, 1), math.log(self.n_types)
        kl_state = state_divergence(posterior).sum(-1).mean()
        kl_type = type_divergence(logits.log_softmax(-1), torch.tensor(-log_k)).mean()
        excess = (kl_state - opened * self.state_capacity).abs()
        excess = excess + (kl_type - min(opened * self.type_capacity, log_k)).abs()
        error = self.error(x, posterior.rsample(), gumbel_softmax(logits, 0.67))
        return error.mean() + self.gamma * excess

    def categories(self, x: Tensor) -> Tensor:
        """The mode of q(c|x)."""
        return self.encode(x)[1].argmax(-1)


class CascadeVAE(BaselineVAE):
    """Releases the continuous dimensions one by one, and assigns categories by their errors."""

    high_beta, low_beta, crowding, warmup, cascade = 10.0, 2.0, 1e-3, 0.3, 0.45

    def betas(self, share_done: float) -> Tensor:
        """The weight of each dimension's divergence."""
        n_released = 1 + int(share_done / self.cascade * self.n_states)
        return torch.where(torch.arange(self.n_states) < n_released, self.low_beta, self.high_beta)

    @torch.no_grad()
    def errors(self, x: Tensor, s: Tensor) -> Tensor:
        """The error of each row under each category."""
        codes = torch.eye(self.n_types)[:, None].expand(-1, len(x), -1)
        return torch.stack([self.error(x, s, code) for code in codes], 1)

    def assign(self, errors: Tensor) -> Tensor:
        """The categories with the least error plus λ for each pair of rows that share one."""
        places = self.crowding * torch.arange(len(errors))
        costs = (errors[:, :, None] + places).flatten(1)
        return torch.from_numpy(linear_sum_assignment(costs.numpy())[1]) // len(errors)

    def loss(self, x: Tensor, share_done: float) -> Tensor:
        """Reconstruction under the assigned categories, plus the weighted divergences."""
        posterior, c = self.encode(x)[0], torch.zeros(len(x), self.n_types)
        s = posterior.rsample()
        if share_done >= self.warmup:
            c[torch.arange(len(x)), self.assign(self.errors(x, s))] = 1
        return (self.error(x, s, c) + state_divergence(posterior) @ self.betas(share_done)).mean()

    def categories(self, x: Tensor) -> Tensor:
        """The category that reconstructs the row best from its mean code."""
        return self.errors(x, self.encode(x)[0].loc).argmin(1)
