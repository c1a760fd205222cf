"""The training cells in all of their genes, as small groups. A query is compared with these."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import pandas as pd
import torch
from scipy import sparse
from sklearn.cluster import KMeans
from torch import Tensor
from torch.nn.functional import normalize

from scvi_cplmix._config import MIN_TYPE_SIZE
from scvi_cplmix._data.dataset import Dataset
from scvi_cplmix._data.genes import Genes
from scvi_cplmix._discovery.labels import compact, cross_table, drop_small, members, one_hot
from scvi_cplmix._features.cells import Cells, group_means, group_sums

SMALLEST_GROUP, GROWTH = 15, 0.6
"""A leaf of n cells has (n / 15) to this power of groups, which follow its states and batches."""
OVERDISPERSION = 0.3
"""The squared spread of a gene's rate between like cells, over its squared mean."""
PRIOR_VARIANCES = 0.01, 5.0
"""Bounds on the same between groups, which is measured for each gene."""
PER_GROUP = "log_shares", "leaves", "sizes", "molecules", "type_features", "state_features"


@dataclass(frozen=True)
class Profiles:
    """One row for each group. Each lies within one leaf."""

    gene_names: list[list[str]]
    """The fields of :attr:`genes`, as plain text."""
    log_shares: Tensor
    """Groups by genes, in half precision."""
    leaves: Tensor
    sizes: Tensor
    molecules: Tensor
    """The counts on which the shares rest."""
    type_features: Tensor
    state_features: Tensor

    @classmethod
    def of(
        cls,
        genes: Genes,
        chunks: Iterable[sparse.csr_array],
        cells: Cells,
        leaves: Tensor,
        conditions: np.ndarray | int = 0,
    ) -> "Profiles":
        """From some cells, whose counts come in `chunks`. No group mixes `conditions`."""
        groups = _groups(cells, _strata(leaves.numpy(), conditions))
        n_groups = int(groups.max()) + 1
        weights = (cells.log_depth.median() - cells.log_depth).clamp_max(0).exp().numpy()
        sums = torch.zeros(n_groups, len(genes.names))
        squares = torch.zeros(n_groups)
        first = 0
        for counts in chunks:
            part = slice(first, first := first + counts.shape[0])
            present, places = groups[part].unique(return_inverse=True)
            weighted = one_hot(places.numpy()) * weights[part]
            sums[present] += torch.from_numpy((weighted @ counts).toarray())
            squares[present] += torch.tensor(weighted.power(2) @ counts.sum(1) ** 2)
        own_leaves = torch.zeros(n_groups, dtype=torch.long).index_copy_(0, groups, leaves)
        return cls(
            [list(names) for names in genes],
            _shares(sums, squares[:, None], own_leaves).log_().half(),
            own_leaves,
            groups.bincount(),
            sums.sum(1),
            group_means(cells.type_features, groups, n_groups),
            group_means(cells.state_features, groups, n_groups),
        )

    @classmethod
    def of_rows(
        cls, dataset: Dataset, rows: np.ndarray, cells: Cells, leaves: Tensor
    ) -> "Profiles":
        """From the cells in the sorted `rows`, in all genes of the data."""
        layout = dataset.layout
        conditions = layout.design.take(rows).groups(layout.covariates.state_blocks)
        chunks = (counts for _, counts in dataset.all_genes(rows))
        return cls.of(dataset.genes, chunks, cells, leaves, conditions)

    @cached_property
    def genes(self) -> Genes:
        """The columns."""
        return Genes(*(pd.Index(names, dtype=object) for names in self.gene_names))

    def shares(self, columns: np.ndarray) -> Tensor:
        """Groups by some genes: each gene's share of the counts in all genes."""
        return self.log_shares[:, columns].float().exp_()

    def of_leaves(self, is_kept: Tensor, numbers: Tensor | None = None) -> "Profiles":
        """Those of the leaves that a mask picks, with new `numbers` for the leaves."""
        rows = is_kept[self.leaves]
        kept = replace(self, **{name: getattr(self, name)[rows] for name in PER_GROUP})
        return kept if numbers is None else replace(kept, leaves=numbers[kept.leaves])

    def in_own_genes(self, more: "Profiles", columns: np.ndarray | None = None) -> "Profiles":
        """`more`, in the genes of these. `columns` are their places in `more`, or -1.

        A gene that `more` lacks gets its share in the most similar of these groups.
        """
        columns = more.genes.find(self.genes) if columns is None else columns
        is_shared = torch.from_numpy(columns >= 0)
        nearest = (more.type_features @ normalize(self.type_features).T).argmax(1)
        shares = self.log_shares[nearest].float().exp_()
        own = normalize(more.shares(columns[columns >= 0]), 1)
        shares[:, is_shared] = own * shares[:, is_shared].sum(1, keepdim=True)
        return replace(more, gene_names=self.gene_names, log_shares=shares.log_().half())

    def followed_by(self, more: "Profiles") -> "Profiles":
        """The groups of both, which have the same genes."""
        joined = {name: torch.cat([getattr(x, name) for x in (self, more)]) for name in PER_GROUP}
        return Profiles(self.gene_names, **joined)


