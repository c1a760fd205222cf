"""What a model expects of any data, and the check of new data against it."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import pandas as pd
from anndata import AnnData
from mudata import MuData
from scipy import sparse

from scvi_cplmix._data import genes, modalities, roles
from scvi_cplmix._data.covariates import Covariates
from scvi_cplmix._data.dataset import Dataset, Layout
from scvi_cplmix._data.genes import Genes
from scvi_cplmix._data.graph import read_graph
from scvi_cplmix._data.matrix import Location, locations
from scvi_cplmix._data.mudata import MuSource
from scvi_cplmix._data.source import Source
from scvi_cplmix._data.survey import Survey, WrongMatrixError, survey
from scvi_cplmix._messages import InputError, examples, logger


@dataclass
class Schema:
    """What the training data were like. It is saved with the model."""

    layer: str | None
    use_raw: bool
    units: str | None
    """As the user stated them, if they did."""
    genes: list[str]
    gene_ids: list[str]
    gene_symbols: list[str]
    covariates: Covariates
    graph_key: str | None
    has_edges: bool
    sample_key: str | None
    labels_key: str | None
    unlabeled_category: str | None
    modalities: dict[str, str]
    """The kind of each modality besides the RNA."""
    modality_features: dict[str, list[str]]
    rna_key: str
    """The RNA's name in a MuData."""
    are_counts: bool
    n_cells: int
    names_tell_kinds: bool = True
    """Whether features such as "NegPrb1" are set aside. Models of formats 1 and 2 read them."""

    @property
    def known_genes(self) -> Genes:
        """The model's genes, under all their names."""
        return Genes.named(self.genes, self.gene_ids, self.gene_symbols)

    def setup_args(self) -> dict[str, object]:
        """The arguments of `setup_anndata` that led here."""
        covariates = self.covariates
        return {
            "layer": self.layer,
            "use_raw": self.use_raw,
            "units": self.units,
            "batch_key": covariates.batch_key,
            "categorical_covariate_keys": [
                key for key in covariates.levels if key != covariates.batch_key
            ],
            "continuous_covariate_keys": list(covariates.moments),
            "state_covariate_keys": covariates.state_keys,
            "graph_key": self.graph_key,
            "modality_keys": self.modalities or None,
            "sample_key": self.sample_key,
            "labels_key": self.labels_key,
            "unlabeled_category": self.unlabeled_category,
        }

    def read(self, data: AnnData | MuData) -> Dataset:
        """Check any data against the model."""
        source, keys = self._source(data)
        source.require_aligned()
        measured = {
            key: modalities.read(source, own, self.modalities[key], self.modality_features[key])
            for key, own in keys.items()
        }
        if measured and not _has_genes(source):
            empty = sparse.csr_array((data.n_obs, len(self.genes)), dtype=np.float32)
            source.blank_rna = AnnData(empty, var=pd.DataFrame(index=self.genes))
        batch_key = self.covariates.batch_key
        if batch_key is not None and batch_key not in source.column_names:
            logger.info(f"adata.obs has no {batch_key!r}, so its cells count as one new batch.")
        design, batches = self.covariates.design(source), self.covariates.batches(source)
        has_graph = self.has_edges and self.graph_key in source.graph_names
        graph_key = self.graph_key if has_graph else None
        graph = None if graph_key is None else read_graph(source, graph_key)
        found = self._survey(source, batches, may_be_empty=bool(measured))
        columns = genes.match(self.known_genes, found.genes)
        layout = Layout(
            found, self.covariates, design, batches, graph_key, graph, measured, columns
        )
        return Dataset(source, layout)

    def source(
        self, data: AnnData | MuData, rna_key: str | None, others: Iterable[str] = ()
    ) -> Source:
        """The data, read as the training data were. The keys are those of a MuData."""
        location = Location(self.layer, self.use_raw)
        if isinstance(data, MuData):
            return MuSource(data, location, rna_key, others, names_tell_kinds=self.names_tell_kinds)
        require_anndata(data)
        return Source(data, location, names_tell_kinds=self.names_tell_kinds)

    def _source(self, data: AnnData | MuData) -> tuple[Source, dict[str, str]]:
        """The source, and its key for each of the model's modalities that it has."""
        is_mudata = isinstance(data, MuData)
        rna_key = roles.rna_of_query(data, self.rna_key, self.known_genes) if is_mudata else None
        keys = roles.modalities_of_query(
            self.source(data, rna_key), self.modalities, self.modality_features
        )
        if is_mudata and rna_key is None and not keys:
            raise InputError(
                f"The MuData has {examples(data.mod, 8)}, and none of the model's modalities: "
                f"{examples([self.rna_key, *self.modalities], 8)}."
            )
        return self.source(data, rna_key, keys.values()), keys

    def _survey(
        self, source: Source, batches: pd.Categorical | None, *, may_be_empty: bool
    ) -> Survey:
        """The training data's matrix if it is there and will do, else `X`, else any other."""
        refusals = []
        for location in sorted(locations(source.rna), key=source.location.distance):
            try:
                found = self._in_model_units(source, location, batches, may_be_empty)
            except WrongMatrixError as error:
                refusals.append(str(error))
                continue
            if refusals:
                logger.info(f"{refusals[0]} Reading {location} instead.")
            return found
        raise InputError(refusals[0] if refusals else "The AnnData holds no matrix.")

    def _in_model_units(
        self, source: Source, location: Location, batches: pd.Categorical | None, may_be_empty: bool
    ) -> Survey:
        try:
            found = survey(source, location, None, batches, may_be_empty=may_be_empty)
        except WrongMatrixError:
            if self.units is None:
                raise
            found = None
        if found is None or (self.units is not None and not found.units.is_certain):
            found = survey(source, location, self.units, batches)
        if found.units.are_counts != self.are_counts and found.n_detected.any():
            trained_on = "counts" if self.are_counts else "values such as TPM or RPKM"
            raise WrongMatrixError(
                f"{location} looks like {found.units.description}, but the model was trained on "
                f"{trained_on}. These units cannot be converted: pass the data as {trained_on}."
            )
        return found


def _has_genes(source: Source) -> bool:
    present = locations(source.rna)
    use_raw = source.location.use_raw and source.location in present
    return bool(present) and (source.features(use_raw)[1] == "gene").any()


def require_anndata(adata: object) -> None:
    """Refuse anything else."""
    if isinstance(adata, MuData):
        raise InputError("`adata` is a MuData. Pass it to `setup_mudata`.")
    if not isinstance(adata, AnnData):
        raise InputError(f"`adata` must be an AnnData, not {type(adata).__name__}.")
