"""Every weight that a model learns, in one torch module."""

from collections.abc import Callable
from typing import Self

import numpy as np
import torch
from torch import Tensor, nn

from scvi_cplmix._config import Settings
from scvi_cplmix._data.covariates import Design
from scvi_cplmix._data.modalities import Measured
from scvi_cplmix._data.schema import Schema
from scvi_cplmix._features.cells import Cells
from scvi_cplmix._features.companion import CompanionFeatures
from scvi_cplmix._features.modality import Modality
from scvi_cplmix._features.projection import Projection
from scvi_cplmix._fitted.count_model import CountModel
from scvi_cplmix._graph.prior import GraphPrior, PairwiseStatePrior, StatePrior, TypePrior
from scvi_cplmix._nn.augmenter import AUGMENTERS
from scvi_cplmix._nn.dense_arms import DenseArms
from scvi_cplmix._nn.linear_arms import LinearArms
from scvi_cplmix._nn.mixture import Mixture
from scvi_cplmix._seeding import seeded


class Companion(nn.Module):
    """A further modality, with arms, an augmenter and states of its own over the shared types."""

    mixture: Mixture
    weight: Tensor
    """Of its log-odds, beside the RNA's. It is 0 unless the modality has earned more."""
    from_rna: Tensor
    to_rna: Tensor
    """Linear maps between the two modalities' residuals within types."""

    def __init__(self, features: CompanionFeatures, n_rna_features: int):
        super().__init__()
        self.features = features
        self.register_buffer("weight", torch.zeros(()))
        self.register_buffer("from_rna", torch.zeros(n_rna_features, features.n_features))
        self.register_buffer("to_rna", torch.zeros(features.n_features, n_rna_features))

    def cells(self, measured: Measured, design: Design) -> Cells:
        """The features of the cells that have the modality."""
        rows = np.flatnonzero(measured.present)
        return self.features.cells(measured.values[rows], design.take(rows))[0]

    def log_odds(self, cells: Cells) -> Tensor:
        """What the modality alone says of each category, beyond its prior."""
        return (
            self.mixture.type_probabilities(cells).clamp_min(1e-30).log()
            - self.mixture.log_prior.detach().cpu()
        )


class Network(nn.Module):
    """Counts become features in `rna`, and `mixture` reads them."""

    def __init__(self, schema: Schema, settings: Settings, projection: Projection | None = None):
        """Only a model of an older format brings its own `projection`."""
        super().__init__()
        self.settings, self.has_edges = settings, schema.has_edges
        if projection is None and settings.recipe.arms == "linear":
            with seeded(settings.seed):
                projection = CountModel(schema, settings)
        projection = projection or Projection(len(schema.genes))
        self.rna = Modality(projection, schema.covariates)
        self.companions = nn.ModuleList(
            Companion(
                CompanionFeatures(kind, len(schema.modality_features[key]), schema.covariates),
                projection.n_features,
            )
            for key, kind in schema.modalities.items()
        )
        self.build(settings.n_types or 1)

    def build(self, n_types: int) -> None:
        """Make new arms, for this many types and for the features as they are now."""
        settings, recipe = self.settings, self.settings.recipe
        n_type_features, n_features = len(self.rna.scale), self.rna.projection.n_features
        sizes = settings.n_arms, n_types, settings.n_states, n_type_features
        with seeded(settings.seed):
            arms = LinearArms(*sizes, n_features) if recipe.arms == "linear" else DenseArms(*sizes)
            self.mixture = Mixture(arms, AUGMENTERS[recipe.augmenter](n_type_features), recipe)
            self.graph_prior = (
                _graph_prior(settings, n_types, n_features) if self.has_edges else None
            )
            if isinstance(arms, LinearArms) and self.decoders is not None:
                arms.log_noise.requires_grad_(False)  # counts have a noise of their own
            for companion in self.others():
                width = companion.features.n_features
                arms = LinearArms(*sizes[:3], width, width)
                companion.mixture = Mixture(arms, AUGMENTERS[recipe.augmenter](width), recipe)
        self.eval()

    @property
    def decoders(self) -> CountModel | None:
        """Those through which the coupled arms reconstruct counts. Else they reconstruct features.

        Under a state prior, what linked cells do not share must be left to the noise of the code.
        """
        model = self.rna.projection
        if isinstance(model, CountModel) and not isinstance(self.graph_prior, StatePrior):
            return model
        return None

    def others(self) -> list[Companion]:
        """The modalities besides the RNA, in the order of the schema."""
        return [part for part in self.companions if isinstance(part, Companion)]

    def restore(self, weights: dict[str, Tensor]) -> None:
        """Take over saved weights, and the sizes that training gave them."""
        self._resize_buffers("rna", weights)
        self.build(len(weights["mixture.prior_logits"]))
        self._resize_buffers("mixture", weights)
        self.load_state_dict(weights)

    def _resize_buffers(self, part: str, weights: dict[str, Tensor]) -> None:
        for name, buffer in self.get_submodule(part).named_buffers(part):
            buffer.resize_as_(weights[name])

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Behind `to`, `cuda` and `cpu`. The features' weights stay on the CPU."""
        for part in (self.mixture, self.graph_prior, *(other.mixture for other in self.others())):
            if part is not None:
                part._apply(fn, recurse)
        return self


def _graph_prior(settings: Settings, n_types: int, n_features: int) -> GraphPrior:
    if settings.graph_prior == "state_pairwise":
        return PairwiseStatePrior(n_types, settings.n_states, settings.n_arms, n_features)
    return TypePrior() if settings.graph_prior == "type" else StatePrior(n_types)
