"""How a further modality becomes features."""

from typing import Any

import numpy as np
import torch
from scipy import sparse
from sklearn.utils.extmath import randomized_svd
from torch import Tensor, nn

from scvi_cplmix._correction.correction import Correction
from scvi_cplmix._data.covariates import Covariates, Design
from scvi_cplmix._features.cells import Cells

N_COMPONENTS = 30
OUTLYING = 5.0


def transformed(kind: str, values: Any) -> Any:
    """Proteins as centred log-ratios, peaks as open or closed over the root of the cell's total."""
    if kind == "peaks":
        is_open = sparse.csr_array(values > 0, dtype=np.float32)
        return sparse.diags_array(is_open.sum(1).clip(1) ** -0.5) @ is_open
    if kind == "protein":
        logged = np.log1p(values)
        return logged - np.nansum(logged, 1, keepdims=True) / np.isfinite(logged).sum(
            1, keepdims=True, dtype=np.float32
        ).clip(1)
    return values


class CompanionFeatures(nn.Module):
    """Principal components with a mean variance of 1, corrected for the RNA's covariates."""

    mean: Tensor
    weight: Tensor
    axes: Tensor

    def __init__(self, kind: str, n_measured: int, covariates: Covariates):
        super().__init__()
        self.kind, self.n_features = kind, min(N_COMPONENTS, n_measured)
        self.register_buffer("mean", torch.zeros(n_measured))
        self.register_buffer("weight", torch.ones(n_measured))
        self.register_buffer("axes", torch.zeros(n_measured, self.n_features))
        self.correction = Correction(covariates, self.n_features)

    def fit(self, values: Any, design: Design) -> None:
        """Learn from the cells that have the modality."""
        x = transformed(self.kind, values)
        if self.kind == "peaks":
            mean, weight = x.mean(0), ((x > 0).mean(0) + 0.01) ** -0.5
        else:
            known = np.ma.masked_invalid(x)
            mean, spread = known.mean(0).filled(0), known.std(0).filled(0)
            # Continuous features come in any units. Proteins share one, so flat ones stay flat.
            weight = (
                1 / np.where(spread > 0, spread, 1)
                if self.kind == "continuous"
                else (spread + 0.05) ** -0.5
            )
        self.mean, self.weight = torch.from_numpy(mean).float(), torch.from_numpy(weight).float()
        # Peaks stay sparse, so they are not centred. Their first axis is then their mean.
        is_sparse = self.kind == "peaks"
        axes = randomized_svd(
            self._scaled(x), min(self.n_features + is_sparse, *x.shape), random_state=0
        )[2][is_sparse:]
        self.axes[:, : len(axes)] = torch.from_numpy(axes.T)
        size = self._projected(x).square().mean().sqrt().clamp_min(1e-6)
        self.axes /= size
        self.correction.fit(self._projected(x), design.known)

    def cells(self, values: Any, design: Design) -> tuple[Cells, Tensor]:
        """The features of cells, and the shift of each batch that training never saw."""
        features = self._projected(transformed(self.kind, values))
        shifts = torch.zeros(1, self.n_features)
        if (design.unseen >= 0).any():
            shifts = self.correction.unseen_shifts(features, design, design.unseen.max() + 1)
        return Cells.plain(*self.correction(features - shifts[design.unseen], design.known)), shifts

    def to_measured(self, features: Tensor) -> Tensor:
        """The :func:`transformed` values that `features` stand for."""
        return (
            self.mean
            + features @ (self.axes / self.axes.square().sum(0).clamp_min(1e-12)).T / self.weight
        )

    def _scaled(self, x: Any) -> Any:
        if self.kind == "peaks":
            return x @ sparse.diags_array(self.weight.numpy())
        scaled = np.nan_to_num((x - self.mean.numpy()) * self.weight.numpy())
        return scaled.clip(-OUTLYING, OUTLYING) if self.kind == "continuous" else scaled

    def _projected(self, x: Any) -> Tensor:
        projected = torch.from_numpy(np.asarray(self._scaled(x) @ self.axes.numpy(), np.float32))
        return (
            projected - (self.mean * self.weight) @ self.axes if self.kind == "peaks" else projected
        )
