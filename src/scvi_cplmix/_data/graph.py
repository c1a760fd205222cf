"""Reads a graph of linked cells from `obsp`."""

import numpy as np
from scipy import sparse

from scvi_cplmix._data.source import Source
from scvi_cplmix._messages import InputError, examples


def read_graph(source: Source, key: str) -> sparse.csr_array:
    """The undirected graph with a link wherever either direction is not zero, bar self-loops."""
    if key not in source.graph_names:
        raise InputError(
            f"adata.obsp has no graph {key!r}; it has {examples(source.graph_names) or 'none'}."
        )
    matrix = source.graph(key)
    if not (np.isfinite(matrix.data) & (matrix.data >= 0)).all():
        raise InputError(
            f"adata.obsp[{key!r}] has NaN, infinite or negative values. "
            "Give linked cells a positive value, and all others 0."
        )
    linked = (matrix.data > 0) & (matrix.row != matrix.col)
    entries = np.ones(linked.sum(), bool), (matrix.row[linked], matrix.col[linked])
    directed = sparse.csr_array(entries, shape=matrix.shape)
    return directed + directed.T
