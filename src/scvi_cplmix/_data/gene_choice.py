"""Chooses the genes to train on."""

import numpy as np
import pandas as pd
from scipy import sparse

from scvi_cplmix._config import MAX_GENES, MIN_GENES
from scvi_cplmix._data.genes import MIN_SHARED, Genes, refuse_repeated
from scvi_cplmix._data.selection import as_mask
from scvi_cplmix._data.source import Source
from scvi_cplmix._messages import InputError, examples

N_CHOSEN = 2000
OVERDISPERSION = 0.01
CELLS_PER_BLOCK = 128
"""Few enough for their values to stay in the cache."""


def user_mask(source: Source, mask_var: object, genes: Genes) -> np.ndarray | None:
    """Those of the matrix's `genes` that the user picked, or `None` if they left it to us."""
    adata = source.rna
    if mask_var is None or isinstance(mask_var, str):
        key = mask_var
        mask_var = source.gene_column(key or "highly_variable")
        if mask_var is None and key is None:
            return None
        if mask_var is None:
            raise InputError(f"`mask_var` names no column of adata.var: {key!r}.")
    picked = as_mask(mask_var, pd.Index(adata.var_names), "genes")
    if picked is None:
        raise InputError(
            f"The gene mask must hold True or False for each of the {adata.n_vars:,} genes. "
            "Pass such an array, or the name of such a column, as `mask_var`."
        )
    marked, kinds = source.features(use_raw=False)
    if marked.same_as(genes):
        return picked
    if marked.take(kinds == "gene").same_as(genes):
        return picked[kinds == "gene"]
    marked = marked.take(picked & (kinds == "gene"))
    columns = genes.find(marked)
    if (columns >= 0).sum() < MIN_SHARED * len(columns):
        raise InputError(
            f"The genes marked in adata.var, such as {examples(marked.names[:2])}, have other "
            f"names in adata.raw, such as {examples(genes.names[:2])}. Keep the old names in "
            "adata.var['gene_ids'] or adata.var['gene_symbols'], or remove the mask."
        )
    return np.isin(np.arange(len(genes.names)), columns)


def most_variable(counts: sparse.csr_array, n_genes: int = N_CHOSEN) -> np.ndarray:
    """A mask of the genes whose clipped Pearson residuals (Lause et al. 2021) most exceed chance.

    Chance moves the residuals of a rare gene more, so shallow data get their abundant genes.
    Zeros are given their Poisson residual, so that only stored values need be visited.
    """
    n_cells, totals = counts.shape[0], counts.sum(0).astype(float)
    if (totals > 0).sum() <= n_genes:
        return totals > 0
    shares, depths, summed = (
        (totals / totals.sum()).astype(np.float32),
        counts.sum(1),
        totals.copy(),
    )
    for first in range(0, n_cells, CELLS_PER_BLOCK):
        starts = counts.indptr[first : first + CELLS_PER_BLOCK + 1]
        genes = counts.indices[stored := slice(starts[0], starts[-1])].astype(np.intp)
        expected = shares[genes] * depths[first : first + CELLS_PER_BLOCK].repeat(np.diff(starts))
        squares = (counts.data[stored] - expected) ** 2 / (
            expected * (1 + OVERDISPERSION * expected)
        )
        summed += np.bincount(genes, np.minimum(squares, n_cells) - expected, len(totals))
    variance = summed / n_cells
    score = np.where(totals > 0, (variance - 1) / np.sqrt(2 + n_cells / totals.clip(1e-9)), -np.inf)
    return np.isin(np.arange(len(totals)), score.argsort(kind="stable")[-n_genes:])


def check_chosen(genes: Genes, mask: np.ndarray) -> None:
    """Refuse too few genes, too many, or any that their name does not tell from another."""
    if not MIN_GENES <= mask.sum() <= MAX_GENES:
        raise InputError(
            f"The model needs from {MIN_GENES} to {MAX_GENES:,} genes, but has {mask.sum():,}. "
            "Check the matrix, `mask_var` and adata.var['highly_variable']."
        )
    refuse_repeated(genes.names[mask & genes.names.duplicated(keep=False)])
