"""Each arm learns the counts by itself, from masked copies of its own cells."""

import math
from collections.abc import Iterable, Iterator
from itertools import islice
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
    """One block of the cells that the arms learn from."""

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
    model: CountModel,
    blocks: Iterable[Lessons],
    n_steps: int,
    device: torch.device,
    show_progress: bool,
) -> None:
    """Take the steps, for all arms at once, with one pass over each block in turn."""
    arms = model.arms.to(device)
    optimizer = _optimizer(arms)
    schedule = torch.optim.lr_scheduler.OneCycleLR(
        optimizer,
        [group["lr"] for group in optimizer.param_groups],
        total_steps=max(n_steps, 10),
        pct_start=0.15,
        cycle_momentum=False,
    )
    copies = _Copies(model, device)
    with progress("Learning the counts", n_steps * BATCH_SIZE, show_progress) as bar:
        for stored in islice(_minibatches(blocks), n_steps):
            optimizer.zero_grad()
            _accumulate_gradients(arms, *copies.of(stored))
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


def _minibatches(blocks: Iterable[Lessons]) -> Iterator[sparse.csr_array]:
    """One arm's cells below another's. Each passes over its own, in an order of its own."""
    for counts, unseen in blocks:
        own_rows = [np.flatnonzero(~mask) for mask in unseen]
        n_steps = math.ceil(max(map(len, own_rows)) / BATCH_SIZE)
        orders = [
            np.resize(own[torch.randperm(len(own)).numpy()], (n_steps, BATCH_SIZE))
            for own in own_rows
        ]
        for rows in np.hstack(orders):
            yield counts[rows]


class _Copies:
    """Makes the counts of a minibatch dense, and masks their expression."""

    def __init__(self, model: CountModel, device: torch.device):
        self.device = device
        self.target = float(model.target)
        self.mean = model.mean.to(device)
        # Random numbers are slow, so each step takes its rows from one table of masks.
        n_masks = 2 * len(model.to_code) * BATCH_SIZE
        is_kept = torch.rand(n_masks, len(self.mean), device=device) > MASKED
        self.masks = is_kept * model.weight.to(device) / (1 - MASKED)

    def of(self, stored: sparse.csr_array) -> list[Tensor]:
        """The counts, the encoders' input and the log of the relative depth, for each arm."""
        n_cells = stored.shape[0]
        counts = dense(stored, self.device)
        relative_depth = stored.sum(1) / self.target
        stored.data /= relative_depth.repeat(np.diff(stored.indptr))
        torch.from_numpy(stored.data).log1p_()  # many times as fast as NumPy's
        first = int(torch.randint(len(self.masks) - n_cells, ()))
        masked = dense(stored, self.device).sub_(self.mean)
        masked.mul_(self.masks[first : first + n_cells])
        log_depth = torch.from_numpy(np.log(relative_depth)).to(self.device)
        return [x.view(n_cells // BATCH_SIZE, BATCH_SIZE, -1) for x in (counts, masked, log_depth)]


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
