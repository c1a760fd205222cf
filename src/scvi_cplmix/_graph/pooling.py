"""Lets linked cells share their states at inference."""

from functools import partial

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import laplacian
from scipy.sparse.linalg import cg

from scvi_cplmix._graph.prior import CORRELATION

# The prior's pull on a cell: in a forest it has two edges on average.
NEIGHBOUR_PULL = 2 * CORRELATION / (1 - CORRELATION**2)


def pooled_states(states: np.ndarray, types: np.ndarray, graph: sparse.csr_array) -> np.ndarray:
    """States that balance each cell's own against the mean of its linked cells of the same type."""
    edges = graph.tocoo()
    same = (types[edges.row] == types[edges.col]) & (types[edges.row] >= 0)
    within = sparse.csr_array(
        (np.ones(same.sum()), (edges.row[same], edges.col[same])), graph.shape
    )
    degree = within.sum(1).clip(1)
    system = sparse.diags_array(degree) + NEIGHBOUR_PULL * laplacian(within)
    solve = partial(cg, system.tocsr(), M=sparse.diags_array(1 / system.diagonal()))
    pooled = np.column_stack([solve(degree * np.nan_to_num(own))[0] for own in states.T])
    return np.where(np.isnan(states), np.nan, pooled)
