"""What a trained mixture's types are: their order, names, tree and state axes."""

from dataclasses import dataclass, fields
from typing import Any, NamedTuple

import numpy as np
import torch
from scipy.cluster import hierarchy
from torch import Tensor

from scvi_cplmix._features.cells import Cells, group_means, group_sums
from scvi_cplmix._messages import InputError, examples
from scvi_cplmix._nn.mixture import Mixture

# scanpy cannot rank the genes of a group of one cell.
MIN_CELLS = 2
MIN_VARIANCE_EXPLAINED = 0.01


class StateAxes(NamedTuple):
    """The directions along which the decoded cells of one type vary, largest first."""

    centre: Tensor
    steps: Tensor
    """One standard deviation along each axis, ``(n_states, n_features)``."""
    variance_explained: Tensor
    used: Tensor

    def positions(self, decoded: Tensor) -> Tensor:
        """Where decoded cells lie on each axis, in standard deviations."""
        return (decoded - self.centre) @ self.steps.T / self.steps.square().sum(1).clamp_min(1e-8)


@dataclass
class Catalogue:
    """One row for each leaf, the largest first. Leaves that have one name form a type."""

    leaf_names: list[str]
    slots: Tensor
    """The arms' index of each type."""
    boost: Tensor
    """A factor on each type's probability. It is 1 unless a required type would be empty."""
    sizes: Tensor
    centres: Tensor
    """The mean type features."""
    decoded_centres: Tensor
    decoded_steps: Tensor
    errors: Tensor
    """The median squared error with which the type's cells are reconstructed."""
    depth_trends: Tensor
    """The slope of the log error on log depth, and the type's median log depth."""

    @classmethod
    def compile(cls, mixture: Mixture, cells: Cells, *, keep_all: bool) -> "Catalogue":
        """Describe the types that hold `cells`. With `keep_all`, all types are made to."""
        probabilities = mixture.type_probabilities(cells).clamp_min(1e-30)
        boost = _boost_to_fill(probabilities) if keep_all else torch.ones(mixture.arms.n_types)
        probabilities *= boost
        slots = (probabilities.argmax(1).bincount() >= MIN_CELLS).nonzero()[:, 0]
        types = probabilities[:, slots].argmax(1)
        decoded = mixture.decode(slots[types], mixture.states(cells, slots[types])[..., 0])
        error = (decoded - cells.state_features).square().sum(1)
        members = [types == k for k in range(len(slots))]
        trends = [_trend(cells.log_depth[rows], error[rows]) for rows in members]
        catalogue = cls(
            [],
            slots,
            boost[slots],
            types.bincount(),
            group_means(cells.type_features, types, len(slots)),
            group_means(decoded, types, len(slots)),
            torch.stack([_main_steps(decoded[rows], mixture.arms.n_states) for rows in members]),
            torch.stack([error[rows].median() for rows in members]).clamp_min(1e-6),
            torch.stack(trends),
        )
        return catalogue.ordered_by(catalogue.sizes)

    def ordered_by(self, sizes: Tensor) -> "Catalogue":
        """The same types, numbered from the largest down."""
        order = sizes.argsort(descending=True, stable=True)
        entries: dict[str, Any] = {f.name: getattr(self, f.name) for f in fields(self)[1:]}
        entries = {name: entry[order] for name, entry in (entries | {"sizes": sizes}).items()}
        return Catalogue([str(k) for k in range(len(order))], **entries)

    def inherit_names(self, earlier: "Catalogue") -> None:
        """Take over the names of an earlier catalogue of the same types, if the user gave any."""
        if earlier.leaf_names != [str(k) for k in range(len(earlier.leaf_names))]:
            name_of = dict(zip(earlier.slots.tolist(), earlier.leaf_names, strict=True))
            self.leaf_names = [name_of.get(slot, f"new {slot}") for slot in self.slots.tolist()]

    @property
    def names(self) -> list[str]:
        """The distinct names."""
        return list(dict.fromkeys(self.leaf_names))

    @property
    def type_of_leaf(self) -> Tensor:
        """The index of each type's name among :attr:`names`."""
        index = {name: group for group, name in enumerate(self.names)}
        return torch.tensor([index[name] for name in self.leaf_names])

    def position(self, name: object) -> int:
        """The place of a type among :attr:`names`."""
        if str(name) not in self.names:
            raise InputError(
                f"There is no type {name!r}. The types are {examples(self.names, 12)}."
            )
        return self.names.index(str(name))

    def probabilities(self, of_slots: Tensor) -> Tensor:
        """Probabilities of the types, from those of the arms' slots."""
        weights = of_slots[:, self.slots].clamp_min(1e-30) * self.boost
        return weights / weights.sum(1, keepdim=True)

    def usual_error(self, types: Tensor, log_depth: Tensor) -> Tensor:
        """The error to expect of a cell of each type and depth. Shallow cells are noisier."""
        slope, usual_depth = self.depth_trends[types].T
        return self.errors[types] * (slope * (log_depth - usual_depth).clamp(-2, 2)).exp()

    def type_centres(self) -> Tensor:
        """The mean type features of each group."""
        group, n_groups = self.type_of_leaf, len(self.names)
        totals = group_sums(self.centres * self.sizes[:, None], group, n_groups)
        return totals / group_sums(self.sizes, group, n_groups).clamp_min(1)[:, None]

    def linkage(self) -> np.ndarray:
        """The groups' tree in scipy's format: average linkage on the cosine of their centres."""
        if len(self.names) == 1:
            return np.zeros((0, 4))
        return hierarchy.linkage(self.type_centres().double().numpy(), "average", "cosine")

    def state_axes(self, group: int) -> StateAxes:
        """A group's axes. Where it holds several types, their differences count as state."""
        inside = self.type_of_leaf == group
        n_cells = self.sizes[inside].sum().clamp_min(1)
        share = self.sizes[inside] / n_cells
        centre = share @ self.decoded_centres[inside]
        offsets = (self.decoded_centres[inside] - centre)[:, None]
        factor = torch.cat([self.decoded_steps[inside], offsets], 1) * share.sqrt()[:, None, None]
        _, spread, directions = torch.linalg.svd(factor.flatten(0, 1), full_matrices=False)
        steps = _padded(directions * spread[:, None], self.decoded_steps.shape[1])
        variance, error = steps.square().sum(1), share @ self.errors[inside]
        explained = variance / (variance.sum() + error)
        # Pure noise has a leading axis too: this is its variance, by Marchenko and Pastur.
        edge = 1.2 * (1 + (len(centre) / n_cells) ** 0.5) ** 2
        by_chance = (edge - 1) ** 2 / edge * error / len(centre)
        used = (variance > by_chance) & (explained > MIN_VARIANCE_EXPLAINED)
        return StateAxes(centre, steps, explained, used)


