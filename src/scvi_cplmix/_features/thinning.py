"""Counts as a shallower run would have sequenced them."""

import numpy as np
from scipy import sparse


def kept_by_chance(
    counts: sparse.csr_array, shares: np.ndarray, rng: np.random.Generator
) -> sparse.csr_array:
    """Each cell keeps each molecule with the chance in `shares`."""
    molecules = np.ceil(counts.data)  # values such as TPM need not be whole
    kept = rng.binomial(molecules.astype(np.int64), shares.repeat(np.diff(counts.indptr)))
    values = (counts.data * kept / molecules).astype(np.float32)
    return sparse.csr_array((values, counts.indices, counts.indptr), counts.shape)
