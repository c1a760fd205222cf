"""Copies of cells as a shallower run would have sequenced them. They keep their type exactly."""

import numpy as np
import torch
from scipy import sparse
from torch import Tensor

from scvi_cplmix._features.reader import CellReader, Sample

LEAST_SHARE, MOST_SHARE = 0.05, 0.5
MIN_DEPTH = 50
"""With fewer molecules, a copy says too little of its type to learn from."""


def shallow_features(reader: CellReader, sample: Sample) -> Tensor:
    """The type features of one thinned copy of each cell."""
    rng = np.random.default_rng(int(torch.randint(2**31, ())))
    return reader.cells(sample.rows, thinned(sample.counts, rng)).type_features


def thinned(counts: sparse.csr_array, rng: np.random.Generator) -> sparse.csr_array:
    """Each cell keeps each molecule with a chance of its own. None is left empty."""
    depth = counts.sum(1)
    shares = np.exp(rng.uniform(np.log(LEAST_SHARE), np.log(MOST_SHARE), len(depth)))
    shares = shares.clip(MIN_DEPTH / depth).clip(max=1)
    molecules = np.ceil(counts.data)  # values such as TPM need not be whole
    kept = rng.binomial(molecules.astype(np.int64), shares.repeat(np.diff(counts.indptr)))
    values = (counts.data * kept / molecules).astype(np.float32)
    return sparse.csr_array((values, counts.indices, counts.indptr), counts.shape)
