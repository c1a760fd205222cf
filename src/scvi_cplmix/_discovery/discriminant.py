"""Linear classifiers."""

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy, normalize

from scvi_cplmix._features.cells import group_means

SHORTEST = 0.1
"""A shorter code is not stretched, since its direction is rounding error."""
N_STEPS, BATCH_SIZE, LEARNING_RATE = 200, 256, 0.05
PRIOR_VARIANCE = 0.3
"""Of each weight of a logistic regression, on features of unit variance."""
BALANCE = 0.5
"""A label is drawn as this power of its size, so that rare ones are learned."""


def direction(type_features: Tensor) -> Tensor:
    """Cells at one length. Shallow cells lie nearer the origin, whatever their type."""
    return normalize(type_features, dim=-1, eps=SHORTEST) * type_features.shape[-1] ** 0.5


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


@torch.enable_grad()
def logistic_regression(features: Tensor, targets: Tensor, n_labels: int) -> tuple[Tensor, Tensor]:
    """A weight and a bias for each row of `targets`, where -1 leaves a cell out."""
    sizes = torch.stack([(row + 1).bincount()[row + 1] for row in targets])
    chances = sizes ** (BALANCE - 1) * (targets >= 0)
    draws = torch.multinomial(chances, N_STEPS * BATCH_SIZE, replacement=True)
    weight = torch.zeros(len(targets), features.shape[1], n_labels, requires_grad=True)
    bias = torch.zeros(len(targets), 1, n_labels, requires_grad=True)
    decay = 1 / (PRIOR_VARIANCE * float((targets >= 0).sum()))
    optimizer = ridge_adam(weight, bias, decay, LEARNING_RATE)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, N_STEPS)
    for rows in draws.split(BATCH_SIZE, 1):
        optimizer.zero_grad()
        logits = features[rows] @ weight + bias
        cross_entropy(logits.flatten(0, 1), targets.gather(1, rows).flatten()).backward()
        optimizer.step()
        schedule.step()
    return weight.detach(), bias.detach()


def ridge_adam(
    weight: Tensor, bias: Tensor, decay: float, learning_rate: float
) -> torch.optim.Adam:
    """Adam, with a normal prior on the weight alone."""
    optimizer = torch.optim.Adam([bias], learning_rate, betas=(0.9, 0.98), fused=True)
    optimizer.add_param_group({"params": [weight], "weight_decay": decay})
    return optimizer
