"""Each arm learns the counts by itself, from masked copies of its own cells."""

from typing import NamedTuple

import numpy as np
import torch
from scipy import sparse
from torch import Tensor
from torch.distributions import kl_divergence

from scvi_cplmix._features.dense import dense
from scvi_cplmix._features.projection import main_axes
from scvi_cplmix._fitted.count_model import CountModel
from scvi_cplmix._messages import progress
from scvi_cplmix._nn.count_arms import CountArms

BATCH_SIZE = 128
N_PASSES, MIN_STEPS, MAX_STEPS = 6, 60, 240
"""With more passes, arms learn the noise of their own cells. More steps hardly move the types."""
LEARNING_RATE = 0.01
COMPONENT_PACE, SHAPE_PACE = 0.075, 5.0
"""Factors on the learning rate. The components start near their goal, and the dispersions far."""
MASKED = 0.3
"""The share of genes that an arm's encoder goes without in each copy."""
CELLS_FOR_SHAPE = 4
"""The dispersions need slow functions, and few cells of each step."""


class Lessons(NamedTuple):
    """The cells that the arms learn from."""

    counts: sparse.csr_array
    unseen: np.ndarray
    """Arms by cells: a mask of those that each arm goes without."""


def usual_steps(n_cells: int) -> int:
    """The budget for this many cells."""
    return int(np.clip(N_PASSES * n_cells // BATCH_SIZE, MIN_STEPS, MAX_STEPS))


@torch.no_grad()
def initialise(model: CountModel, counts: Tensor) -> None:
    """Start each encoder as principal components, and each decoder as a regression on them."""
    arms, depth = model.arms, counts.sum(1, keepdim=True)
    model.target = depth.median().cpu()
    centred = model.fit_genes(counts).sub_(model.mean.to(counts))
    axes, weight, size = main_axes(centred, model.n_features)
    axes = torch.nn.functional.pad(axes / size, (0, model.n_features - axes.shape[1]))
    model.weight = weight.cpu()
    arms.components[:] = axes.cpu()
    z = model.posterior(counts).loc[0].to(counts)
    spread = z.square().mean(0).sqrt().clamp_min(1e-2)
    arms.log_prior_scale[:] = spread.log().cpu()

    # One Newton step of a Poisson regression, damped for the genes that it would overshoot.
    shares = (counts.sum(0) + 0.1) / depth.sum()
    curvature = z.T @ (z * depth)
    curvature += (1e-3 * curvature.diagonal().mean() + 1e-6) * torch.eye(len(curvature)).to(z)
    slopes = torch.linalg.solve(curvature, z.T @ counts - z.T @ depth * shares)
    slopes /= shares + 10 / depth.sum()
    slopes /= 1 + (slopes * spread[:, None]).norm(dim=0)
    arms.genes.weight[:, : len(slopes)] = slopes.cpu()
    arms.genes.bias[:] = shares.log().cpu()


def learn(
    model: CountModel, lessons: Lessons, n_steps: int, device: torch.device, show_progress: bool
) -> None:
    """Take the steps, for all arms at once."""
    arms = model.arms.to(device)
    optimizer = _optimizer(arms)
    schedule = torch.optim.lr_scheduler.OneCycleLR(
        optimizer,
        [group["lr"] for group in optimizer.param_groups],
        total_steps=max(n_steps, 10),
        pct_start=0.15,
        cycle_momentum=False,
    )
    copies = _Copies(model, lessons, device)
    with progress("Learning the counts", n_steps * BATCH_SIZE, show_progress) as bar:
        for rows in _minibatches(lessons.unseen, n_steps):
            optimizer.zero_grad()
            _accumulate_gradients(arms, *copies.of(rows))
            optimizer.step()
            schedule.step()
            bar.update(BATCH_SIZE)
    optimizer.zero_grad()
    arms.cpu()


def _optimizer(arms: CountArms) -> torch.optim.Adam:
    paces = {arms.components: COMPONENT_PACE, arms.log_shape: SHAPE_PACE}
    groups = [{"params": [weight], "lr": pace * LEARNING_RATE} for weight, pace in paces.items()]
    groups.append({"params": [weight for weight in arms.parameters() if weight not in paces]})
    return torch.optim.Adam(groups, LEARNING_RATE, betas=(0.9, 0.98), fused=True)


def _minibatches(unseen: np.ndarray, n_steps: int) -> np.ndarray:
    """Steps by arms by cells. Each arm passes over its own cells, in an order of its own."""
    orders = []
    for own in map(np.flatnonzero, ~unseen):
        n_passes = n_steps * BATCH_SIZE // len(own) + 1
        order = torch.cat([torch.randperm(len(own)) for _ in range(n_passes)]).numpy()
        orders.append(own[order[: n_steps * BATCH_SIZE]].reshape(n_steps, BATCH_SIZE))
    return np.stack(orders, 1)


class _Copies:
    """Makes the counts of a minibatch dense, and masks their expression."""

    def __init__(self, model: CountModel, lessons: Lessons, device: torch.device):
        self.counts, self.device, self.target = lessons.counts, device, float(model.target)
        self.mean = model.mean.to(device)
        # Random numbers are slow, so each step takes its rows from one table of masks.
        n_masks = 2 * len(lessons.unseen) * BATCH_SIZE
        is_kept = torch.rand(n_masks, len(self.mean), device=device) > MASKED
        self.masks = is_kept * model.weight.to(device) / (1 - MASKED)

    def of(self, rows: np.ndarray) -> list[Tensor]:
        """The counts, the encoders' input and the log of the relative depth, for each arm."""
        stored = self.counts[rows.ravel()]
        counts = dense(stored, self.device)
        relative_depth = stored.sum(1) / self.target
        stored.data = np.log1p(stored.data / relative_depth.repeat(np.diff(stored.indptr)))
        first = int(torch.randint(len(self.masks) - rows.size, ()))
        masked = dense(stored, self.device).sub_(self.mean)
        masked.mul_(self.masks[first : first + rows.size])
        log_depth = torch.from_numpy(np.log(relative_depth)).to(self.device)
        return [x.view(*rows.shape, -1) for x in (counts, masked, log_depth)]


def _accumulate_gradients(
    arms: CountArms, counts: Tensor, masked: Tensor, log_depth: Tensor
) -> None:
    """Of each arm's negative evidence bound, summed over its cells."""
    posterior = arms.posterior(masked @ arms.components, log_depth)
    logits = arms.logits(posterior.rsample())
    shares = logits.detach().softmax(-1)
    means = shares * counts.sum(-1, keepdim=True)
    some = slice(CELLS_FOR_SHAPE)
    of_shape = arms.likelihood.log_prob(counts[:, some], means[:, some].clone(), arms.shape)
    loss = kl_divergence(posterior, arms.prior).sum() - of_shape.sum()
    slope = arms.likelihood.slope(counts, means, arms.shape.detach())
    of_logits = shares.mul_(slope.sum(-1, keepdim=True)).sub_(slope)  # through the softmax
    torch.autograd.backward([loss, logits], [None, of_logits])
