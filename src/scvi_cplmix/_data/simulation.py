"""Plants types, states and batches, and draws counts from them a block at a time."""

from collections.abc import Iterator

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from scipy import sparse

MARKER_SHARE = 0.1
OVERDISPERSION = 0.1
BRANCHING = 5
CELLS_PER_BLOCK = 1000


class Planted:
    """The truth behind :func:`scvi_cplmix.datasets.simulate`, which explains the arguments."""

    def __init__(
        self,
        n_cells: int,
        n_genes: int,
        proportions: ArrayLike,
        *,
        hierarchy: bool = False,
        type_strength: float = 1.0,
        state_strength: float = 0.3,
        n_batches: int = 1,
        batch_strength: float = 0.3,
        private_type: bool = False,
        depth: tuple[float, float] = (1000, 10_000),
        seed: int = 0,
    ):
        self.rng = rng = np.random.default_rng(seed)
        shares = np.asarray(proportions, float)
        n_types = len(shares)

        def effects(n_rows: int, spread: float, share: float) -> np.ndarray:
            moved = rng.random((n_rows, n_genes)) < share
            return rng.normal(0, spread, (n_rows, n_genes)) * moved

        self.centres = np.tile(rng.normal(0, 1.3, n_genes), (n_types, 1))
        for size in (1, BRANCHING, BRANCHING**2) if hierarchy else (1,):
            markers = effects(n_types, type_strength, MARKER_SHARE / (1 + hierarchy))
            self.centres += markers[np.arange(n_types) // size]
        self.gradients = effects(n_types, state_strength, MARKER_SHARE)
        self.shifts = effects(n_batches, batch_strength * (n_batches > 1), 1)
        quantiles = (np.arange(n_cells) + 0.5) / n_cells
        self.types = rng.permutation(np.searchsorted(shares.cumsum() / shares.sum(), quantiles))
        self.batches = rng.integers(n_batches, size=n_cells)
        self.batches[(self.types == n_types - 1) & private_type] = n_batches - 1
        self.states = rng.uniform(-(3**0.5), 3**0.5, n_cells)
        self.depths = np.exp(rng.uniform(np.log(depth[0]), np.log(depth[1]), n_cells))

    def blocks(self, order: np.ndarray) -> Iterator[sparse.csr_matrix]:
        """Negative binomial counts of the cells in `order`."""
        for rows in np.split(order, range(CELLS_PER_BLOCK, len(order), CELLS_PER_BLOCK)):
            types = self.types[rows]
            moved = self.centres[types] + self.states[rows, None] * self.gradients[types]
            rates = np.exp(moved + self.shifts[self.batches[rows]])
            rates *= self.depths[rows, None] / rates.sum(1, keepdims=True)
            rates *= self.rng.gamma(1 / OVERDISPERSION, OVERDISPERSION, rates.shape)
            yield sparse.csr_matrix(self.rng.poisson(rates).astype(np.float32))

    def obs(self) -> pd.DataFrame:
        """Each cell's type, state and batch."""
        columns = {
            "cell_type": pd.Categorical.from_codes(self.types, _names("type ", self.centres)),
            "state": self.states,
            "batch": pd.Categorical.from_codes(self.batches, _names("batch ", self.shifts)),
        }
        return pd.DataFrame(columns, _names("cell", self.types))

    def var(self) -> pd.DataFrame:
        """The genes' names."""
        return pd.DataFrame(index=_names("gene", self.centres.T))


def _names(prefix: str, rows: np.ndarray) -> list[str]:
    return [f"{prefix}{k}" for k in range(len(rows))]
