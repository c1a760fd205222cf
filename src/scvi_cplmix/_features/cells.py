"""Cells as the model sees them."""

from typing import NamedTuple

import torch
from torch import Tensor

NEW = torch.inf


class Cells(NamedTuple):
    """Features of cells, one row each."""

    type_features: Tensor
    """What the type is read from: every covariate's effect is removed."""
    state_features: Tensor
    """What type and state must reconstruct: effects meant for the state are still there."""
    log_depth: Tensor
    """The log of each cell's counts. A difference in depth is no gap between types."""
    effects: Tensor
    """What the correction took from the projection. With no covariates, one column of zeros."""
    local: Tensor
    """Positions on the axes that were found inside single types, when the user split them."""
    evidence: Tensor
    """What the gene classifier and other modalities add to each category's log-odds, or a 0."""
    of_leaves: Tensor
    """The probability of each leaf, for cells of a panel. Otherwise it has no columns."""
    era: Tensor
    """How often the model had been extended when it met the cell. New cells have `NEW`."""

    @classmethod
    def plain(cls, type_features: Tensor, state_features: Tensor | None = None) -> "Cells":
        """Cells with no depth and no covariates, such as images."""
        state_features = type_features if state_features is None else state_features
        zeros = type_features.new_zeros(len(type_features), 1)
        none = zeros[:, :0]
        return cls(
            type_features, state_features, zeros[:, 0], zeros, none, zeros, none, zeros[:, 0] + NEW
        )

    def take(self, rows: Tensor | slice) -> "Cells":
        """Some of the cells."""
        return Cells(*(field[rows] for field in self))

    def with_evidence(self, more: Tensor) -> "Cells":
        """With more added to the log-odds of their categories."""
        return self._replace(evidence=self.evidence + more)

    def to(self, device: torch.device | str) -> "Cells":
        """The same cells on another device."""
        return Cells(*(field.to(device) for field in self))

    @property
    def n_cells(self) -> int:
        """The number of rows."""
        return len(self.type_features)


def group_sums(values: Tensor, groups: Tensor, n_groups: int) -> Tensor:
    """Add up the rows of `values` within each group."""
    return values.new_zeros(n_groups, *values.shape[1:]).index_add_(0, groups, values)


def group_means(values: Tensor, groups: Tensor, n_groups: int) -> Tensor:
    """The mean row of each group; 0 for an empty one."""
    sizes = groups.bincount(minlength=n_groups).clamp_min(1)
    return group_sums(values, groups, n_groups) / sizes.view(-1, *[1] * (values.ndim - 1))
