"""Makes the arms' probabilities mean what they say.

Each cell is read by an arm that did not train on it. A cell that the user labelled succeeds if
that arm finds the label. Any other succeeds as often as the arms' own runs put it in its type.
"""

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
DEPTH_POWERS = 0.0, 2.0
SHALLOW_SHARE = 0.25
"""Below the depth of this share of the training cells, the temperature rises."""
N_HALVINGS = 12


class Trial(NamedTuple):
    """What the arms agreed on, and the cells to try them on. No evidence has seen its own cell."""

    partition: Partition
    cells: Cells
    shallow: Cells | None
    """A thinned copy of each."""

    def with_evidence(self, more: Tensor) -> "Trial":
        """With what other modalities say of each cell."""
        shallow = None if self.shallow is None else self.shallow.with_evidence(more)
        return Trial(self.partition, self.cells.with_evidence(more), shallow)


def calibrated(routing: Routing, mixture: Mixture, trial: Trial) -> Routing:
    """With temperatures at which mean probability equals success rate, also in shallow copies.

    A lone arm has trained on every cell, so its probabilities stay as they are.
    """
    partition, cells, shallow = trial
    rows = torch.from_numpy(partition.unseen.any(0)).nonzero()[:, 0]
    if not len(rows):
        return routing
    arms = torch.from_numpy(partition.unseen.argmax(0))[rows]

    def logits_of(some: Cells) -> Tensor:
        some = some.take(rows)
        of_arms = mixture.log_types_by(arms, some).exp()
        return routing.weights(with_evidence(of_arms, some.evidence)).log()

    logits = logits_of(cells)
    found = logits.argmax(1)
    rates = _success_rates(found, partition, rows)

    def stated(log_temperatures: Tensor) -> Tensor:
        return group_means(_confidence(logits, log_temperatures.exp()), found, len(rates))

    routing = replace(routing, temperatures=_falls_to(rates, stated, LOG_TEMPERATURES).exp())
    if shallow is None:
        return routing

    routing.shallow_below = float(cells.log_depth.quantile(SHALLOW_SHARE))
    of_copies = logits_of(shallow)
    pinned = torch.from_numpy(partition.pinned)[rows]
    same = of_copies.argmax(1)
    successes = (rates[found] * (same == found)).where(pinned < 0, same == pinned)
    shortfall = (routing.shallow_below - shallow.log_depth[rows]).clamp_min(0)

    def stated_of_copies(power: Tensor) -> Tensor:
        warmed = of_copies * (-power * shortfall).exp()[:, None]
        return _confidence(warmed, routing.temperatures).mean()

    routing.depth_power = float(_falls_to(successes.mean(), stated_of_copies, DEPTH_POWERS))
    return routing


def _confidence(logits: Tensor, temperatures: Tensor) -> Tensor:
    return (logits / temperatures[logits.argmax(1), None]).softmax(1).amax(1)


def _falls_to(goal: Tensor, function: Callable[[Tensor], Tensor], bounds: tuple[float, float]) -> Tensor:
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
