"""Distances between cells' states, for linking and matching."""

from typing import NamedTuple

import numpy as np
import pandas as pd
import torch
from numpy.typing import ArrayLike
from scipy.spatial import KDTree
from torch import Tensor
from torch.distributions import Normal
from torch.nn.functional import pad

from scvi_cplmix._analysis import states
from scvi_cplmix._analysis.per_cell import per_cell
from scvi_cplmix._config import whole_number
from scvi_cplmix._data.selection import row_numbers
from scvi_cplmix._features.reader import CellReader
from scvi_cplmix._fitted.fitted import Fitted
from scvi_cplmix._graph.prior import PairwiseStatePrior, expected_distance
from scvi_cplmix._messages import InputError
from scvi_cplmix._taxonomy.levels import NO_TYPE

PAIRS_PER_CHUNK = 2**16
SHORTLIST = 200


class _Posterior(NamedTuple):
    names: pd.Index
    types: Tensor
    mean: Tensor
    scale: Tensor
    state_features: Tensor | None


def pair_distances(fitted: Fitted, reader: CellReader, pairs: ArrayLike) -> np.ndarray:
    """The expected squared distance of each pair."""
    pairs = np.asarray(pairs)
    if pairs.ndim != 2 or pairs.shape[1] != 2 or pairs.dtype == bool:
        raise InputError(f"`pairs` must be positions of shape (n_pairs, 2), not {pairs.shape}.")
    cells = _posterior(fitted, reader)
    first, second = (torch.from_numpy(row_numbers(end, cells.names)) for end in pairs.T)
    return _distances(fitted, cells, first, second).numpy()


def best_matches(
    fitted: Fitted, reader: CellReader, indices: ArrayLike | None, n_matches: int
) -> pd.DataFrame:
    """For each chosen cell, the nearest others of its type."""
    n_matches, cells = whole_number("n_matches", n_matches, 1), _posterior(fitted, reader)
    rows = torch.from_numpy(row_numbers(indices, cells.names))
    # A learned correlation can only be had pair by pair, so it reorders a shortlist.
    n_listed = min(n_matches + 1 + SHORTLIST * (cells.state_features is not None), len(cells.names))
    listed = _nearest_of_type(cells, rows, n_listed)
    exact = _distances(fitted, cells, rows.repeat_interleave(n_listed), listed.ravel())
    exact = exact.view(-1, n_listed).masked_fill(listed == rows[:, None], torch.inf)
    distance, places = exact.topk(min(n_matches, n_listed), largest=False)
    row, rank = distance.isfinite().nonzero().T
    return pd.DataFrame(
        {
            "cell": cells.names[rows[row].numpy()],
            "match": cells.names[listed.gather(1, places)[row, rank].numpy()],
            "rank": rank.numpy() + 1,
            "distance": distance[row, rank].numpy(),
        }
    )


def _nearest_of_type(cells: _Posterior, rows: Tensor, n_listed: int) -> Tensor:
    """The least expected distances under independence. Spare places hold the cell itself."""
    listed = rows[:, None].repeat(1, n_listed)
    # A candidate's own variance adds to its distance, as one more coordinate would.
    places = torch.column_stack([cells.mean, cells.scale.norm(dim=1)])
    for kind in cells.types[rows].unique():
        members, asking = (cells.types == kind).nonzero()[:, 0], cells.types[rows] == kind
        n_found = min(n_listed, len(members))
        found = KDTree(places[members]).query(pad(cells.mean[rows[asking]], (0, 1)), n_found)[1]
        listed[asking, :n_found] = members[found.reshape(-1, n_found)]
    return listed


def _posterior(fitted: Fitted, reader: CellReader) -> _Posterior:
    state_features = None
    leaves, moments = states.posterior(fitted, reader, None)
    moments = states.comparable(fitted, leaves, moments)
    if isinstance(fitted.network.graph_prior, PairwiseStatePrior):
        state_features = torch.from_numpy(
            per_cell(fitted, reader, None, lambda c: [c.state_features])[1][0]
        )
    # Linked states can differ by less than float32 resolves beside their variance.
    mean, scale = torch.from_numpy(np.nan_to_num(moments)).double().unbind(-1)
    types = torch.from_numpy(fitted.types.default.of_cells(leaves))
    return _Posterior(reader.dataset.names, types, mean, scale, state_features)


def _distances(fitted: Fitted, cells: _Posterior, first: Tensor, second: Tensor) -> Tensor:
    mixture, parts = fitted.mixture, []
    for i, j in zip(first.split(PAIRS_PER_CHUNK), second.split(PAIRS_PER_CHUNK), strict=True):
        rho: Tensor | float = 0.0
        if cells.state_features is not None and (prior := fitted.network.graph_prior) is not None:
            ends = cells.state_features[i], cells.state_features[j]
            rho = mixture.in_chunks(lambda a, b, p=prior: p.correlation(a, b)[0], *ends)
        a, b = (Normal(cells.mean[k], cells.scale[k], validate_args=False) for k in (i, j))
        comparable = (cells.types[i] == cells.types[j]) & (cells.types[i] != NO_TYPE)
        parts.append(expected_distance(a, b, rho).where(comparable, torch.inf))
    return torch.cat(parts)
