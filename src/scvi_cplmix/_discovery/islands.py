"""Groups of cells that a clear gap parts from all others, judged in all of the model's genes.

Labels are from 0 up. Points are those of a :class:`GeneClassifier`. Each cell is compared with a
centre of its own group that leaves it out.
"""

from collections.abc import Callable

import numpy as np
import torch
from scipy.special import betaln
from torch import Tensor

from scvi_cplmix._config import MIN_TYPE_SIZE
from scvi_cplmix._discovery import gaps
from scvi_cplmix._discovery.labels import compact, members
from scvi_cplmix._features.gene_classifier import centres_of

N_RIVALS = 4
MAX_IMBALANCE = 2
STRENGTHS = 0.5, 1.5
CELLS_PER_CHUNK = 4096
Confounded = Callable[[np.ndarray, np.ndarray], bool]
"""Whether a batch or covariate could explain the difference between the cells at these places."""


def deepened(points: Tensor, labels: np.ndarray, log_depth: Tensor) -> Tensor:
    """The points, scaled in place so that shallow cells lie as far out as deep ones.

    Otherwise the shallow cells of all types would fill the gaps between them.
    """
    groups = torch.from_numpy(labels)
    centres, squares = centres_of(points, groups)
    chunks = zip(points.split(CELLS_PER_CHUNK), groups.split(CELLS_PER_CHUNK), strict=True)
    products = torch.cat([(some * centres[own]).sum(1) for some, own in chunks])
    products = _without_itself(products, points, groups.bincount()[groups])
    lengths = squares[groups].sqrt().clamp_min(1)
    powers = torch.linalg.vander(log_depth - log_depth.median(), N=3)
    trend = torch.linalg.pinv(powers * lengths[:, None]) @ (products / lengths)
    strength = powers @ trend / trend[0].clamp_min(1e-6)
    return points.div_(strength.clamp(*STRENGTHS)[:, None])


def refined(points: Tensor, labels: np.ndarray) -> np.ndarray:
    """Each cell goes to the nearest centre. Tiny groups give up their cells."""
    groups = torch.from_numpy(labels)
    sizes = groups.bincount()
    centres, squares = centres_of(points, groups)
    bias = (-squares / 2).where(sizes >= sizes.max().clamp_max(MIN_TYPE_SIZE), -torch.inf)
    nearest = []
    for some, own in zip(points.split(CELLS_PER_CHUNK), groups.split(CELLS_PER_CHUNK), strict=True):
        products = some @ centres.T
        cells = torch.arange(len(own))
        products[cells, own] = _without_itself(products[cells, own], some, sizes[own])
        nearest.append(products.add_(bias).argmax(1))
    return compact(torch.cat(nearest).numpy())


def joined(points: Tensor, labels: np.ndarray, confounded: Confounded | None = None) -> np.ndarray:
    """The island of each cell. A group joins the nearest that no gap parts it from, if larger.

    Gaps are measured anew after each wave of joins. So a blend of two types joins one of them,
    and does not chain the two together.
    """
    while labels.any():
        partners = _partners(points, labels, confounded)
        rank = np.bincount(labels).argsort(kind="stable").argsort()
        target = np.where(rank[partners] > rank, partners, np.arange(len(rank)))
        if (target == np.arange(len(rank))).all():
            break
        while (target[target] != target).any():
            target = target[target]
        labels = compact(target[labels])
    return labels


def _partners(points: Tensor, labels: np.ndarray, confounded: Confounded | None) -> np.ndarray:
    """For each group, the nearest rival that is not clearly another type, or else itself."""
    centres, squares = centres_of(points, torch.from_numpy(labels))
    distances = (squares[:, None] + squares - 2 * centres @ centres.T).fill_diagonal_(torch.inf)
    nearest = distances.topk(min(N_RIVALS, len(centres) - 1), largest=False).indices
    are_rivals = torch.zeros(distances.shape, dtype=torch.bool).scatter_(1, nearest, True).numpy()
    are_rivals = are_rivals | are_rivals.T
    places = members(labels)
    leads: dict[tuple[int, int], np.ndarray] = {}
    for k, rows in enumerate(places):
        cells = points[rows]
        rivals = np.flatnonzero(are_rivals[k])
        own = _without_itself(cells @ centres[k], cells, torch.tensor(len(rows)))
        of_rivals = (own - centres[rivals] @ cells.T).numpy()
        leads |= {(k, int(rival)): lead for rival, lead in zip(rivals, of_rivals, strict=True)}

    apart = np.full(distances.shape, np.inf)
    for a, b in zip(*np.nonzero(np.triu(are_rivals)), strict=True):
        distance = float(distances[a, b])
        if (
            distance < _by_chance(len(places[a]), len(places[b]), points.shape[1])
            or _bridge(-leads[a, b], leads[b, a]) >= gaps.GAP_BELOW
            or (confounded is not None and confounded(places[a], places[b]))
        ):
            apart[a, b] = apart[b, a] = distance
    return np.where(np.isfinite(apart).any(1), apart.argmin(1), np.arange(len(apart)))


def _bridge(first: np.ndarray, second: np.ndarray) -> float:
    """Of a far larger group, only the nearest cells count. Its sheer mass would fill any gap."""
    n_cells = MAX_IMBALANCE * min(len(first), len(second))
    return gaps.dip(np.sort(first)[-n_cells:], np.sort(second)[:n_cells])


def _without_itself(products: Tensor, points: Tensor, sizes: Tensor) -> Tensor:
    """From the products of cells with the centres of their own groups, which have these sizes."""
    return (products * sizes - points.norm(dim=1).square()) / (sizes - 1).clamp_min(1)


def _by_chance(n_first: int, n_second: int, n_genes: int) -> float:
    """The squared distance that the best of all ways to part so many cells finds in pure noise."""
    log_n_ways = -np.log(n_first + n_second + 1) - betaln(n_first + 1, n_second + 1)
    spread = (2 * n_genes) ** 0.5 * (1 / n_first + 1 / n_second)
    return spread * (2 * log_n_ways) ** 0.5
