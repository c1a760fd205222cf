"""Every weight that a model learns, in one torch module."""

import torch
from torch import nn

from scvi_cplmix._config import Settings
from scvi_cplmix._data.dataset import Schema
from scvi_cplmix._features.correction import Correction
from scvi_cplmix._features.projection import PrincipalComponents, Projection
from scvi_cplmix._features.reader import Modality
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
        recipe, n_genes = settings.recipe, len(schema.genes)
        is_linear = recipe.arms == "linear"
        projection = (
            PrincipalComponents(n_genes, schema.n_cells) if is_linear else Projection(n_genes)
        )
        n_features, n_slots = projection.n_features, settings.n_slots(schema.n_cells)
        self.rna = Modality(projection, Correction(len(schema.covariates.kept), n_features))
        with seeded(settings.seed):
            kind = LinearArms if is_linear else DenseArms
            arms = kind(settings.n_arms, n_slots, settings.n_states, n_features)
            augmenter = AUGMENTERS[recipe.augmenter](n_features)
            self.graph_prior = _graph_prior(settings, n_features) if schema.has_edges else None
            self.mixture = Mixture(arms, augmenter, recipe)
        self.eval()

    def move(self, device: torch.device) -> None:
        """Move the parts that read features."""
        for part in (self.mixture, self.graph_prior):
            if part is not None:
                part.to(device)


def _graph_prior(settings: Settings, n_features: int) -> GraphPrior:
    if settings.graph_prior == "state_pairwise":
        return PairwiseStatePrior(settings.n_arms, n_features, settings.n_states)
    return TypePrior() if settings.graph_prior == "type" else StatePrior()
