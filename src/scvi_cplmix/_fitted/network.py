"""Every weight that a model learns, in one torch module."""

import torch
from torch import Tensor, nn

from scvi_cplmix._config import Settings
from scvi_cplmix._data.schema import Schema
from scvi_cplmix._features.modality import Modality
from scvi_cplmix._features.projection import PrincipalComponents, Projection
from scvi_cplmix._graph.prior import GraphPrior, PairwiseStatePrior, StatePrior, TypePrior
from scvi_cplmix._nn.augmenter import AUGMENTERS
from scvi_cplmix._nn.dense_arms import DenseArms
from scvi_cplmix._nn.linear_arms import LinearArms
from scvi_cplmix._nn.mixture import Mixture
from scvi_cplmix._seeding import seeded


class Network(nn.Module):
    """Counts become features in `rna`, on the CPU, and `mixture` reads them."""

    def __init__(self, schema: Schema, settings: Settings):
        super().__init__()
        self.settings, self.has_edges, n_genes = settings, schema.has_edges, len(schema.genes)
        is_linear = settings.recipe.arms == "linear"
        projection = (
            PrincipalComponents(n_genes, schema.n_cells) if is_linear else Projection(n_genes)
        )
        self.rna = Modality(projection, schema.covariates)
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
        self.eval()

    def restore(self, weights: dict[str, Tensor]) -> None:
        """Take over saved weights, and the sizes that training gave them."""
        self._resize_buffers("rna", weights)
        self.build(len(weights["mixture.prior_logits"]))
        self._resize_buffers("mixture", weights)
        self.load_state_dict(weights)

    def _resize_buffers(self, part: str, weights: dict[str, Tensor]) -> None:
        for name, buffer in self.get_submodule(part).named_buffers(part):
            buffer.resize_as_(weights[name])

    def move(self, device: torch.device) -> None:
        """Move the parts that read features."""
        for part in (self.mixture, self.graph_prior):
            if part is not None:
                part.to(device)


def _graph_prior(settings: Settings, n_types: int, n_features: int) -> GraphPrior:
    if settings.graph_prior == "state_pairwise":
        return PairwiseStatePrior(n_types, settings.n_states, settings.n_arms, n_features)
    return TypePrior() if settings.graph_prior == "type" else StatePrior(n_types, settings.n_states)
