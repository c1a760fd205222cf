"""The embedding of data with batches, scored by scib-metrics beside Harmony's and scVI's."""

from argparse import Namespace
from collections.abc import Callable

import numpy as np
from anndata import AnnData
from scib_metrics.benchmark import Benchmarker
from scib_metrics.nearest_neighbors import NeighborsResults
from sklearn.neighbors import NearestNeighbors

from benchmarks import baselines
from benchmarks.runner import Job, chosen, grid, timed
from benchmarks.suite import WITH_BATCHES, Task

METHODS: dict[str, Callable[[Task], np.ndarray]] = {
    "cplmix": lambda task: task.trained().get_latent_representation(),
    "harmony": lambda task: task.components(),
    "scvi": lambda task: baselines.scvi_latent(task.adata, task.batch_key, task.seed),
}
SCORES = {"total": "Total", "batch": "Batch correction", "biology": "Bio conservation"}


def jobs(options: Namespace) -> list[Job]:
    """By default, every method on the suite's sets with batches."""
    datasets = chosen("data set", options.datasets, WITH_BATCHES)
    return grid(options, datasets, chosen("method", options.methods, METHODS))


def measure(options: Namespace, job: Job) -> dict[str, float]:
    """The library's default metrics and weights, not rescaled among the methods."""
    task = Task.read(options.data, job)
    embedding, seconds = timed(lambda: METHODS[job.method](task))
    return score(task, embedding) | {"seconds": seconds}


def score(task: Task, embedding: np.ndarray) -> dict[str, float]:
    """Of one embedding of the task's cells."""
    cells = AnnData(obs=task.adata.obs)
    cells.obsm["before"] = baselines.principal_components(task.adata, None, 0)
    cells.obsm["after"] = np.asarray(embedding, np.float32)
    scorer = Benchmarker(
        cells,
        batch_key="batch",
        label_key="cell_type",
        embedding_obsm_keys=["after"],
        pre_integrated_embedding_obsm_key="before",
        progress_bar=False,
    )
    scorer.prepare(_exact_neighbours)
    scorer.benchmark()
    results = scorer.get_results(min_max_scale=False).loc["after"]
    return {name: float(results[column]) for name, column in SCORES.items()}


def _exact_neighbours(points: np.ndarray, k: int) -> NeighborsResults:
    distances, indices = NearestNeighbors(n_neighbors=k).fit(points).kneighbors(points)
    return NeighborsResults(indices, distances)
