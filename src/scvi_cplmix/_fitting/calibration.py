"""Makes the arms' probabilities mean what they say.

Each cell is read by an arm that did not train on it. A cell that the user labelled succeeds if
that arm finds the label. Any other succeeds as often as the arms' own runs put it in its type.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from scvi_cplmix._discovery.partition import Partition
from scvi_cplmix._features.cells import Cells, group_means, group_sums
from scvi_cplmix._fitted.fitted import with_evidence
from scvi_cplmix._nn.mixture import Mixture
from scvi_cplmix._taxonomy.routing import Routing

PRIOR_CELLS = 10
LOG_TEMPERATURES = -1.0, 5.0
DEPTH_POWERS = 0.0, 1.0
FAMILIAR_SHARE = 0.1
"""Down to this share of the usual counts, the arms have learned from thinned copies."""
N_HALVINGS = 12


class Trial(NamedTuple):
    """What the arms agreed on, and the cells to try them on. No evidence has seen its own cell."""

    partition: Partition
    cells: Cells
    faint: Cells | None
    """Copies with fewer counts than the arms have met."""
    copied: Tensor
    """The place of the cell behind each copy."""

    def with_evidence(self, more: Tensor) -> "Trial":
        """With what other modalities say of each cell."""
        faint = None if self.faint is None else self.faint.with_evidence(more[self.copied])
        return self._replace(cells=self.cells.with_evidence(more), faint=faint)


def calibrated(routing: Routing, mixture: Mixture, trial: Trial) -> Routing:
    """With temperatures at which mean probability equals success rate, also in faint copies.

    A lone arm has trained on every cell, so its probabilities stay as they are.
    """
    partition = trial.partition
    is_held_out = torch.from_numpy(partition.unseen.any(0))
    if not is_held_out.any():
        return routing
    arms = torch.from_numpy(partition.unseen.argmax(0))

    def logits_of(cells: Cells, arms: Tensor) -> Tensor:
        of_arms = mixture.log_types_by(arms, cells).exp()
        return routing.weights(with_evidence(of_arms, cells.evidence)).log()

    logits = logits_of(trial.cells, arms)
    found = logits.argmax(1)
    rates = _success_rates(found[is_held_out], partition, is_held_out)

    def stated(log_temperatures: Tensor) -> Tensor:
        confidence = _confidence(logits[is_held_out], log_temperatures.exp())
        return group_means(confidence, found[is_held_out], len(rates))

    routing = replace(routing, temperatures=_falls_to(rates, stated, LOG_TEMPERATURES).exp())
    is_fit = is_held_out[trial.copied]
    if trial.faint is None or not is_fit.any():
        return routing

    copies, places = trial.faint.take(is_fit), trial.copied[is_fit]
    of_copies = logits_of(copies, arms[places])
    again, before = of_copies.argmax(1), found[places]
    pinned = torch.from_numpy(partition.pinned)[places]
    successes = (rates[before] * (again == before)).where(pinned < 0, again == pinned)
    routing.shallow_below = float(trial.cells.log_depth.median()) + math.log(FAMILIAR_SHARE)
    shortfall = (routing.shallow_below - copies.log_depth).clamp_min(0)

    def stated_of_copies(power: Tensor) -> Tensor:
        warmed = of_copies * (-power * shortfall).exp()[:, None]
        return _confidence(warmed, routing.temperatures).mean()

    if shortfall.any():
        routing.depth_power = float(_falls_to(successes.mean(), stated_of_copies, DEPTH_POWERS))
    return routing


def _confidence(logits: Tensor, temperatures: Tensor) -> Tensor:
    return (logits / temperatures[logits.argmax(1), None]).softmax(1).amax(1)


def _falls_to(
    goal: Tensor, function: Callable[[Tensor], Tensor], bounds: tuple[float, float]
) -> Tensor:
    """Where a falling function meets its goal, by bisection of each element."""
    low, high = (torch.full_like(goal, bound) for bound in bounds)
    for _ in range(N_HALVINGS):
        middle = (low + high) / 2
        is_above = function(middle) > goal
        low = middle.where(is_above, low)
        high = high.where(is_above, middle)
    return middle


def _success_rates(found: Tensor, partition: Partition, rows: Tensor) -> Tensor:
    """Of the cells that were `found` in each category."""
    n_types = len(partition.names)
    rates = _rates(torch.from_numpy(partition.repeats).float()[rows], found, n_types)
    pinned = torch.from_numpy(partition.pinned)[rows]
    is_labelled = pinned >= 0
    if not is_labelled.any():
        return rates
    is_named = torch.tensor([name is not None for name in partition.names])
    of_labels = _rates((found == pinned)[is_labelled].float(), found[is_labelled], n_types)
    return of_labels.where(is_named, rates)


def _rates(successes: Tensor, groups: Tensor, n_groups: int) -> Tensor:
    """The mean of each group, pulled towards that of all."""
    overall = (successes.sum() + 0.5) / (len(successes) + 1)
    return (group_sums(successes, groups, n_groups) + PRIOR_CELLS * overall) / (
        groups.bincount(minlength=n_groups) + PRIOR_CELLS
    )
