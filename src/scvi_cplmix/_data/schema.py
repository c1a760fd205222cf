"""What a model expects of any data, and the check of new data against it."""

from contextlib import suppress
from dataclasses import dataclass

import numpy as np
import pandas as pd
from anndata import AnnData
from mudata import MuData
from scipy import sparse

from scvi_cplmix._data import genes, modalities, mudata
from scvi_cplmix._data.covariates import Covariates
from scvi_cplmix._data.dataset import Dataset, Layout
from scvi_cplmix._data.genes import Genes, describe
from scvi_cplmix._data.graph import read_graph
from scvi_cplmix._data.matrix import Location, locations
from scvi_cplmix._data.modalities import Measured
from scvi_cplmix._data.survey import Survey, WrongMatrixError, survey
from scvi_cplmix._messages import InputError, logger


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

    def read(self, source: AnnData | MuData) -> Dataset:
        """Check any data against the model."""
        adata = self.as_anndata(source)
        usual = Location(self.layer, self.use_raw)
        usual = usual if usual in locations(adata) else Location()
        others = {
            key: modalities.read(adata, usual, key, kind, self.modality_features[key])
            for key, kind in self.modalities.items()
        }
        measured = {key: values for key, values in others.items() if values is not None}
        if measured and not (
            adata.n_vars
            and locations(adata)
            and (describe(adata, usual.use_raw)[1] == "gene").any()
        ):
            adata = self._without_rna(adata, measured)
        if (
            self.covariates.batch_key is not None
            and self.covariates.batch_key not in adata.obs.columns
        ):
            logger.info(
                f"adata.obs has no {self.covariates.batch_key!r}, so its cells count as one new "
                "batch."
            )
        design, batches = self.covariates.design(adata), self.covariates.batches(adata)
        graph_key = self.graph_key if self.has_edges and self.graph_key in adata.obsp else None
        graph = None if graph_key is None else read_graph(adata, graph_key)
        found = self._survey(adata, may_be_empty=bool(measured))
        columns = genes.match(self.known_genes, found.genes)
        layout = Layout(
            found, self.covariates, design, batches, graph_key, graph, measured, columns
        )
        return Dataset(adata, layout, source)

    def as_anndata(self, source: AnnData | MuData) -> AnnData:
        """The data as one AnnData."""
        if not isinstance(source, MuData):
            require_anndata(source)
            return source
        peaks = [key for key, kind in self.modalities.items() if kind == "peaks"]
        return mudata.as_anndata(source, self.rna_key, self.layer, self.modalities, peaks)

    def _without_rna(self, adata: AnnData, measured: dict[str, Measured]) -> AnnData:
        """Cells that have only other modalities, with no counts in each of the model's genes."""
        empty = sparse.csr_array((adata.n_obs, len(self.genes)), dtype=np.float32)
        obsm = {key: part.values for key, part in measured.items()}
        return AnnData(
            empty, adata.obs, pd.DataFrame(index=self.genes), obsm=obsm, obsp=dict(adata.obsp)
        )

    def _survey(self, adata: AnnData, *, may_be_empty: bool) -> Survey:
        """The training data's matrix if it is there and will do, else `X`, else any other."""
        usual = Location(self.layer, self.use_raw)
        refusals = []
        for location in sorted(
            locations(adata),
            key=lambda x: (x != usual, x.layer is not None and "count" not in x.layer),
        ):
            try:
                found = self._in_model_units(adata, location, may_be_empty)
            except WrongMatrixError as error:
                refusals.append(str(error))
                continue
            if refusals:
                logger.info(f"{refusals[0]} Reading {location} instead.")
            return found
        raise InputError(refusals[0] if refusals else "The AnnData holds no matrix.")

    def _in_model_units(self, adata: AnnData, location: Location, may_be_empty: bool) -> Survey:
        batches, found = self.covariates.batches(adata), None
        with suppress(*[WrongMatrixError] * (self.units is not None)):
            found = survey(adata, location, None, batches, may_be_empty=may_be_empty)
        if found is None or (self.units is not None and not found.units.is_certain):
            found = survey(adata, location, self.units, batches)
        if found.units.are_counts != self.are_counts and found.n_detected.any():
            trained_on = "counts" if self.are_counts else "values such as TPM or RPKM"
            raise WrongMatrixError(
                f"{location} looks like {found.units.description}, but the model was trained on "
                f"{trained_on}. These units cannot be converted: pass the data as {trained_on}."
            )
        return found


def require_anndata(adata: object) -> None:
    """Refuse anything else."""
    if not isinstance(adata, AnnData):
        raise InputError(f"`adata` must be an AnnData, not {type(adata).__name__}.")
