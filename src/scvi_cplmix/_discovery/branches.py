"""Looks again inside each branch of some groups, with the branch's own cells and genes."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from scvi_cplmix._config import MIN_CELLS
from scvi_cplmix._discovery import consensus, islands
from scvi_cplmix._discovery.labels import compact, members
from scvi_cplmix._discovery.partition import UNMERGED, Views, propose
from scvi_cplmix._features.cells import group_sums

LOOKS = (1500, 30), (400, 10)
"""For each look, the cells that a branch may have, and the components that are sought in it."""
Viewer = Callable[[np.ndarray, int], Views]
"""From the places of some cells and a number of components, to their views."""


def find_islands(points: Tensor, groups: np.ndarray, view: Viewer) -> np.ndarray:
    """The island of each cell, from rough `groups` that may each hold many."""
    for n_cells, n_axes in LOOKS:
        found = np.zeros_like(groups)
        n_found = 0
        for places in members(_branches(points, groups, n_cells)):
            found[places] = n_found
            if len(places) >= MIN_CELLS:
                own = points[places]
                # The merge rule would join types of a dozen cells, whose neighbours lie outside.
                clusters = propose(view(places, n_axes), UNMERGED).leaves
                found[places] += islands.joined(own, islands.refined(own, clusters))
            n_found = found[places].max() + 1
        groups = found
    return islands.joined(points, islands.refined(points, groups))


def _branches(points: Tensor, groups: np.ndarray, n_cells: int) -> np.ndarray:
    """For each cell, the highest node of the groups' tree that has no more than `n_cells`."""
    sizes = np.bincount(groups).tolist()
    sums = group_sums(points, torch.from_numpy(groups), len(sizes))
    directions = torch.nn.functional.normalize(sums)
    branch = np.arange(len(sizes))
    for pair in consensus.linkage(1 - (directions @ directions.T).double().numpy())[:, :2]:
        sizes.append(sum(sizes[int(k)] for k in pair))
        if sizes[-1] <= n_cells:
            branch[np.isin(branch, pair)] = len(sizes) - 1
    return compact(branch[groups])
