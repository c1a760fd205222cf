"""p(x|c,s) of counts: a type and a state give a code, which the arm's own decoder reads."""

from copy import deepcopy
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from scipy import sparse
from torch import Tensor

from scvi_cplmix._features.cells import Cells
from scvi_cplmix._features.dense import dense
from scvi_cplmix._features.reader import CellReader, Sample
from scvi_cplmix._fitted.count_model import CELLS_PER_DECODING, CountModel
from scvi_cplmix._fitted.network import Network
from scvi_cplmix._nn.mixture import Mixture, Observed


class Counts(NamedTuple):
    """The counts of some cells, and what else their likelihood needs."""

    decoders: CountModel
    """A frozen copy, on the device that trains."""
    values: sparse.csr_array
    design: sparse.csr_array
    effects: Tensor
    """What the correction took from each cell's code. Type and state need not explain it."""

    @classmethod
    def of(cls, network: Network, reader: CellReader, sample: Sample) -> "Counts | None":
        """Of the sample's cells, or `None` if the network reconstructs features."""
        if network.decoders is None:
            return None
        decoders = deepcopy(network.decoders).requires_grad_(False)
        design = reader.layout.design.known[sample.rows]
        return cls(decoders, sample.counts, design, network.rna.offsets(sample.cells))

    def observed(self, rows: Tensor) -> Observed:
        """Some of the cells."""
        return Observed(len(rows), partial(self._log_likelihood, rows.cpu().numpy()))

    def _log_likelihood(self, rows: np.ndarray, codes: Tensor) -> Tensor:
        model = self.decoders.to(codes.device)
        counts = dense(self.values[rows], codes.device)
        shift = model.offsets_of(self.design[rows])
        shares = model.decode(codes + self.effects[rows].to(codes.device), shift).float()
        means = shares * counts.sum(1, keepdim=True)
        return model.arms.likelihood.log_prob(counts, means, model.arms.shape)


class Validation(NamedTuple):
    """Cells that no arm trains on."""

    cells: Cells
    counts: Counts | None

    def loss(self, mixture: Mixture) -> Tensor:
        """Their mean negative evidence bound."""

        def of_chunk(cells: Cells, rows: Tensor) -> Tensor:
            observed = None if self.counts is None else self.counts.observed(rows)
            return mixture.bound(cells, observed)["elbo"]

        rows = torch.arange(self.cells.n_cells)
        return mixture.in_chunks(of_chunk, self.cells, rows, at_once=CELLS_PER_DECODING).mean()
