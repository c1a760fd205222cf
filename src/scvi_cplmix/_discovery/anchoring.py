"""Lets the user's labels name, join and divide the types that the arms found."""

import numpy as np
import torch
from scipy import sparse, stats
from torch import Tensor

from scvi_cplmix._config import MIN_CELLS, TypeRule
from scvi_cplmix._discovery.discriminant import direction, linear_discriminant
from scvi_cplmix._discovery.labels import compact, cross_table
from scvi_cplmix._discovery.neighbours import shared_neighbour_graph
from scvi_cplmix._discovery.partition import Context

ENOUGH_WITNESSES = 8
"""A label is doubted if so many of the cell's neighbours have labels, and none has the same."""
MIN_SHARE = 0.15
SPREAD, N_SPREADING_STEPS = 0.9, 20
N_REFITS = 3
LEAST_COVER = 1 / 3
CHANCE = 0.01
"""Labels do not vouch for a group that, beyond this chance, has under that share of their cover."""


def anchor(
    types: np.ndarray,
    context: Context,
    given: np.ndarray,
    batches: np.ndarray,
    features: Tensor,
    neighbours: Tensor,
) -> np.ndarray:
    """New types. The first are the `given` labels, and the rest are types that hold no label.

    `given` is -1 for cells without a label.
    """
    given, n_names = _without_doubted(given, neighbours.numpy()), given.max() + 1
    clusters = compact(types * (context.clusters.max() + 1) + context.clusters)
    cover = _cover(clusters, given, n_names)
    types = _with_bare_parts(types, clusters, given, batches, cover)
    allowed = _names_in_types(types, context.coarse, given, cover)[types]
    is_witnessed = (given[neighbours] >= 0).sum(1) >= ENOUGH_WITNESSES
    is_anchor = (given >= 0) & (allowed[np.arange(len(given)), given] | is_witnessed)
    is_anchor &= allowed.any(1)
    scores = _spread(np.eye(n_names, dtype=np.float32)[given] * is_anchor[:, None], neighbours)
    is_named, directions = allowed.any(1), direction(features)
    for _ in range(N_REFITS + 1):
        labels = np.where(is_anchor, given, np.where(allowed, scores, -np.inf).argmax(1))
        weight, bias = linear_discriminant(
            directions[is_named], torch.from_numpy(labels[is_named]), n_names
        )
        scores = (directions @ weight + bias).numpy()
    return compact(np.where(is_named, labels, n_names + types))


def _without_doubted(given: np.ndarray, neighbours: np.ndarray) -> np.ndarray:
    around = given[neighbours]
    is_doubted = ((around >= 0).sum(1) >= ENOUGH_WITNESSES) & (
        (around == given[:, None]).sum(1) <= ((around >= 0).sum(1) // 12)
    )
    # Some cell must stand for each name.
    return np.where(is_doubted & np.isin(given, given[~is_doubted]), -1, given)


def _labels_in(groups: np.ndarray, given: np.ndarray, n_names: int) -> np.ndarray:
    """Groups by names."""
    return cross_table(groups[given >= 0], given[given >= 0], (groups.max() + 1, n_names))


def _cover(clusters: np.ndarray, given: np.ndarray, n_names: int) -> np.ndarray:
    """For each name, the share of labelled cells among the others in its cells' clusters."""
    table = _labels_in(clusters, given, n_names)
    shares = (table.sum(1) - 1).clip(0) / (np.bincount(clusters) - 1).clip(1)
    return shares @ table / table.sum(0).clip(1)


def _is_bare(n_labelled: np.ndarray, expected: np.ndarray) -> np.ndarray:
    return stats.poisson.cdf(n_labelled, LEAST_COVER * expected) < CHANCE


def _with_bare_parts(
    types: np.ndarray,
    clusters: np.ndarray,
    given: np.ndarray,
    batches: np.ndarray,
    cover: np.ndarray,
) -> np.ndarray:
    """The clusters of a type that the user passed over, while labelling the rest, become a type.

    The cells of a batch that has few labels anywhere were not passed over.
    """
    is_labelled = given >= 0
    of_batches = np.bincount(batches, is_labelled) / np.bincount(batches).clip(1)
    table = _labels_in(types, given, len(cover))
    usual = (table @ cover / table.sum(1).clip(1))[types] * of_batches[batches] / of_batches.max()
    expected = np.bincount(clusters, usual)
    # The 1 keeps out clusters that expect so few labels that many have none.
    is_sparse = np.bincount(clusters, is_labelled) + 1 < LEAST_COVER * expected
    parts = compact(2 * types + is_sparse[clusters])
    is_apart = _is_bare(np.bincount(parts, is_labelled), np.bincount(parts, usual))
    is_apart &= np.bincount(parts) >= MIN_CELLS
    return compact(np.where(is_apart[parts], types.max() + 1 + types, types))


def _names_in_types(
    types: np.ndarray, coarse: np.ndarray, given: np.ndarray, cover: np.ndarray
) -> np.ndarray:
    """Types by names: a mask of the names that are believed to occur in each type."""
    table = _labels_in(types, given, len(cover))
    home, branch = table.argmax(0), cross_table(types, coarse).argmax(1)
    is_home = np.arange(len(table))[:, None] == home
    is_repeated = (table > 1) & (table >= MIN_SHARE * np.minimum.outer(table.sum(1), table.sum(0)))
    # One label alone may be a slip. It names a type only next to the rest of its name.
    is_beside_home = (
        (table > 0) & (table == table.sum(1, keepdims=True)) & (branch[:, None] == branch[home])
    )
    is_stray = _is_bare(table.sum(1, keepdims=True), np.bincount(types)[:, None] * cover)
    return is_home | ((is_repeated | is_beside_home) & ~is_stray)


def _spread(seeds: np.ndarray, neighbours: Tensor) -> np.ndarray:
    """Label spreading (Zhou et al. 2004)."""
    graph = shared_neighbour_graph(neighbours[:, : TypeRule.n_neighbours])
    scale = sparse.diags_array(graph.sum(1).clip(1e-9) ** -0.5)
    step, scores = SPREAD * scale @ graph @ scale, seeds
    for _ in range(N_SPREADING_STEPS):
        scores = step @ scores + seeds
    return scores
