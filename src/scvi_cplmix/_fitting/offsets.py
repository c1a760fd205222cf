"""The decoders' last touch, in closed form: observed over expected counts in groups of cells."""

import numpy as np
import torch
from scipy import sparse
from sklearn.cluster import KMeans
from torch import Tensor
from torch.nn.functional import normalize

from scvi_cplmix._data.covariates import Covariates
from scvi_cplmix._fitted.count_model import CELLS_PER_DECODING, CountModel
from scvi_cplmix._fitting.codes import regressed

CELLS_PER_CENTRE, MAX_CENTRES = 50, 100
PRIOR_COUNTS = 3.0
"""An offset is pulled towards 0, with the weight of this many molecules."""
LARGEST_SLOPE = 0.5


@torch.no_grad()
def fit_offsets(
    model: CountModel, z: Tensor, counts: Tensor, design: sparse.csr_array, covariates: Covariates
) -> None:
    """Fit what each region of the codes, and then each covariate, adds to the genes' logits.

    In a few hundred steps a decoder does not learn how far off a marker is outside of its type.
    The regions mend that. Batches come last, since an arm that knew them while it learned could
    put the difference between two sorted libraries down to them, and leave it out of the code.
    """
    counts = counts.cpu()
    expected = torch.cat([model.shares(part).mean(0) for part in z.split(CELLS_PER_DECODING, 1)])
    expected *= counts.sum(1, keepdim=True)
    codes = model.codes(z).mean(0)
    model.centres = _centres(codes)
    nearness = model.nearness(codes)
    observed, usual = (nearness.T @ values + PRIOR_COUNTS for values in (counts, expected))
    model.centre_offsets = (observed / usual).log()
    model.logit_readout += regressed(codes, codes.T @ nearness) @ model.centre_offsets
    if design.shape[1]:
        expected *= (nearness @ model.centre_offsets).exp_()
        model.offsets = _of_covariates(counts.numpy(), expected.numpy(), design, covariates)


def _centres(codes: Tensor) -> Tensor:
    n_centres = int(np.clip(len(codes) // CELLS_PER_CENTRE, 1, MAX_CENTRES))
    found = KMeans(n_centres, n_init=1, max_iter=10, random_state=0).fit(normalize(codes).numpy())
    return torch.from_numpy(found.cluster_centers_)


def _of_covariates(
    counts: np.ndarray, expected: np.ndarray, design: sparse.csr_array, covariates: Covariates
) -> Tensor:
    """One covariate after another. `expected` is used up."""
    offsets = np.zeros((design.shape[1], counts.shape[1]), np.float32)
    n_levels = design.shape[1] - len(covariates.moments)
    continuous = [slice(k, k + 1) for k in range(n_levels, design.shape[1])]
    for columns in covariates.blocks + continuous:
        own = design[:, columns]
        step = (own.T @ counts - own.T @ expected) / (own.power(2).T @ expected + PRIOR_COUNTS)
        is_level = columns.stop <= n_levels
        # For a level, this is the log of observed over expected counts. For a slope it is Newton's.
        offsets[columns] = np.log1p(step) if is_level else step.clip(-LARGEST_SLOPE, LARGEST_SLOPE)
        expected *= np.exp(own @ offsets[columns])
    return torch.from_numpy(offsets)
