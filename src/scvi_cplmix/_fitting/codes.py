"""After the arms have learned: the axes that their codes share, and the ways back to genes."""

import torch
from torch import Tensor

from scvi_cplmix._data.matrix import CELLS_PER_CHUNK
from scvi_cplmix._fitted.count_model import CountModel

ABUNDANCE_POWER = 0.25
"""A gene weighs as this power of its share. At 0.5 the most abundant would decide alone."""
WHITENING = 0.25
"""Each axis is divided by this power of its spread, so that weak ones count."""


@torch.no_grad()
def align(model: CountModel, counts: Tensor) -> Tensor:
    """Find the axes of the codes, and the ways back to genes. Returns each arm's z of the cells."""
    arms, chunks = model.arms, counts.split(CELLS_PER_CHUNK)
    z = torch.cat([model.posterior(chunk).loc for chunk in chunks], 1)
    programmes = arms.programmes(z)
    usual = programmes.mean(1, keepdim=True)
    centred = (programmes - usual).transpose(0, 1).flatten(1)
    root = _root(centred.T @ centred / len(centred))
    # A constant in the logits means nothing, so a typical molecule is held still.
    weights = arms.genes.weight - (arms.genes.weight @ model.count_share)[..., None]
    width = model.n_features
    to_code = torch.eye(programmes.shape[-1], width).expand(len(weights), -1, -1)
    if not arms.is_linear:
        decoded = _on_main_axes(weights * model.count_share**ABUNDANCE_POWER, root, width)
        both = torch.cat([_whitened(part, root) for part in (decoded, to_code)], -1)
        to_code = _on_main_axes(both, root, width)
    model.to_code = _whitened(to_code, root, power=0)
    model.code_origin = usual @ model.to_code

    codes = model.codes(z).mean(0)
    model.usual_z = z.mean(1, keepdim=True)
    model.from_code = regressed(codes, codes.T @ z)
    model.logit_readout = regressed(codes, codes.T @ centred @ _mean_arm(weights))
    moments = sum(
        part.T.to(chunk) @ model.expression(chunk)
        for part, chunk in zip(codes.split(CELLS_PER_CHUNK), chunks, strict=True)
    )
    model.readout = regressed(codes, moments.cpu())  # type: ignore[union-attr]
    return z


def regressed(codes: Tensor, moments: Tensor) -> Tensor:
    """The slopes of some values on centred codes, from the sums of their products."""
    gram = codes.T @ codes + 1e-4 * len(codes) * torch.eye(codes.shape[1])
    return torch.linalg.solve(gram, moments)


def _root(covariance: Tensor) -> Tensor:
    """A few rows that stand for all cells, since their products are the `covariance`."""
    variances, directions = torch.linalg.eigh(covariance.double())
    return (directions * variances.clamp_min(0).sqrt()).T.float()


def _mean_arm(maps: Tensor) -> Tensor:
    """One map from all arms' programmes, side by side, to the mean of their results."""
    return maps.flatten(0, 1) / len(maps)


def _on_main_axes(maps: Tensor, root: Tensor, n_axes: int) -> Tensor:
    """The arms' `maps`, onto the axes along which their mean result varies most."""
    axes = torch.linalg.svd(root @ _mean_arm(maps), full_matrices=False).Vh
    return maps @ axes[:n_axes].T


def _whitened(maps: Tensor, root: Tensor, power: float = WHITENING) -> Tensor:
    """The arms' `maps`, rescaled so that their mean result has a mean variance of 1."""
    spread = (root @ _mean_arm(maps)).norm(dim=0)
    weight = spread.clamp_min(1e-3 * spread.max() + 1e-9) ** -power
    return maps * weight / (spread * weight).square().mean().sqrt().clamp_min(1e-6)
