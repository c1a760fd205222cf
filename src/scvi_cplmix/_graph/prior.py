"""Priors under which linked cells share their state or their type (Tang et al. 2019).

On a forest, the divergence from such a prior is the cells' own divergences plus one term for each
edge. Over a mixture of forests, each edge's term is weighted by the share of forests that hold it.
"""

import math
from abc import ABC, abstractmethod

import torch
from scipy import sparse
from torch import Tensor, nn
from torch.distributions import Normal

from scvi_cplmix._features.cells import Cells
from scvi_cplmix._nn.arms import Arms, state_divergence
from scvi_cplmix._nn.layers import ArmLinear, arm_layers
from scvi_cplmix._nn.mixture import Mixture

CORRELATION = 0.99
N_HIDDEN = 64
NEGATIVE_WEIGHT = 1.0
N_TESTED_EDGES = 200_000
STANDARD_ERRORS = 3
N_COVARIANCE_EDGES = 20_000


class Links:
    """The weighted edges of a graph, with the cells at their ends."""

    def __init__(self, cells: Cells, weights: sparse.coo_array):
        self.cells = cells
        self.ends = torch.stack([torch.tensor(end).long() for end in weights.coords])
        self.cumulative = torch.tensor(weights.data, dtype=torch.float64).cumsum(0)
        self.weight_per_cell = float(weights.sum()) / cells.n_cells

    def sample(self, n_edges: int) -> tuple[Cells, Cells]:
        """The two ends of edges drawn in proportion to their weights."""
        draws = torch.rand(n_edges, dtype=torch.float64) * self.cumulative[-1]
        first, second = self.ends[:, torch.searchsorted(self.cumulative, draws)]
        return self.cells.take(first), self.cells.take(second)

    def unshared_covariance(self, arms: Arms) -> Tensor:
        """The covariance of what linked cells of one type do not have in common."""
        a, b = self.sample(N_COVARIANCE_EDGES)
        same = torch.eq(
            *(
                arms.read(end.type_features, end.state_features).log_types[0].argmax(-1)
                for end in (a, b)
            )
        )
        differences = (a.state_features - b.state_features)[same]
        return differences.T @ differences / (2 * max(len(differences), 1))


def state_edge_term(a: Normal, b: Normal, rho: Tensor, tau: float = CORRELATION) -> Tensor:
    """KL(q_ij ‖ p_ij) − KL(q_i ‖ p) − KL(q_j ‖ p), for correlations `rho` in q and `tau` in p."""
    squares = a.loc.square() + b.loc.square() + a.variance + b.variance
    product = a.loc * b.loc + rho * a.scale * b.scale
    quadratic = (tau**2 * squares - 2 * tau * product) / (2 * (1 - tau**2))
    return (quadratic + math.log(1 - tau**2) / 2).sum(-1) + mutual_information(rho)


def mutual_information(rho: Tensor) -> Tensor:
    """Of two Gaussian vectors whose dimensions have the correlations `rho`."""
    return -torch.log1p(-rho.square()).sum(-1) / 2


def type_edge_term(a: Tensor, b: Tensor, prior: Tensor, tau: float = CORRELATION) -> Tensor:
    """The same for types, where a cell copies its neighbour's with probability `tau`."""
    return -math.log(1 - tau) - (a * b * torch.log1p(tau / (1 - tau) / prior)).sum(-1)


def expected_distance(a: Normal, b: Normal, rho: Tensor | float) -> Tensor:
    """E‖s_i − s_j‖² under the pair's posterior."""
    spread = a.variance + b.variance - 2 * rho * a.scale * b.scale
    return ((a.loc - b.loc).square() + spread).sum(-1)


