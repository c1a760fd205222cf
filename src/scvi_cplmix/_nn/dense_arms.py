"""The paper's arms: fully connected networks, as in section J of its supplement."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.distributions import Distribution, Normal

from scvi_cplmix._nn.arms import Arms, Reading, normal
from scvi_cplmix._nn.layers import ArmLinear, arm_layers

WIDTHS = (100, 100, 100, 100, 10)


def squared_error(mean: Tensor) -> Normal:
    """The Gaussian whose negative log-density is the squared error, plus a constant."""
    return normal(mean, mean.new_full((), -math.log(2) / 2))


class DenseArms(Arms):
    """An encoder that narrows to a summary for both type and state, and its mirror image."""

    def __init__(
        self,
        n_arms: int,
        n_types: int,
        n_states: int,
        n_features: int,
        widths: Sequence[int] = WIDTHS,
    ):
        super().__init__(n_arms, n_types, n_states)
        self.encoder = nn.Sequential(
            nn.Dropout(0.2), arm_layers(n_arms, [n_features, *widths], batch_norm=True)
        )
        self.type_head = ArmLinear(n_arms, widths[-1], n_types)
        self.state_head = ArmLinear(n_arms, widths[-1] + n_types, 2 * n_states)
        self.state_dropout = nn.Dropout(0.1)
        self.decoder = nn.Sequential(
            arm_layers(n_arms, [n_types + n_states, *reversed(widths)]),
            ArmLinear(n_arms, widths[0], n_features),
        )

    def read(self, type_features: Tensor, state_features: Tensor) -> Reading:
        """q(c|x), and the encoder's last layer."""
        summary = self.encoder(type_features)
        return Reading(self.log_types(self.type_head(summary).float()), summary)

    def log_types(self, logits: Tensor) -> Tensor:
        """Sharpened as the authors do for cells: probabilities are divided by τ = 1/K."""
        return (logits.softmax(-1) * self.n_types).log_softmax(-1)

    def state(self, summary: Tensor, c: Tensor) -> Normal:
        """q(s|c,x)."""
        return normal(*self.state_head(torch.cat([summary, c], -1)).chunk(2, -1))

    def decode(self, c: Tensor, s: Tensor) -> Distribution:
        """p(x|c,s)."""
        return self.likelihood(self.decoder(torch.cat([c, self.state_dropout(s)], -1)))

    def likelihood(self, output: Tensor) -> Distribution:
        """The distribution that the decoder's output stands for."""
        return squared_error(output)
