"""Streams the cells of a dataset through a model's projection and correction."""

from collections.abc import Iterable, Iterator

import numpy as np
import torch
from torch import Tensor, nn

from scvi_cplmix._config import MIN_CELLS
from scvi_cplmix._data.dataset import Dataset
from scvi_cplmix._features.cells import Cells
from scvi_cplmix._features.correction import Correction
from scvi_cplmix._features.projection import Projection
from scvi_cplmix._features.smoothing import neighbourhood_features
from scvi_cplmix._messages import InputError
from scvi_cplmix._seeding import seeded

MAX_SAMPLE_CELLS = 50_000
MAX_SAMPLE_VALUES = 10**8

Chunk = tuple[np.ndarray, Cells]
"""The rows of some cells, and their features."""


class Modality(nn.Module):
    """How one measurement of the cells becomes features."""

    def __init__(self, projection: Projection, correction: Correction):
        super().__init__()
        self.projection, self.correction = projection, correction


class CellReader:
    """The features of a dataset's cells. Cells with no counts in the model's genes are left out."""

    def __init__(self, rna: Modality, dataset: Dataset, kept: np.ndarray, *, smooth: bool):
        self.rna, self.dataset, self.kept, self.smooth = rna, dataset, kept, smooth
        self.layout = dataset.layout
        self.has_reported_empty_cells = False

    def training_rows(self) -> np.ndarray:
        """The cells to learn from: all of them, or a uniform sample of a large dataset."""
        affordable = MAX_SAMPLE_VALUES // len(self.layout.columns)
        return self.dataset.sample_rows(min(MAX_SAMPLE_CELLS, affordable))

    @seeded(0)
    def fit(self, rows: np.ndarray) -> None:
        """Learn the projection and the correction from the cells in `rows`."""
        filled, counts = (list(parts) for parts in zip(*self._counts(rows), strict=True))
        rows, sample = np.concatenate(filled), torch.cat(counts)
        del counts
        if len(rows) < MIN_CELLS:
            raise InputError(
                f"Only {len(rows)} cells have counts in the chosen genes, and {MIN_CELLS} are "
                "needed. Choose more genes with `mask_var`."
            )
        self.rna.projection.fit(sample)
        if len(self.kept):
            self.rna.correction.fit(self._project(sample), self.layout.design.known[rows])

    def chunks(self, rows: np.ndarray) -> Iterator[Chunk]:
        """The cells in the sorted `rows`, a chunk at a time."""
        if self.layout.graph is None or not self.smooth:
            yield from self._corrected(rows)
            return
        filled, cells = self._joined(self._corrected(np.arange(self.dataset.n_cells)))
        around = neighbourhood_features(cells.type_features, self.layout.graph[filled][:, filled])
        wanted = np.isin(filled, rows)
        yield filled[wanted], cells._replace(type_features=around).take(torch.from_numpy(wanted))

    def collect(self, rows: np.ndarray) -> Chunk:
        """The cells in the sorted `rows`, all at once."""
        return self._joined(self.chunks(rows))

    def _joined(self, chunks: Iterable[Chunk]) -> Chunk:
        none = torch.zeros(0, self.rna.projection.n_features)
        rows, cells = zip((np.zeros(0, int), Cells(none, none, none[:, 0])), *chunks, strict=True)
        return np.concatenate(rows), Cells(*map(torch.cat, zip(*cells, strict=True)))

    def _corrected(self, rows: np.ndarray) -> Iterator[Chunk]:
        shifts = self._unseen_shifts()
        for filled, counts in self._counts(rows):
            design = self.layout.design.take(filled)
            features = self._project(counts) - shifts[design.unseen]
            type_features, state_features = self.rna.correction(features, design.known, self.kept)
            yield filled, Cells(type_features, state_features, counts.sum(1).log())

    def _unseen_shifts(self) -> Tensor:
        design = self.layout.design
        rows = self.training_rows() if (design.unseen >= 0).any() else np.zeros(0, int)
        parts = [(filled, self._project(counts)) for filled, counts in self._counts(rows)]
        if not parts:
            return torch.zeros(1, self.rna.projection.n_features)
        filled, features = zip(*parts, strict=True)
        return self.rna.correction.unseen_shifts(
            torch.cat(features), design.take(np.concatenate(filled)), design.unseen.max() + 1
        )

    def _counts(self, rows: np.ndarray) -> Iterator[tuple[np.ndarray, Tensor]]:
        for wanted, counts in self.dataset.model_genes(rows):
            filled = counts.sum(1) > 0
            yield wanted[filled.numpy()], counts if filled.all() else counts[filled]

    def _project(self, counts: Tensor) -> Tensor:
        projection = self.rna.projection
        return projection(projection.expression(counts, self.dataset.missing_genes))
