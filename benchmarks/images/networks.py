"""JointVAE's convolutional networks (Dupont 2018), for flat square images of any size."""

import math
from collections.abc import Callable
from itertools import pairwise

import torch
from torch import Tensor, nn

N_HIDDEN = 256
SMALLEST_MAP = 4


def _channels(side: int) -> list[int]:
    """From the image to the smallest map. Each layer halves the side."""
    n_layers = max(math.ceil(math.log2(side / SMALLEST_MAP)), 2)
    return [1, *[32] * (n_layers - 2), 64, 64]


def _margin(side: int) -> int:
    return (SMALLEST_MAP * 2 ** (len(_channels(side)) - 1) - side) // 2


def encoder(side: int) -> nn.Sequential:
    """From images to `N_HIDDEN` features."""
    channels = _channels(side)
    layers = [nn.Unflatten(1, (1, side, side)), nn.ZeroPad2d(_margin(side))]
    for n_in, n_out in pairwise(channels):
        layers += [nn.Conv2d(n_in, n_out, 4, 2, 1), nn.ReLU()]
    layers += [nn.Flatten(), nn.Linear(channels[-1] * SMALLEST_MAP**2, N_HIDDEN), nn.ReLU()]
    return nn.Sequential(*layers).to(memory_format=torch.channels_last)


def decoder(n_codes: int, side: int) -> nn.Sequential:
    """From codes to the logits of pixels."""
    channels = _channels(side)[::-1]
    layers = [
        nn.Linear(n_codes, N_HIDDEN),
        nn.ReLU(),
        nn.Linear(N_HIDDEN, channels[0] * SMALLEST_MAP**2),
        nn.Unflatten(1, (channels[0], SMALLEST_MAP, SMALLEST_MAP)),
    ]
    for n_in, n_out in pairwise(channels):
        layers += [nn.ReLU(), nn.ConvTranspose2d(n_in, n_out, 4, 2, 1)]
    layers += [nn.ZeroPad2d(-_margin(side)), nn.Flatten()]
    return nn.Sequential(*layers).to(memory_format=torch.channels_last)


class ForEachArm(nn.ModuleList):
    """Networks of one design. An input with no arm axis goes to every arm."""

    def __init__(self, n_arms: int, make: Callable[[], nn.Module]):
        super().__init__(make() for _ in range(n_arms))

    def forward(self, x: Tensor) -> Tensor:
        """Apply each arm's network."""
        inputs = x.expand(len(self), -1, -1)
        return torch.stack([network(own) for network, own in zip(self, inputs, strict=True)])
