"""Labels cells from any genes that they share with the reference, by its profiles of all genes.

A cell's counts are a multinomial draw from one profile. Two things are measured on the query: how
well its assay detects each gene, and how far its counts can be trusted.
"""

from dataclasses import dataclass, replace

import numpy as np
import torch
from scipy import sparse
from scipy.optimize import minimize_scalar
from torch import Tensor
from torch.nn.functional import normalize

from scvi_cplmix._features.cells import group_sums
from scvi_cplmix._taxonomy.catalogue import Catalogue
from scvi_cplmix._taxonomy.profiles import OVERDISPERSION

N_ROUNDS = 4
RARITY = 0.25
"""A type's prior is its size over this power of it, since a query has other proportions."""
TRUST = 0.7
"""Two halves of the genes share some of their errors, so their agreement overstates them."""
LOG_SCALES = -8.0, 0.0
USUAL_LOG_SCALE, PRIOR_CELLS = -0.5, 1.0
STRAY = -4.0
"""The log-odds of a cell, such as a doublet, whose halves say nothing of each other."""


@dataclass(frozen=True)
class Panel:
    """The reference's profiles, as a query's assay would measure them."""

    expected: Tensor
    """Profiles by the panel's genes, on any scale."""
    log_prior: Tensor
    usual_depth: float
    scale: float = 1.0
    """A factor on the log-likelihood of a cell of the usual depth."""

    @classmethod
    def fit(cls, types: Catalogue, genes: np.ndarray, counts: sparse.csr_array) -> "Panel":
        """To a sample of the query's `counts`, of some of the reference's `genes`."""
        shares = types.profiles.shares(genes)
        panel = cls(shares, _log_prior(types), float(np.median(counts.sum(1))))
        order = shares.mean(0).argsort().numpy()
        halves = [(half, counts[:, half]) for half in (order[::2], order[1::2])]
        panel = panel._with_scale(counts, halves)
        for _ in range(N_ROUNDS):
            efficiency = _efficiency(counts, panel._in_own_mix(counts), shares, panel.expected)
            panel = replace(panel, expected=shares * efficiency)._with_scale(counts, halves)
        return panel

    def posterior(self, counts: sparse.csr_array) -> Tensor:
        """Cells by profiles."""
        log_likelihood = _log_likelihood(counts, self.expected) * self._damping(counts)
        return (TRUST * self.scale * log_likelihood + self.log_prior).softmax(1)

    def _in_own_mix(self, counts: sparse.csr_array) -> Tensor:
        """The posterior under the query's own proportions, or a sorted one would look shifted."""
        posterior = self.posterior(counts)
        likelihood = posterior / self.log_prior.exp()
        for _ in range(N_ROUNDS):
            posterior = normalize(likelihood * posterior.mean(0), 1)
        return posterior

    def _damping(self, counts: sparse.csr_array) -> Tensor:
        """Twice the molecules are less than twice the evidence, since cells differ in rates too."""
        return torch.from_numpy(2 / (1 + counts.sum(1) / self.usual_depth))[:, None]

    def _with_scale(
        self, counts: sparse.csr_array, halves: list[tuple[np.ndarray, sparse.csr_array]]
    ) -> "Panel":
        """With the scale at which each half of the genes best predicts what the other says."""
        of_halves = torch.stack([_log_likelihood(own, self.expected[:, k]) for k, own in halves])
        of_halves *= self._damping(counts)

        def loss(log_scale: float) -> float:
            first, second = (np.exp(log_scale) * of_halves + self.log_prior).log_softmax(2)
            gain = (first + second - self.log_prior).logsumexp(1).logaddexp(torch.tensor(STRAY))
            return PRIOR_CELLS * abs(log_scale - USUAL_LOG_SCALE) - float(gain.sum())

        best = minimize_scalar(loss, bounds=LOG_SCALES, method="bounded", options={"xatol": 0.1})
        return replace(self, scale=float(np.exp(best.x)))


def _log_prior(types: Catalogue) -> Tensor:
    profiles = types.profiles
    in_leaf = group_sums(profiles.sizes, profiles.leaves, types.n_leaves)[profiles.leaves]
    sizes = types.summaries.sizes.clamp_min(1)[profiles.leaves] * profiles.sizes / in_leaf
    categories = types.categories[profiles.leaves]
    in_type = group_sums(sizes, categories, int(categories.max()) + 1)[categories]
    return (sizes / in_type**RARITY).log().log_softmax(0)


def _log_likelihood(counts: sparse.csr_array, expected: Tensor) -> Tensor:
    log_shares = normalize(expected, 1, eps=1e-30).log()
    return torch.from_numpy(counts @ (log_shares - log_shares.mean(0)).T.numpy())


def _efficiency(
    counts: sparse.csr_array, posterior: Tensor, shares: Tensor, as_measured: Tensor
) -> Tensor:
    """Each gene's observed over expected counts, pulled towards 1 as far as they may be noise."""
    depth = counts.sum(1)
    capped = depth.clip(max=np.median(depth))
    observed = torch.from_numpy(capped / depth @ counts)
    weights = torch.from_numpy(capped)
    per_count = shares / as_measured.sum(1, keepdim=True)
    expected = weights @ posterior @ per_count
    extra = OVERDISPERSION * weights.square() @ posterior @ per_count.square()
    noise = (1 + extra / expected) / expected
    excess = ((observed + 0.5) / (expected + 0.5)).log().square() - noise.clamp_max(2)
    precision = (noise + 0.2) ** -2
    spread = (precision @ excess / precision.sum()).clamp_min(1e-3)
    return (noise + spread * observed / expected) / (noise + spread)
