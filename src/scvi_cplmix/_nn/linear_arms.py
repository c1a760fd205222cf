"""The default arms: a network reads the type, and the state moves a cell linearly within it."""

import torch
from torch import Tensor, nn
from torch.distributions import Normal
from torch.nn.functional import normalize

from scvi_cplmix._features.cells import Cells, group_means
from scvi_cplmix._nn.arms import Arms, Reading, normal
from scvi_cplmix._nn.layers import ArmLinear, arm_layers

N_HIDDEN = 128
MIN_NOISE_VARIANCE = 1e-3


class TypeEncoder(nn.Module):
    """q(c|x) from the direction of x: a linear discriminant, which a hidden layer corrects."""

    def __init__(self, n_arms: int, n_features: int, n_slots: int):
        super().__init__()
        self.hidden = arm_layers(n_arms, [n_features, N_HIDDEN])
        self.logits = ArmLinear(n_arms, n_features + N_HIDDEN, n_slots)

    def forward(self, type_features: Tensor, n_types: int) -> Tensor:
        """Log-probabilities of the first `n_types` types."""
        direction = _direction(type_features)
        hidden = self.hidden(direction)
        both = torch.cat([direction.expand(len(hidden), -1, -1), hidden], -1)
        return self.logits(both, n_types).float().log_softmax(-1)

    @torch.no_grad()
    def initialise(self, type_features: Tensor, labels: Tensor) -> None:
        """Start from the linear discriminant of `labels`."""
        direction, sizes = _direction(type_features), labels.bincount()
        centres = group_means(direction, labels, len(sizes))
        within = (direction - centres[labels]).T.cov(correction=0)
        n_features = direction.shape[1]
        ridge = (within.trace() / n_features + 0.01) * torch.eye(n_features)
        weight = torch.linalg.solve(within + ridge, centres.T)
        self.logits.weight.zero_()[:, :n_features, : len(sizes)] = weight
        self.logits.bias[..., : len(sizes)] = (sizes / len(labels)).log() - (
            centres.T * weight
        ).sum(0) / 2


def _direction(type_features: Tensor) -> Tensor:
    # Shallow cells lie nearer the origin, so length says more about depth than about type.
    return normalize(type_features, dim=-1) * type_features.shape[-1] ** 0.5


class LinearArms(Arms):
    """Arms in which each type is a factor analyser: its own mean, state axes and noise."""

    def __init__(self, n_arms: int, n_slots: int, n_states: int, n_features: int):
        super().__init__(n_arms, n_slots, n_states)
        self.type_encoder = TypeEncoder(n_arms, n_features, n_slots)

        def per_type(*shape: int) -> nn.Parameter:
            return nn.Parameter(torch.zeros(n_arms, n_slots, *shape))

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
        return Reading(self.type_encoder(type_features, self.n_types), state_features)

    def state(self, summary: Tensor, c: Tensor) -> Normal:
        """q(s|c,x): a linear map of x for each type."""
        used = slice(self.n_types)
        under_each_type = summary @ self.state_weight[:, used].flatten(1, 2).mT
        mean = (c[..., None] * under_each_type.unflatten(-1, (-1, self.n_states))).sum(-2)
        return normal(mean + c @ self.state_bias[:, used], c @ self.log_state_scale[:, used])

    def decode(self, c: Tensor, s: Tensor) -> Normal:
        """p(x|c,s): the type's centre, moved along the type's axes."""
        used = slice(self.n_types)
        moved = (c[..., None] * s[..., None, :]).flatten(-2) @ self.loadings[:, used].flatten(1, 2)
        return normal(c @ self.centre[:, used] + moved, c @ self.log_noise[:, used])

    @torch.no_grad()
    def initialise(self, cells: Cells, labels: Tensor) -> None:
        """Start each type at its probabilistic PCA, which a rare type would be slow to learn."""
        super().initialise(cells, labels)
        self.type_encoder.initialise(cells.type_features, labels)
        self.initialise_states(cells, labels, torch.tensor(0.0))

    @torch.no_grad()
    def initialise_states(self, cells: Cells, labels: Tensor, unshared: Tensor) -> None:
        """Probabilistic PCA of each type, along the axes whose variance most exceeds `unshared`."""
        n_axes = min(self.n_states, cells.state_features.shape[1] - 1)
        for k in range(self.n_types):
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
