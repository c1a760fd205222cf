"""An AnnData that passed all checks, read as counts of the model's genes."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import pandas as pd
import torch
from anndata import AnnData
from scipy import sparse
from torch import Tensor

from scvi_cplmix._config import MIN_CELLS
from scvi_cplmix._data import genes
from scvi_cplmix._data.covariates import Covariates, Design
from scvi_cplmix._data.graph import read_graph
from scvi_cplmix._data.matrix import Location, locate, locations, read_chunks
from scvi_cplmix._data.survey import Survey, fingerprints, survey
from scvi_cplmix._messages import InputError, logger

CELLS_FOR_GENE_CHOICE = 20_000


@dataclass
class Schema:
    """What the model expects of any data. It is saved with the model."""

    layer: str | None
    use_raw: bool
    genes: list[str]
    covariates: Covariates
    graph_key: str | None
    has_edges: bool
    are_counts: bool
    n_cells: int

    def setup_args(self) -> dict[str, object]:
        """The arguments of `setup_anndata` that led here."""
        covariates = self.covariates
        return {
            "layer": self.layer,
            "use_raw": self.use_raw,
            "batch_key": covariates.batch_key,
            "categorical_covariate_keys": [
                key for key in covariates.levels if key != covariates.batch_key
            ],
            "continuous_covariate_keys": list(covariates.moments),
            "state_covariate_keys": covariates.state_keys,
            "graph_key": self.graph_key,
        }


@dataclass
class Layout:
    """Where one AnnData keeps what the model needs. It holds no reference to the AnnData."""

    location: Location
    gene_names: pd.Index
    survey: Survey
    design: Design
    batches: pd.Categorical | None
    graph: sparse.csr_array | None
    columns: np.ndarray = field(init=False)
    """The column of each of the model's genes, or -1."""


class Dataset:
    """Streams the cells of an AnnData, and notices if they changed since they were checked."""

    def __init__(self, adata: AnnData, layout: Layout):
        self.adata, self.layout = adata, layout

    @classmethod
    def for_training(
        cls,
        adata: AnnData,
        location: Location,
        covariates: Covariates,
        mask_var: object,
        graph_key: str | None,
    ) -> tuple["Dataset", Schema]:
        """Check training data, and settle what the model will expect from then on."""
        if adata.n_obs < MIN_CELLS:
            raise InputError(f"The model needs at least {MIN_CELLS} cells, not {adata.n_obs}.")
        names = location.gene_names(adata)
        mask = genes.user_mask(adata, mask_var, names)
        dataset = cls._checked(adata, location, covariates, graph_key)
        if mask is None:
            sample = dataset.sample_rows(CELLS_FOR_GENE_CHOICE)
            mask = genes.most_variable(sparse.vstack([c for _, c in dataset.all_genes(sample)]))
        genes.check_chosen(names[mask])
        layout = dataset.layout
        layout.columns = genes.find(names[mask], names)
        logger.info(
            f"{location} is taken for {layout.survey.units.description}. "
            f"Using {mask.sum():,} of its {len(names):,} genes."
        )
        has_edges = layout.graph is not None and layout.graph.nnz > 0
        return dataset, Schema(
            *location,
            list(names[mask]),
            covariates,
            graph_key,
            has_edges,
            layout.survey.units.are_counts,
            adata.n_obs,
        )

    @classmethod
    def for_query(cls, adata: AnnData, schema: Schema) -> "Dataset":
        """Check any data against a model. Without the training data's layer, `X` is read."""
        if not isinstance(adata, AnnData):
            raise InputError(f"`adata` must be an AnnData, not {type(adata).__name__}.")
        location = Location(schema.layer, schema.use_raw)
        if location not in locations(adata):
            location = locate(adata, None, use_raw=False)
        columns = genes.find(pd.Index(schema.genes, dtype=object), location.gene_names(adata))
        graph_key = (
            schema.graph_key if schema.has_edges and schema.graph_key in adata.obsp else None
        )
        dataset = cls._checked(adata, location, schema.covariates, graph_key)
        dataset.layout.columns = columns
        units = dataset.layout.survey.units
        if units.are_counts != schema.are_counts:
            trained_on = "counts" if schema.are_counts else "values such as TPM or RPKM"
            raise InputError(
                f"{location} looks like {units.description}, but the model was trained on "
                f"{trained_on}. These units cannot be converted: pass the data as {trained_on}."
            )
        return dataset

    @classmethod
    def _checked(
        cls, adata: AnnData, location: Location, covariates: Covariates, graph_key: str | None
    ) -> "Dataset":
        design, batches = covariates.design(adata), covariates.batches(adata)
        graph = None if graph_key is None else read_graph(adata, graph_key)
        found = survey(adata, location, batches)
        return cls(
            adata, Layout(location, location.gene_names(adata), found, design, batches, graph)
        )

    @property
    def n_cells(self) -> int:
        """The number of cells when the data were checked."""
        return len(self.layout.survey.fingerprints)

    @cached_property
    def missing_genes(self) -> Tensor | None:
        """A mask of the model's genes that the data lack, if they lack any."""
        missing = self.layout.columns < 0
        return torch.from_numpy(missing) if missing.any() else None

    def sample_rows(self, at_most: int) -> np.ndarray:
        """All cells, or a uniform sample that is the same on every call, in file order."""
        size = min(at_most, self.n_cells)
        return np.sort(np.random.default_rng(0).choice(self.n_cells, size, replace=False))

    def all_genes(self, rows: np.ndarray) -> Iterator[tuple[np.ndarray, sparse.csr_array]]:
        """Chunks of the sorted `rows`, with their counts of every gene."""
        location, found = self.layout.location, self.layout.survey
        changed = InputError(
            f"{location} has changed since `setup_anndata`, for example by `log1p` or filtering in "
            "place. A layer made with `adata.layers[...] = adata.X` changes along with X, so use "
            "`adata.X.copy()`. Restore the matrix, set up a new model, or pass `adata.copy()`."
        )
        matrix = location.matrix(self.adata) if location in locations(self.adata) else None
        if matrix is None or matrix.shape != (self.n_cells, len(self.layout.gene_names)):
            raise changed
        for run, chunk in read_chunks(matrix, rows):
            if not np.array_equal(fingerprints(chunk), found.fingerprints[run]):
                raise changed
            counts = found.units.to_counts(chunk, run)
            wanted = rows[slice(*np.searchsorted(rows, [run.start, run.stop]))]
            yield wanted, counts if len(wanted) == counts.shape[0] else counts[wanted - run.start]

    def model_genes(self, rows: np.ndarray) -> Iterator[tuple[np.ndarray, Tensor]]:
        """Chunks of the sorted `rows`, with dense counts of the model's genes."""
        columns = self.layout.columns
        in_order = np.array_equal(columns, np.arange(len(self.layout.gene_names)))
        for wanted, counts in self.all_genes(rows):
            dense = (counts if in_order else counts[:, columns]).toarray()
            dense[:, columns < 0] = 0
            yield wanted, torch.from_numpy(dense)
