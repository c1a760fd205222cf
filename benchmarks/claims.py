"""One test and one figure for each claim of the supplement. The figures are printed as well."""

from argparse import Namespace

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import torch
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from sklearn.linear_model import LinearRegression, LogisticRegression
from sklearn.metrics.cluster import contingency_matrix
from sklearn.mixture import GaussianMixture
from torch import Tensor

from benchmarks.images import data, geometry, models
from benchmarks.metrics import score_partition
from benchmarks.runner import Job
from benchmarks.suite import Task
from scvi_cplmix import pl
from scvi_cplmix._config import RECIPES
from scvi_cplmix._nn.augmenter import NeighbourAugmenter
from scvi_cplmix._nn.mixture import Mixture
from scvi_cplmix._partition.neighbours import nearest_neighbours, random_walk
from scvi_cplmix._seeding import seeded
from scvi_cplmix.pl._augmenter import same_type_partners

PRIORS = {"uniform": [0.25] * 4, "skewed": [0.7, 0.15, 0.1, 0.05]}
ARM_COUNTS = (1, 2, 3, 5, 10)
Finding = tuple[Figure, pd.DataFrame]


def _figure(n_panels: int) -> tuple[Figure, list[Axes]]:
    return plt.subplots(1, n_panels, figsize=(4 * n_panels, 3.4), layout="constrained")


def posterior_of_copies(copies: Tensor, centres: Tensor, prior: Tensor) -> Tensor:
    """Log p(c | all copies) in a unit Gaussian mixture, if the copies are independent given c."""
    evidence = -torch.cdist(copies, centres[None]).square().sum(0) / 2
    return (evidence + prior.log()).log_softmax(-1)


def _taught(x: Tensor, n_steps: int = 500) -> NeighbourAugmenter:
    augmenter, neighbours = NeighbourAugmenter(x.shape[1]), nearest_neighbours(x)
    optimizer = torch.optim.Adam(augmenter.parameters(), 3e-3)
    for rows in torch.randint(len(x), (n_steps, 256)):
        optimizer.zero_grad()
        augmenter.loss(x[rows], x[random_walk(neighbours, rows)])["augmenter_loss"].backward()
        optimizer.step()
    return augmenter


def arms_and_confidence(options: Namespace) -> Finding:
    """A: more arms, more confidence in the true category. The densities are known exactly."""
    figure, axes = _figure(2)
    centres, rows = 2 * torch.eye(4, 10), []
    for (name, shares), ax in zip(PRIORS.items(), axes, strict=True):
        prior = torch.tensor(shares)
        truth = prior.multinomial(10_000, replacement=True)
        x = centres[truth] + torch.randn(len(truth), 10)
        most = max(ARM_COUNTS)
        sources = {
            "independent": centres[truth] + torch.randn(most, *x.shape),
            "learned": _taught(x).sample(x, most),
            "identity": x.expand(most, -1, -1),
        }
        for source, copies in sources.items():
            for n_arms in ARM_COUNTS:
                log_p = posterior_of_copies(copies[:n_arms], centres, prior)
                confidence = float(log_p[range(len(x)), truth].mean())
                accuracy = float((log_p.argmax(1) == truth).float().mean())
                rows.append((name, source, n_arms, confidence, accuracy))
            ax.plot(ARM_COUNTS, [row[3] for row in rows[-len(ARM_COUNTS) :]], ".-", label=source)
        ax.set(title=f"{name} prior", xlabel="Arms", ylabel="Mean log p(true category)")
    axes[0].legend(title="Copies", frameon=False)
    return figure, pd.DataFrame(rows, columns=["prior", "copies", "arms", "log_p", "accuracy"])


def _traversal(ax: Axes, mixture: Mixture, centres: Tensor, steps: Tensor, rows: Tensor) -> None:
    """One row of images for each type in `rows`, from one step down to one step up."""
    places = torch.linspace(-1, 1, 9)[:, None]
    states = (centres[:, None] + places * steps[:, None]).flatten(0, 1)
    images = mixture.decode(rows.repeat_interleave(len(places)), states)
    side = round(images.shape[1] ** 0.5)
    sheet = images.view(len(rows), -1, side, side).transpose(1, 2).reshape(len(rows) * side, -1)
    ax.imshow(sheet, cmap="gray_r")
    ax.set_axis_off()


