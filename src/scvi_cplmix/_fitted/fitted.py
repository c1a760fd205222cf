"""The one value that holds all that a model knows."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from scvi_cplmix._config import Settings
from scvi_cplmix._data.dataset import Dataset
from scvi_cplmix._data.padding import unmeasured
from scvi_cplmix._data.schema import Schema
from scvi_cplmix._features.cells import Cells
from scvi_cplmix._features.projection import Projection
from scvi_cplmix._features.reader import CellReader
from scvi_cplmix._fitted.catalogue import Catalogue
from scvi_cplmix._fitted.network import Network
from scvi_cplmix._fitted.progress import Progress
from scvi_cplmix._graph.prior import TypePrior
from scvi_cplmix._messages import InputError
from scvi_cplmix._nn.mixture import Mixture


@dataclass(frozen=True)
class Fitted:
    """A model. Analysis only reads it; training and edits make a new one."""

    schema: Schema
    settings: Settings
    network: Network
    progress: Progress
    catalogue: Catalogue | None = None
    """`None` before training."""
    training_rows: np.ndarray | None = None
    validation_rows: np.ndarray | None = None

    @classmethod
    def untrained(cls, schema: Schema, settings: Settings) -> "Fitted":
        """A model that has learned nothing yet."""
        if settings.graph_prior is not None and schema.graph_key is None:
            raise InputError("`graph_prior` needs a graph: pass `graph_key` to `setup_anndata`.")
        if schema.labels_key is not None and settings.n_types is not None:
            raise InputError(
                "With a `labels_key`, the labels and the data set the number of types. Leave out "
                "`n_types`, and use the default recipe."
            )
        settings.check_size(schema.n_cells)
        return cls(schema, settings, Network(schema, settings), Progress())

    @property
    def types(self) -> Catalogue:
        """The catalogue of a trained model."""
        if self.catalogue is None:
            raise RuntimeError("The model is not trained yet. Call `train()` first.")
        return self.catalogue

    @property
    def mixture(self) -> Mixture:
        """The arms and the augmenter."""
        return self.network.mixture

    @property
    def projection(self) -> Projection:
        """The way from genes to features, and back."""
        return self.network.rna.projection

    @property
    def device(self) -> torch.device:
        """Where the mixture is."""
        return self.mixture.prior_logits.device

    def reader(self, dataset: Dataset, batch_size: int | None = None) -> CellReader:
        """The cells of a dataset, as this model sees them."""
        smooth = isinstance(self.network.graph_prior, TypePrior)
        missing = (
            None
            if self.catalogue is None
            else unmeasured(dataset, self.catalogue.summaries.shares.numpy())
        )
        return CellReader(
            self.network.rna, dataset, smooth=smooth, unmeasured=missing, batch_size=batch_size
        )

    def probabilities(self, cells: Cells) -> Tensor:
        """Cells by leaves."""
        of_categories = self.mixture.type_probabilities(cells)
        return self.types.routing.probabilities(of_categories, cells, len(self.types.ids))

    def leaves(self, cells: Cells) -> Tensor:
        """Each cell's row in the catalogue."""
        return self.types.routing.leaves(self.mixture.type_probabilities(cells), cells)
