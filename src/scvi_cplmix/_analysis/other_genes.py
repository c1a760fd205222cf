"""Denoises genes that the arms do not read, by a Poisson regression on the cells' codes."""

from typing import NamedTuple

import numpy as np
import torch
from scipy import sparse
from torch import Tensor

from scvi_cplmix._config import MIN_CELLS
from scvi_cplmix._features.dense import dense
from scvi_cplmix._features.reader import CellReader
from scvi_cplmix._fitted.count_model import CountModel
from scvi_cplmix._messages import InputError

MAX_CELLS = 10_000
GENES_PER_FIT = 1000
N_ITERATIONS = 60
LARGEST_LOG_SHARE = 3.0


class OtherGenes(NamedTuple):
    """Each gene's log counts, per count in the model's genes, are linear in code and design."""

    weight: Tensor
    bias: Tensor

    @classmethod
    def fit(
        cls, model: CountModel, reader: CellReader, columns: np.ndarray, batches: list[int] | None
    ) -> "OtherGenes":
        """On a sample of the reader's cells, for some columns of its genes."""
        _require_enough(reader, batches)
        rows, codes, depth = [], [], []
        for filled, counts in reader.count_chunks(reader.dataset.sample_rows(MAX_CELLS)):
            rows.append(filled)
            codes.append(model.features(counts, reader.missing))
            depth.append(model.depth(counts, reader.missing).cpu()[:, None])
        sampled = np.concatenate(rows)
        design = reader.layout.design.known[sampled]
        inputs = torch.cat([torch.cat(codes), dense(design)], 1)
        # The prior: these genes follow each axis about as strongly as the model's own.
        own = torch.cat([model.logit_readout, model.offsets])
        spread = own.square().mean(1).sqrt().clamp_min(0.01)
        chunks = [chunk[:, columns] for _, chunk in reader.dataset.all_genes(sampled)]
        wanted = sparse.vstack(chunks, format="csc")
        parts = [
            _regress(inputs, spread, torch.cat(depth), dense(wanted[:, k : k + GENES_PER_FIT]))
            for k in range(0, len(columns), GENES_PER_FIT)
        ]
        return cls(*(torch.cat(part, -1) for part in zip(*parts, strict=True)))

    def shares(self, codes: Tensor, design: sparse.csr_array) -> Tensor:
        """Each gene's expected counts, over the cell's total in the model's genes."""
        logits = torch.cat([codes, dense(design)], 1) @ self.weight + self.bias
        return logits.clamp_max(LARGEST_LOG_SHARE).exp()


def _require_enough(reader: CellReader, batches: list[int] | None) -> None:
    sizes = [reader.dataset.n_cells, *reader.layout.design.known.sum(0)[batches or []]]
    if min(sizes) < MIN_CELLS:
        raise InputError(
            f"Genes that the model does not read are fitted to data with at least {MIN_CELLS} "
            "cells, also in each `transform_batch`. Pass more, and choose some with `indices`."
        )


def _regress(
    inputs: Tensor, spread: Tensor, depth: Tensor, counts: Tensor
) -> tuple[Tensor, Tensor]:
    """The most probable weights of all genes at once, under a normal prior with this `spread`."""
    totals = counts.sum(0) + 0.1
    centre = (inputs * depth).sum(0) / depth.sum()
    centred = inputs - centre
    start = (totals / depth.sum()).log()
    # In these units the curvature starts near 1 for every weight, so one step size suits all.
    variance = (centred.square() * depth).sum(0) / depth.sum()
    unit = (variance[:, None] * totals + spread[:, None] ** -2).rsqrt()
    weight = torch.zeros_like(unit, requires_grad=True)
    bias = torch.zeros_like(totals, requires_grad=True)
    optimizer = torch.optim.LBFGS(
        [weight, bias], max_iter=N_ITERATIONS, history_size=10, line_search_fn="strong_wolfe"
    )

    def loss() -> Tensor:
        optimizer.zero_grad()
        change = centred @ (weight * unit) + bias * totals.rsqrt()
        means = depth * (start + change).clamp_max(LARGEST_LOG_SHARE).exp()
        value = (means - counts * change.clamp_max(LARGEST_LOG_SHARE - start)).sum(0).double().sum()
        value = value + (weight * unit / spread[:, None]).square().sum() / 2
        value.backward()
        return value

    with torch.enable_grad():
        optimizer.step(loss)
    slopes = weight.detach() * unit
    return slopes, start + bias.detach() * totals.rsqrt() - centre @ slopes
