"""Reads a graph of linked cells from `obsp`."""

import numpy as np
from anndata import AnnData
from scipy import sparse

from scvi_cplmix._messages import InputError, examples


def read_graph(adata: AnnData, key: str) -> sparse.csr_array:
    """The undirected graph with a link wherever either direction is not zero, bar self-loops."""
    if key not in adata.obsp:
        raise InputError(
            f"adata.obsp has no graph {key!r}; it has {examples(adata.obsp) or 'none'}."
        )
    stored = adata.obsp[key]
    if stored.shape != (adata.n_obs, adata.n_obs):
        raise InputError(f"adata.obsp[{key!r}] has shape {stored.shape}, not cells × cells.")
    matrix = sparse.coo_array(stored.compute() if hasattr(stored, "compute") else stored)
    if not (np.isfinite(matrix.data) & (matrix.data >= 0)).all():
        raise InputError(
            f"adata.obsp[{key!r}] has NaN, infinite or negative values. "
            "Give linked cells a positive value, and all others 0."
        )
    linked = (matrix.data > 0) & (matrix.row != matrix.col)
    entries = np.ones(linked.sum(), bool), (matrix.row[linked], matrix.col[linked])
    directed = sparse.csr_array(entries, shape=matrix.shape)
    return directed + directed.T
