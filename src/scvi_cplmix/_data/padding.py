"""Tells genes that were never measured, and filled with zeros, from genes that are off."""

import numpy as np
from scipy.special import expit, logit

from scvi_cplmix._data.dataset import Dataset

IMPLAUSIBLE = 15
"""Cells in which a gene would be expected, whichever type they had."""


def padded(dataset: Dataset, columns: np.ndarray, shares: np.ndarray) -> np.ndarray:
    """A mask of the `columns` that were filled with zeros. `shares` are types by those genes.

    A sorted population lacks the markers of all others. So only genes that every type has can show
    that data were padded. The more of those are zero, the likelier that any other zero gene is too.
    """
    absent = columns < 0
    n_detected = dataset.layout.survey.n_detected[columns]
    is_zero = (n_detected == 0) & ~absent
    if not is_zero.any():
        return is_zero
    # Detections stand in for counts. There are fewer of them, so this errs towards "off".
    depth = (
        n_detected[~absent].sum()
        / dataset.n_cells
        / shares[:, ~absent & ~is_zero].sum(1, keepdims=True).clip(1e-9)
    )
    expected = dataset.n_cells * -np.expm1(-depth * shares) / 2
    telling = (expected.min(0) > IMPLAUSIBLE) & ~absent
    if not (telling & is_zero).any():
        return np.zeros_like(is_zero)
    padded_share = (telling & is_zero).sum() / (telling.sum() + 1)
    if_measured = np.exp(-expected).mean(0).clip(1e-30)
    return is_zero & (expit(logit(padded_share) - np.log(if_measured)) > 0.5)
