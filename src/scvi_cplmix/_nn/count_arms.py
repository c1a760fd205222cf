"""The arms' models of counts: each is a VAE of its own, with an encoder and a decoder of genes."""

import torch
from torch import Tensor, nn
from torch.distributions import Normal
from torch.nn.functional import gelu

from scvi_cplmix._nn.arms import normal
from scvi_cplmix._nn.layers import ArmLinear
from scvi_cplmix._nn.likelihoods import Likelihood

ENCODER_WIDTH = 128
DECODER_WIDTH = 32
"""Wider decoders predicted held-out molecules no better, and their last layer is most of a step."""


class CountArms(nn.Module):
    """q(z|x) and p(x|z) of every arm, in one product. The first axis of each result is the arm.

    Each network is a linear path, which a hidden layer corrects. The hidden layers' outputs start
    at zero, so the arms can start from a linear model of the data.
    """

    def __init__(
        self, n_arms: int, n_genes: int, n_latent: int, likelihood: Likelihood, is_linear: bool
    ):
        super().__init__()
        self.likelihood = likelihood
        self.is_linear = is_linear
        """Whether the mean of q(z|x) stays at the `components` that the arms start from."""
        self.components = nn.Parameter(torch.zeros(n_arms, n_genes, n_latent), not is_linear)
        self.mixing = nn.Parameter(torch.eye(n_latent).repeat(n_arms, 1, 1))
        self.encoder_hidden = ArmLinear(n_arms, n_latent, ENCODER_WIDTH)
        self.encoder_output = ArmLinear(n_arms, ENCODER_WIDTH, 2 * n_latent)
        self.depth_slope = nn.Parameter(torch.full((n_arms, 1, n_latent), -0.3))
        self.log_prior_scale = nn.Parameter(torch.zeros(n_arms, 1, n_latent))
        self.decoder_hidden = ArmLinear(n_arms, n_latent, DECODER_WIDTH)
        self.genes = ArmLinear(n_arms, n_latent + DECODER_WIDTH, n_genes)
        self.log_shape = nn.Parameter(torch.full((n_arms, 1, n_genes), 2.0))
        with torch.no_grad():
            self.encoder_output.weight.zero_()
            self.encoder_output.bias[..., n_latent:] = -1
            self.genes.weight.zero_()

    @property
    def prior(self) -> Normal:
        """p(z)."""
        return normal(torch.zeros_like(self.log_prior_scale), self.log_prior_scale)

    @property
    def shape(self) -> Tensor:
        """The inverse of each gene's dispersion."""
        return self.log_shape.clamp(-6, 8).exp()

    def posterior(self, projected: Tensor, log_depth: Tensor) -> Normal:
        """q(z|x), from the cells on each arm's `components`, and their depth over the usual one."""
        shift, log_scale = self.encoder_output(gelu(self.encoder_hidden(projected))).chunk(2, -1)
        mean = projected if self.is_linear else projected @ self.mixing + shift
        return normal(mean, log_scale + self.depth_slope * log_depth)

    def programmes(self, z: Tensor) -> Tensor:
        """The decoder's last layer but one. The genes' logits are linear in it."""
        return torch.cat([z, gelu(self.decoder_hidden(z))], -1)

    def logits(self, z: Tensor) -> Tensor:
        """The log of each gene's share of the cell, up to a constant."""
        return self.genes(self.programmes(z))
