"""How one measurement of the cells becomes features."""

import torch
from scipy import sparse
from torch import Tensor, nn

from scvi_cplmix._correction.correction import Correction
from scvi_cplmix._data.covariates import Covariates
from scvi_cplmix._data.matrix import CELLS_PER_CHUNK
from scvi_cplmix._features.cells import Cells
from scvi_cplmix._features.gene_classifier import GeneClassifier
from scvi_cplmix._features.projection import Projection
from scvi_cplmix._features.roll import Roll


class Modality(nn.Module):
    """Counts become features, which are corrected for covariates."""

    scale: Tensor
    """The weight of each feature among the type features. It is 1, except in older formats."""
    local_axes: Tensor

    def __init__(self, projection: Projection, covariates: Covariates):
        super().__init__()
        self.projection, self.covariates = projection, covariates
        self.correction = Correction(covariates, projection.n_features)
        self.gene_classifier = GeneClassifier()
        self.roll = Roll()
        self.register_buffer("scale", torch.ones(projection.n_features))
        self.register_buffer("local_axes", torch.zeros(len(projection.mean), 0))

    def uncorrected(self, counts: Tensor, missing: Tensor | None = None) -> Tensor:
        """The features of cells, with the effects of covariates still in them."""
        chunks = counts.split(CELLS_PER_CHUNK)
        return torch.cat([self.projection.features(chunk, missing) for chunk in chunks])

    def cells(
        self,
        counts: Tensor,
        features: Tensor,
        design: sparse.csr_array,
        shift: Tensor | float = 0,
        missing: Tensor | None = None,
    ) -> Cells:
        """Correct the features. `shift` is the effect of batches that training never saw."""
        width = self.projection.n_features
        corrected, with_kept = self.correction(features - shift, design)
        effects = (features - corrected)[:, : width if self.covariates.keys else 1]
        local = features[:, :0]
        evidence = torch.zeros(len(counts), 1)
        has_islands = len(self.gene_classifier.islands) > 0
        if self.local_axes.shape[1] or has_islands:
            expression = self.corrected_expression(counts, effects, missing)
            local = (expression @ self.local_axes.to(counts)).cpu()
            evidence = self.gene_classifier.evidence(expression) if has_islands else evidence
        return Cells(
            corrected * self.scale,
            with_kept[:, :width],
            counts.sum(1).log().cpu(),
            effects,
            local,
            evidence,
            features[:, :0],
            self.roll.eras_of(counts),
        )

    def projected(self, type_features: Tensor) -> Tensor:
        """The part of the type features that the projection can turn back into genes."""
        return (type_features / self.scale)[:, : self.projection.n_features]

    def offsets(self, cells: Cells) -> Tensor:
        """What the correction took from the state features."""
        return self.projected(cells.type_features) + cells.effects - cells.state_features

    def corrected_expression(
        self, counts: Tensor, effects: Tensor, missing: Tensor | None = None
    ) -> Tensor:
        """Log-normalised expression, less the `effects` of covariates."""
        expression = self.projection.expression(counts, missing)
        return (
            expression.sub_(self.projection.in_genes(effects.to(counts)))
            if len(self.correction.kept)
            else expression
        )
