"""One arm's own view of the cells: small clusters, and what lies between them."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import torch
from scipy import sparse
from scipy.spatial.distance import cdist
from torch import Tensor
from torch.nn.functional import embedding, normalize

from scvi_cplmix._config import TypeRule
from scvi_cplmix._discovery import gaps
from scvi_cplmix._discovery.labels import cross_table, drop_small, one_hot
from scvi_cplmix._discovery.neighbours import leiden, n_neighbours_for, shared_neighbour_graph
from scvi_cplmix._features.cells import group_means

N_FOLDS = 5
"""Each arm goes without one fold of the cells."""
N_CANDIDATES = 36
CELLS_PER_RESOLUTION = 75
"""Small data get a lower resolution, or their clusters would be too small to compare."""
MIN_LEAVING = 0.15
SMALL_CLUSTER = 40
CHANCE = 1.1
N_VOTERS = 7
MIN_LINK_SHARE = 0.002
CELLS_PER_CHUNK = 256


class Evidence(NamedTuple):
    """The tables are clusters by clusters."""

    labels: np.ndarray
    """The cluster of every cell. Those that the arm did not see follow their neighbours."""
    links: np.ndarray
    """Edges of the arm's neighbour graph."""
    bridges: np.ndarray
    effects: np.ndarray
    """How much the clusters' mean expression differs."""
    unseen: np.ndarray
    """A mask of the cells that the arm went without."""


def left_out(n_items: int, n_arms: int) -> np.ndarray:
    """A mask of the cells that each arm goes without. A lone arm sees them all."""
    folds = [torch.randperm(n_items).numpy() % N_FOLDS for _ in range(0, n_arms, N_FOLDS)]
    return np.stack([folds[arm // N_FOLDS] == arm % N_FOLDS for arm in range(n_arms)]) & (
        n_arms > 1
    )


def gather(
    views: Iterable[Tensor],
    unseen: np.ndarray,
    candidates: Tensor,
    rule: TypeRule,
    counts: sparse.csr_array | None,
    uncorrected: Tensor | None = None,
    at_least: int = 0,
) -> list[Evidence]:
    """The evidence of each arm, from its own features of all cells and the cells it does not see.

    Each arm picks its neighbours among the `candidates`. Without `counts`, effects are measured
    in the features. Given the `uncorrected` features, the batches' part in an effect is left out.
    """
    shares = None if counts is None else _shares(counts)
    found = []
    for features, is_unseen in zip(views, unseen, strict=True):
        points = gaps.softened(features)
        labels, links = _clusters(features, points, is_unseen, candidates, rule, at_least)
        totals = links.sum(1).clip(1)
        bridges = gaps.bridge_densities(
            points, labels, links > MIN_LINK_SHARE * np.minimum.outer(totals, totals)
        )
        effects = _feature_effects(points, labels) if shares is None else hellinger(shares, labels)
        if uncorrected is not None:
            after, before = (
                cdist(*[group_means(x, torch.from_numpy(labels), len(links))] * 2) + 1e-6
                for x in (features, uncorrected)
            )
            effects *= (after / before).clip(max=1) ** 2
        found.append(Evidence(labels, links, bridges, effects, is_unseen))
    return found


def _shares(counts: sparse.csr_array) -> sparse.csr_array:
    values = counts.data / counts.sum(1).repeat(np.diff(counts.indptr))
    return sparse.csr_array((values, counts.indices, counts.indptr), counts.shape)


def _clusters(
    features: Tensor,
    points: np.ndarray,
    is_unseen: np.ndarray,
    candidates: Tensor,
    rule: TypeRule,
    at_least: int,
) -> tuple[np.ndarray, np.ndarray]:
    seen = np.flatnonzero(~is_unseen)
    nearest = _nearest_seen(
        features, is_unseen, candidates, n_neighbours_for(len(seen), rule.n_neighbours)
    )
    nearest = (np.cumsum(~is_unseen) - 1).clip(0)[nearest]
    graph = shared_neighbour_graph(torch.from_numpy(nearest[seen]))
    own, edges = np.zeros(len(seen), int), graph.tocoo()
    first = min(rule.resolution, max(len(seen) / CELLS_PER_RESOLUTION, 1))
    for resolution in first * 2.0 ** np.arange(4):
        own = max(own, drop_small(leiden(graph, resolution), points[seen]), key=np.max)
        # Clusters that few links leave may still hide several types each.
        is_fine = (own[edges.row] != own[edges.col]).mean() > MIN_LEAVING or len(
            own
        ) < SMALL_CLUSTER * own.max() + SMALL_CLUSTER
        if is_fine and own.max() + 1 >= at_least:
            break
    voters = own[nearest[:, :N_VOTERS]]
    labels = voters[np.arange(len(voters)), (voters[:, None] == voters[..., None]).sum(1).argmax(1)]
    labels[seen] = own
    return labels, cross_table(own[edges.row], own[edges.col], (own.max() + 1,) * 2).astype(float)


def _nearest_seen(
    features: Tensor, is_unseen: np.ndarray, candidates: Tensor, n_neighbours: int
) -> np.ndarray:
    """Each cell's nearest among its `candidates`, worked out on their device."""
    directions = normalize(features.to(candidates.device), dim=1)
    chunks = zip(candidates.split(CELLS_PER_CHUNK), directions.split(CELLS_PER_CHUNK), strict=True)
    similarity = torch.cat([own[:, None] @ embedding(near, directions).mT for near, own in chunks])
    is_barred = torch.from_numpy(is_unseen).to(candidates.device)[candidates]
    best = similarity[:, 0].masked_fill_(is_barred, -2).topk(n_neighbours).indices
    return candidates.gather(1, best).cpu().numpy()


def hellinger(shares: sparse.csr_array, labels: np.ndarray) -> np.ndarray:
    """Squared Hellinger distances of the clusters' mean `shares` of counts, less sampling noise."""
    sizes = np.bincount(labels)[:, None]
    # Entries at one place are added up, in a fraction of the time of a sparse product.
    places = labels.astype(shares.indices.dtype).repeat(np.diff(shares.indptr)), shares.indices
    means, squares = (
        sparse.coo_array((values, places), (len(sizes), shares.shape[1])).toarray() / sizes
        for values in (shares.data, shares.data**2)
    )
    variances = (squares - means**2) / (sizes - 1).clip(1)
    # About one count in a cluster. Below it, a root is too curved for this estimate of its noise.
    means += np.median(variances.sum(1)).clip(0) / 2 + 1e-12
    return _squared_distances(np.sqrt(means), (variances / (4 * means)).sum(1))


def _feature_effects(points: np.ndarray, labels: np.ndarray) -> np.ndarray:
    sizes = np.bincount(labels)
    means = one_hot(labels) @ points / sizes[:, None]
    scatter = np.bincount(labels, np.square(points - means[labels]).sum(1))
    return _squared_distances(means, scatter / sizes / (sizes - 1).clip(1)) / 4


def _squared_distances(means: np.ndarray, noise: np.ndarray) -> np.ndarray:
    """Less the `noise` of each mean. One that hardly exceeds the noise fades to 0.

    Clustering finds a difference of about that size in pure noise.
    """
    products = means @ means.T
    own = products.diagonal() - noise
    distances = (own[:, None] + own - 2 * products).clip(1e-9)
    return distances / (1 + (CHANCE * (noise[:, None] + noise) / distances) ** 4)
