"""Chooses the cells of a large dataset to learn from, so that rare types are among them."""

import numpy as np
import pandas as pd

from scvi_cplmix._fitting.scouting import Chart

CELLS_PER_ISLAND = 100
CELLS_PER_LABEL = 50


def with_islands(uniform: np.ndarray, chart: Chart) -> np.ndarray:
    """A uniform sample, topped up with cells of each island that it has too few of."""
    order = np.random.default_rng(0).permutation(len(chart.rows))
    order = order[np.argsort(~np.isin(chart.rows[order], uniform), kind="stable")]
    rank = pd.Series(chart.islands[order]).groupby(chart.islands[order]).cumcount().to_numpy()
    further = (rank < CELLS_PER_ISLAND) & ~np.isin(chart.rows[order], uniform)
    # With very many islands each gets fewer, so that the sample at most doubles.
    added = order[further][rank[further].argsort(kind="stable")[: len(uniform)]]
    return np.union1d(uniform, chart.rows[added])


def with_labels(rows: np.ndarray, labels: pd.Categorical, distinct: np.ndarray) -> np.ndarray:
    """The rows, and some of the `distinct` cells of each label."""
    codes = pd.Series(labels.codes)[distinct]
    return np.union1d(rows, codes[codes >= 0].groupby(codes).head(CELLS_PER_LABEL).index)