class GraphPrior(nn.Module, ABC):
    """What linked cells add to the negative evidence bound."""

    @abstractmethod
    def edge_terms(self, arms: Arms, log_prior: Tensor, a: Cells, b: Cells) -> Tensor:
        """One term for each arm and edge."""

    def penalty(self, arms: Arms, cells: Cells) -> Tensor | float:
        """What else this prior adds for each cell, given a uniform minibatch."""
        return 0.0

    def correlation(self, a: Tensor, b: Tensor) -> Tensor:
        """ρ of the states of cells with the features `a` and `b`, for each arm."""
        return a.new_zeros(1, len(a), 1)

    def forward(self, arms: Arms, log_prior: Tensor, links: Links, cells: Cells) -> Tensor:
        """An unbiased estimate for one cell and arm, from as many edges as there are `cells`."""
        a, b = (end.to(log_prior.device) for end in links.sample(cells.n_cells))
        edges = links.weight_per_cell * self.edge_terms(arms, log_prior, a, b).mean()
        return edges + self.penalty(arms, cells)


class TypePrior(GraphPrior):
    """Linked cells tend to have the same type."""

    def edge_terms(self, arms: Arms, log_prior: Tensor, a: Cells, b: Cells) -> Tensor:
        """:func:`type_edge_term` of each arm."""
        first, second = (
            arms.read(end.type_features, end.state_features).log_types.exp() for end in (a, b)
        )
        return type_edge_term(first, second, log_prior.exp())


class StatePrior(GraphPrior):
    """Linked cells of one type have correlated states. The posterior is factorised.

    States of two types are not comparable, so an edge between types is cut. What remains of a
    forest is still a forest.
    """

    is_shared: Tensor
    """For each type, whether its linked cells are alike, so that their states are pooled."""

    def __init__(self, n_types: int):
        super().__init__()
        self.register_buffer("is_shared", torch.zeros(n_types, 1, dtype=torch.bool))

    @torch.no_grad()
    def judge(self, mixture: Mixture, links: Links) -> None:
        """Test whether each type's linked cells are alike. Pooled, even noise would look smooth.

        The test is on the features, which unlike the states were not fitted to the links.
        """
        types, features = mixture.types(links.cells), links.cells.state_features
        for k in types.unique():
            ends = links.ends[:, (types[links.ends] == k).all(0)]
            ends = ends[:, :: ends.shape[1] // N_TESTED_EDGES + 1]
            products = (features[ends] - features[types == k].mean(0)).prod(0).sum(1)
            self.is_shared[k] = products.sum() > STANDARD_ERRORS * products.norm()

    def edge_terms(self, arms: Arms, log_prior: Tensor, a: Cells, b: Cells) -> Tensor:
        """:func:`state_edge_term` of each arm, or 0 where the arm sees two types."""
        (types_a, state_a), (types_b, state_b) = _likeliest(arms, a), _likeliest(arms, b)
        terms = state_edge_term(
            state_a, state_b, self.correlation(a.state_features, b.state_features)
        )
        return terms * (types_a == types_b)


class PairwiseStatePrior(StatePrior):
    """The same prior, with a posterior in which a network gives each pair its correlation."""

    def __init__(self, n_types: int, n_states: int, n_arms: int, n_features: int):
        super().__init__(n_types)
        self.network = nn.Sequential(
            arm_layers(n_arms, [2 * n_features, N_HIDDEN]), ArmLinear(n_arms, N_HIDDEN, n_states)
        )

    def correlation(self, a: Tensor, b: Tensor) -> Tensor:
        """ρ, which does not depend on the order of the pair."""
        both_ways = self.network(torch.cat([a, b], -1)) + self.network(torch.cat([b, a], -1))
        return (1 - 1e-4) * torch.tanh(both_ways.float() / 4)

    def penalty(self, arms: Arms, cells: Cells) -> Tensor:
        """Negative sampling: random pairs pay for their correlation, so ρ cannot be 1 for all."""
        rho = self.correlation(cells.state_features, cells.state_features.roll(1, 0))
        divergence = state_divergence(_likeliest(arms, cells)[1]).sum(-1)
        return NEGATIVE_WEIGHT * (divergence + mutual_information(rho)).mean()


def _likeliest(arms: Arms, cells: Cells) -> tuple[Tensor, Normal]:
    log_types, summary = arms.read(cells.type_features, cells.state_features)
    types = log_types.argmax(-1)
    return types, arms.state(summary, arms.one_hot(types))
