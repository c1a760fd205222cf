"""Features from a count likelihood, which hold up in shallow cells where components blur."""

import torch
from torch import Tensor, nn

MIN_SCORES = 30
PRIOR_CELLS = 20
"""Each cluster's profile is pulled towards that of all cells, with the weight of this many."""


class CountScores(nn.Module):
    """A cell's multinomial log-likelihood under the profile of each of many small clusters.

    The counts are log(1 + counts), so that one burst cannot decide. Scores are given for each
    count, and only along the axes in which the profiles differ most. Until it is fitted it has
    none.
    """

    weights: Tensor
    usual: Tensor
    """Each gene's mean share of a cell."""

    def __init__(self, n_genes: int):
        super().__init__()
        self.register_buffer("weights", torch.zeros(n_genes, 0))
        self.register_buffer("usual", torch.zeros(n_genes))

    def fit(self, counts: Tensor, clusters: Tensor) -> Tensor:
        """Learn the profiles. Returns each cell's scores, had it no part in them."""
        damped, n_clusters = counts.log1p(), int(clusters.max()) + 1
        totals, clusters = damped.sum(1), clusters.to(counts.device)
        self.usual = ((1 / totals) @ damped / len(totals)).cpu()
        overall = damped.sum(0) / totals.sum()
        # As a product, since a GPU's scattered sums differ from run to run.
        sums = nn.functional.one_hot(clusters).to(damped).T @ damped
        sums += PRIOR_CELLS * totals.median() * overall + 0.1
        log_profiles = (sums / sums.sum(1, keepdim=True)).log()
        contrasts = log_profiles - overall.clamp_min(1e-9).log()
        spreads, axes = torch.linalg.eigh((contrasts * overall) @ contrasts.T)
        n_scores = min(max(MIN_SCORES, n_clusters // 3), n_clusters)
        spreads, axes = spreads[-n_scores:].clamp_min(0), axes[:, -n_scores:]
        axes = axes / (spreads + 0.3 * spreads.median() + 1e-9).sqrt()
        self.weights = (contrasts.T @ axes).cpu()
        own_part = torch.zeros_like(totals)
        for cluster, (total, log_profile) in enumerate(zip(sums, log_profiles, strict=True)):
            own = damped[rows := clusters == cluster]
            without = (total - own).clamp_min_(1e-3).log_() - (
                total.sum() - totals[rows, None]
            ).log()
            own_part[rows] = (own * (log_profile - without)).sum(1) / totals[rows]
        scores = self._of(damped, self.usual) - (own_part[:, None] * axes[clusters]).cpu()
        size = scores.square().mean().sqrt().clamp_min(1e-6)
        self.weights /= size
        return scores / size

    def forward(self, counts: Tensor, missing: Tensor | None = None) -> Tensor:
        """The scores of cells. `missing` genes take their usual share."""
        if not self.weights.shape[1]:
            return torch.zeros(len(counts), 0)
        return self._of(counts.log1p(), self.usual if missing is None else self.usual * ~missing)

    def _of(self, damped: Tensor, usual: Tensor) -> Tensor:
        per_count = damped @ self.weights.to(damped) / damped.sum(1, keepdim=True)
        return per_count.cpu() * usual.sum() - usual @ self.weights

    def share_of(self, shares: Tensor, genes: Tensor) -> Tensor:
        """What some genes, whose `shares` of the damped counts are given, add to the scores."""
        weights = self.weights[genes]
        return (shares @ weights.to(shares)).cpu() - self.usual[genes] @ weights
