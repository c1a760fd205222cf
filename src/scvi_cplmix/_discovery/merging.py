"""The one rule that says how readily two clusters are the same type."""

import numpy as np

from scvi_cplmix._config import TypeRule
from scvi_cplmix._discovery.evidence import Evidence

LEAVING = 0.1, 0.5
AMPLE_CELLS = 10_000
"""More cells count as this many, or large data would be cut at every ripple."""


def joining_scores(evidence: Evidence, rule: TypeRule) -> np.ndarray:
    """For each pair of clusters, the score at which they fall together when the best merge first.

    Bridges and effects are measured once, and averaged along the border of merged clusters.
    Measured anew they would blur, and a large cluster would swallow its neighbours one by one.
    """
    links, sizes = evidence.links.copy(), np.bincount(evidence.labels).astype(float)
    totals, n_clusters = links.sum(1).clip(1), len(links)
    leaving = np.clip(1 - links.trace() / totals.sum(), *LEAVING)
    intercept = rule.intercept + rule.sample * np.log(min(sizes.sum(), AMPLE_CELLS))
    # Clusters that do not touch are compared by all their cells alike.
    border = links + 1e-7 * np.outer(sizes, sizes)
    along_border = border * (evidence.bridges + rule.effect * np.log(evidence.effects.clip(1e-4)))

    def scores_of(k: int | slice) -> np.ndarray:
        share = links[k] / np.sqrt(totals[k, None] * totals) / leaving
        return along_border[k] / border[k] + rule.links * np.log(share + 0.002) + intercept

    scores, group = scores_of(slice(None)), np.arange(n_clusters)
    np.fill_diagonal(scores, -np.inf)
    joined, lowest = np.full(scores.shape, np.inf), np.inf
    for _ in range(n_clusters - 1):
        kept, absorbed = divmod(int(scores.argmax()), n_clusters)
        lowest, moved = min(lowest, scores[kept, absorbed]), group == absorbed
        joined[(group == kept)[:, None] & moved] = lowest
        group[moved] = kept
        for table in (links, border, along_border):
            table[kept] += table[absorbed]
            table[:, kept] += table[:, absorbed]
        totals[kept] += totals[absorbed]
        is_open = (group == np.arange(n_clusters)) & (group != kept)
        scores[kept] = scores[:, kept] = np.where(is_open, scores_of(kept), -np.inf)
        scores[absorbed] = scores[:, absorbed] = -np.inf
    return np.minimum(joined, joined.T)
