"""Signs that a type is an artefact. Each function returns one value for each type."""

import numpy as np

from scvi_cplmix._analysis.sums import Sums
from scvi_cplmix._data.genes import Genes

MIN_PARENT_SHARE = 0.15
MAX_DOUBLET_MISFIT = 0.2
ONE_BATCH_SHARE = 0.9
ONE_BATCH_CHANCE = 1e-3
LOW_DEPTH = 0.4
FEW_GENES = 0.6
HIGH_MITOCHONDRIAL_SHARE = 0.2


def doublet_parents(sums: Sums, depth: np.ndarray) -> list[tuple[int, int] | None]:
    """The two larger types whose blend a type's expression is, if there are such."""
    totals, sizes = sums.counts.sum(1), sums.n_cells[:, 0]
    shares = sums.counts / totals[:, None].clip(1)
    # Dividing by the root of a gene's share evens out the counting noise of genes.
    scaled = shares / np.sqrt(shares.max(0) + 1e-5)
    noise = (shares / (shares.max(0) + 1e-5)).sum(1) / totals.clip(1)
    gram = scaled @ scaled.T - np.diag(noise)
    distance = (gram.diagonal()[:, None] + gram.diagonal() - 2 * gram).clip(1e-12)
    parents: list[tuple[int, int] | None] = []
    for own, to_own in enumerate(distance):
        # Where the type lies along the line from parent a (rows) to parent b (columns).
        along = (to_own[:, None] + distance - to_own) / (2 * distance)
        misfit = (to_own[:, None] - along**2 * distance) / np.minimum.outer(to_own, to_own)
        possible = np.abs(along - 0.5) <= 0.5 - MIN_PARENT_SHARE
        possible &= np.minimum.outer(sizes, sizes) > sizes[own]
        possible &= np.minimum.outer(depth, depth) < depth[own] * 1.1
        np.fill_diagonal(possible, False)
        misfit = np.where(possible, misfit, np.inf)
        a, b = sorted(int(k) for k in np.unravel_index(misfit.argmin(), misfit.shape))
        parents.append((a, b) if misfit.min() < MAX_DOUBLET_MISFIT else None)
    return parents


def from_one_batch(by_batch: np.ndarray) -> np.ndarray:
    """Whether one batch gives nearly all cells, beyond what that batch's size explains."""
    sizes, main = by_batch.sum(1), by_batch.argmax(1)
    overall = (by_batch.sum(0) / by_batch.sum())[main]
    is_lopsided = by_batch.max(1) >= np.maximum(ONE_BATCH_SHARE, (9 + overall) / 10) * sizes
    return is_lopsided & (overall**sizes < ONE_BATCH_CHANCE)


def low_quality(sums: Sums, genes: Genes, depth: np.ndarray, detected: np.ndarray) -> np.ndarray:
    """Whether cells have few counts or genes, relative to the usual, or many from mitochondria."""
    mitochondrial = sums.counts[:, genes.mitochondrial].sum(1)
    share = mitochondrial / sums.counts.sum(1).clip(1)
    usual_share = mitochondrial.sum() / sums.counts.sum()
    return (
        (depth < LOW_DEPTH)
        | (detected < FEW_GENES)
        | (share > max(HIGH_MITOCHONDRIAL_SHARE, 2 * usual_share))
    )
