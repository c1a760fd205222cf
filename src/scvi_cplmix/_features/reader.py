"""Streams the cells of a dataset through a model's modality."""

from collections.abc import Iterable, Iterator
from copy import copy
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pandas as pd
import torch
from scipy import sparse
from torch import Tensor

from scvi_cplmix._config import whole_number
from scvi_cplmix._data.dataset import Dataset
from scvi_cplmix._data.matrix import CELLS_PER_CHUNK
from scvi_cplmix._features.cells import Cells
from scvi_cplmix._features.dense import dense
from scvi_cplmix._features.modality import Modality
from scvi_cplmix._features.roll import marks_of
from scvi_cplmix._features.smoothing import neighbourhood_features
from scvi_cplmix._seeding import CPU

MAX_SAMPLE_CELLS = 25_000
MAX_SAMPLE_VALUES = 10**8

Chunk = tuple[np.ndarray, Cells]
"""The rows of some cells, and their features."""


class Sample(NamedTuple):
    """Some cells, as counts and as features."""

    rows: np.ndarray
    counts: sparse.csr_array
    cells: Cells
    labels: pd.Categorical | None = None
    """Those that the user gave, if any."""

    def take(self, places: np.ndarray) -> "Sample":
        """Some of the cells."""
        labels = None if self.labels is None else self.labels[places]
        cells = self.cells.take(torch.from_numpy(places))
        return Sample(self.rows[places], self.counts[places], cells, labels)


