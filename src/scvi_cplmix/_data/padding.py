"""Tells genes that were never measured, and filled with zeros, from genes that are off."""

import numpy as np
from scipy.special import expit, logit

from scvi_cplmix._data.dataset import Dataset
from scvi_cplmix._data.genes import MIN_SHARED
from scvi_cplmix._messages import InputError, warn

IMPLAUSIBLE = 15
"""Cells in which a gene would be expected, whichever type they had."""


def unmeasured(dataset: Dataset, shares: np.ndarray) -> np.ndarray:
    """A mask of the model's genes that the data lack. `shares` are types by genes.

    A sorted population lacks the markers of all others. So only genes that every type has can show
    that data were padded. The more of those are zero, the likelier that any other zero gene is too.
    """
    layout = dataset.layout
    absent, n_detected = layout.columns < 0, layout.survey.n_detected[layout.columns]
    is_zero = (n_detected == 0) & ~absent
    # Detections stand in for counts. There are fewer of them, so this errs towards "off".
    depth = (
        n_detected[~absent].sum()
        / dataset.n_cells
        / shares[:, ~absent & ~is_zero].sum(1, keepdims=True).clip(1e-9)
    )
    expected = dataset.n_cells * -np.expm1(-depth * shares) / 2
    telling = (expected.min(0) > IMPLAUSIBLE) & ~absent
    if not (telling & is_zero).any():
        return absent
    padded_share = (telling & is_zero).sum() / (telling.sum() + 1)
    if_measured = np.exp(-expected).mean(0).clip(1e-30)
    padded = is_zero & (expit(logit(padded_share) - np.log(if_measured)) > 0.5)
    found = (
        f"{padded.sum():,} of the model's {len(padded):,} genes are zero in all cells, although "
        "the training cells express them. They were probably not measured, and filled in by an "
        "outer join."
    )
    if (absent | padded).mean() > 1 - MIN_SHARED:
        raise InputError(
            f"{found} At least half of the genes are needed. Train on the shared ones."
        )
    warn(f"{found} They are given their mean in the training cells.")
    return absent | padded
