"""The type encoder's first layers, learned from unlabelled images before the arms train."""

from collections.abc import Callable

import torch
from sklearn.cluster import MiniBatchKMeans
from torch import Tensor
from torch.nn.functional import adaptive_avg_pool2d, conv2d, normalize, unfold

from benchmarks.images.geometry import square
from scvi_cplmix._config import COMPONENT_RULE
from scvi_cplmix._discovery import evidence, partition
from scvi_cplmix._discovery.neighbours import nearest_neighbours
from scvi_cplmix._discovery.partition import Partition

N_COMPONENTS = 100
WHITENING = 0.4
N_FILTERS = 64
PATCH = 7
GRIDS = (1, 2, 4)
N_FITTING_IMAGES = 10_000
PIXELS_PER_CHUNK = 2**16

Embed = Callable[[Tensor], Tensor]


def principal_components(sample: Tensor, n_components: int, whitening: float = 0) -> Embed:
    """A map to the leading components of `sample`, with a mean variance of 1."""
    mean = sample.mean(0)
    _, spread, axes = torch.svd_lowrank(sample - mean, min(2 * n_components, *sample.shape), 4)
    spread = spread[:n_components].clamp_min(1e-3 * spread[0]) / len(sample) ** 0.5
    axes = axes[:, :n_components] / spread**whitening
    axes /= (spread ** (1 - whitening)).square().mean().sqrt()
    return lambda rows: rows @ axes - mean @ axes


def consensus(features: Tensor, neighbours: Tensor, n_types: int, n_arms: int) -> Partition:
    """The types on which arms agree that each cluster some of the images."""
    features, unseen = features.cpu(), evidence.left_out(len(features), n_arms)
    arms = evidence.gather(
        [features] * n_arms, unseen, neighbours.cpu(), COMPONENT_RULE, None, None, 2 * n_types
    )
    return partition.decide(arms, features, COMPONENT_RULE, n_types, n_types)


def learned_embedding(pixels: Tensor, n_types: int) -> Embed:
    """The responses of learned filters, pooled on the grid with which the arms agree best.

    A fine grid keeps where a stroke lies, and a coarse one forgets it.
    """
    sample, filters = pixels[:N_FITTING_IMAGES], _filters(pixels)
    maps, trials = _responses(sample, filters), []
    for grid in GRIDS:
        pooled = _pooled(maps, grid)
        components = principal_components(pooled, N_COMPONENTS, WHITENING)
        features = components(pooled)
        neighbours = nearest_neighbours(features, evidence.N_CANDIDATES)
        agreement = consensus(features, neighbours, n_types, evidence.N_FOLDS).repeats.mean()
        trials.append((agreement, grid, components))
    _, grid, components = max(trials)
    return lambda images: components(_pooled(_responses(images, filters), grid))


def _filters(pixels: Tensor) -> Tensor:
    """The k-means centres of patches (Coates et al. 2011)."""
    patches = unfold(square(pixels[:500])[:, None], PATCH, stride=2).mT.flatten(0, 1)
    patches = patches - patches.mean(1, keepdim=True)
    patches = normalize(patches[patches.std(1) > 0.2], dim=1).cpu().numpy()
    centres = MiniBatchKMeans(N_FILTERS, random_state=0).fit(patches).cluster_centers_
    filters = normalize(torch.from_numpy(centres), dim=1).view(-1, 1, PATCH, PATCH)
    return filters.to(pixels.device, memory_format=torch.channels_last)


def _responses(pixels: Tensor, filters: Tensor) -> Tensor:
    """Each place keeps its strongest responses, and they are averaged on the finest grid."""
    grid = max(GRIDS)
    result = pixels.new_empty(len(pixels), len(filters), grid, grid)
    chunk = max(PIXELS_PER_CHUNK // pixels.shape[1], 1) * (64 if pixels.is_cuda else 1)
    for part, out in zip(pixels.split(chunk), result.split(chunk), strict=True):
        maps = conv2d(square(part)[:, None], filters, padding=PATCH // 2)
        out[:] = adaptive_avg_pool2d(maps.sub_(maps.amax(1, keepdim=True) / 2).relu_(), grid)
    return result


def _pooled(maps: Tensor, grid: int) -> Tensor:
    return normalize(adaptive_avg_pool2d(maps, grid).flatten(1).sqrt(), dim=1)
