"""MNIST, and dSprites from the official file or from our own renderer."""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from scvi_cplmix._seeding import CPU

MNIST_URL = "https://storage.googleapis.com/tensorflow/tf-keras-datasets/mnist.npz"
MNIST_SHA256 = "731c5ac602752760c8e48fbffcf8c3b850d9dc2a2aedcf2cc48468fc17b673d1"
DSPRITES_PATTERN = "dsprites*.npz"
FACTOR_SIZES = (3, 6, 40, 32, 32)
"""Shapes, scales, orientations, and positions across and down."""
N_SPRITES = 30_000

Draw = Callable[[Tensor], Tensor]
"""From rows of factor indices to flat images."""


class Images(NamedTuple):
    """Flat images from 0 to 1, with labels for scoring."""

    pixels: Tensor
    labels: Tensor
    n_states: int
    draw: Draw | None = None

    @property
    def n_types(self) -> int:
        """The number of digits or shapes."""
        return int(self.labels.max()) + 1

    @property
    def side(self) -> int:
        """The width of an image."""
        return round(self.pixels.shape[1] ** 0.5)

    @property
    def are_sprites(self) -> bool:
        """Whether the images follow from known factors."""
        return self.draw is not None

    def head(self, n_images: int | None) -> "Images":
        """The first images."""
        return self._replace(pixels=self.pixels[:n_images], labels=self.labels[:n_images])


def load(name: str, folder: Path, device: torch.device = CPU) -> Images:
    """``"mnist"``, or dSprites under the name that :func:`source_name` gives it."""
    if name == "mnist":
        return _mnist(folder / "mnist.npz", device)

    def rendered(factors: Tensor) -> Tensor:
        return render(factors.to(device))

    is_rendered = name == "dsprites_rendered"
    draw = rendered if is_rendered else _official(next(folder.glob(DSPRITES_PATTERN)), device)
    factors = random_factors(N_SPRITES, torch.Generator().manual_seed(0))
    return Images(torch.cat([draw(part) for part in factors.split(1000)]), factors[:, 0], 6, draw)


def source_name(name: str, folder: Path) -> str:
    """The name in results, which says when sprites come from our renderer."""
    is_rendered = name == "dsprites" and not any(folder.glob(DSPRITES_PATTERN))
    return "dsprites_rendered" if is_rendered else name


def _mnist(path: Path, device: torch.device) -> Images:
    if not path.exists():
        torch.hub.download_url_to_file(MNIST_URL, str(path), MNIST_SHA256)
    with np.load(path) as arrays:
        pixels, labels = (np.concatenate([arrays[f"{x}_train"], arrays[f"{x}_test"]]) for x in "xy")
    flat = torch.from_numpy(pixels).to(device).flatten(1) / 255
    return Images(flat, torch.from_numpy(labels).long(), 10)


def _official(path: Path, device: torch.device) -> Draw:
    with np.load(path) as arrays:
        pixels = torch.from_numpy(arrays["imgs"]).view(*FACTOR_SIZES, -1)
    return lambda factors: pixels[tuple(factors.T)].to(device).float()


def random_factors(n_images: int, generator: torch.Generator) -> Tensor:
    """Uniform draws from the factor grid."""
    return torch.stack(
        [torch.randint(n, (n_images,), generator=generator) for n in FACTOR_SIZES], 1
    )


def render(factors: Tensor) -> Tensor:
    """Binary 64 × 64 images of a square, an ellipse or a heart, on the grid of dSprites."""
    shape, scale, turn, across, down = factors.T[..., None, None]
    radius, angle = 12 * (0.5 + scale / 10), turn * 2 * torch.pi / 39
    grid = torch.arange(64, device=factors.device) + 0.5
    x, y = (grid - 16 - across * 32 / 31) / radius, (grid[:, None] - 16 - down * 32 / 31) / radius
    u, v = x * angle.cos() + y * angle.sin(), y * angle.cos() - x * angle.sin()
    square = torch.maximum(u.abs(), v.abs()) <= 0.9
    ellipse = (u / 1.15).square() + (v / 0.65).square() <= 1
    u, v = 1.25 * u, 0.25 - 1.25 * v
    heart = (u.square() + v.square() - 1) ** 3 <= u.square() * v**3
    return (
        torch.where(shape == 0, square, torch.where(shape == 1, ellipse, heart)).flatten(1).float()
    )