def angle_and_width(options: Namespace) -> Finding:
    """F: within a digit, a direction of the state follows its angle, and another its width."""
    figure, axes = _figure(3)
    digits = data.load("mnist", options.data).head(options.n_images)
    trained = models.default_recipe(digits, options.epochs)
    types, states, _ = trained.infer(digits.pixels)
    found, rows = types.unique(), []
    for ax, measure in zip(axes, (geometry.angles, geometry.widths), strict=False):
        values, steps = measure(digits.pixels), []
        for k in found:
            inside, value = states[types == k], values[types == k]
            r2 = LinearRegression().fit(inside, value).score(inside, value)
            rows.append((measure.__name__, int(digits.labels[types == k].mode().values), r2))
            steps.append(2.5 * (value - value.mean()) @ inside / (len(value) * value.std()))
        centres = torch.stack([states[types == k].mean(0) for k in found])
        _traversal(ax, trained.mixture, centres, torch.stack(steps), found)
        ax.set_title(f"MNIST: {measure.__name__}")

    sprites = data.load(data.source_name("dsprites", options.data), options.data)
    sprites = sprites.head(options.n_images)
    trained = models.default_recipe(sprites, options.epochs)
    # Of each shape in turn, a large sprite near the middle.
    factors = torch.tensor([[k % sprites.n_types, 5, 5, 14, 18] for k in range(sprites.n_states)])
    shapes, centres, _ = trained.infer(sprites.draw(factors))
    _traversal(axes[2], trained.mixture, centres, torch.eye(sprites.n_states), shapes)
    axes[2].set_title("Sprites: each state dimension")
    table = pd.DataFrame(rows, columns=["measure", "digit", "r2"])
    return figure, table.pivot_table("r2", "measure", "digit", margins=True)


def digits_in_jointvae(options: Namespace) -> Finding:
    """G: JointVAE's continuous code still holds the digit."""
    figure, (scatter, confusion) = _figure(2)
    digits = data.load("mnist", options.data).head(options.n_images)
    categories, mean, _ = models.joint_vae(digits, options.epochs).infer(digits.pixels)
    found = GaussianMixture(10, random_state=0).fit_predict(mean.double().numpy())
    widest = mean.std(0).argsort(descending=True)[:2]
    scatter.scatter(*mean[:5000, widest].T, 3, digits.labels[:5000], cmap="tab10")
    scatter.set_title("Continuous code, by digit")
    table = contingency_matrix(digits.labels, found)
    confusion.imshow(table[:, table.argmax(0).argsort()], cmap="Blues")
    confusion.set(title="Gaussian mixture on that code", xlabel="Component", ylabel="Digit")
    scores = {"mixture on the code": found, "JointVAE's category": categories}
    return figure, pd.DataFrame({k: score_partition(digits.labels, v) for k, v in scores.items()})


def sensitivity(options: Namespace) -> Finding:
    """H: accuracy against λ, relative to each recipe's own, and against JointVAE's capacity."""
    figure, (coupled, joint) = _figure(2)
    digits = data.load("mnist", options.data).head(options.n_images)
    usual, epochs = RECIPES["default"].coupling_weight, options.epochs
    sweeps = {
        "default": (
            coupled,
            (0.1, 1, 10),
            lambda x: models.default_recipe(digits, epochs, coupling_weight=x * usual),
        ),
        "paper": (
            coupled,
            (0.1, 1, 10),
            lambda x: models.paper_recipe(digits, epochs, coupling_weight=x),
        ),
        "jointvae": (joint, (1, 5, 25), lambda x: models.joint_vae(digits, epochs, capacity=x)),
    }
    rows = []
    for method, (ax, settings, train) in sweeps.items():
        found = [train(setting).infer(digits.pixels)[0] for setting in settings]
        accuracies = [score_partition(digits.labels, labels)["accuracy"] for labels in found]
        ax.semilogx(settings, accuracies, "o-", label=method)
        ax.set(ylim=(0, 1), ylabel="Accuracy")
        ax.legend(frameon=False)
        rows += [(method, *pair) for pair in zip(settings, accuracies, strict=True)]
    coupled.set_xlabel("λ, over the recipe's own")
    joint.set_xlabel("Capacity")
    return figure, pd.DataFrame(rows, columns=["method", "setting", "accuracy"])


def copies_of_cells(options: Namespace) -> Finding:
    """I: copies of cells that the model never saw look real and keep their reference type."""
    rows, rng = {}, np.random.default_rng(0)
    for name in ("mop_10x", "pbmc_facs", "baron_human1"):
        task = Task.read(options.data, Job(name, "cplmix", 0))
        is_held_out = rng.random(task.adata.n_obs) < 0.25
        held_out, truth = task.adata[is_held_out].copy(), task.truth[is_held_out]
        task.adata = task.adata[~is_held_out].copy()
        model = task.trained()
        judge = LogisticRegression(max_iter=500).fit(model.get_augmented_latent()[0].X, task.truth)
        cells, copies = (side.X for side in model.get_augmented_latent(held_out))
        partners = cells[same_type_partners(truth, rng)]
        moved, apart = (np.median(np.linalg.norm(cells - x, axis=1)) for x in (copies, partners))
        rows[name] = {
            "accuracy_on_cells": judge.score(cells, truth),
            "accuracy_on_copies": judge.score(copies, truth),
            "relative_move": moved / apart,
        }
    return pl.augmenter(model, show=False)[0].figure, pd.DataFrame(rows).T


CLAIMS = {
    "A": arms_and_confidence,
    "F": angle_and_width,
    "G": digits_in_jointvae,
    "H": sensitivity,
    "I": copies_of_cells,
}


def run(options: Namespace) -> None:
    """Test one claim."""
    with seeded(0):
        figure, table = CLAIMS[options.section](options)
    figure.savefig(options.out, dpi=90)
    print(table.round(3).to_string())
