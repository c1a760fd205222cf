"""Trains a reference on new cells: learns their batches, and the borders of their new types.

Nothing that the reference has learned is changed, and no border applies to its own cells.
"""

import math

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits

from scvi_cplmix._discovery.discriminant import ridge_adam
from scvi_cplmix._features.reader import CellReader, Sample
from scvi_cplmix._fitted.fitted import Fitted
from scvi_cplmix._messages import examples, logger, warn
from scvi_cplmix._query import adaptation, unknown
from scvi_cplmix._seeding import seeded
from scvi_cplmix._taxonomy.profiles import OVERDISPERSION
from scvi_cplmix._train.options import Options

FEWEST_CELLS = 10
"""Of a new type. Smaller candidates are often chance."""
N_STEPS = 100
LEARNING_RATE = 0.003
FIRST_LOG_ODDS = 10.0
"""At the start, from the one mean to the other."""
CELLS_PER_PROFILE, MAX_DRAWN = 30, 3000
PRIOR_VARIANCE = 0.05
"""Of a gene's weight in a border."""


@seeded(0)
def extended(fitted: Fitted, reader: CellReader, options: Options) -> Fitted:
    """With what the reader's cells add. `fitted` is used up."""
    reader.require_model_genes("Adding types")
    n_types = len(fitted.types.names)
    era = fitted.network.rna.roll.era + 1
    sample = unknown.sample(reader)
    groups = unknown.find(fitted, reader, sample).of_cells
    found = np.flatnonzero(np.bincount(groups + 1)[1:] >= FEWEST_CELLS)
    room = max(fitted.settings.max_types - n_types, 0)
    if len(found) > room:
        warn(f"The model's `max_types` leaves room for {room} of {len(found)} new types.")
    if len(found := found[:room]):
        is_member = torch.from_numpy(groups[:, None] == found)
        borders = _borders(fitted, reader, sample, is_member, options)
        fitted = adaptation.with_types(fitted, reader, sample, is_member, *borders, era)
    reader.enrol(era)
    added = fitted.types.names[n_types:]
    outcome = f"Added {len(added)} that it lacked: {examples(added, 8)}." if added else ""
    logger.info(
        "These are not the cells that the model was trained on, so its types stay as they are. "
        + (outcome or "There is no new one.")
    )
    return adaptation.with_batches(fitted, reader)


def _borders(
    fitted: Fitted, reader: CellReader, sample: Sample, is_member: Tensor, options: Options
) -> tuple[Tensor, Tensor]:
    """For each new type, a logistic regression on the genes against all other cells."""
    expression = torch.cat([reader.expression_of(sample), _drawn(fitted, sample)])
    targets = torch.nn.functional.pad(
        is_member.float(), (0, 0, 0, len(expression) - len(is_member))
    )
    mean = expression.mean(0)
    expression -= mean
    weight, bias = (part.requires_grad_() for part in _halfway(expression, targets))

    batch_size = min(options.batch_size or fitted.settings.recipe.batch_size, len(is_member))
    steps_per_pass = math.ceil(len(is_member) / batch_size)
    limits = options.max_steps, options.max_epochs and options.max_epochs * steps_per_pass
    n_steps = min(filter(None, limits), default=N_STEPS)
    decay = 1 / (PRIOR_VARIANCE * len(expression))
    optimizer = ridge_adam(weight, bias, decay, options.plan_kwargs.get("lr", LEARNING_RATE))
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, n_steps)
    # A third of the draws are of the new types, however rare these are.
    chances = (targets / targets.sum(0)).sum(1) + 2 * targets.shape[1] / len(targets)
    for _ in range(n_steps):
        rows = torch.multinomial(chances, batch_size, replacement=True)
        optimizer.zero_grad()
        loss = binary_cross_entropy_with_logits(expression[rows] @ weight + bias, targets[rows])
        (loss * len(bias)).backward()
        optimizer.step()
        schedule.step()
    fitted.progress.add_steps(n_steps, {"border_loss_train": loss.item()})
    return weight.detach(), (bias - mean @ weight).detach()


def _halfway(expression: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    """Borders that lie halfway between each new type's mean and that of all other cells."""
    own, others = (expression.T @ x / x.sum(0) for x in (targets, 1 - targets))
    weight = FIRST_LOG_ODDS * (own - others) / (own - others).square().sum(0)
    return weight, -((own + others) * weight).sum(0) / 2


def _drawn(fitted: Fitted, sample: Sample) -> Tensor:
    """The expression of made-up cells of the reference. The query may lack some of its types."""
    profiles = fitted.types.profiles
    n_profiles = len(profiles.leaves)
    rows = torch.randperm(n_profiles).repeat(CELLS_PER_PROFILE)[:MAX_DRAWN]
    shares = profiles.shares(fitted.profile_columns)
    depth = sample.cells.log_depth[torch.randint(len(sample.rows), [len(rows), 1])].exp()
    noise = torch.distributions.Gamma(1 / OVERDISPERSION, 1 / OVERDISPERSION).sample(
        [len(rows), shares.shape[1]]
    )
    rates = torch.nn.functional.normalize(shares[rows] * noise, 1) * depth
    return fitted.projection.expression(torch.poisson(rates))
