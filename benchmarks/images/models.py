"""Image networks for the package's arms, and one interface to every trained method."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.distributions import Distribution

from benchmarks.images.data import Images
from benchmarks.images.features import (
    N_COMPONENTS,
    N_FITTING_IMAGES,
    Embed,
    convolutional_embedding,
    principal_components,
)
from benchmarks.vaes import IMAGE_WIDTHS, BaselineVAE, CascadeVAE, JointVAE, bernoulli
from scvi_cplmix._config import RECIPES
from scvi_cplmix._features.cells import Cells
from scvi_cplmix._fitted.progress import Progress
from scvi_cplmix._nn.arms import Reading
from scvi_cplmix._nn.augmenter import AutoencoderAugmenter, IdentityAugmenter, NeighbourAugmenter
from scvi_cplmix._nn.dense_arms import DenseArms
from scvi_cplmix._nn.layers import arm_layers
from scvi_cplmix._nn.linear_arms import TypeEncoder
from scvi_cplmix._nn.mixture import Mixture
from scvi_cplmix._partition import evidence, partition
from scvi_cplmix._partition.merging import RULE
from scvi_cplmix._partition.neighbours import nearest_neighbours
from scvi_cplmix._train.schedule import Schedule

BASELINE_EPOCHS = 2
"""The baselines' epochs for each of ours, so that they get about as much time."""


class Trained(NamedTuple):
    """A trained method."""

    infer: Callable[[Tensor], tuple[Tensor, Tensor, Tensor]]
    """From images to categories, and the mean and scale of the continuous code."""
    mixture: Mixture | None = None


class PaperArms(DenseArms):
    """The paper's arms for images: a plain softmax, and Bernoulli pixels."""

    def log_types(self, logits: Tensor) -> Tensor:
        """With no sharpening, which the supplement uses only for cells."""
        return logits.log_softmax(-1)

    def likelihood(self, output: Tensor) -> Distribution:
        """Independent pixels."""
        return bernoulli(output)


class GuidedArms(PaperArms):
    """The default recipe's type encoder on an embedding, with state and decoder on pixels."""

    def __init__(self, n_arms: int, n_types: int, n_states: int, n_pixels: int, n_embedded: int):
        super().__init__(n_arms, n_types, n_states, n_pixels, IMAGE_WIDTHS)
        self.encoder, self.state_dropout = (
            arm_layers(n_arms, [n_pixels, *IMAGE_WIDTHS]),
            nn.Identity(),
        )
        self.type_head = TypeEncoder(n_arms, n_embedded, n_types)

    def read(self, type_features: Tensor, state_features: Tensor) -> Reading:
        """q(c|x) from the embedding. The pixels are encoded only if a state is asked for."""
        return Reading(self.type_head(type_features), state_features)

    def state(self, summary: Tensor, c: Tensor) -> Distribution:
        """q(s|c,x). The pixels' error would rule q(c|x), and cut digits by style."""
        return super().state(self.encoder(summary), c.detach())

    def decode(self, c: Tensor, s: Tensor) -> Distribution:
        """p(x|c,s)."""
        return super().decode(c.detach(), s)

    def initialise_types(self, type_features: Tensor, targets: Tensor) -> None:
        """Start the type encoder from each arm's labels."""
        self.type_head.initialise(type_features, targets)


def default_recipe(images: Images, n_epochs: float, n_arms: int = 2, **changes: float) -> Trained:
    """The default recipe, with a convolutional embedding where cells have principal components."""
    # Digits are centred, so where a stroke lies matters. Sprites move, so it does not.
    embed = convolutional_embedding(images.pixels, grid=4 if images.draw is None else 1)
    arms = GuidedArms(n_arms, images.n_types, images.n_states, images.pixels.shape[1], N_COMPONENTS)
    recipe = replace(RECIPES["default"], **changes)
    mixture = Mixture(arms, NeighbourAugmenter(N_COMPONENTS), recipe)
    return _fit(mixture, images, embed, n_epochs)


