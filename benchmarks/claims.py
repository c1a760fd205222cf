"""One test and one figure for each claim of the supplement. The figures are printed as well."""

from argparse import Namespace
from pathlib import Path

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

from benchmarks import training
from benchmarks.images import data, geometry, models, suite
from benchmarks.metrics import score_partition
from benchmarks.runner import Job, read_results
from benchmarks.suite import Task
from scvi_cplmix import pl
from scvi_cplmix._discovery.neighbours import nearest_neighbours, random_walk
from scvi_cplmix._nn.augmenter import NeighbourAugmenter
from scvi_cplmix._nn.mixture import Mixture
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


def _trained(method: str, dataset: str, options: Namespace) -> tuple[data.Images, models.Run]:
    with training.on_best_device(0) as device:
        images = data.load(data.source_name(dataset, options.data), options.data, device)
        images = images.head(options.n_images)
        return images, suite.MODELS[method].run(images, options.effort).finished()


def _traversal(ax: Axes, mixture: Mixture, centres: Tensor, steps: Tensor, rows: Tensor) -> None:
    """One row of images for each type in `rows`, from one step down to one step up."""
    places = torch.linspace(-1, 1, 9)[:, None]
    states = (centres[:, None] + places * steps[:, None]).flatten(0, 1)
    images = mixture.decode(rows.repeat_interleave(len(places)), states)
    side = round(images.shape[1] ** 0.5)
    sheet = images.view(len(rows), -1, side, side).transpose(1, 2).reshape(len(rows) * side, -1)
    ax.imshow(sheet, cmap="gray_r")
    ax.set_axis_off()


def _morphs(ax: Axes, sprites: data.Images, trained: models.Run) -> None:
    """For each shape, lines between the states of two sprites that differ in one factor."""
    pairs = [
        ([5, 0, 4, 16], [5, 0, 27, 16]),
        ([1, 0, 16, 16], [5, 0, 16, 16]),
        ([5, 0, 16, 16], [5, 5, 16, 16]),
    ]
    factors = [[shape, *end] for shape in range(sprites.n_types) for pair in pairs for end in pair]
    shapes, states, _ = trained.infer(sprites.draw(torch.tensor(factors)))
    first, last = states[::2], states[1::2]
    _traversal(ax, trained.mixture, (first + last) / 2, (last - first) / 2, shapes[::2])


def angle_and_width(options: Namespace) -> Finding:
    """F: within a digit, a direction of the state follows its angle, and another its width."""
    figure, axes = _figure(3)
    digits, trained = _trained("cplmix", "mnist", options)
    types, states, _ = trained.infer(digits.pixels)
    found, rows = types.unique(), []
    for ax, measure in zip(axes, (geometry.angles, geometry.widths), strict=False):
        values, steps = measure(digits.pixels.cpu()), []
        for k in found:
            inside, value = states[types == k], values[types == k]
            r2 = LinearRegression().fit(inside, value).score(inside, value)
            rows.append((measure.__name__, int(digits.labels[types == k].mode().values), r2))
            steps.append(2.5 * (value - value.mean()) @ inside / (len(value) * value.std()))
        centres = torch.stack([states[types == k].mean(0) for k in found])
        _traversal(ax, trained.mixture, centres, torch.stack(steps), found)
        ax.set_title(f"MNIST: {measure.__name__}")

    sprites, trained = _trained("cplmix", "dsprites", options)
    _morphs(axes[2], sprites, trained)
    axes[2].set_title("Sprites: place, size and angle")
    table = pd.DataFrame(rows, columns=["measure", "digit", "r2"])
    return figure, table.pivot_table("r2", "measure", "digit", margins=True)


def digits_in_jointvae(options: Namespace) -> Finding:
    """G: JointVAE's continuous code still holds the digit."""
    figure, (scatter, confusion) = _figure(2)
    digits, trained = _trained("jointvae", "mnist", options)
    categories, mean, _ = trained.infer(digits.pixels)
    found = GaussianMixture(10, random_state=0).fit_predict(mean.double().numpy())
    widest = mean.std(0).argsort(descending=True)[:2]
    scatter.scatter(*mean[:5000, widest].T, 3, digits.labels[:5000], cmap="tab10")
    scatter.set_title("Continuous code, by digit")
    table = contingency_matrix(digits.labels, found)
    confusion.imshow(table[:, table.argmax(0).argsort()], cmap="Blues")
    confusion.set(title="Gaussian mixture on that code", xlabel="Component", ylabel="Digit")
    scores = {"mixture on the code": found, "JointVAE's category": categories}
    return figure, pd.DataFrame({k: score_partition(digits.labels, v) for k, v in scores.items()})


def _digit_results(paths: list[Path]) -> pd.Series:
    """Of seed 0. Where several files hold a value, the first counts."""
    results = pd.concat(map(read_results, paths)).query("dataset == 'mnist' and seed == 0")
    return results.groupby(["method", "metric"], sort=False)["value"].first()


def sensitivity(options: Namespace) -> Finding:
    """H: accuracy against λ, and against JointVAE's capacity, from the image benchmark."""
    figure, ax = plt.subplots(figsize=(5, 3.4), layout="constrained")
    results, rows = _digit_results(options.results), []
    for method, (_, own, others) in suite.SWEEPS.items():
        names = {value: f"{method}_at_{value}" for value in others} | {own: method}
        points = {value: results[names[value], "accuracy"] for value in sorted(names)}
        ax.semilogx(np.array(list(points)) / own, list(points.values()), "o-", label=method)
        rows += [(method, *point) for point in points.items()]
    ax.set(ylim=(0, 1), xlabel="λ or capacity, over the method's own", ylabel="Accuracy")
    ax.legend(frameon=False)
    return figure, pd.DataFrame(rows, columns=["method", "setting", "accuracy"])


def accuracy_against_time(options: Namespace) -> Finding:
    """The course of each run on digits, from the last of the image benchmark's files."""
    figure, ax = plt.subplots(figsize=(7, 3.6), layout="constrained")
    results, courses = _digit_results(options.results[-1:]), {}
    for method in results.index.unique("method"):
        seconds, accuracy = (
            results[method].filter(like=f"{x}_at_") for x in ("seconds", "accuracy")
        )
        if len(seconds):
            ax.semilogx(seconds.to_numpy() / 60, accuracy.to_numpy(), ".-", label=method)
            courses[method] = accuracy.to_numpy()
    ax.set(ylim=(0, 1), xlabel="Minutes", ylabel="Accuracy")
    ax.xaxis.set_major_formatter("{x:g}")
    figure.legend(loc="outside right center", frameon=False)
    return figure, pd.DataFrame(courses).T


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
    "convergence": accuracy_against_time,
}


def run(options: Namespace) -> None:
    """Test one claim."""
    with seeded(0):
        figure, table = CLAIMS[options.section](options)
    figure.savefig(options.out, dpi=120)
    print(table.round(3).to_string())
