"""How each gene's share in the clusters of a query differs from that in their cells' profiles."""

from typing import NamedTuple

import numpy as np
import torch
from scipy import sparse
from torch import Tensor
from torch.nn.functional import normalize

from scvi_cplmix._discovery.labels import one_hot
from scvi_cplmix._features.cells import group_means

FLOOR = 1e-4
"""Added to each gene's share of the counts, so that changes among rare genes count for little."""
LEAST_COUNTS = 0.15
"""A gene is read if the cells of some cluster have this many counts of it, or are expected to."""
STATE_WEIGHT = 0.5
"""The share of a gene's variance between a type's own profiles that counts as noise."""


class Known(NamedTuple):
    """The reference's profiles, in the shared genes."""

    shares: Tensor
    molecules: Tensor
    types: Tensor


class Changes(NamedTuple):
    """Clusters by genes."""

    observed: Tensor
    expected: Tensor
    """Both are the log of a gene's share."""
    variances: Tensor
    """Of their difference."""
    levels: Tensor
    """From 0 to 1: how far the gene lies above the `FLOOR`, and so can show a change."""
    states: Tensor
    """How the cluster's profiles differ from the mean of their type."""

    @classmethod
    def of(
        cls, counts: sparse.csr_array, clusters: np.ndarray, profiles: np.ndarray, known: Known
    ) -> "Changes":
        """From each cell's cluster and its most probable profile."""
        depth = counts.sum(1)
        capped = depth.clip(max=np.median(depth))  # or one deep cell would speak for its cluster
        weighted = one_hot(clusters) * (capped / depth)
        sums = torch.from_numpy((weighted @ counts).toarray())
        squares = torch.from_numpy((weighted.power(2) @ counts.power(2)).toarray())
        sizes = torch.from_numpy(np.bincount(clusters))[:, None]
        totals = sums.sum(1, keepdim=True)

        in_profiles = (one_hot(clusters) * capped) @ one_hot(profiles, len(known.shares)).T
        mixture = normalize(torch.from_numpy(in_profiles.toarray()), 1)
        coverage = known.shares.sum(1, keepdim=True)
        shares = known.shares / coverage
        expected = mixture @ shares
        most = (sums.maximum(expected * totals) / sizes).amax(0)
        is_read = most >= most.max().clamp_max(LEAST_COUNTS)
        sums, squares, shares, expected = (x[:, is_read] for x in (sums, squares, shares, expected))

        floor = FLOOR / coverage.mean()
        observed = sums / totals + floor
        expected += floor
        scatter = (squares - sums.square() / sizes) * sizes / (sizes - 1).clamp_min(1)
        of_query = (scatter.maximum(sums) + 1) / (totals * observed).square()
        of_profiles = 2 * shares / (known.molecules[:, None] * coverage)
        of_reference = mixture.square() @ of_profiles / expected.square()
        states, spreads = _within_types((shares + floor).log(), known.types)
        of_states = mixture @ spreads
        variances = of_query + of_reference + STATE_WEIGHT * of_states
        levels = 1 - 2 * floor / (observed + expected)
        return cls(observed.log(), expected.log(), variances, levels, mixture @ states)


def _within_types(values: Tensor, types: Tensor) -> tuple[Tensor, Tensor]:
    """Each row less the mean of its type, and the variance among the rows of its type."""
    sizes = types.bincount()[:, None]
    residuals = values - group_means(values, types, len(sizes))[types]
    variances = group_means(residuals.square(), types, len(sizes))
    return residuals, (variances * sizes / (sizes - 1).clamp_min(1))[types]
