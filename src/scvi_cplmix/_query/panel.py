"""Labels cells from any genes that they share with the reference, by its profiles of all genes.

A cell's counts are a multinomial draw from one profile. Three things are measured on the query: how
well its assay detects each gene, its background, and how far its counts can be trusted.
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
LOG_SCALES, USUAL_LOG_SCALE = (-8.0, 1.0), -0.5
"""The usual one weighs as much as one cell."""
DOMINANT_SHARE, DOMINANT_GENES = 0.03, 3
"""A gene counts half if it has this share of the counts, and as many as so many mean genes."""
BACKGROUNDS, ROUGH_SCALE = (0, 0.003, 0.01, 0.03, 0.1, 0.3, 1), 0.3
"""Over a gene's mean signal."""
STRAY = -4.0
"""The log-odds of a cell, such as a doublet, whose halves say nothing of each other."""


@dataclass(frozen=True)
class Panel:
    """The reference's profiles, as a query's assay would measure them."""

    shares: Tensor
    """Profiles by the panel's genes."""
    log_prior: Tensor
    usual_depth: float
    weights: Tensor
    """Of each gene's counts. A gene that holds much of all counts must not decide alone."""
    efficiency: Tensor
    background: float = 0.0
    """What each gene shows in any cell, in the units of the `shares`."""
    scale: float = 1.0
    """A factor on the log-likelihood of a cell of the usual depth."""

    @classmethod
    def fit(cls, types: Catalogue, genes: np.ndarray, counts: sparse.csr_array) -> "Panel":
        """To a sample of the query's `counts`, of some of the reference's `genes`."""
        depth = counts.sum(1)
        in_query = torch.from_numpy((1 / depth) @ counts / len(depth))
        weights = 1 / (1 + in_query / max(DOMINANT_SHARE, DOMINANT_GENES / len(genes)))
        shares, log_prior = types.profiles.shares(genes), _log_prior(types)
        # A dominant gene would draw all cells to its type before its efficiency could be measured.
        excess = in_query / (log_prior.exp() @ normalize(shares, 1, eps=1e-30))
        efficiency = excess.clamp_min(1) ** (1 - weights)
        panel = cls(shares, log_prior, float(np.median(depth)), weights, efficiency)
        panel = panel._with_background(counts)._with_scale(counts)
        for _ in range(N_ROUNDS):
            panel = panel._with_efficiency(counts)._with_background(counts)._with_scale(counts)
        return panel

    @property
    def expected(self) -> Tensor:
        """Profiles by genes, on any scale."""
        return self.shares * self.efficiency + self.background

    def posterior(self, counts: sparse.csr_array) -> Tensor:
        """Cells by profiles."""
        return (TRUST * self.scale * self._log_likelihood(counts) + self.log_prior).softmax(1)

    def _log_likelihood(
        self, counts: sparse.csr_array, genes: np.ndarray | slice = slice(None)
    ) -> Tensor:
        """Damped: twice the molecules are less than twice the evidence, since rates differ too."""
        weights = self.weights[genes]
        log_shares = normalize(self.expected[:, genes] * weights, 1, eps=1e-30).log_()
        own = counts if isinstance(genes, slice) else counts[:, genes]
        damping = 2 / (1 + counts.sum(1) / self.usual_depth)
        return torch.from_numpy(damping[:, None] * (own @ (log_shares * weights).T.numpy()))

    def _with_background(self, counts: sparse.csr_array) -> "Panel":
        """Without one, cells that have some would flock to whichever profile is flattest."""
        usual = float((self.log_prior.exp() @ self.shares * self.efficiency).mean())
        panels = [replace(self, background=share * usual) for share in BACKGROUNDS]

        def fit(panel: Panel) -> float:
            logits = ROUGH_SCALE * panel._log_likelihood(counts) + self.log_prior
            return float(logits.double().logsumexp(1).sum())

        return max(panels, key=fit)

    def _with_scale(self, counts: sparse.csr_array) -> "Panel":
        """With the scale at which each half of the genes best predicts what the other says."""
        order = self.shares.mean(0).argsort().numpy()
        of_halves = torch.stack([self._log_likelihood(counts, order[k::2]) for k in (0, 1)])

        def loss(log_scale: float) -> float:
            first, second = (np.exp(log_scale) * of_halves + self.log_prior).log_softmax(2)
            gain = (first + second - self.log_prior).logsumexp(1).logaddexp(torch.tensor(STRAY))
            return abs(log_scale - USUAL_LOG_SCALE) - float(gain.sum())

        best = minimize_scalar(loss, bounds=LOG_SCALES, method="bounded", options={"xatol": 0.1})
        return replace(self, scale=float(np.exp(best.x)))

    def _with_efficiency(self, counts: sparse.csr_array) -> "Panel":
        """Each gene's observed over expected counts, pulled towards 1 as far as they are noise."""
        posterior = self._in_own_mix(counts)
        depth = counts.sum(1)
        capped = depth.clip(max=self.usual_depth)
        molecules = torch.from_numpy(capped) @ posterior
        totals = self.expected.sum(1, keepdim=True)
        per_count = self.shares / totals
        expected = molecules @ per_count
        signal = expected * self.efficiency
        background = molecules @ (self.background / totals)
        observed = torch.from_numpy(capped / depth @ counts) * signal / (signal + background)

        extra = OVERDISPERSION * torch.from_numpy(capped**2) @ posterior @ per_count.square()
        noise = (1 + extra / expected) / expected
        excess = ((observed + 0.5) / (expected + 0.5)).log().square() - noise.clamp_max(2)
        precision = (noise + 0.2) ** -2
        spread = (precision @ excess / precision.sum()).clamp_min(1e-3)
        return replace(self, efficiency=(noise + spread * observed / expected) / (noise + spread))

    def _in_own_mix(self, counts: sparse.csr_array) -> Tensor:
        """The posterior under the query's own proportions, or a sorted one would look shifted."""
        posterior = self.posterior(counts)
        likelihood = posterior / self.log_prior.exp()
        for _ in range(N_ROUNDS):
            posterior = normalize(likelihood * posterior.mean(0), 1)
        return posterior


def _log_prior(types: Catalogue) -> Tensor:
    profiles = types.profiles
    in_leaf = group_sums(profiles.sizes, profiles.leaves, types.n_leaves)[profiles.leaves]
    sizes = types.summaries.sizes.clamp_min(1)[profiles.leaves] * profiles.sizes / in_leaf
    categories = types.categories[profiles.leaves]
    in_type = group_sums(sizes, categories, int(categories.max()) + 1)[categories]
    return (sizes / in_type**RARITY).log().log_softmax(0)
