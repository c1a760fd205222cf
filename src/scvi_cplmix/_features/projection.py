"""From counts of the chosen genes to the features that the arms read, and back."""

import torch
from torch import Tensor, nn

MIN_COMPONENTS = 50
MAX_COMPONENTS = 128
CELLS_PER_COMPONENT = 150
GENES_PER_COMPONENT = 4
OVERSAMPLING = 20
N_POWER_STEPS = 4
RATE_FLOOR = 0.25
LARGEST_EXPRESSION = 30
SCALE_FLOOR = 0.05
ROWS_PER_SUM = 256


def n_components(n_genes: int, n_cells: int) -> int:
    """Large data sets hold more types, and can afford the components that tell them apart."""
    affordable = min(n_cells // CELLS_PER_COMPONENT, n_genes // GENES_PER_COMPONENT)
    return min(max(affordable, MIN_COMPONENTS), MAX_COMPONENTS, n_cells, n_genes)


def log_normalise(counts: Tensor, depth: Tensor, target: Tensor | float) -> Tensor:
    """log(1 + counts), after scaling each cell from its `depth` to the `target`."""
    return (counts * (target / depth.clamp_min(1e-12))[:, None]).log1p_()


def main_axes(centred: Tensor, n_axes: int) -> tuple[Tensor, Tensor, Tensor]:
    """Principal axes of weighted genes, their weights, and the cells' mean spread on the axes.

    Genes are divided by the root of their standard deviation. That is halfway to unit variance:
    markers of rare types gain weight, and genes that are only noise do not take over.
    `centred` is used up.
    """
    weight = (_root_mean_square(centred) + SCALE_FLOOR).rsqrt()
    # At unit length, a few noisy cells cannot claim components of their own.
    length = centred.mul_(weight).norm(dim=1, keepdim=True).clamp_min(1e-6)
    centred /= length
    rank = min(n_axes + OVERSAMPLING, *centred.shape)
    axes = torch.svd_lowrank(centred, q=rank, niter=N_POWER_STEPS)[2][:, :n_axes]
    return axes, weight, (centred @ axes * length).square().mean().sqrt().clamp_min(1e-6)


def _root_mean_square(values: Tensor) -> Tensor:
    """Of each column. Fresh memory is slow, so the squares are taken a few rows at a time."""
    squares = torch.stack([rows.square().sum(0) for rows in values.split(ROWS_PER_SUM)])
    return (squares.sum(0) / len(values)).sqrt()


class Projection(nn.Module):
    """The paper's features: log(1 + CPM) of each gene."""

    target: Tensor
    count_share: Tensor
    mean: Tensor

    def __init__(self, n_genes: int):
        super().__init__()
        self.register_buffer("target", torch.tensor(1e6))
        self.register_buffer("count_share", torch.zeros(n_genes))
        self.register_buffer("mean", torch.zeros(n_genes))

    @property
    def n_features(self) -> int:
        """The number of features."""
        return len(self.mean)

    def fit_genes(self, counts: Tensor) -> Tensor:
        """Learn the genes' statistics from a sample of cells, and return its expression."""
        depth = counts.sum(1)
        expression = log_normalise(counts, depth, self.target)
        self.count_share = ((1 / depth) @ counts / len(depth)).cpu()
        self.mean = expression.mean(0).cpu()
        return expression

    def depth(self, counts: Tensor, missing: Tensor | None = None) -> Tensor:
        """Each cell's counts, with the usual share of the `missing` genes added."""
        if missing is None:
            return counts.sum(1)
        return counts.sum(1) / (1 - self.count_share[missing].sum()).clamp_min(1e-6)

    def expression(self, counts: Tensor, missing: Tensor | None = None) -> Tensor:
        """Log-normalised expression. `missing` genes take their mean in the training cells."""
        expression = log_normalise(counts, self.depth(counts, missing), self.target)
        if missing is None:
            return expression
        return expression.where(~missing.to(counts.device), self.mean.to(counts))

    def features(self, counts: Tensor, missing: Tensor | None = None) -> Tensor:
        """The features of cells, on the CPU."""
        return self.expression(counts, missing).cpu()

    def add_levels(self, place: int, n_levels: int) -> None:
        """Make room for batches that training never saw. These features know of none."""

    def to_expression(self, features: Tensor) -> Tensor:
        """The log-normalised expression that `features` stand for."""
        return features.clamp(0, LARGEST_EXPRESSION)

    def mean_rates(self, features: Tensor) -> Tensor:
        """The mean of :meth:`to_rates`, by which Gaussian arms calibrate their denoising."""
        return self.to_rates(features).mean(0)

    def to_rates(self, features: Tensor) -> Tensor:
        """The genes' shares of a cell that `features` stand for, with a floor that damps noise."""
        rates = self.to_expression(features).expm1_().add_(RATE_FLOOR)
        return rates.div_(rates.sum(1, keepdim=True))

    def in_genes(self, change: Tensor) -> Tensor:
        """The change in expression that a change in features stands for."""
        return change
