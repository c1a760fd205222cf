"""Copies of cells as a shallower run would have sequenced them. They keep their type exactly."""

import numpy as np
import torch
from scipy import sparse
from torch import Tensor

from scvi_cplmix._features.dense import dense
from scvi_cplmix._features.reader import CellReader, Sample
from scvi_cplmix._features.thinning import kept_by_chance
from scvi_cplmix._fitted.count_model import CountModel

LEAST_SHARE, MOST_SHARE = 0.05, 0.5
MIN_DEPTH = 50
"""With fewer molecules, a copy says too little of its type to learn from."""
UNFAMILIAR_SHARE = 0.02
"""The shallowest training cells are too few to teach an encoder their depth."""
COPIES_PER_AXIS = 40
RIDGE = 3.0
FAINT_SHARES, FAINT_DEPTH, N_FAINT = (0.005, MOST_SHARE), 10, 2000


def can_thin(reader: CellReader) -> bool:
    """Whether a cell's features are the codes of its own counts."""
    return isinstance(reader.rna.projection, CountModel) and not reader.is_smoothed


def faint_copies(reader: CellReader, sample: Sample) -> tuple[Sample, Tensor]:
    """Copies to calibrate on, down to a handful of counts; and the places of their cells."""
    rng = np.random.default_rng(0)
    places = np.sort(np.resize(rng.permutation(len(sample.rows)), N_FAINT))
    some = sample.take(places)
    counts = thinned(some.counts, rng, FAINT_SHARES, FAINT_DEPTH)
    return some._replace(counts=counts, cells=reader.cells(some.rows, counts)), torch.tensor(places)


def shallow_features(reader: CellReader, sample: Sample) -> Tensor:
    """The type features of one thinned copy of each cell."""
    rng = np.random.default_rng(int(torch.randint(2**31, ())))
    return reader.cells(sample.rows, thinned(sample.counts, rng)).type_features


@torch.no_grad()
def fit_deepening(model: CountModel, stored: sparse.csr_array, z: Tensor) -> None:
    """Regress what thinning takes from the cells' `z`, below the depths that the arms know.

    Zeros pull the log-expression of a shallow cell down, most in genes of middling abundance.
    """
    rng = np.random.default_rng(0)
    rows = rng.integers(stored.shape[0], size=COPIES_PER_AXIS * model.n_features)
    copies = dense(thinned(stored[rows], rng))
    shallow = model.posterior(copies).loc
    model.least_depth.fill_(np.quantile(stored.sum(1), UNFAMILIAR_SHARE))
    terms = model.shortfall(shallow, copies.sum(1, keepdim=True))
    gram = terms.mT @ terms + RIDGE * torch.eye(terms.shape[-1])
    model.deepening = torch.linalg.solve(gram, terms.mT @ (z[:, rows] - shallow))


def thinned(
    counts: sparse.csr_array,
    rng: np.random.Generator,
    shares: tuple[float, float] = (LEAST_SHARE, MOST_SHARE),
    least_depth: int = MIN_DEPTH,
) -> sparse.csr_array:
    """Each cell keeps each molecule with a chance of its own. None is left empty."""
    depth = counts.sum(1)
    chances = np.exp(rng.uniform(np.log(shares[0]), np.log(shares[1]), len(depth)))
    return kept_by_chance(counts, chances.clip(least_depth / depth).clip(max=1), rng)
