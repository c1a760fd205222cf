"""What cells would be like in another batch."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from scipy import sparse
from torch import Tensor

from scvi_cplmix._features.cells import Cells
from scvi_cplmix._features.reader import CellReader
from scvi_cplmix._fitted.count_model import CountModel
from scvi_cplmix._fitted.fitted import Fitted
from scvi_cplmix._messages import InputError, examples

Batches = str | int | Sequence[str | int] | None
PRIOR_CELLS = 3


class Setting(NamedTuple):
    """A batch in which cells are decoded."""

    design: sparse.csr_array
    move: Tensor
    """From the cells' own codes to those that they would have there."""


class Transfer:
    """Puts the reader's cells into some batches. Further covariates stay as they are."""

    def __init__(self, fitted: Fitted, reader: CellReader, batches: list[int] | None):
        self.rna, self.reader, self.batches = fitted.network.rna, reader, batches
        self.n_batches = fitted.schema.covariates.blocks[0].stop if batches else 0
        if batches and isinstance(model := fitted.projection, CountModel):
            self.groups = self._new_batches(model)
            self.leftovers = self._leftovers()

    def settings(self, rows: np.ndarray, cells: Cells) -> Iterator[Setting]:
        """One for each of the batches, or else the cells' own."""
        design = self.reader.layout.design.known[rows]
        if self.batches is None:
            yield Setting(design, torch.zeros_like(cells.state_features))
            return
        correction, codes = self.rna.correction, cells.type_features
        leftover = (correction.membership(codes)[:, None] @ self.leftovers[self.groups[rows]])[:, 0]
        for batch in self.batches:
            places = np.arange(len(rows)), np.full(len(rows), batch)
            ones = np.ones(len(rows), np.float32)
            there = sparse.csr_array((ones, places), (len(rows), self.n_batches))
            moved = sparse.hstack([there, design[:, self.n_batches :]], format="csr")
            effects = correction.effects_on(codes - leftover, moved)
            yield Setting(moved, effects - cells.effects - leftover)

    def _new_batches(self, model: CountModel) -> Tensor:
        """From 1 up for the cells of each batch that the arms did not learn, and else 0."""
        design = self.reader.layout.design
        is_added = ~model.offsets[: self.n_batches].any(1).numpy()
        added = design.known[:, : self.n_batches] @ (is_added * is_added.cumsum())
        groups = np.where(design.unseen >= 0, is_added.sum() + 1 + design.unseen, added)
        return torch.from_numpy(groups.astype(int))

    def _leftovers(self) -> Tensor:
        """Groups by regions by axes: how far a new batch lies off each region, after its shift.

        To label it, a new batch gets one shift for all types, or a new type would be hidden.
        """
        correction, n_groups = self.rna.correction, int(self.groups.max()) + 1
        result = torch.zeros(n_groups, *correction.centres.shape)
        if n_groups == 1:
            return result
        rows, cells = self.reader.collect(self.reader.training_rows())
        membership = correction.membership(cells.type_features)
        residuals = cells.type_features - membership @ correction.centres
        for group in range(1, n_groups):
            own = self.groups[rows] == group
            sizes = membership[own].sum(0)[:, None] + PRIOR_CELLS
            result[group] = membership[own].T @ residuals[own] / sizes
        return result


def batch_numbers(fitted: Fitted, wanted: Batches) -> list[int] | None:
    """The design's column of each batch that the user named."""
    if wanted is None:
        return None
    covariates = fitted.schema.covariates
    known, names = (
        covariates.levels.get(covariates.batch_key or "", []),
        [str(x) for x in np.atleast_1d(wanted)],
    )
    if not names or not set(names) <= set(known):
        raise InputError(
            f"`transform_batch` is {wanted!r}, but the model's batches are "
            f"{examples(known, 8) or 'none'}."
        )
    return [known.index(name) for name in names]
