"""What every kind of arm provides, and the evidence bound that they share."""

from abc import ABC, abstractmethod
from typing import NamedTuple

from torch import Tensor, nn
from torch.distributions import Distribution, Normal

from scvi_cplmix._features.cells import Cells


class Reading(NamedTuple):
    """What the arms infer from their inputs before a type is drawn."""

    log_types: Tensor
    """log q(c|x), ``(n_arms, n_cells, n_types)``, in float32."""
    summary: Tensor
    """The part of x that q(s|c,x) reads."""


class Arms(nn.Module, ABC):
    """Mixture VAEs that share no weights, each with q(c|x), q(s|c,x) and p(x|c,s).

    A type `c` is one-hot, or a relaxed sample.
    """

    def __init__(self, n_arms: int, n_types: int, n_states: int):
        super().__init__()
        self.n_arms, self.n_types, self.n_states = n_arms, n_types, n_states

    @abstractmethod
    def read(self, type_features: Tensor, state_features: Tensor) -> Reading:
        """q(c|x), and the input of q(s|c,x)."""

    @abstractmethod
    def state(self, summary: Tensor, c: Tensor) -> Normal:
        """q(s|c,x)."""

    @abstractmethod
    def decode(self, c: Tensor, s: Tensor) -> Distribution:
        """p(x|c,s), independent over features."""

    def first_state(self, cells: Cells, types: Tensor) -> Normal:
        """The first arm's q(s|c,x), under one type for each cell."""
        summary = self.read(cells.type_features, cells.state_features).summary
        posterior = self.state(summary, self.one_hot(types))
        return Normal(posterior.loc[0], posterior.scale[0], validate_args=False)

    def first_mean(self, types: Tensor, states: Tensor) -> Tensor:
        """The mean of the first arm's p(x|c,s), under one type for each cell."""
        return self.decode(self.one_hot(types), states.expand(self.n_arms, -1, -1)).mean[0]

    def initialise_types(self, type_features: Tensor, targets: Tensor) -> None:
        """Start each arm's q(c|x) from its own labels of the cells, with -1 for those it lacks."""

    def initialise_states(self, cells: Cells, labels: Tensor, unshared: Tensor | float = 0) -> None:
        """Start the states. `unshared` is the covariance that linked cells do not share."""

    def state_parameters(self) -> list[nn.Parameter]:
        """The weights that :meth:`initialise_states` fits in closed form."""
        return []

    def one_hot(self, types: Tensor) -> Tensor:
        """The `c` for types that all arms share, or that each has for itself."""
        return nn.functional.one_hot(types, self.n_types).float().expand(self.n_arms, -1, -1)


def normal(mean: Tensor, log_scale: Tensor) -> Normal:
    """A Gaussian whose scale is bounded, so that no likelihood becomes infinite."""
    return Normal(mean.float(), log_scale.float().clamp(-5, 5).exp(), validate_args=False)


def state_divergence(posterior: Normal) -> Tensor:
    """KL(q(s) ‖ N(0, I)) of each state dimension."""
    return (posterior.loc.square() + posterior.scale.square() - 1) / 2 - posterior.scale.log()


def type_divergence(log_types: Tensor, log_prior: Tensor) -> Tensor:
    """KL(q(c) ‖ p(c)) of each cell."""
    return (log_types.exp() * (log_types - log_prior)).sum(-1)
