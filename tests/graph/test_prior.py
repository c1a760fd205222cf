import itertools

import numpy as np
import pytest
import torch
from scipy import sparse
from scipy.sparse.csgraph import connected_components, laplacian
from torch.distributions import MultivariateNormal, Normal, kl_divergence

from scvi_cplmix._features.cells import Cells
from scvi_cplmix._graph import prior as graph_prior
from scvi_cplmix._graph.forests import forest_weights
from scvi_cplmix._graph.pooling import NEIGHBOUR_PULL, pooled_states
from scvi_cplmix._nn.arms import state_divergence, type_divergence

PARENTS = [0, 0, 1, 1]
CHILDREN = [1, 2, 3, 4]


def random_graph(n_nodes, density, seed):
    upper = np.triu(np.random.default_rng(seed).random((n_nodes, n_nodes)) < density, 1)
    return sparse.csr_array(upper + upper.T)


@pytest.mark.parametrize("density", [0.06, 0.12, 0.5])
def test_weights_are_effective_resistances(density):
    graph = random_graph(25, density, 0)
    inverse = np.linalg.pinv(laplacian(graph.astype(float)).toarray())
    resistance = inverse.diagonal()[:, None] + inverse.diagonal() - 2 * inverse
    weights = forest_weights(graph, 5000).toarray()
    np.testing.assert_allclose(weights, np.triu(resistance * graph.toarray(), 1), atol=0.03)
    assert forest_weights(graph, 3).sum() == pytest.approx(25 - connected_components(graph)[0])


def tree_correlations(edge_values):
    matrix = torch.eye(5, dtype=torch.float64)
    for parent, child, value in zip(PARENTS, CHILDREN, edge_values, strict=True):
        matrix[child, :child] = matrix[:child, child] = value * matrix[parent, :child]
    return matrix


@pytest.mark.parametrize("rho", [[0, 0, 0, 0], [0.9, -0.3, 0.5, 0.99]])
def test_state_terms_add_up_to_the_exact_divergence_on_a_tree(rho):
    torch.manual_seed(0)
    mean, scale = torch.randn(5, 1).double(), torch.rand(5, 1).double() + 0.2
    posterior = MultivariateNormal(mean[:, 0], tree_correlations(rho) * scale * scale.T)
    prior = MultivariateNormal(0 * mean[:, 0], tree_correlations([graph_prior.CORRELATION] * 4))
    ends = (Normal(mean[rows], scale[rows]) for rows in (PARENTS, CHILDREN))
    edges = graph_prior.state_edge_term(*ends, torch.tensor(rho, dtype=torch.float64)[:, None])
    total = state_divergence(Normal(mean, scale)).sum() + edges.sum()
    torch.testing.assert_close(total, kl_divergence(posterior, prior))


def test_type_terms_add_up_to_the_exact_divergence_on_a_tree():
    torch.manual_seed(0)
    q, prior, tau = (
        torch.randn(5, 3).double().softmax(-1),
        torch.tensor([0.5, 0.3, 0.2]).double(),
        0.8,
    )
    step, exact = tau * torch.eye(3) + (1 - tau) * prior, 0
    for types in map(torch.tensor, itertools.product(range(3), repeat=5)):
        chance = q[range(5), types].prod()
        exact += (
            chance * (chance / prior[types[0]] / step[types[PARENTS], types[CHILDREN]].prod()).log()
        )
    edges = graph_prior.type_edge_term(q[PARENTS], q[CHILDREN], prior, tau)
    torch.testing.assert_close(type_divergence(q.log(), prior.log()).sum() + edges.sum(), exact)


def test_sampled_edges_estimate_the_weighted_sum_without_bias():
    torch.manual_seed(0)
    weights, values = forest_weights(random_graph(30, 0.15, 1)), torch.rand(30, 1)
    links = graph_prior.Links(Cells.plain(values), weights)
    a, b = links.sample(200_000)
    estimate = links.weight_per_cell * (a.state_features * b.state_features).mean()
    exact = values[:, 0].numpy() @ weights @ values[:, 0].numpy() / 30
    assert float(estimate) == pytest.approx(exact, rel=0.01)


def test_expected_distance_matches_sampling():
    torch.manual_seed(0)
    a, b, rho = Normal(torch.tensor([1.0]), 0.5), Normal(torch.tensor([-0.5]), 2.0), 0.7
    first, second = torch.randn(2, 400_000)
    gaps = 1 + 0.5 * first - (-0.5 + 2 * (rho * first + (1 - rho**2) ** 0.5 * second))
    expected = float(gaps.square().mean())
    assert float(graph_prior.expected_distance(a, b, rho)) == pytest.approx(expected, rel=0.01)


def test_pair_correlations_are_symmetric():
    prior, (a, b) = graph_prior.PairwiseStatePrior(1, 3, 2, 4), torch.randn(2, 6, 4)
    torch.testing.assert_close(prior.correlation(a, b), prior.correlation(b, a))


def test_states_pool_only_within_a_type():
    chain = sparse.csr_array(np.eye(3, k=1) + np.eye(3, k=-1))
    pooled = pooled_states(np.array([[1.0], [-1], [5]]), np.array([0, 0, 1]), chain)
    shrunk = 1 / (1 + 2 * NEIGHBOUR_PULL)
    np.testing.assert_allclose(pooled[:, 0], [shrunk, -shrunk, 5], atol=1e-3)
