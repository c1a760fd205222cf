"""How probable the counts of each cell are under the arms."""

import math

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor
from torch.distributions import kl_divergence

from scvi_cplmix._analysis.per_cell import per_cell, per_chunk
from scvi_cplmix._config import whole_number
from scvi_cplmix._features.cells import Cells
from scvi_cplmix._features.reader import CellReader
from scvi_cplmix._fitted.count_model import CELLS_PER_DECODING, CountModel
from scvi_cplmix._fitted.fitted import Fitted
from scvi_cplmix._messages import InputError
from scvi_cplmix._seeding import seeded


def loss_term(fitted: Fitted, reader: CellReader, indices: ArrayLike | None, name: str) -> Tensor:
    """Each cell's ``"reconstruction_loss"``, or with the divergence its negative ``"elbo"``.

    It is the arms' mean. Without a model of counts, it is that of the Gaussian arms' features.
    """
    model = fitted.projection
    reader.require_model_genes("A bound")
    if not isinstance(model, CountModel):
        with seeded(0, fitted.device):
            values = per_cell(
                fitted, reader, indices, lambda x: [fitted.mixture.loss_terms(x, name)]
            )
        return torch.from_numpy(values[1][0])

    def infer(rows: np.ndarray, cells: Cells, counts: Tensor) -> list[Tensor]:
        posterior = model.posterior(counts, reader.missing)
        loss = -_log_likelihood(model, reader, rows, counts, posterior.sample())
        if name == "elbo":
            loss += kl_divergence(posterior, model.arms.prior).sum(-1)
        return [loss.mean(0)]

    with seeded(0), torch.no_grad():
        values = per_chunk(fitted, reader.in_chunks_of(CELLS_PER_DECODING), indices, infer)
    return torch.from_numpy(values[1][0])


def marginal(
    fitted: Fitted, reader: CellReader, indices: ArrayLike | None, n_samples: int
) -> Tensor:
    """Each cell's log p(x) under the mixture of the arms, by importance sampling from q(z|x)."""
    model = fitted.count_model("`get_marginal_ll`")
    reader.require_model_genes("`get_marginal_ll`")
    n_draws = math.ceil(whole_number("n_mc_samples", n_samples, 1) / fitted.settings.n_arms)

    def infer(rows: np.ndarray, cells: Cells, counts: Tensor) -> list[Tensor]:
        posterior, weights = model.posterior(counts, reader.missing), []
        for _ in range(n_draws):
            z = posterior.sample()
            odds = (model.arms.prior.log_prob(z) - posterior.log_prob(z)).sum(-1)
            weights.append(_log_likelihood(model, reader, rows, counts, z) + odds)
        every = torch.cat(weights)
        return [every.logsumexp(0) - math.log(len(every))]

    with seeded(0), torch.no_grad():
        values = per_chunk(fitted, reader.in_chunks_of(CELLS_PER_DECODING), indices, infer)
    return torch.from_numpy(values[1][0])


def _log_likelihood(
    model: CountModel, reader: CellReader, rows: np.ndarray, counts: Tensor, z: Tensor
) -> Tensor:
    """Arms by cells: log p(x|z) of the genes that the data have, given their total."""
    genes = slice(None) if reader.missing is None else ~reader.missing
    counts = counts.cpu()[:, genes]
    shares = model.shares(z, model.offsets_of(reader.layout.design.known[rows]))[..., genes]
    means = shares * (counts.sum(1, keepdim=True) / shares.sum(-1, keepdim=True))
    return model.arms.likelihood.log_prob(counts, means, model.arms.shape[..., genes])


def mean_of(values: Tensor) -> Tensor:
    """Over the cells that have counts."""
    if values.isnan().all():
        raise InputError(
            "None of the chosen cells has counts. For `validation_indices`, train with a "
            "`train_size` below 1."
        )
    return values.nanmean()
