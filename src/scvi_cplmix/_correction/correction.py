"""Removes the effects of batches and covariates from features, region by region."""

import numpy as np
import torch
from scipy import sparse
from sklearn.cluster import kmeans_plusplus
from torch import Tensor, nn
from torch.nn.functional import normalize

from scvi_cplmix._correction import shifts
from scvi_cplmix._data.covariates import Covariates, Design

N_REGIONS = 24
CELLS_PER_REGION = 40
FIRST_SHARPNESS, SHARPNESS = 10.0, 20.0
REACH = 2.5
"""How much further than its shared shift a batch may move in one region."""
SAME_MIX = 0.9, 0.94
"""Bhattacharyya overlaps of a batch's regions with the others', from sorted to replicate."""
PRIOR_CELLS = 1.0
RIDGE = 0.03
N_ROUNDS = 6
N_SETTLING_ROUNDS = 4


class Correction(nn.Module):
    """A mixture of linear models, one for each region of feature space.

    As in Harmony (Korsunsky et al. 2019), effects are measured within soft clusters. Unlike there,
    nothing pushes a cluster to hold every batch, and a batch moves only on evidence.
    """

    centres: Tensor
    shared_effects: Tensor
    effects: Tensor
    baselines: Tensor
    """The usual value of a continuous covariate in each region. It belongs to the type."""

    def __init__(self, covariates: Covariates, n_features: int):
        super().__init__()
        self.kept = covariates.kept
        # A treatment comes first, or the samples within it would take its effect from the state.
        self.blocks = sorted(covariates.blocks, key=lambda block: not self.kept[block].any())
        n_columns = len(self.kept)
        self.continuous = slice(n_columns - len(covariates.moments), None)
        self.register_buffer("centres", torch.zeros(N_REGIONS, n_features))
        self.register_buffer("shared_effects", torch.zeros(n_columns, n_features))
        self.register_buffer("effects", torch.zeros(n_columns, N_REGIONS, n_features))
        self.register_buffer("baselines", torch.zeros(n_columns, N_REGIONS))

    def fit(self, features: Tensor, design: sparse.csr_array) -> np.ndarray:
        """Learn the regions and the effects. Returns a mask of the levels that were left apart."""
        is_alone = np.zeros(len(self.kept), bool)
        if not len(self.kept):
            return is_alone
        members, values = self._unpack(design)
        self._regress(features, values, torch.eye(1, N_REGIONS).expand(len(features), -1))
        for block in self.blocks:
            rest = self._without_shared(features, design).numpy()
            shared, is_alone[block] = shifts.among_batches(
                shifts.Populations.of(rest, members[block])
            )
            if self.kept[block].any() and is_alone[block].all():
                # With one population there is no evidence, but the user said that this is a state.
                shared = np.stack(
                    [rest[rows].sum(0) / max(len(rows), 1) for rows in members[block]]
                ) - rest.mean(0)
            self.shared_effects[block] = torch.from_numpy(shared)
            is_alone[block] &= len(shared) > 1
        self._fit_regions(features, design, is_alone)
        return is_alone & ~self.shared_effects.any(1).numpy()

    def _fit_regions(
        self, features: Tensor, design: sparse.csr_array, is_alone: np.ndarray
    ) -> None:
        corrected, reach = self._without_shared(features, design), self._reach()
        self.effects[:] = self.shared_effects[:, None]
        n_regions = int(np.clip(len(features) // CELLS_PER_REGION, 1, N_REGIONS))
        self.centres[:n_regions] = _spread_out(corrected, n_regions)
        schedule = np.geomspace(FIRST_SHARPNESS, SHARPNESS, N_ROUNDS)
        if self.kept.any():
            schedule = np.geomspace(FIRST_SHARPNESS / 2, SHARPNESS, 2 * N_ROUNDS)
        # Blurred regions hold all batches, even where a type responds strongly to its batch.
        for sharpness in schedule:
            self._soft_kmeans(corrected)
            blurred = self.membership(corrected, sharpness)
            corrected = self._measure(features, design, blurred, reach)
        own_reach = self._reach_of_replicates(corrected, design) * ~is_alone
        if (own_reach > reach).any():
            # Once, and in sharp regions. More rounds would begin to blend neighbouring types.
            self._measure(features, design, self._soft_kmeans(corrected), own_reach.clip(reach))

    def _reach_of_replicates(self, corrected: Tensor, design: sparse.csr_array) -> np.ndarray:
        """As far as a region is wide, for each batch that holds the same mix of cells as the rest.

        Donors differ in each type by other genes, so no shift recurs. But batches with one mix of
        types were not sorted, so what parts them within a region is theirs, and no subtype.
        """
        membership = self.membership(corrected)
        width = float((corrected - membership @ self.centres).square().sum(1).mean().sqrt())
        sizes, reach = design.T @ membership.numpy(), np.zeros(len(self.kept), np.float32)
        for block in self.blocks:
            own = sizes[block]
            others = (own.sum(0) - own).clip(0)
            overlap = np.sqrt(own * others).sum(1) / np.sqrt(own.sum(1) * others.sum(1) + 1e-9)
            reach[block] = width * np.interp(overlap, SAME_MIX, (0, 1))
        return reach

    def _unpack(self, design: sparse.csr_array) -> tuple[list[np.ndarray], np.ndarray]:
        """The rows of each level, and the values of the continuous covariates."""
        columns = design.tocsc()
        return np.split(columns.indices, columns.indptr[1:-1]), columns[
            :, self.continuous
        ].toarray()

    def _reach(self) -> np.ndarray:
        """How far each level may move: a few times its own shift, or the usual one."""
        sizes = self.shared_effects.norm(dim=1).numpy()
        for block in self.blocks:
            sizes[block] = sizes[block].clip(np.median(sizes[block]))
        # A treatment may act on one type alone.
        return np.where(self.kept, np.float32(1e9), REACH * sizes)

    def _measure(
        self, features: Tensor, design: sparse.csr_array, membership: Tensor, reach: np.ndarray
    ) -> Tensor:
        """Fit each covariate's effects to what the others leave, and return what all leave."""
        members, values = self._unpack(design)
        for block in self.blocks:
            self.effects[block] = 0
            rest = (features - self._effect(design, membership)).numpy()
            self._refine(rest, members[block], block, membership.numpy(), reach[block])
        if values.size:
            self.effects[self.continuous] = 0
            self._regress(features - self._effect(design, membership), values, membership)
        return features - self._effect(design, membership)

    def _refine(
        self,
        x: np.ndarray,
        members: list[np.ndarray],
        block: slice,
        membership: np.ndarray,
        reach: np.ndarray,
    ) -> None:
        """Measure the batches' effects within regions, none further than its `reach`."""
        sizes = np.stack([membership[rows].sum(0) for rows in members])[..., None]
        sums = np.stack([membership[rows].T @ x[rows] for rows in members])
        shared = self.shared_effects[block].numpy()
        totals = sums - sizes * shared[:, None]
        of_others = (sizes.sum(0) - sizes).clip(0)
        deviations = totals / (sizes + 1e-6) - (totals.sum(0) - totals) / (of_others + 1e-6)
        # All batches move at once, so each goes only its share of the way.
        in_common = sizes * of_others / (sizes + of_others + 1e-6)
        deviations *= of_others / (sizes + of_others + 1e-6)
        step = shifts.spatial_median(
            deviations, (in_common / (in_common + shifts.CELLS_FOR_A_VOTE))[..., 0]
        )
        step *= (np.linalg.norm(shared + step, axis=1) <= reach)[:, None]
        shared, deviations = shared + step, deviations - step[:, None]
        deviations *= in_common / (in_common + PRIOR_CELLS)
        deviations *= (
            reach[:, None, None] / (np.linalg.norm(deviations, axis=2, keepdims=True) + 1e-9)
        ).clip(max=1)
        self.shared_effects[block] = torch.from_numpy(shared)
        self.effects[block] = torch.from_numpy(shared[:, None] + deviations)

    def settle(self, features: Tensor, design: sparse.csr_array) -> tuple[Tensor, Tensor]:
        """`features` without any effect, and the cells' shares in the regions."""
        corrected = self._without_shared(features, design)
        for _ in range(N_SETTLING_ROUNDS):
            membership = self.membership(corrected)
            corrected = features - self._effect(design, membership)
        return corrected, membership

    def forward(self, features: Tensor, design: sparse.csr_array) -> tuple[Tensor, Tensor]:
        """`features` without any effect, and with only those that are kept for the state."""
        if not len(self.kept):
            return features, features
        corrected, membership = self.settle(features, design)
        usual = self.baselines[self.continuous, :, None] * self.effects[self.continuous]
        corrected += membership @ usual.sum(0)
        if not self.kept.any():
            return corrected, corrected
        only_kept = _only(design, self.kept)
        kept = self._effect(only_kept, membership) - membership @ usual[
            self.kept[self.continuous]
        ].sum(0)
        return corrected, corrected + kept

    def unseen_shifts(self, features: Tensor, design: Design, n_groups: int) -> Tensor:
        """One shift for each new batch, and a last row of zeros for the cells of known ones.

        A shift for each region would hide a type that training never saw.
        """
        corrected = self._without_shared(features, design.known)
        found = torch.zeros(n_groups + 1, corrected.shape[1])
        members = [np.flatnonzero(design.unseen == group) for group in range(n_groups)]
        well_known = np.where(self.centres.any(1), 1e4, 0).astype(np.float32)
        shift = shifts.against(
            shifts.Populations.of(corrected.numpy(), members), self.centres.numpy(), well_known
        ).shift
        found[:-1] = torch.from_numpy(shift)
        return found

    def effect_of(self, column: int, corrected: Tensor) -> Tensor:
        """What one level would add to cells."""
        return self.membership(corrected) @ self.effects[column]

    def effects_on(self, corrected: Tensor, design: sparse.csr_array) -> Tensor:
        """What the covariates of a design would add to corrected cells."""
        membership = self.membership(corrected)
        usual = self.baselines[self.continuous, :, None] * self.effects[self.continuous]
        return self._effect(design, membership) - membership @ usual.sum(0)

    def effects_of_block(self, corrected: Tensor, design: sparse.csr_array, block: slice) -> Tensor:
        """What one categorical covariate adds to corrected cells."""
        is_own = np.zeros(design.shape[1], bool)
        is_own[block] = True
        return self._effect(_only(design, is_own), self.membership(corrected))

    def with_levels(self, covariates: Covariates, moves: Tensor) -> "Correction":
        """A copy with a new batch for each of the `moves`. `covariates` list them last."""
        wider, end = Correction(covariates, moves.shape[1]), covariates.blocks[0].stop - len(moves)
        wider.centres, n_regions = self.centres, len(self.centres)
        new = {
            "shared_effects": moves,
            "effects": moves[:, None].expand(-1, n_regions, -1),
            "baselines": torch.zeros(len(moves), n_regions),
        }
        for name, rows in new.items():
            setattr(
                wider, name, torch.cat([getattr(self, name)[:end], rows, getattr(self, name)[end:]])
            )
        return wider

    def membership(self, corrected: Tensor, sharpness: float = SHARPNESS) -> Tensor:
        """The cells' shares in the regions."""
        similarity = normalize(corrected, dim=1) @ normalize(self.centres, dim=1).T
        return (sharpness * similarity).masked_fill_(~self.centres.any(1), -1e4).softmax(1)

    def _soft_kmeans(self, corrected: Tensor) -> Tensor:
        """Move the centres to the cells, and return the cells' membership. Empty regions die."""
        for _ in range(N_SETTLING_ROUNDS):
            membership = self.membership(corrected)
            sizes = membership.sum(0)[:, None]
            self.centres = (membership.T @ corrected / sizes).where(sizes > 1, 0)
        return membership

    def _regress(self, features: Tensor, values: np.ndarray, membership: Tensor) -> None:
        """Fit the continuous covariates within each region, and keep the slope that recurs.

        A share of ribosomal counts also tells subtypes apart, but in each lineage by other genes.
        Only a covariate that is meant for the state gets a slope of its own in each region.
        """
        z, weights, eye = (
            torch.from_numpy(values),
            membership.T[..., None],
            torch.eye(values.shape[1]),
        )
        sizes, columns = weights.sum(1, keepdim=True), self.continuous
        usual = weights.mT @ z / (sizes + 1e-9)
        centred, self.baselines[columns] = z - usual, usual[:, 0].T
        grams, moments = (weights * centred).mT @ centred, (weights * centred).mT @ features
        slopes, directions = (
            torch.linalg.solve(grams + eye, moments),
            normalize(self.centres, dim=1),
        )
        crowding = (SHARPNESS / 4 * (directions @ directions.T - 1)).exp().sum(1)
        votes = (grams / (grams + shifts.CELLS_FOR_A_VOTE)).diagonal(0, 1, 2).T / crowding
        shared = torch.from_numpy(
            shifts.spatial_median(slopes.transpose(0, 1).numpy(), votes.numpy())
        )
        own = torch.linalg.solve(grams + (RIDGE * sizes + 1) * eye, moments - grams @ shared)
        own *= torch.from_numpy(self.kept[columns, None])
        self.shared_effects[columns], self.effects[columns] = shared, (shared + own).transpose(0, 1)

    def _effect(self, design: sparse.csr_array, membership: Tensor) -> Tensor:
        """Each cell's weighted sum of the effects of its levels, at one cost for any number."""
        n_regions = len(self.centres)
        starts, levels = (torch.from_numpy(x.astype(int)) for x in (design.indptr, design.indices))
        weights = (
            membership.repeat_interleave(starts.diff(), 0) * torch.from_numpy(design.data)[:, None]
        )
        return nn.functional.embedding_bag(
            (n_regions * levels[:, None] + torch.arange(n_regions)).ravel(),
            self.effects.flatten(0, 1),
            n_regions * starts[:-1],
            mode="sum",
            per_sample_weights=weights.float().ravel(),
        )

    def _without_shared(self, features: Tensor, design: sparse.csr_array) -> Tensor:
        return features - torch.from_numpy(design @ self.shared_effects.numpy())


def _only(design: sparse.csr_array, columns: np.ndarray) -> sparse.csr_array:
    """The design, with zeros outside of a mask of its columns."""
    return (design @ sparse.diags_array(columns.astype(np.float32))).tocsr()


def _spread_out(features: Tensor, n_centres: int) -> Tensor:
    rows = kmeans_plusplus(normalize(features, dim=1).numpy(), n_centres, random_state=0)[1]
    return features[rows]
