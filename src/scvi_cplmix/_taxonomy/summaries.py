"""What the cells of each leaf are like, and the state axes that follow from it."""

from dataclasses import dataclass, fields
from typing import NamedTuple

import torch
from scipy import sparse
from torch import Tensor

from scvi_cplmix._features.cells import Cells, group_means
from scvi_cplmix._features.dense import dense
from scvi_cplmix._features.modality import Modality
from scvi_cplmix._nn.mixture import Mixture

MIN_VARIANCE_EXPLAINED = 0.01


class StateAxes(NamedTuple):
    """The directions along which the decoded cells of one type vary, largest first."""

    centre: Tensor
    steps: Tensor
    """One standard deviation along each axis, ``(n_states, n_features)``."""
    variance_explained: Tensor
    used: Tensor

    def oriented(self, change: Tensor) -> "StateAxes":
        """With each axis pointing so that its largest `change` in what was measured is a rise."""
        largest = change.gather(1, change.abs().argmax(1, keepdim=True))
        return self._replace(steps=self.steps.where(largest >= 0, -self.steps))

    def positions(self, decoded: Tensor) -> Tensor:
        """Where decoded cells lie on each axis, in standard deviations."""
        return (decoded - self.centre) @ self.steps.T / self.steps.square().sum(1).clamp_min(1e-8)


@dataclass
class Summaries:
    """One row for each leaf."""

    sizes: Tensor
    centres: Tensor
    """The mean type features."""
    decoded_centres: Tensor
    decoded_steps: Tensor
    errors: Tensor
    """The median squared error with which the leaf's cells are reconstructed."""
    shares: Tensor
    """Each gene's mean share of a cell's counts."""
    decoded_rates: Tensor
    """The same of what the cells decode to. The ratio of the two calibrates Gaussian arms."""
    expression: Tensor
    """The mean log-normalised expression, less the effects of covariates."""
    misfits: Tensor
    """The median squared distance of the leaf's cells from that mean."""
    depth_trends: Tensor
    """The slope of the log misfit on log depth, and the leaf's median log depth."""

    @classmethod
    def of(
        cls,
        rna: Modality,
        mixture: Mixture,
        cells: Cells,
        counts: sparse.csr_array,
        leaves: Tensor,
        categories: Tensor,
        missing: Tensor | None = None,
    ) -> "Summaries":
        """From the cells' `leaves`, and the category of each leaf. An empty leaf gets zeros."""
        own, n_leaves = categories[leaves], len(categories)
        decoded = mixture.decode(own, mixture.states(cells, own)[..., 0])
        error = (decoded - cells.state_features).square().sum(1)
        steps = torch.zeros(n_leaves, mixture.arms.n_states, decoded.shape[1])
        errors, misfits, trends = (
            torch.ones(n_leaves),
            torch.ones(n_leaves),
            torch.zeros(n_leaves, 2),
        )
        shares, rates, means = torch.zeros(3, n_leaves, counts.shape[1])
        for leaf in leaves.unique():
            rows = (leaves == leaf).nonzero()[:, 0]
            own, log_depth = dense(counts[rows.numpy()], mixture.device), cells.log_depth[rows]
            expression = rna.corrected_expression(own, cells.effects[rows], missing)
            shares[leaf] = (-log_depth).exp().to(own) @ own / len(rows)
            means[leaf] = mean = expression.mean(0)
            rates[leaf] = rna.projection.mean_rates(decoded[rows] + rna.offsets(cells.take(rows)))
            misfit = (
                expression.sub_(mean).square_().sum(1).cpu() * len(rows) / max(len(rows) - 1, 1)
            )
            steps[leaf], trends[leaf] = (
                _main_steps(decoded[rows], steps.shape[1]),
                _trend(log_depth, misfit),
            )
            errors[leaf], misfits[leaf] = error[rows].median(), misfit.median()
        return cls(
            sizes=leaves.bincount(minlength=n_leaves),
            centres=group_means(cells.type_features, leaves, n_leaves),
            decoded_centres=group_means(decoded, leaves, n_leaves),
            decoded_steps=steps,
            decoded_rates=rates,
            errors=errors.clamp_min(1e-6),
            shares=shares,
            expression=means,
            misfits=misfits.clamp_min(1e-6),
            depth_trends=trends,
        )

    def take(self, leaves: Tensor) -> "Summaries":
        """Some of the rows."""
        return Summaries(*(getattr(self, f.name)[leaves] for f in fields(self)))

    def followed_by(self, more: "Summaries") -> "Summaries":
        """The rows of both."""
        return Summaries(
            *(torch.cat([getattr(part, f.name) for part in (self, more)]) for f in fields(self))
        )

    def novelty(
        self, leaves: Tensor, log_depth: Tensor, expression: Tensor, error: Tensor
    ) -> Tensor:
        """A cell's misfit, over that of a usual cell of its leaf and depth.

        It is measured in the genes, since components fit some noise of the cells that they saw.
        Leaves of format 1 know only the `error` of the reconstruction.
        """
        slope, usual_depth = self.depth_trends[leaves].T
        in_genes = (expression - self.expression[leaves]).square_().sum(1) / self.misfits[leaves]
        ratio = in_genes.where(self.misfits[leaves].isfinite(), error / self.errors[leaves])
        return ratio / (slope * (log_depth - usual_depth).clamp(-2, 2)).exp()

    def state_axes(self, inside: Tensor) -> StateAxes:
        """The axes of the leaves that a mask picks."""
        return pooled_axes(
            *(
                x[inside]
                for x in (self.sizes, self.decoded_centres, self.decoded_steps, self.errors)
            )
        )


def pooled_axes(sizes: Tensor, centres: Tensor, own_steps: Tensor, errors: Tensor) -> StateAxes:
    """The axes of several leaves together. Their differences count as state."""
    n_cells = sizes.clamp_min(1).sum()
    share = sizes.clamp_min(1) / n_cells
    centre = share @ centres
    offsets = (centres - centre)[:, None]
    factor = torch.cat([own_steps, offsets], 1) * share.sqrt()[:, None, None]
    _, spread, directions = torch.linalg.svd(factor.flatten(0, 1), full_matrices=False)
    steps = _padded(directions * spread[:, None], own_steps.shape[1])
    variance, error = steps.square().sum(1), share @ errors
    explained = variance / (variance.sum() + error)
    # Pure noise has a leading axis too: this is its variance, by Marchenko and Pastur.
    edge = 1.2 * (1 + (len(centre) / n_cells) ** 0.5) ** 2
    by_chance = (edge - 1) ** 2 / edge * error / len(centre)
    used = (variance > by_chance) & (explained > MIN_VARIANCE_EXPLAINED)
    return StateAxes(centre, steps, explained, used)


def _trend(log_depth: Tensor, error: Tensor) -> Tensor:
    centred = log_depth - log_depth.mean()
    slope = centred @ error.clamp_min(1e-6).log() / (centred @ centred + 1)
    return torch.stack([slope, log_depth.median()])


def _main_steps(decoded: Tensor, n_states: int) -> Tensor:
    _, spread, directions = torch.pca_lowrank(decoded, min(n_states, *decoded.shape))
    return _padded(directions.T * spread[:, None] / len(decoded) ** 0.5, n_states)


def _padded(rows: Tensor, n_rows: int) -> Tensor:
    return torch.nn.functional.pad(rows, (0, 0, 0, n_rows - len(rows)))
