"""The genes that a query has in common with the reference, among all that both measured."""

from typing import NamedTuple

import numpy as np
from scipy import sparse

from scvi_cplmix._data.dataset import Dataset
from scvi_cplmix._data.padding import padded
from scvi_cplmix._taxonomy.profiles import Profiles


class SharedGenes(NamedTuple):
    """In the reference's order, so that the query's order changes nothing."""

    dataset: Dataset
    columns: np.ndarray
    """The place of each of the reference's genes among the query's, or -1."""

    @classmethod
    def of(
        cls, profiles: Profiles, dataset: Dataset, columns: np.ndarray | None = None
    ) -> "SharedGenes":
        """Matched by name unless `columns` are given, and less those that were filled with 0."""
        columns = dataset.genes.find(profiles.genes) if columns is None else columns
        known = np.flatnonzero(columns >= 0)
        n_detected = dataset.layout.survey.n_detected[columns[known]]
        is_padded = padded(n_detected, dataset.n_cells, profiles.shares(known).numpy())
        columns = columns.copy()
        columns[known[is_padded]] = -1
        return cls(dataset, columns)

    def __str__(self) -> str:
        return f"The data hold {len(self.known):,} of the reference's {len(self.columns):,} genes"

    @property
    def known(self) -> np.ndarray:
        """Their places among the reference's genes."""
        return np.flatnonzero(self.columns >= 0)

    def counts(self, rows: np.ndarray) -> sparse.csr_array:
        """Of the cells in `rows`, in any order."""
        distinct, order = np.unique(rows, return_inverse=True)
        own = self.columns[self.known]
        none = sparse.csr_array((0, len(own)), dtype=np.float32)
        parts = [counts[:, own] for _, counts in self.dataset.all_genes(distinct)]
        return sparse.vstack([none, *parts], format="csr")[order]