def paper_recipe(images: Images, n_epochs: float, **changes: Any) -> Trained:
    """Section J's settings: λ is 1 for MNIST and 10 for dSprites."""
    section_j = {"temperature": 0.67, "batch_size": 256, "learning_rate": 1e-4}
    section_j["coupling_weight"] = 1.0 if images.draw is None else 10.0
    recipe, n_pixels = replace(RECIPES["paper"], **section_j | changes), images.pixels.shape[1]
    arms = PaperArms(recipe.n_arms, images.n_types, images.n_states, n_pixels, IMAGE_WIDTHS)
    augmenter = (
        IdentityAugmenter(n_pixels)
        if recipe.augmenter == "walk"
        else AutoencoderAugmenter(n_pixels, IMAGE_WIDTHS, arms.likelihood)
    )
    return _fit(Mixture(arms, augmenter, recipe), images, lambda pixels: pixels, n_epochs)


def agreeing_recipe(images: Images, n_epochs: float, n_arms: int = 2) -> Trained:
    """The paper's arms from a random start, with another coupling and real images as copies."""
    changes = {"coupling": "balanced_agreement", "coupling_weight": 300.0, "augmenter": "walk"}
    return paper_recipe(images, n_epochs, learning_rate=1e-3, n_arms=n_arms, **changes)


def _fit(mixture: Mixture, images: Images, embed: Embed, n_epochs: float) -> Trained:
    def as_cells(pixels: Tensor) -> Cells:
        return Cells.plain(embed(pixels), pixels)

    recipe, cells, targets, neighbours = mixture.recipe, as_cells(images.pixels), None, None
    progress = Progress(steps_planned=math.ceil(n_epochs * len(images.pixels) / recipe.batch_size))
    if recipe.guided:
        neighbours, n_arms = (
            nearest_neighbours(cells.type_features, evidence.N_CANDIDATES),
            mixture.arms.n_arms,
        )
        # Decoding pixels is slow, so fewer arms may train than gave evidence.
        unseen = evidence.left_out(cells.n_cells, recipe.n_arms if n_arms > 1 else 1)
        arms = evidence.gather(
            [cells.type_features] * len(unseen), unseen, neighbours, None, None, 2 * images.n_types
        )
        found = partition.decide(arms, cells.type_features, RULE, images.n_types, images.n_types)
        targets = torch.from_numpy(found.targets[:n_arms])
        mixture.initialise(cells, torch.from_numpy(found.types), targets)
    elif recipe.augmenter == "walk":
        neighbours = nearest_neighbours(
            principal_components(images.pixels[:N_FITTING_IMAGES])(images.pixels)
        )
    Schedule(mixture, cells, progress, recipe.batch_size, targets, neighbours).run(
        recipe.learning_rate
    )

    def infer(pixels: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        cells = as_cells(pixels)
        types = mixture.types(cells)
        return types, *mixture.states(cells, types).unbind(-1)

    return Trained(infer, mixture)


def joint_vae(images: Images, n_epochs: float, capacity: float | None = None) -> Trained:
    """With its author's γ and capacities for each data set."""
    vae = _baseline(JointVAE, images)
    if images.draw is not None:
        vae.gamma, vae.state_capacity, vae.type_capacity, vae.ramp = 150.0, 40.0, 1.1, 0.85
    if capacity is not None:
        vae.state_capacity = vae.type_capacity = capacity
    return Trained(vae.fit(images.pixels, BASELINE_EPOCHS * n_epochs).infer)


def cascade_vae(images: Images, n_epochs: float) -> Trained:
    """With β from 10 to 2."""
    return Trained(
        _baseline(CascadeVAE, images).fit(images.pixels, BASELINE_EPOCHS * n_epochs).infer
    )


def _baseline(kind: type[BaselineVAE], images: Images) -> BaselineVAE:
    return kind(images.pixels.shape[1], images.n_types, images.n_states)
