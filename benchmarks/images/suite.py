"""The image benchmark: every method is given the number of categories."""

from argparse import Namespace
from collections.abc import Callable

import numpy as np

from benchmarks import baselines
from benchmarks.images import data, models
from benchmarks.images.features import N_FITTING_IMAGES, principal_components
from benchmarks.images.scores import disentanglement
from benchmarks.metrics import score_partition
from benchmarks.runner import Job, chosen, grid, timed
from scvi_cplmix._seeding import seeded

MODELS: dict[str, Callable[[data.Images, float], models.Trained]] = {
    "cplmix": models.default_recipe,
    "paper": models.paper_recipe,
    "agreeing": models.agreeing_recipe,
    "agreeing_one_arm": lambda images, n_epochs: models.agreeing_recipe(images, n_epochs, n_arms=1),
    "one_arm": lambda images, n_epochs: models.default_recipe(images, n_epochs, n_arms=1),
    "jointvae": models.joint_vae,
    "cascadevae": models.cascade_vae,
}
CLUSTERINGS: dict[str, Callable[[np.ndarray, int, int], np.ndarray]] = {
    "kmeans": baselines.kmeans,
    "leiden": lambda x, n_types, seed: baselines.Leiden(x, seed).with_count(n_types),
}
METHODS = [*MODELS, *CLUSTERINGS]


def jobs(options: Namespace) -> list[Job]:
    """Each method on each data set."""
    names = chosen("data set", options.datasets, ["mnist", "dsprites"])
    datasets = [data.source_name(name, options.data) for name in names]
    return grid(options, datasets, chosen("method", options.methods, METHODS))


def measure(options: Namespace, job: Job) -> dict[str, float]:
    """Run one job and score it on the images that it clustered."""
    images = data.load(job.dataset, options.data).head(options.n_images)
    scores = {}
    with seeded(job.seed):
        if job.method in CLUSTERINGS:
            labels, seconds = timed(lambda: _cluster(images, job))
        else:
            trained, seconds = timed(lambda: MODELS[job.method](images, options.epochs))
            labels = trained.infer(images.pixels)[0].numpy()
            if images.draw is not None:
                scores["disentanglement"] = disentanglement(trained, images.draw)
    return score_partition(images.labels, labels) | scores | {"seconds": seconds}


def _cluster(images: data.Images, job: Job) -> np.ndarray:
    embedding = principal_components(images.pixels[:N_FITTING_IMAGES])(images.pixels).numpy()
    return CLUSTERINGS[job.method](embedding, images.n_types, job.seed)
