"""Chooses the genes to train on, and finds them again in other data by name."""

import numpy as np
import pandas as pd
import torch
from anndata import AnnData
from scipy import sparse

from scvi_cplmix._config import MAX_GENES, MIN_GENES
from scvi_cplmix._messages import InputError, examples, warn

N_CHOSEN = 2000
OVERDISPERSION = 0.01
VALUES_PER_BLOCK = 2**21
MIN_SHARED = 0.5


def user_mask(adata: AnnData, mask_var: object, names: pd.Index) -> np.ndarray | None:
    """The genes among `names` that the user picked, or `None` if they left it to us."""
    if mask_var is None:
        if "highly_variable" not in adata.var.columns:
            return None
        mask_var = "highly_variable"
    if isinstance(mask_var, str):
        if mask_var not in adata.var.columns:
            raise InputError(f"`mask_var` names no column of adata.var: {mask_var!r}.")
        mask_var = adata.var[mask_var]
    mask = pd.Series(np.asarray(mask_var, object).ravel())
    # Concatenation leaves a missing value where a gene had no mark.
    if len(mask) != adata.n_vars or not mask.dropna().isin([0, 1]).all():
        raise InputError(
            f"The gene mask must hold True or False for each of the {adata.n_vars:,} genes. "
            "Pass such an array, or the name of such a column, as `mask_var`."
        )
    picked = mask.isin([1]).to_numpy()
    return (
        picked if names.equals(pd.Index(adata.var_names)) else names.isin(adata.var_names[picked])
    )


def most_variable(counts: sparse.csr_array) -> np.ndarray:
    """A mask of the genes whose Pearson residuals vary most (Lause et al. 2021)."""
    totals = counts.sum(0)
    if (totals > 0).sum() <= N_CHOSEN:
        return totals > 0
    depth, share = torch.tensor(counts.sum(1))[:, None], torch.tensor(totals / totals.sum())
    limit = len(depth) ** 0.5
    moments = torch.zeros(2, len(totals), dtype=torch.float64)
    step = max(VALUES_PER_BLOCK // len(totals), 1)
    for start in range(0, len(depth), step):
        expected = depth[start : start + step] * share
        residuals = torch.from_numpy(counts[start : start + step].toarray()).sub_(expected)
        residuals *= (
            expected.addcmul_(expected, expected, value=OVERDISPERSION).add_(1e-12).rsqrt_()
        )
        moments[0] += residuals.clamp_(-limit, limit).sum(0)
        moments[1] += residuals.square_().sum(0)
    spread = moments[1] - moments[0].square() / len(depth)
    return np.isin(np.arange(len(totals)), spread.argsort(stable=True)[-N_CHOSEN:])


def check_chosen(chosen: pd.Index) -> None:
    """Refuse too few genes, or too many."""
    if not MIN_GENES <= len(chosen) <= MAX_GENES:
        raise InputError(
            f"The model needs from {MIN_GENES} to {MAX_GENES:,} genes, but has {len(chosen):,}. "
            "Check the matrix, `mask_var` and adata.var['highly_variable']."
        )


def find(wanted: pd.Index, names: pd.Index) -> np.ndarray:
    """The position of each wanted gene among `names`, or -1 where it is missing."""
    relevant = np.flatnonzero(names.isin(wanted))
    shared = names[relevant]
    if shared.has_duplicates:
        raise InputError(
            f"Gene names are repeated: {examples(shared[shared.duplicated()].unique())}. "
            "Call `adata.var_names_make_unique()`, or sum the repeated genes."
        )
    overlap = f"The data hold {len(shared):,} of the model's {len(wanted):,} genes."
    if len(shared) < MIN_SHARED * len(wanted):
        raise InputError(f"{overlap} At least half are needed. {_diagnose(wanted, names)}")
    if len(shared) < len(wanted):
        warn(f"{overlap} The missing genes are given their mean in the training cells.")
    return np.append(relevant, -1)[shared.get_indexer(wanted)]


def _diagnose(wanted: pd.Index, names: pd.Index) -> str:
    sides = f"the model has {examples(wanted[:2])} and the data {examples(names[:2])}"
    wanted, names = wanted.astype(str), names.astype(str)
    if wanted.str.lower().isin(names.str.lower()).mean() >= MIN_SHARED:
        return f"The names differ in letter case: {sides}. Rename adata.var_names to match."
    if len({genes.str.match(r"ENS[A-Z]*\d{6}").mean() > 0.5 for genes in (wanted, names)}) > 1:
        return f"One side uses Ensembl ids and the other symbols: {sides}. Convert adata.var_names."
    return f"Pass data with all its genes, or train on the shared ones; {sides}."
