"""Each method on images, as a run that can be scored while it trains."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from benchmarks import training
from benchmarks.images import features, walks
from benchmarks.images.arms import WIDTHS, GuidedArms, PaperArms
from benchmarks.images.data import Images
from benchmarks.vaes import CascadeVAE, JointVAE
from scvi_cplmix._config import RECIPES
from scvi_cplmix._discovery.evidence import N_CANDIDATES
from scvi_cplmix._discovery.neighbours import nearest_neighbours
from scvi_cplmix._features.cells import Cells
from scvi_cplmix._fitted.progress import Progress
from scvi_cplmix._nn.augmenter import AutoencoderAugmenter, IdentityAugmenter, NeighbourAugmenter
from scvi_cplmix._nn.mixture import Mixture
from scvi_cplmix._train.schedule import Schedule

N_TRAINED_ARMS = 2
"""Decoding pixels is slow, so fewer of the default recipe's arms train than give evidence."""
SECTION_J = replace(RECIPES["paper"], temperature=0.67, batch_size=256, learning_rate=1e-4)


class Run(NamedTuple):
    """A method that is ready to train."""

    stages: Iterator[int]
    """Trains, and yields the number of steps done now and then."""
    infer: Callable[[Tensor], tuple[Tensor, Tensor, Tensor]]
    """From images to categories, and the mean and scale of the continuous code."""
    mixture: Mixture | None = None

    def finished(self) -> Self:
        """The same run, after its last step."""
        list(self.stages)
        return self


def default_recipe(images: Images, n_steps: int, **changes: Any) -> Run:
    """The default recipe, with a convolutional embedding where cells have principal components."""
    embed = features.learned_embedding(images.pixels, images.n_types)
    cells = Cells.plain(embedded := embed(images.pixels), images.pixels)
    recipe, width = replace(RECIPES["default"], **changes), embedded.shape[1]
    neighbours = nearest_neighbours(embedded, N_CANDIDATES)
    found = features.consensus(embedded, neighbours, images.n_types, recipe.n_arms)
    mixture = Mixture(GuidedArms(N_TRAINED_ARMS, images, width), NeighbourAugmenter(width), recipe)
    targets = torch.from_numpy(found.targets[:N_TRAINED_ARMS])
    mixture.initialise(Cells.plain(embedded.cpu()), torch.from_numpy(found.types), targets)
    return _run(mixture, cells, n_steps, embed, neighbours, targets)


def paper_recipe(images: Images, n_steps: int, **changes: Any) -> Run:
    """Section J's settings: λ is 1 for MNIST and 10 for dSprites."""
    recipe = replace(SECTION_J, **{"coupling_weight": 10 if images.are_sprites else 1} | changes)
    arms = PaperArms(recipe.n_arms, images)
    augmenter = AutoencoderAugmenter(images.side**2, WIDTHS, arms.likelihood)
    return _run(Mixture(arms, augmenter, recipe), Cells.plain(images.pixels), n_steps)


def agreeing_recipe(
    images: Images, n_steps: int, kind: type[PaperArms] = PaperArms, **changes: Any
) -> Run:
    """The paper's arms from a random start, with another coupling and real images as copies."""
    own = {"coupling": "balanced_agreement", "coupling_weight": 300, "augmenter": "walk"}
    recipe = replace(SECTION_J, **own | {"learning_rate": 1e-3} | changes)
    embedded = features.learned_embedding(images.pixels, images.n_types)(images.pixels)
    mixture = Mixture(kind(recipe.n_arms, images), IdentityAugmenter(images.side**2), recipe)
    relatives = walks.relatives(embedded, images.n_types)
    return _run(mixture, Cells.plain(images.pixels), n_steps, neighbours=relatives)


def _run(
    mixture: Mixture,
    cells: Cells,
    n_steps: int,
    embed: features.Embed = lambda pixels: pixels,
    neighbours: Tensor | None = None,
    targets: Tensor | None = None,
) -> Run:
    def infer(pixels: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        cells = Cells.plain(embed(pixels), pixels)
        types = mixture.types(cells)
        return types, *mixture.states(cells, types).unbind(-1)

    recipe, progress = mixture.recipe, Progress(steps_planned=n_steps)
    schedule = Schedule(mixture, cells, progress, recipe.batch_size, targets, neighbours)
    schedule.to(cells.type_features.device)
    mixture.to(cells.type_features.device)
    return Run(training.follow(schedule, recipe.learning_rate), infer, mixture)


def joint_vae(images: Images, n_steps: int, **changes: float) -> Run:
    """With its author's settings, but for a state capacity of 3 on digits, where 5 did worse."""
    vae = JointVAE.for_images(images.side, images.n_types, images.n_states)
    if images.are_sprites:
        vae.gamma, vae.state_capacity, vae.type_capacity, vae.ramp = 150.0, 40.0, 1.1, 0.85
    else:
        vae.state_capacity, vae.ramp = 3.0, 0.3
    vars(vae).update(changes)
    return Run(vae.fit(images.pixels, n_steps), vae.infer)


def cascade_vae(images: Images, n_steps: int) -> Run:
    """Its authors' code has no settings for digits. A warm-up or low β lets the state hold them."""
    vae = CascadeVAE.for_images(images.side, images.n_types, images.n_states)
    if not images.are_sprites:
        vae.warmup, vae.low_beta, vae.crowding = 0.0, vae.high_beta, 0.1
    return Run(vae.fit(images.pixels, n_steps), vae.infer)
