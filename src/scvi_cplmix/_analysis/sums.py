"""Expression of all genes, summed within types."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from scipy import sparse

from scvi_cplmix._data.dataset import Dataset
from scvi_cplmix._data.genes import Genes
from scvi_cplmix._discovery.labels import one_hot

TARGET_DEPTH = 1e4
VARIANCE_FLOOR = 0.01
N_PARTING_GENES = 5


def log_normalised(counts: sparse.csr_array) -> sparse.csr_array:
    """log(1 + counts per 10,000)."""
    return (sparse.diags_array(TARGET_DEPTH / counts.sum(1).clip(1e-12)) @ counts).log1p()


class Sums(NamedTuple):
    """Sums over the cells of each group, as groups by genes."""

    n_cells: np.ndarray
    counts: np.ndarray
    logged: np.ndarray
    logged_squares: np.ndarray
    detected: np.ndarray

    @classmethod
    def of(cls, dataset: Dataset, groups: np.ndarray, n_groups: int) -> "Sums":
        """Of all genes, in the cells whose group is not negative."""
        chunks = (
            (rows, counts, log_normalised(counts))
            for rows, counts in dataset.all_genes(np.flatnonzero(groups >= 0))
        )
        return cls.over(chunks, groups, n_groups, len(dataset.genes.names))

    @classmethod
    def over(
        cls,
        chunks: Iterable[tuple[np.ndarray, sparse.csr_array, sparse.csr_array]],
        groups: np.ndarray,
        n_groups: int,
        n_columns: int,
    ) -> "Sums":
        """From chunks of rows, with their values as measured and as they are compared."""
        totals = np.zeros((4, n_groups, n_columns))
        for rows, counts, logged in chunks:
            present, places = np.unique(groups[rows], return_inverse=True)
            membership = one_hot(places).astype(float)
            for total, values in zip(
                totals, (counts, logged, logged.power(2), counts > 0), strict=True
            ):
                total[present] += (membership @ values).toarray()
        return cls(np.bincount(groups[groups >= 0], minlength=n_groups)[:, None], *totals)

    def take(self, groups: np.ndarray) -> "Sums":
        """The sums of some groups."""
        return Sums(*(table[groups] for table in self))

    def pooled(self, groups: list[int]) -> "Sums":
        """Some groups as one."""
        return Sums(*(table[groups].sum(0, keepdims=True) for table in self))

    def genes_above(self, other: "Sums", genes: Genes) -> list[str]:
        """For each group, the few genes that are most clearly higher than in the `other`."""
        scores = self.effect_size(other) * self.specificity(other)
        best = np.argsort(-scores, 1, kind="stable")[:, :N_PARTING_GENES]
        return [
            ", ".join(map(str, genes.symbols[columns[own[columns] > 0]]))
            for own, columns in zip(scores, best, strict=True)
        ]

    def rest(self) -> "Sums":
        """For each group, the sums of all others."""
        return Sums(*(table.sum(0) - table for table in self))

    def mean(self, table: np.ndarray) -> np.ndarray:
        """One of the sums, for each cell. NaN where a group has none."""
        return table / np.where(self.n_cells > 0, self.n_cells, np.nan)

    def effect_size(self, other: "Sums") -> np.ndarray:
        """Cohen's d of log-normalised expression, with both sides' variances weighted equally."""
        means = [side.mean(side.logged) for side in (self, other)]
        squares = [side.mean(side.logged_squares) for side in (self, other)]
        variance = (squares[0] - means[0] ** 2 + squares[1] - means[1] ** 2) / 2
        return (means[0] - means[1]) / np.sqrt(variance + VARIANCE_FLOOR)

    def specificity(self, other: "Sums") -> np.ndarray:
        """From 0, for a gene that the other side has as much of, to 1 for one that it lacks."""
        own, others = (side.mean(side.logged) for side in (self, other))
        return np.abs(own - others) / (np.maximum(own, others) + 1e-9)

    def log2_fold_change(self, other: "Sums") -> np.ndarray:
        """As scanpy defines it, from the means of log-normalised expression."""
        own, others = (np.expm1(side.mean(side.logged)).clip(0) + 1e-9 for side in (self, other))
        return np.log2(own / others)
