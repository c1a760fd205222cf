"""The way from the arms' categories to the leaves of the catalogue."""

from dataclasses import dataclass, field, replace

import numpy as np
import torch
from torch import Tensor

from scvi_cplmix._config import MIN_TYPE_SIZE
from scvi_cplmix._discovery.discriminant import direction, linear_discriminant
from scvi_cplmix._features.cells import Cells

UNUSED = -1
SHRINKAGE = 0.3


@dataclass
class Division:
    """Pools the cells of some leaves, and deals them out again by a linear classifier."""

    sources: Tensor
    targets: Tensor
    weight: Tensor
    bias: Tensor
    era: int = 0
    """Cells that the model met before this extension keep their leaf."""

    @classmethod
    def fit(
        cls, features: Tensor, labels: Tensor, sources: Tensor, first_target: int
    ) -> tuple["Division", Tensor]:
        """One target for each label that wins enough cells, the largest first; and those labels."""
        kept = labels.bincount().nonzero()[:, 0]
        weight, bias = linear_discriminant(features, labels, int(labels.max()) + 1, SHRINKAGE)
        while True:
            sizes = (
                (features @ weight[:, kept] + bias[kept]).argmax(1).bincount(minlength=len(kept))
            )
            kept = kept[sizes.argsort(descending=True, stable=True)]
            if sizes.min() >= MIN_TYPE_SIZE or len(kept) == 1:
                return cls(
                    sources, first_target + torch.arange(len(kept)), weight[:, kept], bias[kept]
                ), kept
            kept = kept[:-1]

    def logits(self, features: Tensor) -> Tensor:
        """Of the targets. Features that were added later are not read."""
        return features[:, : len(self.weight)] @ self.weight + self.bias


def division_features(cells: Cells) -> Tensor:
    """What divisions read."""
    return torch.cat([direction(cells.type_features), cells.local], 1)


@dataclass
class Routing:
    """A cell enters at the leaf of its category, and passes through the divisions in turn.

    So a division never moves a cell of another leaf.
    """

    entries: Tensor
    """The leaf of each category, or `UNUSED`."""
    boost: Tensor
    """A factor on each category's probability. It is 1 unless a required type would be empty."""
    temperatures: Tensor
    """Calibrate the probabilities of the cells of each category. They change no label."""
    divisions: list[Division] = field(default_factory=list)
    log_depths: list[float] = field(default_factory=lambda: [0.0])
    warming: list[float] = field(default_factory=lambda: [0.0])
    """At each of the rising `log_depths`, what is added to the log of every temperature."""

    def weights(self, of_categories: Tensor) -> Tensor:
        """The arms' probabilities, boosted, and 0 for categories that are not in use."""
        return of_categories.clamp_min(1e-30) * self.boost * (self.entries != UNUSED)

    def leaves(self, of_categories: Tensor, cells: Cells) -> Tensor:
        """The leaf of each cell."""
        leaves = self.entries[self.weights(of_categories).argmax(1)]
        if not self.divisions:
            return leaves
        features = division_features(cells)
        for division in self.divisions:
            is_inside = torch.isin(leaves, division.sources) & (cells.era >= division.era)
            rows = is_inside.nonzero()[:, 0]
            leaves[rows] = division.targets[division.logits(features[rows]).argmax(1)]
        return leaves

    def probabilities(self, of_categories: Tensor, cells: Cells, n_leaves: int) -> Tensor:
        """Cells by leaves."""
        weights, features = self.weights(of_categories), division_features(cells)
        warming = np.interp(cells.log_depth.numpy(), self.log_depths, self.warming)
        temperatures = self.temperatures[weights.argmax(1)] * torch.tensor(warming).float().exp()
        calibrated = (weights.log() / temperatures[:, None]).softmax(1)
        result = torch.zeros(len(weights), n_leaves).index_add_(
            1, self.entries.clamp_min(0), calibrated
        )
        for division in self.divisions:
            is_inside = (cells.era >= division.era)[:, None]
            pooled = result[:, division.sources].sum(1, keepdim=True) * is_inside
            result[:, division.sources] *= ~is_inside
            result.index_add_(1, division.targets, pooled * division.logits(features).softmax(1))
        return result

    def towards(self, groups: Tensor) -> "Routing":
        """Without the divisions that cannot change a cell's group, given that of each leaf."""
        fates, needed = groups.tolist(), []
        for division in reversed(self.divisions):
            sources = division.sources.tolist()
            if len({fates[leaf] for leaf in sources + division.targets.tolist()}) > 1:
                needed.append(division)
                # From here on, the cells of its sources share a fate that no other cell has.
                for leaf in sources:
                    fates[leaf] = len(fates) + len(needed)
        return replace(self, divisions=needed[::-1])

    def renumbered(self, new_leaf: Tensor) -> "Routing":
        """With each leaf under its new number. Divisions that are left with one leaf go."""
        divisions = [
            replace(d, sources=new_leaf[d.sources].unique(), targets=new_leaf[d.targets])
            for d in self.divisions
        ]
        needed = [d for d in divisions if len(torch.cat([d.sources, d.targets]).unique()) > 1]
        entries = new_leaf[self.entries].where(self.entries != UNUSED, UNUSED)
        return replace(self, entries=entries, divisions=needed)
