"""Makes the arms' probabilities mean what they say.

Each cell is read by an arm that did not train on it. A cell that the user labelled succeeds if
that arm finds the label. Any other succeeds as often as the arms' own runs put it in its type.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import normalize

from scvi_cplmix._discovery.partition import Partition
from scvi_cplmix._features.cells import Cells, group_means, group_sums
from scvi_cplmix._fitted.fitted import with_evidence
from scvi_cplmix._nn.mixture import Mixture
from scvi_cplmix._taxonomy.routing import Routing

PRIOR_CELLS = 10
LOG_TEMPERATURES = -1.0, 5.0
SHALLOW_SHARE = 0.25
"""Below the depth of this share of the training cells, the temperature follows the depth."""
DEPTH_STEP, MIN_COPIES = 1.0, 30
N_HALVINGS = 12


class Trial(NamedTuple):
    """What the arms agreed on, and the cells to try them on. No evidence has seen its own cell."""

    partition: Partition
    cells: Cells
    faint: Cells | None
    """Copies with fewer counts, down to a handful."""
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
    usual = float(trial.cells.log_depth.quantile(SHALLOW_SHARE))
    log_depth = copies.log_depth.clamp_min(0)  # a copy may have lost all of its counts
    return _warmed(routing, of_copies, successes, log_depth, usual)


def _warmed(
    routing: Routing, logits: Tensor, successes: Tensor, log_depth: Tensor, usual: float
) -> Routing:
    """With a change in temperature for each step in depth below the `usual` one."""
    steps = ((usual - log_depth) / DEPTH_STEP).round().long()
    found, sizes = steps.unique(return_counts=True)
    found = found[(found > 0) & (sizes >= MIN_COPIES)].flip(0)
    is_inside = (steps == found[:, None]).float()
    weights = normalize(is_inside, 1)

    def stated(warming: Tensor) -> Tensor:
        cooling = (-warming @ is_inside).exp()[:, None]
        return weights @ _confidence(logits * cooling, routing.temperatures)

    warming = _falls_to(weights @ successes, stated, LOG_TEMPERATURES)
    log_depths = [*(weights @ log_depth).tolist(), usual]
    return replace(routing, log_depths=log_depths, warming=[*warming.tolist(), 0.0])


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
