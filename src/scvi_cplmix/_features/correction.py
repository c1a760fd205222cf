"""Removes the effects of batches and covariates from features, type by type."""

from collections.abc import Iterator

import numpy as np
import torch
from scipy import sparse
from torch import Tensor, nn
from torch.nn.functional import normalize

from scvi_cplmix._data.covariates import Design

N_REGIONS = 40
CELLS_PER_REGION = 40
SHARPNESS = 20.0
RIDGE = 0.03
N_ROUNDS = 10
N_SETTLING_ROUNDS = 4
UNSEEN_PRIOR_CELLS = 10


class Correction(nn.Module):
    """A mixture of linear models, one for each region of feature space.

    As in Harmony (Korsunsky et al. 2019), effects are measured within soft clusters. Unlike there,
    nothing pushes a cluster to hold every batch, and its effects are shrunk towards those of all
    clusters. So a type that only one batch holds moves with its batch, and not onto another type.
    """

    centres: Tensor
    shared_effects: Tensor
    effects: Tensor

    def __init__(self, n_columns: int, n_features: int):
        super().__init__()
        self.register_buffer("centres", torch.zeros(N_REGIONS, n_features))
        self.register_buffer("shared_effects", torch.zeros(n_columns, n_features))
        self.register_buffer("effects", torch.zeros(n_columns, N_REGIONS, n_features))

    def fit(self, features: Tensor, design: sparse.csr_array) -> None:
        """Learn the regions and the effects within them."""
        if not design.shape[1]:
            return
        n_regions = int(np.clip(len(features) // CELLS_PER_REGION, 1, N_REGIONS))
        everywhere = torch.zeros(len(features), N_REGIONS)
        everywhere[:, 0] = 1
        self._regress(features, design, everywhere)
        corrected = features - self._effect(design, everywhere)
        self.centres[:n_regions] = corrected[torch.randperm(len(features))[:n_regions]]
        for _ in range(N_ROUNDS):
            membership = self._soft_kmeans(corrected)
            self._regress(features, design, membership)
            corrected = features - self._effect(design, membership)

    def forward(
        self, features: Tensor, design: sparse.csr_array, kept: np.ndarray
    ) -> tuple[Tensor, Tensor]:
        """`features` without any effect, and with only those of the `kept` columns."""
        if not design.shape[1]:
            return features, features
        corrected = self._without_shared(features, design)
        for _ in range(N_SETTLING_ROUNDS):
            membership = self._logits(corrected).softmax(1)
            corrected = features - self._effect(design, membership)
        if not kept.any():
            return corrected, corrected
        only_kept = design @ sparse.diags_array(kept.astype(np.float32))
        return corrected, corrected + self._effect(only_kept, membership)

    def _logits(self, corrected: Tensor) -> Tensor:
        similarity = normalize(corrected, dim=1) @ normalize(self.centres, dim=1).T
        return (SHARPNESS * similarity).masked_fill_(~self.centres.any(1), -1e4)

    def _soft_kmeans(self, corrected: Tensor) -> Tensor:
        """Move the centres to the cells, and return the cells' membership. Empty regions die."""
        for _ in range(N_SETTLING_ROUNDS):
            membership = self._logits(corrected).softmax(1)
            sizes = membership.sum(0)[:, None]
            self.centres = (membership.T @ corrected / sizes).where(sizes > 1, 0)
        return membership

    def _regress(self, features: Tensor, design: sparse.csr_array, membership: Tensor) -> None:
        """Ridge regression within each region, around the regression pooled over regions."""
        x, columns = features.double().numpy(), design.astype(np.float64)
        grams, moments = [], []
        for weight in membership.double().numpy().T:
            weighted = columns.T @ sparse.diags_array(weight)
            sums, total = weighted.sum(1), weight.sum() + 1e-9
            grams.append((weighted @ columns).toarray() - np.outer(sums, sums) / total)
            moments.append(weighted @ x - np.outer(sums, weight @ x) / total)
        expected = columns.power(2).mean(0)
        shared = np.linalg.solve(sum(grams) + np.eye(len(expected)), sum(moments))
        self.shared_effects = torch.from_numpy(shared).float()
        for region, size in enumerate(membership.sum(0).tolist()):
            ridge = np.diag(RIDGE * size * expected + 1)
            own = np.linalg.solve(grams[region] + ridge, moments[region] - grams[region] @ shared)
            self.effects[:, region] = torch.from_numpy(shared + own)

    def _effect(self, design: sparse.csr_array, membership: Tensor) -> Tensor:
        total = torch.zeros(len(membership), self.centres.shape[1])
        for effects, (rows, values) in zip(self.effects, _columns(design.tocsc()), strict=True):
            total.index_add_(0, rows, (membership[rows] * values[:, None]) @ effects)
        return total

    def _without_shared(self, features: Tensor, design: sparse.csr_array) -> Tensor:
        return features - torch.from_numpy(design @ self.shared_effects.numpy())

    def unseen_shifts(self, features: Tensor, design: Design, n_groups: int) -> Tensor:
        """One shift for each new batch, and a last row of zeros for the cells of known ones.

        A shift for each region would hide a type that training never saw.
        """
        corrected = self._without_shared(features, design.known)
        shifts = torch.zeros(n_groups + 1, corrected.shape[1])
        for group, shift in enumerate(shifts[:-1]):
            members = corrected[torch.from_numpy(design.unseen == group)]
            trust = len(members) / (len(members) + UNSEEN_PRIOR_CELLS)
            for _ in range(N_ROUNDS if len(members) else 0):
                expected = self._logits(members - shift).softmax(1) @ self.centres
                shift.copy_(trust * (members - expected).median(0).values)
        return shifts


def _columns(design: sparse.csc_array) -> Iterator[tuple[Tensor, Tensor]]:
    for start, end in zip(design.indptr[:-1], design.indptr[1:], strict=True):
        yield torch.tensor(design.indices[start:end]).long(), torch.tensor(design.data[start:end])
