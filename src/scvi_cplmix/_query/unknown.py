"""Finds the cells that belong to no known type, and sorts them into candidates for new ones.

One cell is too noisy to tell a new sibling from a known type. So the data are clustered, and each
cluster's mean expression is compared with that of the types that its cells were given.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from scipy.cluster import hierarchy
from torch import Tensor

from scvi_cplmix._config import MIN_CELLS, MIN_TYPE_SIZE
from scvi_cplmix._discovery.consensus import linkage
from scvi_cplmix._discovery.discriminant import direction, linear_discriminant
from scvi_cplmix._discovery.local import look_again
from scvi_cplmix._discovery.partition import UNMERGED, propose
from scvi_cplmix._features.cells import Cells, group_means
from scvi_cplmix._features.dense import dense
from scvi_cplmix._features.reader import CellReader, Sample
from scvi_cplmix._fitted.fitted import Fitted
from scvi_cplmix._query.depth import lost_to_depth
from scvi_cplmix._seeding import seeded
from scvi_cplmix._taxonomy.levels import NO_TYPE

MAX_CELLS = 10_000
CLUSTERING = replace(UNMERGED, resolution=2.0)
N_MARKERS = 10
VARIANCE_FLOOR = 0.1
UNKNOWN_ABOVE = 1.85
USUAL_DEPARTURE = 0.4, 2.0
"""Within these bounds, the bar rises with the root of what populations usually show here."""
SAME_CANDIDATE = 4.0
ALIKE_IN_GENES = 0.05
"""Types this close, over the spread of their cells, may be parted by another modality alone."""
NOVEL_ALONE = 2.0
"""A cell with this many times the usual novelty is unknown, whatever its cluster is."""


class Candidates(NamedTuple):
    """The clusters of some data, and the new type that each may belong to."""

    axes: Tensor
    weight: Tensor
    bias: Tensor
    of_cluster: Tensor
    """From 0 up, the largest first; or `NO_TYPE` for a cluster of a known type."""

    def of(self, cells: Cells, expression: Tensor) -> Tensor:
        """The candidate of each cell."""
        return self.of_cluster[
            (_features(cells, expression @ self.axes) @ self.weight + self.bias).argmax(1)
        ]


def is_unknown(candidate: np.ndarray, novelty: np.ndarray) -> np.ndarray:
    """Cells of a candidate, and lone ones. A noisier technology lifts all novelty, and the bar."""
    others = novelty[(candidate == NO_TYPE) & np.isfinite(novelty)]
    usual = np.clip(np.median(others), 1, NOVEL_ALONE) if len(others) >= MIN_CELLS else 1
    return (candidate != NO_TYPE) | (novelty > NOVEL_ALONE * usual)


def _features(cells: Cells, local: Tensor) -> Tensor:
    return torch.cat([direction(cells.type_features), local], 1)


def sample(reader: CellReader) -> tuple[Sample, Tensor]:
    """The cells among which new types are sought, and their expression."""
    found = reader.sample(reader.dataset.sample_rows(MAX_CELLS))
    return found, reader.expression(found.cells, dense(found.counts, reader.device))


@seeded(0)
def find(fitted: Fitted, reader: CellReader, sample: Sample, expression: Tensor) -> Candidates:
    """Cluster a :func:`sample` of the reader's cells, and judge each cluster."""
    rna, (rows, counts, cells, _) = fitted.network.rna, sample
    if len(rows) < MIN_TYPE_SIZE:
        return Candidates(
            torch.zeros(counts.shape[1], 0),
            torch.zeros(len(rna.scale), 1),
            torch.zeros(1),
            torch.tensor([NO_TYPE]),
        )
    axes, positions, views = look_again(counts, expression, cells.type_features, n_arms=1)
    clusters = torch.from_numpy(propose(views._replace(counts=None), CLUSTERING).leaves)
    n_clusters = int(clusters.max()) + 1
    weight, bias = linear_discriminant(_features(cells, positions), clusters, n_clusters, 0.3)
    populations = _grouped(expression, clusters)
    leaves = fitted.leaves(cells)
    deepened = lost_to_depth(fitted, leaves, cells.log_depth).add_(expression)
    departure = _departures(fitted, leaves, clusters, populations, deepened, reader.missing)
    of_population = group_means(departure, populations, int(populations.max()) + 1)
    departure = departure.maximum(of_population[populations])
    usual = _typical(departure[:, None], populations).clamp(*USUAL_DEPARTURE)
    is_new, of_cluster = (
        departure > UNKNOWN_ABOVE * usual.sqrt(),
        torch.full((n_clusters,), NO_TYPE),
    )
    groups = populations[is_new].unique(return_inverse=True)[1]
    of_cluster[is_new] = (
        groups.bincount(clusters.bincount()[is_new])
        .argsort(descending=True, stable=True)
        .argsort()[groups]
    )
    return Candidates(axes, weight, bias, of_cluster)


