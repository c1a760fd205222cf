"""How one measurement of the cells becomes features."""

from collections.abc import Iterator

import numpy as np
import torch
from scipy import sparse
from torch import Tensor, nn

from scvi_cplmix._data.covariates import Covariates
from scvi_cplmix._data.matrix import CELLS_PER_CHUNK
from scvi_cplmix._features.cells import Cells
from scvi_cplmix._features.correction import Correction
from scvi_cplmix._features.count_scores import CountScores
from scvi_cplmix._features.projection import Projection, log_normalise

WHITENING = 0.4
"""Types are read from components over this power of their spread, so that weak ones count."""


class Modality(nn.Module):
    """Counts become a projection and count scores, and both are corrected for covariates.

    The state is read from the projection alone.
    """

    scale: Tensor
    """The weight of each feature among the type features."""
    local_axes: Tensor

    def __init__(self, projection: Projection, covariates: Covariates):
        super().__init__()
        self.projection, self.covariates = projection, covariates
        self.scores = CountScores(len(projection.mean))
        self.correction = Correction(covariates, projection.n_features)
        self.register_buffer("scale", torch.ones(projection.n_features))
        self.register_buffer("local_axes", torch.zeros(len(projection.mean), 0))

    def fit(self, counts: Tensor, design: sparse.csr_array) -> tuple[Tensor, np.ndarray]:
        """Learn the projection and its correction.

        Returns the projected cells, and a mask of the levels that were left apart.
        """
        self.projection.fit(counts)
        projected = self.uncorrected(counts)
        return projected, self.correction.fit(projected, design)

    def fit_scores(
        self, counts: Tensor, projected: Tensor, design: sparse.csr_array, clusters: Tensor
    ) -> Cells:
        """Add count scores. Returns the cells as they would be, had they not helped to fit them."""
        scores = self.scores.fit(counts, clusters)
        features = torch.cat([projected, scores], 1)
        weight = projected.std(0).clamp_min(1e-3) ** -WHITENING
        weight /= (projected * weight).square().mean().sqrt().clamp_min(1e-6)
        # Components and scores weigh the same in all.
        of_scores = torch.full(scores.shape[1:], (len(weight) / scores.shape[1]) ** 0.5)
        self.scale = torch.cat([weight, of_scores]) * (features.shape[1] / len(weight) / 2) ** 0.5
        earlier, self.correction = self.correction, Correction(self.covariates, features.shape[1])
        self.correction.extend(earlier, features, design)
        return self.cells(counts, features, design)

    def uncorrected(self, counts: Tensor, missing: Tensor | None = None) -> Tensor:
        """The features of cells, with the effects of covariates still in them."""
        projection = self.projection
        parts = [
            [projection(projection.expression(some, missing)), self.scores(some, missing)]
            for some in counts.split(CELLS_PER_CHUNK)
        ]
        return torch.cat([torch.cat(part, 1) for part in parts])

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
        effects, local = (
            (features - corrected)[:, : width if self.covariates.keys else 1],
            features[:, :0],
        )
        if self.local_axes.shape[1]:
            expression = self.corrected_expression(counts, effects, missing)
            local = (expression @ self.local_axes.to(counts)).cpu()
        return Cells(
            corrected * self.scale,
            with_kept[:, :width],
            counts.sum(1).log().cpu(),
            effects,
            local,
            torch.zeros(len(counts), 1),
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

    def without_genes(
        self,
        counts: Tensor,
        type_features: Tensor,
        uncorrected: Tensor | None,
        left_out: list[Tensor],
    ) -> Iterator[Tensor]:
        """The type features, had each set of genes not been measured."""
        depth = counts.sum(1)
        damped = torch.cat([x.log1p().sum(1, keepdim=True) for x in counts.split(CELLS_PER_CHUNK)])
        effects = 0 if uncorrected is None else uncorrected - type_features
        for genes in left_out:
            some = counts.gather(1, genes.to(counts.device).expand(len(counts), -1))
            expression = log_normalise(some, depth, self.projection.target)
            share = torch.cat(
                [
                    self.projection.share_of(expression, genes),
                    self.scores.share_of(some.log1p_().div_(damped), genes),
                ],
                1,
            )
            yield type_features - share * self.scale + effects * len(genes) / counts.shape[1]
