"""Tells genes that were never measured, and filled with zeros, from genes that are off."""

import numpy as np
from scipy import sparse
from scipy.special import expit, logit
from scipy.stats import poisson
from sklearn.cluster import KMeans

IMPLAUSIBLE, UNLIKELY = 15, 2
"""Cells in which a gene would be expected, whichever type they had."""
CHANCE, MANY = 1e-6, 1 / 3
"""Genes that are only unlikely to be zero tell of padding if so many are, beyond this chance."""
N_COMMON_GENES, MIN_GROUP = 100, 20


def padded(n_detected: np.ndarray, n_cells: int, shares: np.ndarray) -> np.ndarray:
    """A mask of the genes that were filled with zeros. `shares` are types by genes.

    A sorted population lacks the markers of all others. So only genes that every type has can show
    that data were padded. The more of those are zero, the likelier that any other zero gene is too.
    """
    is_zero = n_detected == 0
    if not is_zero.any():
        return is_zero
    # Detections stand in for counts. There are fewer of them, so this errs towards "off".
    depth = n_detected.sum() / n_cells / shares[:, ~is_zero].sum(1, keepdims=True).clip(1e-9)
    expected = n_cells * -np.expm1(-depth * shares) / 2
    least = expected.min(0)
    telling = least > UNLIKELY
    n_zero = (telling & is_zero).sum()
    by_chance = poisson.sf(n_zero - 1, np.exp(-least[telling]).sum() + 1e-30)
    if n_zero < MANY * telling.sum() or by_chance > CHANCE:
        telling = least > IMPLAUSIBLE
    if not (telling & is_zero).any():
        return np.zeros_like(is_zero)
    padded_share = (telling & is_zero).sum() / (telling.sum() + 1)
    if_measured = np.exp(-expected).mean(0).clip(1e-30)
    return is_zero & (expit(logit(padded_share) - np.log(if_measured)) > 0.5)


def padded_cells(counts: sparse.csr_array, shares: np.ndarray) -> np.ndarray:
    """A mask of cells that all lack many of the commonest genes, which the other cells have."""
    none = np.zeros(counts.shape[0], bool)
    common = np.argsort(-shares.min(0), kind="stable")[:N_COMMON_GENES]
    detected = (counts[:, common] > 0).toarray()
    if len(np.unique(detected, axis=0)) < MIN_GROUP:
        return none
    sides = KMeans(2, n_init=3, random_state=0).fit_predict(detected) == 1
    for side in (sides, ~sides):
        is_zero = ~detected[side].any(0)
        if side.sum() >= MIN_GROUP and is_zero.mean() > MANY:
            is_padded = padded((counts[side] > 0).sum(0), side.sum(), shares)[common]
            if (is_padded & (detected[~side].mean(0) > MANY)).mean() > MANY / 2:
                return side
    return none
