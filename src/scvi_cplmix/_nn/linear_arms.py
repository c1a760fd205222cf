"""The default arms: a network reads the type, and the state moves a cell linearly within it."""

import torch
from torch import Tensor, nn
from torch.distributions import Normal

from scvi_cplmix._discovery.discriminant import direction, linear_discriminant
from scvi_cplmix._features.cells import Cells
from scvi_cplmix._nn.arms import Arms, Reading, normal
from scvi_cplmix._nn.layers import ArmLinear, arm_layers

N_HIDDEN = 128
MIN_NOISE_VARIANCE = 1e-3


class TypeEncoder(nn.Module):
    """q(c|x) from the direction of x: a linear discriminant, which a hidden layer corrects."""

    def __init__(self, n_arms: int, n_features: int, n_types: int):
        super().__init__()
        self.hidden = arm_layers(n_arms, [n_features, N_HIDDEN])
        self.logits = ArmLinear(n_arms, n_features + N_HIDDEN, n_types)

    def forward(self, type_features: Tensor) -> Tensor:
        """Log-probabilities of the types."""
        directions = direction(type_features)
        hidden = self.hidden(directions)
        both = torch.cat([directions.expand(len(hidden), -1, -1), hidden], -1)
        return self.logits(both).float().log_softmax(-1)

    @torch.no_grad()
    def initialise(self, type_features: Tensor, targets: Tensor) -> None:
        """Start each arm from the linear discriminant of its own `targets`."""
        directions, n_types = direction(type_features), self.logits.bias.shape[-1]
        self.logits.weight.zero_()
        for weight, bias, labels in zip(self.logits.weight, self.logits.bias, targets, strict=True):
            seen = labels >= 0
            weight[: directions.shape[1]], bias[0] = linear_discriminant(
                directions[seen], labels[seen], n_types
            )

    @torch.no_grad()
    def start_from(self, weight: Tensor, bias: Tensor) -> None:
        """Take over a linear classifier for each arm."""
        self.logits.weight[:, : weight.shape[1]] = weight
        self.logits.bias[:] = bias


class LinearArms(Arms):
    """Arms in which each type is a factor analyser: its own mean, state axes and noise."""

    def __init__(
        self, n_arms: int, n_types: int, n_states: int, n_type_features: int, n_features: int
    ):
        super().__init__(n_arms, n_types, n_states)
        self.type_encoder = TypeEncoder(n_arms, n_type_features, n_types)

        def per_type(*shape: int) -> nn.Parameter:
            return nn.Parameter(torch.zeros(n_arms, n_types, *shape))

        self.state_weight = per_type(n_states, n_features)
        self.state_bias = per_type(n_states)
        self.log_state_scale = per_type(n_states)
        self.centre = per_type(n_features)
        self.loadings = per_type(n_states, n_features)
        self.log_noise = per_type(1)

    def state_parameters(self) -> list[nn.Parameter]:
        """All but the type encoder's."""
        return list(self.parameters(recurse=False))

    def read(self, type_features: Tensor, state_features: Tensor) -> Reading:
        """q(c|x) from `type_features`; the state is read from `state_features` as it is."""
        return Reading(self.type_encoder(type_features), state_features)

    def state(self, summary: Tensor, c: Tensor) -> Normal:
        """q(s|c,x): a linear map of x for each type."""
        under_each_type = summary @ self.state_weight.flatten(1, 2).mT
        mean = (c[..., None] * under_each_type.unflatten(-1, (-1, self.n_states))).sum(-2)
        return normal(mean + c @ self.state_bias, c @ self.log_state_scale)

    def decode(self, c: Tensor, s: Tensor) -> Normal:
        """The type's centre, moved along the type's axes. A decoder may turn it into counts."""
        moved = (c[..., None] * s[..., None, :]).flatten(-2) @ self.loadings.flatten(1, 2)
        return normal(c @ self.centre + moved, c @ self.log_noise)

    def first_state(self, cells: Cells, types: Tensor) -> Normal:
        """At one cost for any number of types."""
        weight = self.state_weight[0].index_select(0, types)
        mean = (cells.state_features[:, None] @ weight.mT)[:, 0] + self.state_bias[0, types]
        return normal(mean, self.log_state_scale[0, types])

    def first_mean(self, types: Tensor, states: Tensor) -> Tensor:
        """At one cost for any number of types."""
        moved = states[:, None] @ self.loadings[0].index_select(0, types)
        return self.centre[0].index_select(0, types) + moved[:, 0]

    def initialise_types(self, type_features: Tensor, targets: Tensor) -> None:
        """From linear discriminants, which a rare type would be slow to learn."""
        self.type_encoder.initialise(type_features, targets)

    @torch.no_grad()
    def initialise_states(self, cells: Cells, labels: Tensor, unshared: Tensor | float = 0) -> None:
        """Probabilistic PCA of each type, along the axes whose variance most exceeds `unshared`."""
        n_axes = min(self.n_states, cells.state_features.shape[1] - 1)
        for k in labels.unique():
            members = cells.state_features[labels == k]
            centre, covariance = members.mean(0), members.T.cov(correction=0)
            axes = torch.linalg.eigh(covariance - unshared)[1].flip(1).T
            variances = (axes @ covariance * axes).sum(1)
            # Axes that are fitted to few cells take more than their share of the noise.
            noise = variances[min(n_axes, len(members) // 10) :].mean() + MIN_NOISE_VARIANCE
            total = variances[:n_axes, None].clamp_min(1.01 * noise)
            loadings = axes[:n_axes] * (total - noise).sqrt()
            self.centre[:, k] = centre
            self.log_noise[:, k] = noise.log() / 2
            self.loadings[:, k, :n_axes] = loadings
            self.state_weight[:, k, :n_axes] = loadings / total
            self.state_bias[:, k, :n_axes] = -(loadings / total) @ centre
            self.log_state_scale[:, k, :n_axes] = (noise / total[:, 0]).log() / 2
