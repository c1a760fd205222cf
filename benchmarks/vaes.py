"""The paper's baselines, JointVAE (Dupont 2018) and CascadeVAE (Jeong and Song 2019).

Their schedules are given as shares of the run, so that a short run passes through all of them.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import pairwise
from typing import Self

import numpy as np
import torch
from scipy.optimize import linear_sum_assignment
from torch import Tensor, nn
from torch.distributions import Bernoulli, Distribution, Normal
from torch.nn.functional import gumbel_softmax

from benchmarks import training
from benchmarks.images import networks
from scvi_cplmix._nn.arms import normal, state_divergence
from scvi_cplmix._nn.dense_arms import squared_error

CELL_WIDTHS = (100, 100)
ROWS_PER_CHUNK = 512


def bernoulli(logits: Tensor) -> Bernoulli:
    """The likelihood of pixels from 0 to 1."""
    return Bernoulli(logits=logits, validate_args=False)


def _dense(widths: Sequence[int]) -> nn.Sequential:
    return nn.Sequential(*(x for sizes in pairwise(widths) for x in (nn.Linear(*sizes), nn.ReLU())))


class BaselineVAE(nn.Module, ABC):
    """A VAE with one category and a continuous code."""

    batch_size, learning_rate, weight_decay = 64, 5e-4, 0.0
    share_done: Tensor

    def __init__(
        self,
        n_types: int,
        n_states: int,
        encoder: nn.Module,
        n_encoded: int,
        decoder: nn.Module,
        likelihood: Callable[[Tensor], Distribution],
    ):
        super().__init__()
        self.n_types, self.n_states, self.likelihood = n_types, n_states, likelihood
        self.encoder = nn.Sequential(encoder, nn.Linear(n_encoded, 2 * n_states + n_types))
        self.decoder = decoder
        self.register_buffer("share_done", torch.zeros((), dtype=torch.float64))

    @classmethod
    def for_images(cls, side: int, n_types: int, n_states: int) -> Self:
        """With convolutional networks."""
        encoder, decoder = networks.encoder(side), networks.decoder(n_states + n_types, side)
        return cls(n_types, n_states, encoder, networks.N_HIDDEN, decoder, bernoulli)

    @classmethod
    def for_cells(cls, n_genes: int, n_types: int) -> Self:
        """With the supplement's two states and learning rate for scRNA-seq."""
        encoder = _dense([n_genes, *CELL_WIDTHS])
        decoder = _dense([2 + n_types, *reversed(CELL_WIDTHS), n_genes])[:-1]
        vae = cls(n_types, 2, encoder, CELL_WIDTHS[-1], decoder, squared_error)
        vae.batch_size, vae.learning_rate = 256, 1e-3
        return vae

    def encode(self, x: Tensor) -> tuple[Normal, Tensor]:
        """q(s|x), and the logits of q(c|x)."""
        mean, log_scale, logits = self.encoder(x).split([self.n_states] * 2 + [self.n_types], -1)
        return normal(mean, log_scale), logits

    def error(self, x: Tensor, s: Tensor, c: Tensor) -> Tensor:
        """The negative log-likelihood of each row."""
        return -self.likelihood(self.decoder(torch.cat([s, c], -1))).log_prob(x).sum(-1)

    def draw(self, data: Tensor) -> Tensor:
        """A minibatch."""
        return data[torch.randint(len(data), (self.batch_size,), device=data.device)]

    @abstractmethod
    def take_steps(self, data: Tensor, n_steps: int) -> None:
        """Train for one stage."""

    @abstractmethod
    def categories(self, x: Tensor) -> Tensor:
        """The category of each row."""

    def fit(self, data: Tensor, n_steps: int) -> Iterator[int]:
        """Train with Adam where the data are, and yield the steps done after each stage."""
        self.to(data.device)
        self.steps_planned, self.optimizer = (
            n_steps,
            torch.optim.Adam(
                self.parameters(), self.learning_rate, weight_decay=self.weight_decay, fused=True
            ),
        )
        for stage in training.stages(n_steps):
            self.take_steps(data, len(stage))
            yield stage.stop

    def descend(self, loss: Callable[[], Tensor]) -> None:
        """Take one step, and count it."""
        training.descend(loss, self.optimizer)
        self.share_done += 1 / self.steps_planned

    @torch.no_grad()
    def infer(self, data: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Categories, and the mean and scale of the continuous code."""
        parts = [(self.categories(x), self.encode(x)[0]) for x in data.split(ROWS_PER_CHUNK)]
        return (
            torch.cat([categories for categories, _ in parts]).cpu(),
            torch.cat([posterior.loc for _, posterior in parts]).cpu(),
            torch.cat([posterior.scale for _, posterior in parts]).cpu(),
        )


class JointVAE(BaselineVAE):
    """Independent heads for both codes, whose divergences are held at rising capacities."""

    gamma, state_capacity, type_capacity, ramp = 30.0, 5.0, 5.0, 0.5

    @classmethod
    def for_cells(cls, n_genes: int, n_types: int) -> Self:
        """With the supplement's γ and capacities for scRNA-seq."""
        vae = super().for_cells(n_genes, n_types)
        vae.gamma, vae.state_capacity, vae.type_capacity = 100.0, 10.0, 10.0
        return vae

    def loss(self, x: Tensor) -> Tensor:
        """Reconstruction, plus γ times each divergence's distance from its capacity."""
        posterior, logits = self.encode(x)
        opened, log_k = (self.share_done / self.ramp).clamp_max(1).float(), math.log(self.n_types)
        kl_state = state_divergence(posterior).sum(-1).mean()
        kl_type = log_k + (logits.softmax(-1) * logits.log_softmax(-1)).sum(-1).mean()
        excess = (kl_state - opened * self.state_capacity).abs()
        excess = excess + (kl_type - (opened * self.type_capacity).clamp_max(log_k)).abs()
        error = self.error(x, posterior.rsample(), gumbel_softmax(logits, 0.67))
        return error.mean() + self.gamma * excess

    def take_steps(self, data: Tensor, n_steps: int) -> None:
        """On minibatches that are drawn uniformly."""
        step = partial(self.descend, lambda: self.loss(self.draw(data)))
        training.repeat(step, self.optimizer, n_steps)

    def categories(self, x: Tensor) -> Tensor:
        """The mode of q(c|x)."""
        return self.encode(x)[1].argmax(-1)


class CascadeVAE(BaselineVAE):
    """Releases the continuous dimensions one by one, and assigns categories by their errors."""

    high_beta, low_beta, crowding, warmup, cascade = 10.0, 2.0, 1e-3, 0.3, 0.45
    weight_decay = 4e-5

    @classmethod
    def for_cells(cls, n_genes: int, n_types: int) -> Self:
        """With no warm-up, after which the state would hold the types, as it does on digits."""
        vae = super().for_cells(n_genes, n_types)
        vae.warmup, vae.low_beta, vae.crowding = 0.0, vae.high_beta, 1.0
        vae.batch_size = BaselineVAE.batch_size
        return vae

    def betas(self) -> Tensor:
        """The weight of each dimension's divergence."""
        turns = torch.arange(self.n_states, device=self.share_done.device) / self.n_states
        return torch.where(turns * self.cascade <= self.share_done, self.low_beta, self.high_beta)

    @torch.no_grad()
    def errors(self, x: Tensor, s: Tensor) -> Tensor:
        """The error of each row under each category."""
        codes = torch.eye(self.n_types, device=x.device).repeat(len(x), 1)
        decoded = self.decoder(torch.cat([s.repeat_interleave(self.n_types, 0), codes], 1))
        return -self.likelihood(decoded.view(len(x), self.n_types, -1)).log_prob(x[:, None]).sum(-1)

    def assign(self, errors: np.ndarray) -> np.ndarray:
        """The categories with the least error plus λ for each pair of rows that share one."""
        n_rows = len(errors)
        # A category needs no more places than it has rows that could prefer it.
        wanted = errors <= errors.min(1, keepdims=True) + self.crowding * n_rows
        categories, rows = wanted.T.nonzero()
        places = wanted.cumsum(0)[rows, categories] - 1
        return categories[linear_sum_assignment(errors[:, categories] + self.crowding * places)[1]]

    def loss(self, x: Tensor, noise: Tensor, c: Tensor) -> Tensor:
        """Reconstruction under the categories `c`, plus the weighted divergences."""
        posterior = self.encode(x)[0]
        error = self.error(x, posterior.loc + posterior.scale * noise, c)
        return (error + state_divergence(posterior) @ self.betas()).mean()

    def take_steps(self, data: Tensor, n_steps: int) -> None:
        """Each step ends by drawing the next minibatch, which the host then assigns."""
        x, is_warm = self.draw(data), bool(self.share_done + 1e-9 >= self.warmup)
        noise, (errors, c) = (
            x.new_empty(len(x), self.n_states),
            x.new_zeros(2, len(x), self.n_types),
        )

        @torch.no_grad()
        def draw() -> None:
            x.copy_(self.draw(data))
            noise.normal_()
            if is_warm:
                posterior = self.encode(x)[0]
                errors.copy_(self.errors(x, posterior.loc + posterior.scale * noise))

        def assign() -> None:
            if is_warm:
                c.copy_(torch.eye(self.n_types)[self.assign(errors.cpu().numpy())])

        def step() -> None:
            self.descend(lambda: self.loss(x, noise, c))
            draw()

        draw()
        training.repeat(step, self.optimizer, n_steps, assign)

    def categories(self, x: Tensor) -> Tensor:
        """The category that reconstructs the row best from its mean code."""
        return self.errors(x, self.encode(x)[0].loc).argmin(1)
