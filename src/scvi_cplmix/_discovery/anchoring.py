"""Lets the user's labels name, join and divide the types that the arms found."""

import numpy as np
import torch
from scipy import sparse
from torch import Tensor

from scvi_cplmix._config import TypeRule
from scvi_cplmix._discovery.discriminant import direction, linear_discriminant
from scvi_cplmix._discovery.labels import compact, cross_table
from scvi_cplmix._discovery.neighbours import shared_neighbour_graph

ENOUGH_WITNESSES = 8
"""A label is doubted if so many of the cell's neighbours have labels, and none has the same."""
MIN_SHARE = 0.15
SPREAD, N_SPREADING_STEPS = 0.9, 20
N_REFITS = 3


def anchor(
    types: np.ndarray, coarse: np.ndarray, given: np.ndarray, features: Tensor, neighbours: Tensor
) -> np.ndarray:
    """New types. The first are the `given` labels, and the rest are types that hold no label.

    `coarse` is the coarse group of each cell, and `given` is -1 for cells without a label.
    """
    given, n_names = _without_doubted(given, neighbours.numpy()), given.max() + 1
    allowed = _names_in_types(types, coarse, given, n_names)[types]
    is_anchor = (given >= 0) & allowed[np.arange(len(given)), given]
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


def _names_in_types(
    types: np.ndarray, coarse: np.ndarray, given: np.ndarray, n_names: int
) -> np.ndarray:
    """Types by names: a mask of the names that are believed to occur in each type."""
    labelled = given >= 0
    table = cross_table(types[labelled], given[labelled], (types.max() + 1, n_names))
    home, branch = table.argmax(0), cross_table(types, coarse).argmax(1)
    is_home = np.arange(len(table))[:, None] == home
    is_repeated = (table > 1) & (table >= MIN_SHARE * np.minimum.outer(table.sum(1), table.sum(0)))
    # One label alone may be a slip. It names a type only next to the rest of its name.
    is_beside_home = (
        (table > 0) & (table == table.sum(1, keepdims=True)) & (branch[:, None] == branch[home])
    )
    return is_home | is_repeated | is_beside_home


def _spread(seeds: np.ndarray, neighbours: Tensor) -> np.ndarray:
    """Label spreading (Zhou et al. 2004)."""
    graph = shared_neighbour_graph(neighbours[:, : TypeRule.n_neighbours])
    scale = sparse.diags_array(graph.sum(1).clip(1e-9) ** -0.5)
    step, scores = SPREAD * scale @ graph @ scale, seeds
    for _ in range(N_SPREADING_STEPS):
        scores = step @ scores + seeds
    return scores
