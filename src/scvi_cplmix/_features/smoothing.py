"""Type features of a neighbourhood, for tissue domains."""

import numpy as np
import torch
from scipy import sparse
from torch import Tensor
from torch.nn.functional import normalize

N_DOMAIN_STEPS = 2
N_DOMAIN_AXES = 20


def neighbourhood_features(features: Tensor, graph: sparse.csr_array) -> Tensor:
    """Features averaged over a few steps on the graph. A tissue domain is a mix of cells."""
    around = graph + sparse.eye_array(graph.shape[0], dtype=bool)
    step = (sparse.diags_array(1 / around.sum(1)) @ around).astype(np.float32)
    smoothed = normalize(features, dim=1).numpy() * features.shape[1] ** 0.5
    # Averaging makes the noise on minor axes look like patches of tissue.
    smoothed[:, N_DOMAIN_AXES:] *= 0.05
    for _ in range(N_DOMAIN_STEPS):
        smoothed = step @ smoothed
    return torch.from_numpy(smoothed)
