"""The pose of an image's ink, as section F of the supplement defines it."""

import torch
from torch import Tensor
from torch.nn.functional import affine_grid, grid_sample

INK = 0.5


def square(pixels: Tensor) -> Tensor:
    """Flat images, as rows by columns."""
    side = round(pixels.shape[1] ** 0.5)
    return pixels.view(-1, side, side)


def _moments(pixels: Tensor) -> tuple[Tensor, Tensor]:
    """The centre of mass and the covariance of the ink, with the image spanning −1 to 1."""
    side = square(pixels).shape[1]
    axis = (torch.arange(side) + 0.5) * 2 / side - 1
    points = torch.cartesian_prod(axis, axis).flip(1)
    mass = pixels / pixels.sum(1, keepdim=True)
    centre = mass @ points
    second = (mass @ (points[:, :, None] * points[:, None]).flatten(1)).view(-1, 2, 2)
    return centre, second - centre[:, :, None] * centre[:, None]


def angles(pixels: Tensor) -> Tensor:
    """The angle from the vertical to the principal axis of inertia, in [−π/2, π/2)."""
    inertia = _moments(pixels)[1]
    return torch.atan2(2 * inertia[:, 0, 1], inertia[:, 1, 1] - inertia[:, 0, 0]) / 2


def upright(pixels: Tensor) -> Tensor:
    """The images, centred, and turned so that their principal axis is vertical."""
    angle, images = angles(pixels), square(pixels)[:, None]
    turn = torch.stack([angle.cos(), angle.sin(), -angle.sin(), angle.cos()], 1)
    transform = torch.cat([turn.view(-1, 2, 2), _moments(pixels)[0][:, :, None]], 2)
    grid = affine_grid(transform, list(images.shape), align_corners=False)
    return grid_sample(images, grid, align_corners=False).flatten(1)


def widths(pixels: Tensor) -> Tensor:
    """The share of columns that hold ink once the image is upright."""
    return (square(upright(pixels)) > INK).any(1).float().mean(1)
