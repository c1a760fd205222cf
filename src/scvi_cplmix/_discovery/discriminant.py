"""A linear classifier in closed form."""

import torch
from torch import Tensor
from torch.nn.functional import normalize

from scvi_cplmix._features.cells import group_means


def direction(type_features: Tensor) -> Tensor:
    """Cells at one length. Shallow cells lie nearer the origin, whatever their type."""
    return normalize(type_features, dim=-1) * type_features.shape[-1] ** 0.5


def linear_discriminant(
    features: Tensor, labels: Tensor, n_labels: int, shrinkage: float = 1.0
) -> tuple[Tensor, Tensor]:
    """The weight and bias of the log-odds, with the covariance shrunk towards its mean variance."""
    centres, sizes = group_means(features, labels, n_labels), labels.bincount(minlength=n_labels)
    residuals = features - centres[labels]
    within = residuals.T @ residuals / len(features)
    ridge = shrinkage * within.diagonal().mean() + 0.01 * features.square().mean() + 1e-9
    weight = torch.linalg.solve(within + ridge * torch.eye(len(within)), centres.T)
    return weight, (sizes.clamp_min(1e-9) / len(labels)).log() - (centres.T * weight).sum(0) / 2
