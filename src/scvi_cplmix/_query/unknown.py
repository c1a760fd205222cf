"""Finds the cells that belong to no known type, and sorts them into candidates for new ones.

One cell is too noisy to tell a new sibling from a known type. So the data are clustered, and each
cluster is compared with the reference's profiles of the types that its cells were given.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from scipy import sparse
from scipy.cluster import hierarchy
from torch import Tensor
from torch.nn.functional import normalize

from scvi_cplmix._config import MIN_CELLS, MIN_TYPE_SIZE
from scvi_cplmix._data.gene_choice import most_variable
from scvi_cplmix._data.matrix import CELLS_PER_CHUNK
from scvi_cplmix._discovery.consensus import linkage
from scvi_cplmix._discovery.discriminant import direction, linear_discriminant
from scvi_cplmix._discovery.local import N_GENES, look_again
from scvi_cplmix._discovery.partition import UNMERGED, propose
from scvi_cplmix._features.cells import NEW
from scvi_cplmix._features.dense import dense
from scvi_cplmix._features.projection import log_normalise
from scvi_cplmix._features.reader import CellReader, Sample
from scvi_cplmix._features.roll import marks_of
from scvi_cplmix._fitted.fitted import Fitted
from scvi_cplmix._query import departures
from scvi_cplmix._query.changes import Changes, Known
from scvi_cplmix._query.reading import PanelReader, shared_genes
from scvi_cplmix._query.shared_genes import SharedGenes
from scvi_cplmix._seeding import seeded
from scvi_cplmix._taxonomy.levels import NO_TYPE

MAX_CELLS = 10_000
CLUSTERING = replace(UNMERGED, resolution=2.0)
N_AXES = 15
SAME_CANDIDATE = 0.8
"""New clusters that depart from each other by less than this are one candidate."""
GROUPING_ERRORS = 2.0
"""A difference between two clusters counts from this many standard errors."""
NOVEL_ALONE = 2.5
"""A cell with this many times the usual novelty is unknown, whatever its cluster is."""


class Candidates(NamedTuple):
    """The new type that each cell of a sample may belong to, and a way to tell that of others."""

    sample: Sample
    of_cells: np.ndarray
    """From 0 up, the largest first; or `NO_TYPE` for a cell of a known type."""
    shared: SharedGenes | None = None
    clusters: "_Clusters | None" = None
    of_clusters: Tensor | None = None

    def of_all_cells(self, reader: CellReader) -> np.ndarray:
        """For each row of the data."""
        result = np.full(reader.dataset.n_cells, NO_TYPE)
        result[self.sample.rows] = self.of_cells
        if self.shared is None or self.clusters is None or self.of_clusters is None:
            return result
        others = np.setdiff1d(np.arange(len(result)), self.sample.rows)
        for first in range(0, len(others), CELLS_PER_CHUNK):
            rows = others[first : first + CELLS_PER_CHUNK]
            counts = self.shared.counts(rows)
            found = self.of_clusters[self.clusters.of(counts)].numpy()
            result[rows] = np.where(np.diff(counts.indptr) > 0, found, NO_TYPE)
        for rows, counts in reader.dataset.model_genes(others[result[others] != NO_TYPE]):
            result[rows[~_are_strangers(reader, counts)]] = NO_TYPE
        return result


class _Clusters(NamedTuple):
    """A linear classifier of the sample's clusters, on the genes that vary most in the query."""

    genes: np.ndarray
    target: float
    axes: Tensor
    origin: Tensor
    weight: Tensor
    bias: Tensor

    def of(self, counts: sparse.csr_array) -> Tensor:
        positions = _expression(counts, self.genes, self.target) @ self.axes - self.origin
        return (direction(positions) @ self.weight + self.bias).argmax(1)


def is_unknown(candidate: np.ndarray, novelty: np.ndarray) -> np.ndarray:
    """Cells of a candidate, and lone ones. A noisier technology lifts all novelty, and the bar."""
    others = novelty[(candidate == NO_TYPE) & np.isfinite(novelty)]
    usual = np.clip(np.median(others), 1, NOVEL_ALONE) if len(others) >= MIN_CELLS else 1
    return (candidate != NO_TYPE) | (novelty > NOVEL_ALONE * usual)


def sample(reader: CellReader) -> Sample:
    """The cells among which new types are sought, in an order that does not follow the data's."""
    found = reader.sample(np.sort(reader.dataset.shuffled_rows(MAX_CELLS)))
    return found.take(np.lexsort([marks_of(found.counts), found.cells.log_depth.numpy()]))


