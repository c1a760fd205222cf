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

    def fit(self, counts: Tensor) -> None:
        """Learn the genes' statistics from a sample of cells."""
        self._fit_genes(counts)

    def _fit_genes(self, counts: Tensor) -> Tensor:
        depth = counts.sum(1)
        expression = log_normalise(counts, depth, self.target)
        self.count_share = ((1 / depth) @ counts / len(depth)).cpu()
        self.mean = expression.mean(0).cpu()
        return expression

    def expression(self, counts: Tensor, missing: Tensor | None = None) -> Tensor:
        """Log-normalised expression. `missing` genes take their mean in the training cells."""
        if missing is None:
            return log_normalise(counts, counts.sum(1), self.target)
        depth = counts.sum(1) / (1 - self.count_share[missing].sum()).clamp_min(1e-6)
        expression = log_normalise(counts, depth, self.target)
        return expression.where(~missing.to(counts.device), self.mean.to(counts))

    def forward(self, expression: Tensor) -> Tensor:
        """The features of log-normalised cells."""
        return expression.cpu()

    def to_expression(self, features: Tensor) -> Tensor:
        """The log-normalised expression that `features` stand for."""
        return features.clamp(0, LARGEST_EXPRESSION)

    def to_rates(self, features: Tensor) -> Tensor:
        """The genes' shares of a cell that `features` stand for, with a floor that damps noise."""
        rates = self.to_expression(features).expm1_().add_(RATE_FLOOR)
        return rates.div_(rates.sum(1, keepdim=True))

    def share_of(self, expression: Tensor, genes: Tensor) -> Tensor:
        """What some genes, whose `expression` is given, add to the features."""
        return torch.zeros(len(expression), self.n_features).index_copy(
            1, genes, expression.cpu() - self.mean[genes]
        )

    def in_genes(self, change: Tensor) -> Tensor:
        """The change in expression that a change in features stands for."""
        return change


class PrincipalComponents(Projection):
    """Principal components of log-normalised genes, with a mean variance of 1."""

    components: Tensor
    readout: Tensor

    def __init__(self, n_genes: int, n_cells: int):
        super().__init__(n_genes)
        # Large data sets hold more types, and can afford the components that tell them apart.
        affordable = min(n_cells // CELLS_PER_COMPONENT, n_genes // GENES_PER_COMPONENT)
        n_features = min(max(affordable, MIN_COMPONENTS), MAX_COMPONENTS, n_cells, n_genes)
        self.register_buffer("components", torch.zeros(n_genes, n_features))
        self.register_buffer("readout", torch.zeros(n_features, n_genes))

    @property
    def n_features(self) -> int:
        """The number of components."""
        return len(self.readout)

    def fit(self, counts: Tensor) -> None:
        """Learn the components from a sample of cells."""
        self.target = counts.sum(1).median().cpu()
        expression = self._fit_genes(counts)
        centred = expression.sub_(self.mean.to(counts))
        axes, weight, size = (part.cpu() for part in main_axes(centred, self.n_features))
        self.components[:, : axes.shape[1]] = axes * weight[:, None] / size
        self.readout[: axes.shape[1]] = axes.T / weight * size

    def share_of(self, expression: Tensor, genes: Tensor) -> Tensor:
        """What some genes, whose `expression` is given, add to the features."""
        components = self.components[genes]
        return (expression @ components.to(expression)).cpu() - self.mean[genes] @ components

    def in_genes(self, change: Tensor) -> Tensor:
        """The change in expression that a change in features stands for."""
        return change @ self.readout.to(change)

    def forward(self, expression: Tensor) -> Tensor:
        """The features of log-normalised cells."""
        return (expression @ self.components.to(expression)).cpu() - self.mean @ self.components

    def to_expression(self, features: Tensor) -> Tensor:
        """The log-normalised expression that `features` stand for."""
        return (self.mean + features @ self.readout).clamp_(0, LARGEST_EXPRESSION)