class CellReader:
    """The features of a dataset's cells. Cells with no counts in the model's genes are left out."""

    def __init__(
        self,
        rna: Modality,
        dataset: Dataset,
        *,
        smooth: bool,
        unmeasured: np.ndarray | None = None,
        batch_size: int | None = None,
        device: torch.device = CPU,
    ):
        self.rna, self.dataset, self.layout = rna, dataset, dataset.layout
        self.device = device
        """Where dense counts are made, and so where they are worked on."""
        self.is_smoothed = smooth and self.layout.graph is not None
        missing = self.layout.columns < 0 if unmeasured is None else unmeasured
        self.missing = torch.from_numpy(missing) if missing.any() else None
        self.batch_size = batch_size and whole_number("batch_size", batch_size, 1)
        self.has_reported_empty_cells = False
        self.evidence: Tensor | None = None
        """What other modalities say of each cell's category, if the data have any."""

    def in_chunks_of(self, n_cells: int) -> "CellReader":
        """The same reader, with at most this many cells in a chunk."""
        reader = copy(self)
        reader.batch_size = min(n_cells, self.batch_size or n_cells)
        return reader

    def unsmoothed(self) -> "CellReader":
        """The same reader, with each cell's features from its own counts alone."""
        reader = copy(self)
        reader.is_smoothed = False
        return reader

    def enrol(self, era: int) -> None:
        """Put all cells on the modality's roll."""
        chunks = self.dataset.model_genes(self.dataset.distinct_rows)
        self.rna.roll.enter(np.concatenate([marks_of(counts) for _, counts in chunks]), era)

    def training_rows(self) -> np.ndarray:
        """All distinct cells, or a uniform sample of as many as training takes."""
        affordable = MAX_SAMPLE_VALUES // len(self.layout.columns)
        return self.dataset.sample_rows(min(MAX_SAMPLE_CELLS, affordable))

    def sparse_counts(self, rows: np.ndarray) -> tuple[np.ndarray, sparse.csr_array]:
        """Those of the sorted `rows` that have counts, and their counts."""
        none = sparse.csr_array((0, len(self.layout.columns)), dtype=np.float32)
        parts = [part for _, part in self.dataset.model_genes(rows)]
        counts = sparse.vstack([none, *parts], format="csr")
        filled = self._has_counts(rows, counts)
        return rows[filled], counts if filled.all() else counts[filled]

    def count_chunks(self, rows: np.ndarray) -> Iterator[tuple[np.ndarray, Tensor]]:
        """The same, dense and a chunk at a time."""
        for wanted, counts in self.dataset.model_genes(rows, self.batch_size):
            filled = self._has_counts(wanted, counts)
            yield (
                wanted[filled],
                dense(counts if filled.all() else counts[filled], self.device),
            )

    def _has_counts(self, rows: np.ndarray, counts: sparse.csr_array) -> np.ndarray:
        return np.diff(counts.indptr) > 0

    def require_model_genes(self, purpose: str) -> None:
        """Pass, since these data have enough of them for the arms' encoders."""

    def chunks(self, rows: np.ndarray) -> Iterator[tuple[np.ndarray, Cells, Tensor]]:
        """The cells in the sorted `rows` and their counts, a chunk at a time."""
        for filled, counts in self.count_chunks(rows):
            yield filled, self._features(filled, counts), counts

    def sample(self, rows: np.ndarray) -> Sample:
        """The cells in the sorted `rows` and their counts, all at once."""
        rows, counts = self.sparse_counts(rows)
        return Sample(rows, counts, self.cells(rows, counts))

    def cells(self, rows: np.ndarray, counts: sparse.csr_array) -> Cells:
        """The cells in `rows`, given their `counts`."""
        parts = (
            slice(start, start + CELLS_PER_CHUNK) for start in range(0, len(rows), CELLS_PER_CHUNK)
        )
        chunks = ((rows[p], self._features(rows[p], dense(counts[p], self.device))) for p in parts)
        return self._joined(chunks)[1]

    def _features(self, rows: np.ndarray, counts: Tensor) -> Cells:
        if not self.is_smoothed:
            return self._corrected(rows, counts)
        everywhere, cells = self._smoothed
        return cells.take(torch.from_numpy(np.searchsorted(everywhere, rows)))

    @cached_property
    def _smoothed(self) -> Chunk:
        chunks = self.count_chunks(np.arange(self.dataset.n_cells))
        filled, cells = self._joined((rows, self._corrected(rows, x)) for rows, x in chunks)
        around = neighbourhood_features(cells.type_features, self.layout.graph[filled][:, filled])  # type: ignore[index]
        return filled, cells._replace(type_features=around)

    def expression(self, cells: Cells, counts: Tensor) -> Tensor:
        """Log-normalised expression, less the effects of batches and covariates."""
        return self.rna.corrected_expression(counts, cells.effects, self.missing).cpu()

    def expression_of(self, sample: Sample) -> Tensor:
        """The :meth:`expression` of a whole sample."""
        result = torch.empty(sample.counts.shape)
        for first in range(0, len(result), CELLS_PER_CHUNK):
            part = slice(first, first + CELLS_PER_CHUNK)
            counts = dense(sample.counts[part], self.device)
            result[part] = self.expression(sample.cells.take(part), counts)
        return result

    def expression_chunks(self, rows: np.ndarray) -> Iterator[tuple[np.ndarray, Tensor, Tensor]]:
        """The rows, log depths and :meth:`expression` of the cells, a chunk at a time."""
        for filled, counts in self.count_chunks(rows):
            if self.rna.covariates.keys:
                effects = self._features(filled, counts).effects
                expression = self.rna.corrected_expression(counts, effects, self.missing)
            else:  # then the encoders are not needed, and they would double the time
                expression = self.rna.projection.expression(counts, self.missing)
            yield filled, counts.sum(1).log().cpu(), expression

    def collect(self, rows: np.ndarray) -> Chunk:
        """The cells in the sorted `rows`, all at once."""
        return self._joined(chunk[:2] for chunk in self.chunks(rows))

    def blank(self, n_cells: int) -> tuple[Cells, Tensor]:
        """Made-up cells and their counts, which show the shapes of results."""
        counts = torch.ones(n_cells, len(self.layout.columns))
        design = sparse.csr_array((n_cells, self.layout.design.known.shape[1]), dtype=np.float32)
        cells = self.rna.cells(counts, self.rna.uncorrected(counts), design)
        return self.with_evidence(cells, np.zeros(n_cells, int)), counts

    @cached_property
    def unseen_shifts(self) -> Tensor:
        """The shift of each batch that training never saw, and a last row of zeros."""
        design = self.layout.design
        rows = self.training_rows() if (design.unseen >= 0).any() else np.zeros(0, int)
        parts = [
            (filled, self.rna.uncorrected(counts, self.missing))
            for filled, counts in self.count_chunks(rows)
        ]
        if not parts:
            return torch.zeros(1, len(self.rna.scale))
        filled, features = zip(*parts, strict=True)
        return self.rna.correction.unseen_shifts(
            torch.cat(features), design.take(np.concatenate(filled)), design.unseen.max() + 1
        )

    def _joined(self, chunks: Iterable[Chunk]) -> Chunk:
        rows, cells = zip((np.zeros(0, int), self.blank(0)[0]), *chunks, strict=True)
        return np.concatenate(rows), Cells(*map(torch.cat, zip(*cells, strict=True)))

    def _corrected(self, rows: np.ndarray, counts: Tensor) -> Cells:
        design, features = self.layout.design.take(rows), self.rna.uncorrected(counts, self.missing)
        shifts = self.unseen_shifts[design.unseen]
        cells = self.rna.cells(counts, features, design.known, shifts, self.missing)
        return self.with_evidence(cells, rows)

    def with_evidence(self, cells: Cells, rows: np.ndarray) -> Cells:
        """The cells, with what their other modalities say."""
        if self.evidence is None:
            return cells
        return cells.with_evidence(self.evidence[rows])
