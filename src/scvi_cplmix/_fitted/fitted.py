"""The one value that holds all that a model knows."""

from dataclasses import dataclass, replace
from functools import cached_property
from uuid import uuid4

import numpy as np
import torch
from anndata import AnnData
from mudata import MuData
from torch import Tensor

from scvi_cplmix._config import COMPONENT_RULE, MIN_GENES, Settings, TypeRule
from scvi_cplmix._data.dataset import Dataset
from scvi_cplmix._data.genes import MIN_SHARED, require_shared
from scvi_cplmix._data.overlay import check_overlay
from scvi_cplmix._data.padding import padded
from scvi_cplmix._data.schema import Schema
from scvi_cplmix._features.cells import Cells
from scvi_cplmix._features.projection import Projection
from scvi_cplmix._features.reader import CellReader
from scvi_cplmix._fitted.count_model import CountModel
from scvi_cplmix._fitted.network import Companion, Network
from scvi_cplmix._fitted.progress import Progress
from scvi_cplmix._graph.prior import TypePrior
from scvi_cplmix._messages import InputError, warn
from scvi_cplmix._nn.mixture import LOG_FLOOR, Mixture
from scvi_cplmix._taxonomy.catalogue import Catalogue
from scvi_cplmix._taxonomy.levels import Level
from scvi_cplmix._taxonomy.tree import Tree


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
    def untrained(cls, schema: Schema, settings: Settings, dataset: Dataset) -> "Fitted":
        """A model that has learned nothing yet."""
        if settings.graph_prior is not None and schema.graph_key is None:
            raise InputError("`graph_prior` needs a graph: pass `graph_key` to `setup_anndata`.")
        if schema.labels_key is not None and settings.n_types is not None:
            raise InputError(
                "With a `labels_key`, the labels and the data set the number of types. Leave out "
                "`n_types`, and use the default recipe."
            )
        if schema.modalities and (
            settings.recipe.arms != "linear"
            or not settings.recipe.guided
            or settings.graph_prior == "type"
        ):
            raise InputError(
                "Several modalities need the default recipe, and no `graph_prior` on the type."
            )
        settings.check_size(schema.n_cells)
        fitted = cls(schema, settings, Network(schema, settings), Progress())
        fitted._check_graph(dataset)
        return fitted

    def dataset(self, data: AnnData | MuData) -> Dataset:
        """Check any data against the model."""
        dataset = self.schema.read(data)
        is_shared = dataset.layout.columns >= 0
        if is_shared.mean() < MIN_SHARED and self.catalogue is None:
            require_shared(self.schema.known_genes, dataset.genes, MIN_SHARED * len(is_shared))
        elif is_shared.mean() < MIN_SHARED:
            require_shared(self.types.profiles.genes, dataset.genes, MIN_GENES)
        elif not is_shared.all():
            warn(
                f"The data hold {is_shared.sum():,} of the model's {len(is_shared):,} genes. The "
                "missing genes are given their mean in the training cells."
            )
        if dataset.layout.graph is not None and not self.started_on(dataset):
            self._check_graph(dataset)
        return dataset

    def _check_graph(self, dataset: Dataset) -> None:
        keys = self.schema.covariates.batch_key, self.schema.sample_key
        check_overlay(dataset, keys, self.settings.graph_prior or "state")

    def started_on(self, dataset: Dataset) -> bool:
        """Whether these are the training cells. Format 1 kept only their number."""
        return self.progress.data_digest in (dataset.digest, str(dataset.n_cells))

    def revised(self) -> "Fitted":
        """The same model, marked as a later state of it than any copy that exists."""
        revisions = [*self.progress.revisions, uuid4().hex]
        return replace(self, progress=replace(self.progress, revisions=revisions))

    def with_tree(self, tree: Tree) -> "Fitted":
        """A later state of the model, whose tree is edited."""
        return replace(self, catalogue=replace(self.types, tree=tree)).revised()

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
    def type_rule(self) -> TypeRule:
        """The recipe's, or else the one that was fitted to this model's kind of features."""
        model = self.projection
        are_codes = isinstance(model, CountModel) and not model.arms.is_linear
        return self.settings.recipe.type_rule or (TypeRule() if are_codes else COMPONENT_RULE)

    def count_model(self, purpose: str) -> CountModel:
        """The arms' model of counts, for a purpose that needs one."""
        if not isinstance(self.projection, CountModel):
            raise InputError(
                f"{purpose} needs a model of counts, which the paper's recipe and models from "
                "releases before 0.3 lack. Train a new model with the default recipe."
            )
        return self.projection

    @property
    def device(self) -> torch.device:
        """Where the mixture is."""
        return self.mixture.device

    def reader(self, dataset: Dataset, batch_size: int | None = None) -> CellReader:
        """The cells of a dataset, as this model sees them."""
        smooth = isinstance(self.network.graph_prior, TypePrior)
        reader = CellReader(
            self.network.rna,
            dataset,
            smooth=smooth,
            unmeasured=None if self.catalogue is None else self._unmeasured(dataset),
            batch_size=batch_size,
            device=self.device,
        )
        reader.evidence = None if self.catalogue is None else self.evidence(dataset)
        return reader

    @cached_property
    def profile_columns(self) -> np.ndarray:
        """The place of each of the model's genes among those of the profiles."""
        return self.types.profiles.genes.find(self.schema.known_genes)

    def _unmeasured(self, dataset: Dataset) -> np.ndarray:
        columns = dataset.layout.columns
        is_padded = np.zeros(len(columns), bool)
        present = columns >= 0
        n_detected = dataset.layout.survey.n_detected[columns[present]]
        if not n_detected.all():
            shares = self.types.profiles.shares(self.profile_columns[present]).numpy()
            is_padded[present] = padded(n_detected, dataset.n_cells, shares)
        if is_padded.any():
            warn(
                f"{is_padded.sum():,} of the model's {len(columns):,} genes are zero in all cells, "
                "although the training cells express them. They were probably filled in by an "
                "outer join, and count as missing genes."
            )
        return is_padded | (columns < 0)

    @property
    def companions(self) -> dict[str, Companion]:
        """The modalities besides the RNA, by name."""
        return dict(zip(self.schema.modalities, self.network.others(), strict=True))

    def evidence(self, dataset: Dataset) -> Tensor | None:
        """Cells by categories: what the other modalities of the data add to the log-odds."""
        if not dataset.layout.modalities:
            return None
        total = torch.zeros(dataset.n_cells, self.mixture.arms.n_types)
        for key, measured in dataset.layout.modalities.items():
            companion = self.companions[key]
            total[measured.present] += companion.weight * companion.log_odds(
                companion.cells(measured, dataset.layout.design)
            )
        return total

    def of_categories(self, cells: Cells) -> Tensor:
        """Cells by categories: the arms' mean q(c|x), times what genes and other modalities say."""
        if len(self.network.rna.gene_classifier.islands) < 2:
            return with_evidence(self.mixture.type_probabilities(cells), cells.evidence)
        # The arms' log-odds have a floor, so they need not read a cell that the genes settle.
        best, second = cells.evidence.topk(2).values.T
        is_open = second - best > LOG_FLOOR
        probabilities = torch.ones_like(cells.evidence)
        probabilities[is_open] = self.mixture.type_probabilities(cells.take(is_open))
        return with_evidence(probabilities, cells.evidence)

    def leaves_and_probabilities(self, cells: Cells, level: Level) -> tuple[Tensor, Tensor]:
        """:meth:`leaves`, and a table of cells by leaves whose sums are right at this `level`."""
        if cells.of_leaves.shape[1]:
            return self.leaves(cells), cells.of_leaves
        routing, of_categories = self.types.routing, self.of_categories(cells)
        shortened = routing.towards(level.of_leaf)
        of_leaves = shortened.probabilities(of_categories, cells, self.types.n_leaves)
        return routing.leaves(of_categories, cells), of_leaves

    def leaves(self, cells: Cells) -> Tensor:
        """Each cell's row in the catalogue."""
        if cells.of_leaves.shape[1]:
            return self.types.likeliest(cells.of_leaves)
        return self.types.routing.leaves(self.of_categories(cells), cells)

    def groups(self, cells: Cells, level: Level) -> Tensor:
        """The place of each cell's type among the level's names."""
        if cells.of_leaves.shape[1]:
            return level.of_leaf[self.leaves(cells)]
        routing = self.types.routing.towards(level.of_leaf)
        return level.of_leaf[routing.leaves(self.of_categories(cells), cells)]

    def leaves_without_rna(self, evidence: Tensor) -> Tensor:
        """Cells by leaves. Only RNA parts a category's leaves, so the largest stands in."""
        types, n_leaves = self.types, self.types.n_leaves
        of_categories = types.routing.weights(
            (evidence + self.mixture.log_prior.detach().cpu()).softmax(1)
        )
        sizes = types.summaries.sizes * (
            types.categories == torch.arange(of_categories.shape[1])[:, None]
        )
        result = torch.zeros(len(evidence), n_leaves).index_add_(1, sizes.argmax(1), of_categories)
        return result / result.sum(1, keepdim=True)


def with_evidence(probabilities: Tensor, evidence: Tensor) -> Tensor:
    """Probabilities after their log-odds have changed by `evidence`."""
    if evidence.shape[-1] == 1:
        return probabilities
    logits = probabilities.clamp_min(1e-30).log_().add_(evidence)
    return logits.sub_(logits.amax(-1, keepdim=True)).clamp_min_(LOG_FLOOR).softmax(-1)
