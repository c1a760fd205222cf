"""The image benchmark: every method is given the number of categories."""

import math
from argparse import Namespace
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
from torch import Tensor

from benchmarks import baselines, training
from benchmarks.images import data, features, models
from benchmarks.images.arms import ConvolutionalArms
from benchmarks.images.scores import disentanglement
from benchmarks.metrics import score_partition
from benchmarks.runner import Job, chosen, grid, timed

N_PIXEL_COMPONENTS = 50
N_WATCHED_IMAGES = 10_000


class Method(NamedTuple):
    """How to start a run, and its number of steps on each data set."""

    start: Callable[..., models.Run]
    on_digits: int
    on_sprites: int

    def varied(self, **changes: object) -> "Method":
        """With other settings."""
        return self._replace(start=partial(self.start, **changes))

    def run(self, images: data.Images, effort: float) -> models.Run:
        """With a multiple of its steps."""
        n_steps = self.on_sprites if images.are_sprites else self.on_digits
        return self.start(images, math.ceil(effort * n_steps))


AGREEING = Method(models.agreeing_recipe, 10_000, 20_000)
CONVOLUTIONAL = Method(models.agreeing_recipe, 5_000, 10_000).varied(
    kind=ConvolutionalArms, batch_size=128, learning_rate=3e-4
)
MODELS = {
    "cplmix": Method(models.default_recipe, 5_000, 25_000),
    "paper": Method(models.paper_recipe, 55_000, 30_000),
    "agreeing": AGREEING,
    "agreeing_one_arm": AGREEING.varied(n_arms=1),
    "agreeing_convolutional": CONVOLUTIONAL,
    "agreeing_convolutional_one_arm": CONVOLUTIONAL.varied(n_arms=1),
    "jointvae": Method(models.joint_vae, 80_000, 60_000),
    "cascadevae": Method(models.cascade_vae, 15_000, 30_000),
}
SWEEPS = {
    "cplmix": ("coupling_weight", 100, (10, 1000)),
    "paper": ("coupling_weight", 1, (0.1, 10)),
    "jointvae": ("state_capacity", 3, (1, 5, 15)),
}
"""For claim H: a setting of each method, its own value on digits, and the others to try."""
SWEPT = {
    f"{name}_at_{value}": MODELS[name].varied(**{setting: value})
    for name, (setting, _, values) in SWEEPS.items()
    for value in values
}


def _components(images: data.Images) -> Tensor:
    sample = images.pixels[: features.N_FITTING_IMAGES]
    return features.principal_components(sample, N_PIXEL_COMPONENTS)(images.pixels)


def _embedded(images: data.Images) -> Tensor:
    return features.learned_embedding(images.pixels, images.n_types)(images.pixels)


def _leiden(x: np.ndarray, n_types: int, seed: int) -> np.ndarray:
    return baselines.Leiden(x, seed).with_count(n_types)


CLUSTERINGS = {
    "kmeans": (_components, baselines.kmeans),
    "leiden": (_components, _leiden),
    "leiden_on_our_features": (_embedded, _leiden),
}


def jobs(options: Namespace) -> list[Job]:
    """Each method on each data set, and the sweeps on digits."""
    names = chosen("data set", options.datasets, ["mnist", "dsprites"])
    datasets = [data.source_name(name, options.data) for name in names]
    methods = chosen("method", options.methods, [*MODELS, *CLUSTERINGS, *SWEPT])
    everything = grid(options, datasets, methods)
    return [job for job in everything if job.dataset == "mnist" or job.method not in SWEPT]


def measure(options: Namespace, job: Job) -> dict[str, float]:
    """Run one job and score it on the images that it clustered."""
    with training.on_best_device(job.seed) as device:
        images = data.load(job.dataset, options.data, device).head(options.n_images)
        if job.method not in CLUSTERINGS:
            return watched((MODELS | SWEPT)[job.method], images, options.effort)
        embed, cluster = CLUSTERINGS[job.method]
        labels, seconds = timed(
            lambda: cluster(embed(images).cpu().numpy(), images.n_types, job.seed)
        )
    return score_partition(images.labels, labels) | {"seconds": seconds}


def watched(method: Method, images: data.Images, effort: float) -> dict[str, float]:
    """The final scores, and the time and accuracy after each stage. Scoring takes no time."""
    run, seconds = timed(lambda: method.run(images, effort))
    some, scores = images.head(N_WATCHED_IMAGES), {}
    while (stage := timed(lambda: next(run.stages, None)))[0]:
        seconds += stage[1]
        found = score_partition(some.labels, run.infer(some.pixels)[0])
        scores |= {f"seconds_at_{stage[0]}": seconds, f"accuracy_at_{stage[0]}": found["accuracy"]}
    if images.are_sprites:
        scores["disentanglement"] = disentanglement(run, images.draw)
    return (
        score_partition(images.labels, run.infer(images.pixels)[0]) | {"seconds": seconds} | scores
    )
