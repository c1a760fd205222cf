"""Tells groups of cells apart by all of the model's genes.

A code of 128 numbers cannot hold what parts each of a thousand types from its siblings.
"""

import torch
from torch import Tensor, nn
from torch.nn.functional import normalize

from scvi_cplmix._features.cells import group_sums

N_SHARED_AXES = 20
"""The directions in which the cells of all groups vary most, such as depth, are damped."""
MAX_RESIDUALS = 5000
LEAST_STRENGTH, MOST_STRENGTH = 0.25, 1.25
"""A shallow cell shows less of its group's centre than a usual one, and a deep cell more."""


class GeneClassifier(nn.Module):
    """The nearest centre, in a space where each gene's noise is about 1. It starts with none."""

    mean: Tensor
    scale: Tensor
    axes: Tensor
    damping: Tensor
    spread: Tensor
    centres: Tensor
    """Groups by genes."""
    squares: Tensor
    """The squared length of each centre, less its noise."""
    islands: Tensor
    """The island of each group. Gaps part the islands, and the genes decide only between them."""

    def __init__(self) -> None:
        super().__init__()
        for name in ("mean", "scale", "axes", "damping", "spread", "centres", "squares"):
            self.register_buffer(name, torch.zeros(0))
        self.register_buffer("islands", torch.zeros(0, dtype=torch.long))

    def fit_space(self, expression: Tensor, groups: Tensor, mean: Tensor, scale: Tensor) -> Tensor:
        """From cells in rough groups. Returns their :meth:`points`, in place of `expression`."""
        self.mean = mean.clone()
        self.scale = scale.clone()
        directions = self._directions(expression)
        sizes = groups.bincount()
        centres = group_sums(directions, groups, len(sizes)) / sizes.clamp_min(1)[:, None]
        some = torch.randperm(len(groups))[:MAX_RESIDUALS]
        residuals = directions[some] - centres[groups[some]]
        n_axes = min(N_SHARED_AXES, len(mean) // 10 + 1, len(residuals))
        _, lengths, self.axes = torch.svd_lowrank(residuals, n_axes)
        usual = residuals.square().mean() + 1e-12
        self.damping = 1 - (usual / (lengths.square() / len(residuals) + usual)).sqrt()
        self.spread = self._damped(residuals).square().mean().sqrt() + 1e-6
        return self._damped(directions).div_(self.spread)

    def fit_centres(self, points: Tensor, groups: Tensor, n_groups: int = 0) -> None:
        """Each group is an island of its own."""
        self.centres, self.squares = centres_of(points, groups, n_groups)
        self.islands = torch.arange(len(self.centres))

    def points(self, expression: Tensor) -> Tensor:
        """Cells in the classifier's space. `expression` is used up."""
        return self._damped(self._directions(expression)).div_(self.spread.to(expression))

    def logits(self, points: Tensor) -> Tensor:
        """Cells by groups: the log-likelihood at the strength that suits the cell best."""
        products = points @ self.centres.to(points).T
        squares = self.squares.to(points)
        strength = (products / squares).clamp_(LEAST_STRENGTH, MOST_STRENGTH)
        return products.addcmul_(strength, squares, value=-0.5).mul_(strength).cpu()

    def evidence(self, expression: Tensor) -> Tensor:
        """Cells by groups: the log-odds of each group's island, which are those of its best."""
        logits = self.logits(self.points(expression))
        logits -= logits.amax(1, keepdim=True)
        shared = (self.islands.bincount()[self.islands] > 1).nonzero()[:, 0]
        islands = self.islands[shared].expand(len(logits), -1)
        best = torch.empty_like(logits)
        best.scatter_reduce_(1, islands, logits[:, shared], "amax", include_self=False)
        return logits.index_copy_(1, shared, best.gather(1, islands))

    def _directions(self, expression: Tensor) -> Tensor:
        scaled = expression.sub_(self.mean.to(expression)).mul_(self.scale.to(expression))
        return normalize(scaled, dim=1, out=scaled)

    def _damped(self, rows: Tensor) -> Tensor:
        axes = self.axes.to(rows)
        return rows.addmm_(rows @ axes * self.damping.to(rows), axes.T, alpha=-1)


def centres_of(points: Tensor, groups: Tensor, n_groups: int = 0) -> tuple[Tensor, Tensor]:
    """Each group's mean, and its squared length from the products of different cells alone.

    A cell's product with itself is mostly noise, which would put a small group far from all cells.
    """
    sizes = groups.bincount(minlength=n_groups)
    sums = group_sums(points, groups, len(sizes))
    with_itself = group_sums(points.norm(dim=1).square(), groups, len(sizes))
    squares = (sums.square().sum(1) - with_itself) / (sizes * (sizes - 1)).clamp_min(1)
    return sums / sizes.clamp_min(1)[:, None], squares.clamp_min(1e-6)
