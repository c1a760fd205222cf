"""What a model expects of any data, and the check of new data against it."""

from contextlib import suppress
from dataclasses import dataclass

from anndata import AnnData

from scvi_cplmix._data import genes
from scvi_cplmix._data.covariates import Covariates
from scvi_cplmix._data.dataset import Dataset, Layout
from scvi_cplmix._data.genes import Genes
from scvi_cplmix._data.graph import read_graph
from scvi_cplmix._data.matrix import Location, locations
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
            "sample_key": self.sample_key,
            "labels_key": self.labels_key,
            "unlabeled_category": self.unlabeled_category,
        }

    def read(self, adata: AnnData) -> Dataset:
        """Check any data against the model."""
        require_anndata(adata)
        if (
            self.covariates.batch_key is not None
            and self.covariates.batch_key not in adata.obs.columns
        ):
            logger.info(
                f"adata.obs has no {self.covariates.batch_key!r}, so its cells count as one new batch."
            )
        design, batches = self.covariates.design(adata), self.covariates.batches(adata)
        graph_key = self.graph_key if self.has_edges and self.graph_key in adata.obsp else None
        graph = None if graph_key is None else read_graph(adata, graph_key)
        found = self._survey(adata)
        columns = genes.match(self.known_genes, found.genes)
        return Dataset(
            adata, Layout(found, self.covariates, design, batches, graph_key, graph, columns)
        )

    def _survey(self, adata: AnnData) -> Survey:
        """The training data's matrix if it is there and will do, else `X`, else any other."""
        usual = Location(self.layer, self.use_raw)
        refusals = []
        for location in sorted(
            locations(adata),
            key=lambda x: (x != usual, x.layer is not None and "count" not in x.layer),
        ):
            try:
                found = self._in_model_units(adata, location)
            except WrongMatrixError as error:
                refusals.append(str(error))
                continue
            if refusals:
                logger.info(f"{refusals[0]} Reading {location} instead.")
            return found
        raise InputError(refusals[0] if refusals else "The AnnData holds no matrix.")

    def _in_model_units(self, adata: AnnData, location: Location) -> Survey:
        batches, found = self.covariates.batches(adata), None
        with suppress(*[WrongMatrixError] * (self.units is not None)):
            found = survey(adata, location, None, batches)
        if found is None or (self.units is not None and not found.units.is_certain):
            found = survey(adata, location, self.units, batches)
        if found.units.are_counts != self.are_counts:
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