def _strata(leaves: np.ndarray, conditions: np.ndarray | int) -> np.ndarray:
    """Each leaf's cells of one condition. A very few join those of the leaf's commonest."""
    conditions = np.broadcast_to(conditions, len(leaves))
    table = cross_table(leaves, conditions)
    is_enough = table[leaves, conditions] >= MIN_TYPE_SIZE
    conditions = np.where(is_enough, conditions, table.argmax(1)[leaves])
    return compact(leaves * table.shape[1] + conditions)


def _groups(cells: Cells, strata: np.ndarray) -> Tensor:
    """By k-means within each of the `strata`, with the effects of batches left in."""
    width = cells.state_features.shape[1]
    points = normalize(cells.type_features[:, :width] + cells.effects).numpy()
    groups = np.zeros(len(strata), int)
    for places in members(strata):
        n_groups = int((len(places) / SMALLEST_GROUP) ** GROWTH)
        found = np.zeros(len(places), int)
        if n_groups > 1:
            k_means = KMeans(n_groups, n_init=1, max_iter=10, random_state=0)
            found = drop_small(k_means.fit_predict(points[places]), points[places])
        groups[places] = groups.max() + 1 + found
    return torch.from_numpy(groups - 1)


def _shares(sums: Tensor, squares: Tensor, leaves: Tensor) -> Tensor:
    """Each leaf's shares are pulled towards those of all, and each group's towards its leaf's."""
    present, places = leaves.unique(return_inverse=True)
    of_leaves, squares_of_leaves = (group_sums(x, places, len(present)) for x in (sums, squares))
    overall = normalize(of_leaves, 1).mean(0) + 0.1 / sums.sum()
    return _shrunk(sums, squares, _shrunk(of_leaves, squares_of_leaves, overall[None])[places])


def _shrunk(sums: Tensor, squares: Tensor, prior: Tensor) -> Tensor:
    """The posterior mean of each share, under a gamma prior whose spread is each gene's own.

    `squares` is the sum of the squared depths of each row's cells.
    """
    totals = sums.sum(1, keepdim=True).clamp_min(1e-6)
    observed = sums / totals
    # The counts that would be as telling, were there no noise but Poisson's.
    effective = totals / (1 + OVERDISPERSION * observed * squares / totals)
    weights = (totals / (totals + totals.median())).T
    excess = weights @ ((observed - prior).square() - observed / effective)
    # A gene with hardly any counts is taken to vary a little.
    pseudo = 3 / totals.median() ** 2
    spread = (excess + 0.2 * pseudo) / (weights @ prior.square().expand_as(sums) + pseudo)
    shape = 1 / spread.clamp(*PRIOR_VARIANCES)
    return (shape + observed * effective) / (shape / prior + effective)