@seeded(0)
def find(fitted: Fitted, reader: CellReader, sample: Sample) -> Candidates:
    """Cluster a :func:`sample` of the reader's cells, and judge each cluster.

    The reference's own cells are never unlike it.
    """
    none = Candidates(sample, np.full(len(sample.rows), NO_TYPE))
    is_stranger = _are_strangers(reader, sample.counts)
    if is_stranger.sum() < MIN_TYPE_SIZE:
        return none
    shared = shared_genes(fitted, reader)
    counts = shared.counts(sample.rows)
    codes = None if isinstance(reader, PanelReader) else sample.cells.type_features
    clusters, classifier = _clustered(counts, codes)

    profiles = fitted.types.profiles
    type_of_leaves = fitted.types.type_of_leaves()
    types = type_of_leaves[fitted.leaves(sample.cells)]
    shares = profiles.shares(shared.known)
    if isinstance(reader, PanelReader):  # its genes' efficiencies would explain a foreign tissue
        shares += reader.panel.background
    known = Known(shares, profiles.molecules, type_of_leaves[profiles.leaves])
    genes = classifier.genes
    nearest = _nearest(counts[:, genes], known.shares[:, genes], types[:, None] == known.types)
    changes = Changes.of(counts, clusters.numpy(), nearest, known)
    is_new, recurring = departures.judged(changes, clusters, types, _is_treated(reader, sample))
    if not is_new.any():
        return none
    of_clusters = torch.full([len(is_new)], NO_TYPE)
    parts = changes.observed - recurring, changes.variances, clusters.bincount()
    of_clusters[is_new] = _grouped(*(part[is_new] for part in parts))
    of_cells = np.where(is_stranger, of_clusters[clusters], NO_TYPE)
    return Candidates(sample, of_cells, shared, classifier, of_clusters)


def _are_strangers(reader: CellReader, counts: sparse.csr_array) -> np.ndarray:
    return (reader.rna.roll.look_up(marks_of(counts)) == NEW).numpy()


def _is_treated(reader: CellReader, sample: Sample) -> Tensor:
    """A mask of the cells with a level of a state covariate that training never saw."""
    design = reader.layout.design.known[sample.rows]
    is_new = np.zeros(len(sample.rows), bool)
    for block in reader.layout.covariates.state_blocks:
        is_new |= design[:, block].sum(1) == 0
    return torch.from_numpy(is_new)


def _expression(counts: sparse.csr_array, genes: np.ndarray, target: float) -> Tensor:
    return log_normalise(dense(counts[:, genes]), torch.from_numpy(counts.sum(1)), target)


def _clustered(counts: sparse.csr_array, codes: Tensor | None) -> tuple[Tensor, _Clusters]:
    """In the query's own components beside any `codes`, which need not show a new type."""
    genes = np.flatnonzero(most_variable(counts, N_GENES))
    target = float(np.median(counts.sum(1)))
    expression = _expression(counts, genes, target)
    axes, positions, views = look_again(counts[:, genes], expression, codes, 1, N_AXES)
    clusters = torch.from_numpy(propose(views._replace(counts=None), CLUSTERING).leaves)
    origin = positions.mean(0)
    border = linear_discriminant(
        direction(positions - origin), clusters, int(clusters.max()) + 1, 0.3
    )
    return clusters, _Clusters(genes, target, axes, origin, *border)


def _nearest(counts: sparse.csr_array, shares: Tensor, is_allowed: Tensor) -> np.ndarray:
    """The most probable of each cell's allowed profiles. So a treated cell finds a treated one."""
    log_likelihood = dense(counts) @ normalize(shares, 1).log().T
    return log_likelihood.where(is_allowed, -torch.inf).argmax(1).numpy()


def _grouped(observed: Tensor, variances: Tensor, sizes: Tensor) -> Tensor:
    """The candidate of each new cluster, numbered by size."""
    groups = torch.zeros(len(observed), dtype=torch.long)
    if len(groups) > 1:
        apart = departures.apart(observed, GROUPING_ERRORS**2 * variances)
        merges = linkage(apart.double().numpy())
        groups = torch.from_numpy(hierarchy.fcluster(merges, SAME_CANDIDATE, "distance") - 1).long()
    return groups.bincount(sizes).argsort(descending=True, stable=True).argsort()[groups]
