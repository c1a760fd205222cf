"""Chooses the cells of a large dataset to learn from, so that rare types are among them."""

import numpy as np
import pandas as pd
import torch
from sklearn.cluster import KMeans
from torch import Tensor

from scvi_cplmix._features.dense import dense
from scvi_cplmix._features.projection import log_normalise, main_axes
from scvi_cplmix._features.reader import CellReader
from scvi_cplmix._seeding import seeded

UNUSUAL_SHARE = 0.15
PILOT_CELLS = 5000
N_AXES = 40
N_CENTRES = 60
CELLS_PER_LABEL = 50


def training_rows(reader: CellReader, labels: pd.Categorical | None) -> np.ndarray:
    """All distinct cells, or a uniform sample with the most unusual and some of each label."""
    rows, distinct = reader.training_rows(), reader.dataset.distinct_rows
    if len(rows) == len(distinct):
        return rows
    n_unusual = round(UNUSUAL_SHARE * len(rows))
    uniform = np.sort(np.random.default_rng(0).permutation(rows)[n_unusual:])
    others, scores = _unusualness(reader, uniform)
    rows = np.union1d(uniform, others[scores.argsort(descending=True)[:n_unusual].numpy()])
    if labels is None:
        return rows
    codes = pd.Series(labels.codes)[distinct]
    return np.union1d(rows, codes[codes >= 0].groupby(codes).head(CELLS_PER_LABEL).index)


@seeded(0)
def _unusualness(reader: CellReader, sampled: np.ndarray) -> tuple[np.ndarray, Tensor]:
    """The other cells, and how far each is from all clusters of a pilot sample, for its depth.

    Distances are taken in all genes, since the pilot's components know nothing of a rare type.
    """
    pilot = reader.sparse_counts(sampled[:: -(-len(sampled) // PILOT_CELLS)])[1]
    counts = dense(pilot, reader.device)
    target = counts.sum(1).median()
    expression = log_normalise(counts, counts.sum(1), target)
    mean = expression.mean(0)
    axes, weight, _ = main_axes(expression - mean, N_AXES)
    projected = ((expression - mean) * weight @ axes).cpu().numpy()
    centres = torch.from_numpy(
        KMeans(min(N_CENTRES, len(pilot.indptr) // 10 + 1), n_init=1, random_state=0)
        .fit(projected)
        .cluster_centers_
    ).to(counts)
    rows, parts = [], []
    for filled, counts in reader.count_chunks(np.setdiff1d(reader.dataset.distinct_rows, sampled)):
        depth = counts.sum(1)
        scaled = log_normalise(counts, depth, target).sub_(mean).mul_(weight)
        near, cluster = (centres.square().sum(1) - 2 * scaled @ axes @ centres.T).min(1)
        rows.append(filled)
        parts.append(
            torch.stack(
                [(scaled.norm(dim=1).square() + near).clamp_min(1e-6).log(), depth.log(), cluster]
            )
        )
    distance, log_depth, cluster = torch.cat(parts, 1).cpu()
    distance, powers = (
        distance - distance.mean(),
        torch.linalg.vander(log_depth - log_depth.mean(), N=3),
    )
    for k in cluster.unique():
        own = powers[inside := cluster == k]
        distance[inside] -= own @ torch.linalg.solve(
            own.T @ own + torch.eye(3), own.T @ distance[inside]
        )
    return np.concatenate(rows), distance
