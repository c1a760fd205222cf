"""Real images as copies: where long random walks on the neighbour graph end."""

import math

import torch
from torch import Tensor
from torch.nn.functional import embedding_bag

from scvi_cplmix._discovery.neighbours import N_WALK_NEIGHBOURS, N_WALK_STEPS, nearest_neighbours

N_NEIGHBOURS = 100
TOLERATED_LOSS = 0.05
ROUNDS_PER_STEP, MAX_ROUNDS = 25, 3000
"""The search for the patterns goes on until the others have had time to fade."""
MAX_STEPS = 1000


def relatives(features: Tensor, n_types: int) -> Tensor:
    """A table of neighbours, on which the schedule's short walks last for :func:`walk_length`."""
    n_images = len(features)
    neighbours = nearest_neighbours(features, min(N_NEIGHBOURS, n_images // (4 * n_types) + 1))
    places = torch.arange(n_images, device=features.device).repeat(N_WALK_NEIGHBOURS, 1).T
    for _ in range(0, walk_length(neighbours, n_types), N_WALK_STEPS):
        places = neighbours[places, torch.randint_like(places, neighbours.shape[1])]
    return places


def walk_length(neighbours: Tensor, n_types: int) -> int:
    """The longest walk that keeps nearly all of the graph's `n_types` most lasting patterns.

    A shorter one would also keep a sprite's angle, and a longer one would mix like digits.
    """
    patterns = torch.randn(len(neighbours), n_types, device=neighbours.device)
    for n_rounds in range(MAX_ROUNDS):
        averaged = embedding_bag(neighbours, patterns.contiguous(), mode="mean")
        patterns, kept = torch.linalg.qr(averaged)
        lost = 1 - float(kept.diagonal().abs().min())
        length = math.ceil(TOLERATED_LOSS / max(lost, TOLERATED_LOSS / MAX_STEPS))
        if n_rounds > ROUNDS_PER_STEP * length:
            break
    return length
