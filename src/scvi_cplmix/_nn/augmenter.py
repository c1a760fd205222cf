"""Generators of copies that keep a cell's type and redraw the rest."""

from abc import ABC, abstractmethod
from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.distributions import Distribution, Normal

from scvi_cplmix._nn.arms import normal, state_divergence
from scvi_cplmix._nn.dense_arms import WIDTHS, squared_error
from scvi_cplmix._nn.layers import ArmLinear, arm_layers

N_HIDDEN = 192
N_LATENT = 10


class Augmenter(nn.Module, ABC):
    """Turns standard normal noise into copies of cells."""

    def __init__(self, n_noise: int):
        super().__init__()
        self.n_noise = n_noise

    @abstractmethod
    def forward(self, x: Tensor, noise: Tensor) -> Tensor:
        """Copies, ``(n_copies, n_cells, n_features)``, for noise ``(n_copies, ·, n_noise)``."""

    @abstractmethod
    def loss(self, x: Tensor, relative: Tensor) -> dict[str, Tensor]:
        """The terms to minimise, given for each cell another that is likely of its type."""

    @torch.no_grad()
    def sample(self, x: Tensor, n_copies: int) -> Tensor:
        """Independent copies of each cell."""
        return self(x, torch.randn(n_copies, len(x), self.n_noise, device=x.device))


class NeighbourAugmenter(Augmenter):
    """Predicts, from a cell alone, the distribution of the cells a short random walk away.

    What the cell shares with those cells sets the mean. What it does not is drawn anew.
    """

    def __init__(self, n_features: int):
        super().__init__(n_features)
        self.hidden = nn.Sequential(nn.Linear(n_features, N_HIDDEN), nn.ReLU())
        self.output = nn.Linear(n_features + N_HIDDEN, 2 * n_features)
        with torch.no_grad():
            # Until it has learned better, a copy is the cell plus some noise.
            self.output.weight.zero_()[:n_features].fill_diagonal_(0.8)
            self.output.bias.zero_()[n_features:] = -0.7

    def relatives(self, x: Tensor) -> Normal:
        """The distribution of each cell's copies."""
        return normal(*self.output(torch.cat([x, self.hidden(x)], -1)).chunk(2, -1))

    def forward(self, x: Tensor, noise: Tensor) -> Tensor:
        """Draw from :meth:`relatives`."""
        relatives = self.relatives(x)
        return relatives.loc + relatives.scale * noise

    def loss(self, x: Tensor, relative: Tensor) -> dict[str, Tensor]:
        """The negative log-likelihood of the relatives."""
        return {"augmenter_loss": -self.relatives(x).log_prob(relative).sum(-1).mean()}


class AutoencoderAugmenter(Augmenter):
    """The paper's augmenter: a VAE like one arm without a type, which resamples the cell.

    Its `likelihood` must be the arms' own. They reconstruct its copies, and their loss has no
    lower bound on values that their likelihood does not allow.
    """

    def __init__(
        self,
        n_features: int,
        widths: tuple[int, ...] = WIDTHS,
        likelihood: Callable[[Tensor], Distribution] = squared_error,
    ):
        super().__init__(N_LATENT)
        self.likelihood = likelihood
        self.encoder = nn.Sequential(
            arm_layers(1, [n_features, *widths], batch_norm=True),
            ArmLinear(1, widths[-1], 2 * N_LATENT),
        )
        self.decoder = nn.Sequential(
            arm_layers(1, [N_LATENT, *reversed(widths)]), ArmLinear(1, widths[0], n_features)
        )

    def posterior(self, x: Tensor) -> Normal:
        """q(z|x)."""
        return normal(*self.encoder(x).chunk(2, -1))

    def forward(self, x: Tensor, noise: Tensor) -> Tensor:
        """Decode draws from q(z|x)."""
        posterior = self.posterior(x)
        z = posterior.loc + posterior.scale * noise
        return self.likelihood(self.decoder(z.flatten(0, 1))).mean.view(len(noise), *x.shape)

    def loss(self, x: Tensor, relative: Tensor) -> dict[str, Tensor]:
        """The negative evidence bound. No other cell teaches this augmenter."""
        posterior = self.posterior(x)
        decoded = self.likelihood(self.decoder(posterior.rsample()))
        return {
            "augmenter_loss": -decoded.log_prob(x).sum(-1).mean(),
            "augmenter_kl": state_divergence(posterior).sum(-1).mean(),
        }


class IdentityAugmenter(Augmenter):
    """The control: every arm sees the cell itself."""

    def __init__(self, n_features: int):
        super().__init__(1)

    def forward(self, x: Tensor, noise: Tensor) -> Tensor:
        """The cells, once for each copy."""
        return x.expand(len(noise), -1, -1)

    def loss(self, x: Tensor, relative: Tensor) -> dict[str, Tensor]:
        """There is nothing to learn."""
        return {}


AUGMENTERS = {
    "neighbours": NeighbourAugmenter,
    "autoencoder": AutoencoderAugmenter,
    "walk": IdentityAugmenter,  # the schedule draws real cells, and outside training there are none
    "identity": IdentityAugmenter,
}