def _trend(log_depth: Tensor, error: Tensor) -> Tensor:
    centred = log_depth - log_depth.mean()
    slope = centred @ error.clamp_min(1e-6).log() / (centred @ centred + 1)
    return torch.stack([slope, log_depth.median()])


def _main_steps(decoded: Tensor, n_states: int) -> Tensor:
    _, spread, directions = torch.pca_lowrank(decoded, min(n_states, *decoded.shape))
    return _padded(directions.T * spread[:, None] / len(decoded) ** 0.5, n_states)


def _padded(rows: Tensor, n_rows: int) -> Tensor:
    return torch.nn.functional.pad(rows, (0, 0, 0, n_rows - len(rows)))


def _boost_to_fill(probabilities: Tensor) -> Tensor:
    """Raise the odds of each nearly empty type until it wins the cells that suit it best."""
    scores, n_types = probabilities.log(), probabilities.shape[1]
    log_boost = torch.zeros(n_types)
    for _ in range(20 * n_types):
        best, types = (scores + log_boost).max(1)
        sizes = types.bincount(minlength=n_types)
        if sizes.min() >= MIN_CELLS:
            break
        emptiest = sizes.argmin()
        shortfall = best - scores[:, emptiest] - log_boost[emptiest]
        log_boost[emptiest] += shortfall.kthvalue(MIN_CELLS).values + 0.01
    return log_boost.clamp_max(60).exp()