def _departures(
    fitted: Fitted,
    leaves: Tensor,
    clusters: Tensor,
    populations: Tensor,
    expression: Tensor,
    missing: Tensor | None,
) -> Tensor:
    """How far each cluster is from its cells' leaves: in its best markers, and over all genes.

    The second is relative to the distance between known types. The result is their geometric mean.
    """
    types = fitted.types
    summaries, sizes = types.summaries, clusters.bincount()[:, None]
    genes = slice(None) if missing is None else ~missing
    known, n_clusters = summaries.expression[:, genes], len(sizes)
    residuals = expression[:, genes] - known[leaves]
    own, expected = (
        group_means(residuals, clusters, n_clusters),
        group_means(known[leaves], clusters, n_clusters),
    )
    variance = (group_means(residuals.square_(), clusters, n_clusters) - own.square()).clamp_min(0)
    n_known = group_means(summaries.sizes[leaves, None].float(), clusters, n_clusters).clamp_min(1)
    noise = variance * (1 / (sizes - 1).clamp_min(1) + 1 / n_known)
    # What most populations have in common is an effect of the batch.
    views = torch.stack([own, own - _typical(own, populations)])
    markers = _marker_strength(views.square().amin(0) - 3 * noise, variance)
    if len(types.names) == 1:
        return markers / SAME_CANDIDATE
    # Shallow cells have less of everything.
    views -= (
        expected
        * (views * expected).sum(2, keepdim=True)
        / expected.square().sum(1, keepdim=True).clamp_min(1e-9)
    )
    nearest = _spacing(fitted, known)
    spacing = torch.cat([nearest, torch.tensor([1e30])])[types.default.of_leaf[leaves]]
    overall = (views.square() - noise).sum(2).amin(0) / group_means(spacing, clusters, n_clusters)
    return (markers.clamp_min(0) * overall.clamp_min(0)).sqrt()


def _spacing(fitted: Fitted, expression: Tensor) -> Tensor:
    """The squared distance from each type to the nearest that its genes tell it from."""
    level, sizes = fitted.types.default, fitted.types.summaries.sizes
    centres = level.means(expression, sizes)
    distances = torch.cdist(centres, centres).square().fill_diagonal_(torch.inf)
    misfits = level.means(fitted.types.summaries.misfits[:, None], sizes)
    margin = 2 * misfits / level.sums(sizes)[:, None]  # twice the noise of a mean
    if fitted.companions:
        margin += ALIKE_IN_GENES * misfits / 2
    return distances.masked_fill(distances < margin + margin.T, 1e30).amin(1).clamp_min(1e-9)


def _typical(of_clusters: Tensor, populations: Tensor) -> Tensor:
    """The median row of the populations. With too few of them to tell, it is 0."""
    n_populations = int(populations.max()) + 1
    return group_means(of_clusters, populations, n_populations).median(0).values * (
        n_populations > 2
    )


def _marker_strength(squares: Tensor, variance: Tensor) -> Tensor:
    """The mean squared effect size of the genes that differ most."""
    return (
        (squares / (variance + VARIANCE_FLOOR))
        .topk(min(N_MARKERS, squares.shape[-1]))
        .values.mean(-1)
    )


def _grouped(expression: Tensor, clusters: Tensor) -> Tensor:
    """The population of each cluster. Clusters that no markers part are one."""
    sizes, n_clusters = clusters.bincount(), int(clusters.max()) + 1
    if n_clusters == 1:
        return torch.zeros(1, dtype=torch.long)
    means = group_means(expression, clusters, n_clusters)
    variances = group_means((expression - means[clusters]).square(), clusters, n_clusters)
    noise = variances / (sizes[:, None] - 1).clamp_min(1)
    apart = [
        _marker_strength(
            (means - means[k]).square() - 3 * (noise + noise[k]), (variances + variances[k]) / 2
        )
        for k in range(n_clusters)
    ]
    merges = linkage(torch.stack(apart).clamp_min(0).double().numpy())
    return torch.from_numpy(hierarchy.fcluster(merges, SAME_CANDIDATE, "distance") - 1).long()
