"""The share of a graph's spanning forests that hold each edge."""

import igraph
import numba
import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import connected_components

N_FORESTS = 16


def forest_weights(graph: sparse.csr_array, n_forests: int = N_FORESTS) -> sparse.coo_array:
    """Edge frequencies over uniform spanning forests, as the upper triangle of a matrix.

    They estimate the edges' effective resistances without bias. Any mixture of forests is a valid
    prior, so the evidence bound stays a bound however few are drawn.
    """
    edges = sparse.triu(graph, 1, format="coo")
    # Every forest holds every bridge, and walks along chains of them would be slow.
    is_bridge = np.zeros(edges.nnz, bool)
    is_bridge[igraph.Graph(graph.shape[0], np.column_stack(edges.coords)).bridges()] = True
    bridges, rest = (
        sparse.csr_array((np.ones(part.sum()), (edges.row[part], edges.col[part])), graph.shape)
        for part in (is_bridge, ~is_bridge)
    )
    walkable = rest + rest.T
    roots = np.unique(connected_components(walkable)[1], return_index=True)[1]
    uses = _wilson(walkable.indptr, walkable.indices, roots, n_forests, np.random.default_rng(0))
    used = sparse.csr_array((uses / n_forests, walkable.indices, walkable.indptr), graph.shape)
    return (bridges + sparse.triu(used + used.T, 1)).tocoo()


@numba.njit
def _wilson(
    indptr: np.ndarray,
    indices: np.ndarray,
    roots: np.ndarray,
    n_forests: int,
    generator: np.random.Generator,
) -> np.ndarray:
    """How often each directed edge leads towards the root, by loop-erased random walks."""
    n_nodes = len(indptr) - 1
    uses, last_exit = np.zeros(len(indices)), np.zeros(n_nodes, np.int64)
    for _ in range(n_forests):
        in_forest = np.zeros(n_nodes, np.bool_)
        in_forest[roots] = True
        for start in range(n_nodes):
            node = start
            while not in_forest[node]:
                degree = indptr[node + 1] - indptr[node]
                last_exit[node] = indptr[node] + int(generator.random() * degree)
                node = indices[last_exit[node]]
            node = start
            while not in_forest[node]:
                in_forest[node] = True
                uses[last_exit[node]] += 1
                node = indices[last_exit[node]]
    return uses
