"""Example data that need no download: real blood cells, and a simulator with known answers."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
import scanpy as sc
from anndata import AnnData
from scipy import sparse

from scvi_cplmix._config import whole_number
from scvi_cplmix._data.simulation import Planted
from scvi_cplmix._messages import InputError

__all__ = ["pbmc", "simulate"]


def pbmc() -> AnnData:
    """Counts of 700 blood cells in 765 genes, from the 10x Genomics 68k set (Zheng et al. 2017).

    They are recovered from the log-normalised values that scanpy ships.

    Returns
    -------
    Counts in `X`. ``obs["cell_type"]`` holds the labels that Zheng et al. gave the cells, by
    correlation with purified populations.

    Examples
    --------
    >>> adata = scvi_cplmix.datasets.pbmc()
    """
    shipped = sc.datasets.pbmc68k_reduced()
    depth = shipped.obs["n_counts"].to_numpy()[:, None]
    counts = np.rint(np.expm1(shipped.raw.X.toarray()) * depth / 1e4).astype(np.float32)
    obs = pd.DataFrame({"cell_type": shipped.obs["bulk_labels"]}).rename_axis(index=None)
    var = pd.DataFrame(index=shipped.raw.var_names.rename(None))
    return AnnData(sparse.csr_matrix(counts), obs, var)


def simulate(
    n_cells: int = 2000,
    n_genes: int = 1000,
    n_types: int = 5,
    *,
    proportions: Sequence[float] | None = None,
    hierarchy: bool = False,
    type_strength: float = 1.0,
    state_strength: float = 0.3,
    n_batches: int = 1,
    batch_strength: float = 0.3,
    private_type: bool = False,
    depth: tuple[float, float] = (1000, 10_000),
    seed: int = 0,
) -> AnnData:
    """Negative binomial counts with planted types, a gradient within each type, and batches.

    Parameters
    ----------
    n_cells, n_genes, n_types
        The sizes.
    proportions
        The share of each type. By default they are equal.
    hierarchy
        Points the types into families and classes of five. Then a type has half as many markers
        of its own, and shares others with its relatives.
    type_strength, state_strength
        The spread of the log fold changes of a type, and along its gradient. Each moves a tenth
        of the genes.
    n_batches, batch_strength
        The number of batches, and the spread of their log fold changes in all genes.
    private_type
        Put all cells of the last type in the last batch.
    depth
        The range of the cells' expected counts, which are uniform on a log scale.
    seed
        The same seed gives the same data.

    Returns
    -------
    Counts in `X`, and the truth in ``obs["cell_type"]``, ``obs["state"]`` and ``obs["batch"]``.

    Examples
    --------
    >>> adata = scvi_cplmix.datasets.simulate(n_types=6, n_batches=2, private_type=True)
    """
    sizes = {"n_cells": n_cells, "n_genes": n_genes, "n_types": n_types, "n_batches": n_batches}
    for name, size in sizes.items():
        whole_number(name, size, 1)
    shares = np.ones(n_types) if proportions is None else np.asarray(proportions, float)
    if shares.shape != (n_types,) or not (shares > 0).all():
        raise InputError(f"`proportions` must hold {n_types} positive shares, one for each type.")
    planted = Planted(
        n_cells,
        n_genes,
        shares,
        hierarchy=hierarchy,
        type_strength=type_strength,
        state_strength=state_strength,
        n_batches=n_batches,
        batch_strength=batch_strength,
        private_type=private_type,
        depth=depth,
        seed=seed,
    )
    counts = sparse.vstack(list(planted.blocks(np.arange(n_cells))), format="csr")
    return AnnData(counts, planted.obs(), planted.var())
