"""Data that passed all checks, read as counts of the model's genes."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from hashlib import sha256

import numpy as np
import pandas as pd
from scipy import sparse

from scvi_cplmix._data import modalities
from scvi_cplmix._data.covariates import Covariates, Design
from scvi_cplmix._data.genes import Genes, describe
from scvi_cplmix._data.graph import read_graph
from scvi_cplmix._data.matrix import locations, read_chunks
from scvi_cplmix._data.modalities import Measured
from scvi_cplmix._data.source import Source
from scvi_cplmix._data.survey import Survey, fingerprints
from scvi_cplmix._messages import InputError


@dataclass
class Layout:
    """Where some data keep what the model needs. It holds no reference to them."""

    survey: Survey
    covariates: Covariates
    design: Design
    batches: pd.Categorical | None
    graph_key: str | None
    graph: sparse.csr_array | None
    modalities: dict[str, Measured]
    columns: np.ndarray = field(default_factory=lambda: np.zeros(0, int))
    """The place of each of the model's genes among the data's, or -1."""


class Dataset:
    """Streams the cells of a source, and notices if they changed since they were checked."""

    def __init__(self, source: Source, layout: Layout):
        self.source, self.layout = source, layout

    @property
    def n_cells(self) -> int:
        """The number of cells when the data were checked."""
        return len(self.layout.survey.fingerprints)

    @property
    def names(self) -> pd.Index:
        """The cells' names."""
        return self.source.names

    @property
    def genes(self) -> Genes:
        """All genes of the data."""
        return self.layout.survey.genes

    @cached_property
    def distinct_rows(self) -> np.ndarray:
        """The first copy of each cell. Further copies are no further evidence."""
        return np.sort(np.unique(self.layout.survey.fingerprints, return_index=True)[1])

    @property
    def digest(self) -> str:
        """A mark of the cells, which their units and the order of their genes do not change."""
        columns = self.layout.columns
        n_detected = self.layout.survey.n_detected[columns] * (columns >= 0)
        return sha256(n_detected.astype(np.int64).tobytes()).hexdigest()

    def sample_rows(self, at_most: int) -> np.ndarray:
        """All distinct cells, or a uniform sample that is the same on every call, in file order."""
        rows = self.distinct_rows
        return np.sort(
            np.random.default_rng(0).choice(rows, min(at_most, len(rows)), replace=False)
        )

    def shuffled_rows(self, at_most: int) -> np.ndarray:
        """Distinct cells in a random order, which does not depend on their order in the data."""
        rows = np.unique(self.layout.survey.fingerprints, return_index=True)[1]
        return np.random.default_rng(0).permutation(rows)[:at_most]

    def under(self, covariates: Covariates) -> "Dataset":
        """The same cells, for a model that has come to know more batches."""
        if covariates == self.layout.covariates:
            return self
        design = covariates.design(self.source)
        return Dataset(self.source, replace(self.layout, covariates=covariates, design=design))

    def require_unchanged(self) -> None:
        """Refuse data whose shape, gene names, covariates or graph changed since the check."""
        source, layout, found = self.source, self.layout, self.layout.survey
        source.require_aligned()
        if found.location not in locations(source.rna):
            raise self._changed_matrix()
        shape = found.location.matrix(source.rna).shape
        if shape != found.shape or len(source.names) != self.n_cells:
            raise self._changed_matrix()
        features = describe(source.rna, found.location.use_raw)[0]
        if not features.take(found.gene_columns).same_as(found.genes):
            raise _changed("adata.var_names")
        keys = layout.covariates.keys
        if keys and not layout.covariates.design(source).same_as(layout.design):
            raise _changed(" or ".join(f"adata.obs[{key!r}]" for key in keys))
        key = layout.graph_key
        if key is not None and (read_graph(source, key) != layout.graph).nnz:
            raise _changed(f"adata.obsp[{key!r}]")
        for known in layout.modalities.values():
            if known.key not in source.offered():
                raise _changed(f"Modality {known.key!r}")
            if not modalities.read(source, known.key, known.kind, known.names).same_as(known):
                raise _changed(f"Modality {known.key!r}")

    def all_genes(
        self, rows: np.ndarray, batch_size: int | None = None
    ) -> Iterator[tuple[np.ndarray, sparse.csr_array]]:
        """Chunks of the sorted `rows`, with their counts of every gene."""
        found = self.layout.survey
        for part, chunk in read_chunks(
            self.source.rna_matrix(found.location), found.gene_columns, rows, batch_size
        ):
            if not np.array_equal(fingerprints(chunk), found.fingerprints[part]):
                raise self._changed_matrix()
            yield part, found.units.to_counts(chunk, part)

    def model_genes(
        self, rows: np.ndarray, batch_size: int | None = None
    ) -> Iterator[tuple[np.ndarray, sparse.csr_array]]:
        """The same, with the model's genes. Those that the data lack are zero."""
        columns = self.layout.columns
        in_order = np.array_equal(columns, np.arange(len(self.genes.names)))
        for wanted, counts in self.all_genes(rows, batch_size):
            if not in_order:
                counts.resize(counts.shape[0], counts.shape[1] + 1)  # an empty column at -1
            yield wanted, counts if in_order else counts[:, columns]

    def _changed_matrix(self) -> InputError:
        return _changed(
            str(self.layout.survey.location),
            ", for example by `log1p`, filtering or sorting. A layer made with "
            "`adata.layers[...] = adata.X` changes along with X, so use `adata.X.copy()`",
        )


def _changed(what: str, how: str = "") -> InputError:
    return InputError(
        f"{what} has changed since `setup_anndata`{how}. Restore it, set up a new model, or let "
        "this one read the data as they are now with `model.adata = adata`."
    )
