"""What every kind of arm provides, and the evidence bound that they share."""

from abc import ABC, abstractmethod
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.distributions import Distribution, Normal

from scvi_cplmix._features.cells import Cells


class Reading(NamedTuple):
    """What the arms infer from their inputs before a type is drawn."""

    log_types: Tensor
    """log q(c|x) over the types in use, ``(n_arms, n_cells, n_types)``, in float32."""
    summary: Tensor
    """The part of x that q(s|c,x) reads."""


class Arms(nn.Module, ABC):
    """Mixture VAEs that share no weights, each with q(c|x), q(s|c,x) and p(x|c,s).

    Weights are kept for `n_slots` types, of which the first `n_types` are in use, so that types
    come and go while the shapes stay. A type `c` is one-hot, or a relaxed sample.
    """

    def __init__(self, n_arms: int, n_slots: int, n_states: int):
        super().__init__()
        self.n_arms, self.n_slots, self.n_states = n_arms, n_slots, n_states
        self.n_types = n_slots

    @abstractmethod
    def read(self, type_features: Tensor, state_features: Tensor) -> Reading:
        """q(c|x), and the input of q(s|c,x)."""

    @abstractmethod
    def state(self, summary: Tensor, c: Tensor) -> Normal:
        """q(s|c,x)."""

    @abstractmethod
    def decode(self, c: Tensor, s: Tensor) -> Distribution:
        """p(x|c,s), independent over features."""

    def initialise(self, cells: Cells, labels: Tensor) -> None:
        """Put one type in use for each label from 0 up."""
        self.n_types = int(labels.max()) + 1

    def initialise_states(self, cells: Cells, labels: Tensor, unshared: Tensor) -> None:
        """Restart the states on what linked cells share, given the covariance that they do not."""

    def state_parameters(self) -> list[nn.Parameter]:
        """The weights that :meth:`initialise` fits to states in closed form."""
        return []

    def one_hot(self, types: Tensor) -> Tensor:
        """The `c` for types that all arms share, or that each has for itself."""
        return nn.functional.one_hot(types, self.n_types).float().expand(self.n_arms, -1, -1)

    def get_extra_state(self) -> Tensor:
        """Save the number of types in use with the weights."""
        return torch.tensor(self.n_types)

    def set_extra_state(self, state: Tensor) -> None:
        """Restore the number of types in use."""
        self.n_types = int(state)


def normal(mean: Tensor, log_scale: Tensor) -> Normal:
    """A Gaussian whose scale is bounded, so that no likelihood becomes infinite."""
    return Normal(mean.float(), log_scale.float().clamp(-5, 5).exp(), validate_args=False)


def state_divergence(posterior: Normal) -> Tensor:
    """KL(q(s) ‖ N(0, I)) of each state dimension."""
    return (posterior.loc.square() + posterior.scale.square() - 1) / 2 - posterior.scale.log()


def type_divergence(log_types: Tensor, log_prior: Tensor) -> Tensor:
    """KL(q(c) ‖ p(c)) of each cell."""
    return (log_types.exp() * (log_types - log_prior)).sum(-1)
