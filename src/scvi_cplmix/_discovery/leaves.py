"""The finest groups within each type."""

import numpy as np
from scipy import sparse

from scvi_cplmix._discovery.labels import compact, drop_small, handed_over, members, one_hot

MAX_LOG_ODDS = np.log(2)
STANDARD_ERRORS = 2


def find_leaves(
    types: np.ndarray, fine: np.ndarray, points: np.ndarray, conditions: sparse.csr_array | None
) -> np.ndarray:
    """The leaf of each cell: its `fine` group within its type, unless that is tiny or a response.

    `conditions` are cells by the levels of the state covariates.
    """
    leaves = np.zeros_like(types)
    n_leaves = 0
    for rows in members(types):
        own = drop_small(compact(fine[rows]), points[rows])
        if conditions is not None:
            own = _without_responses(own, points[rows], conditions[rows])
        leaves[rows] = n_leaves + own
        n_leaves += own.max() + 1
    return leaves


def _without_responses(
    leaves: np.ndarray, points: np.ndarray, conditions: sparse.csr_array
) -> np.ndarray:
    """Cells respond unequally, so a shift for each condition leaves groups that one of them fills.

    No gap parts those from the rest of their type. They are a state, and hand their cells over.
    """
    while leaves.any():
        inside = (one_hot(leaves) @ conditions).toarray()
        outside = inside.sum(0) - inside
        sizes = np.bincount(leaves)[:, None]
        table = np.stack([inside, len(leaves) - sizes - outside, outside, sizes - inside]) + 0.5
        log_odds = np.log(table[:2]).sum(0) - np.log(table[2:]).sum(0)
        at_least = (np.abs(log_odds) - STANDARD_ERRORS * np.sqrt((1 / table).sum(0))).max(1)
        if at_least.max() <= MAX_LOG_ODDS:
            break
        leaves = handed_over(leaves, points, np.delete(np.arange(len(sizes)), at_least.argmax()))
    return leaves
