"""The cell benchmark: every method goes from counts to labels on each labelled h5ad file."""

import math
import sys
from argparse import Namespace
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from sklearn.metrics import adjusted_rand_score

from benchmarks import baselines, training
from benchmarks.metrics import score_partition
from benchmarks.runner import Job, chosen, grid, timed
from benchmarks.suite import NOT_UMIS, SUITE, Task, codes
from benchmarks.vaes import CascadeVAE, JointVAE
from scvi_cplmix import RECIPES, CplMixVI
from scvi_cplmix._features.projection import Projection

Levels = list[np.ndarray]
"""A method's labels, followed by those of a coarser and a finer level if it has any."""
SUBSET = 0.9


def _levels(model: CplMixVI) -> Levels:
    return [codes(model, level=level) for level in ("default", "coarse", "fine")]


def _leiden(task: Task, *resolutions: float) -> Levels:
    return list(map(task.leiden().at, resolutions))


def _scvi_then_leiden(task: Task) -> Levels:
    latent = baselines.scvi_latent(task.adata, task.batch_key, task.seed)
    return [baselines.Leiden(latent, task.seed).at()]


def _paper_recipe(task: Task) -> Levels:
    recipe = replace(RECIPES["paper"], n_epochs=task.paper_epochs)
    return [codes(task.trained(recipe=recipe, n_types=task.n_types))]


def _on_log_cpm(kind: type[JointVAE | CascadeVAE], task: Task) -> Levels:
    """A baseline VAE on the paper recipe's input, with the same number of epochs."""
    counts = torch.tensor(task.adata[:, baselines.variable_genes(task.adata)].X.toarray()).float()
    cells = Projection(counts.shape[1]).expression(counts)
    with training.on_best_device(task.seed) as device:
        cells = cells.to(device)
        vae = kind.for_cells(cells.shape[1], task.n_types)
        list(vae.fit(cells, task.paper_epochs * math.ceil(len(cells) / vae.batch_size)))
        return [vae.infer(cells)[0].numpy()]


DEFAULT = RECIPES["default"]
METHODS: dict[str, Callable[[Task], Levels]] = {
    "cplmix": lambda task: _levels(task.trained()),
    "shipped": lambda task: _levels(replace(task, type_rule=None).trained()),
    "cplmix_k": lambda task: [codes(task.trained(n_types=task.n_types))],
    "leiden": lambda task: _leiden(task, 1.0, 0.1, 0.4),
    "leiden_0.5": lambda task: _leiden(task, 0.5),
    "leiden_k": lambda task: [task.leiden().with_count(task.n_types)],
    "kmeans": lambda task: [baselines.kmeans(task.components(), task.n_types, task.seed)],
    "scvi_leiden": _scvi_then_leiden,
    "paper": _paper_recipe,
    "jointvae": partial(_on_log_cpm, JointVAE),
    "cascadevae": partial(_on_log_cpm, CascadeVAE),
    "arms_1": lambda task: _levels(task.trained(n_arms=1)),
    "arms_10": lambda task: _levels(task.trained(n_arms=10)),
    "frozen": lambda task: _levels(task.trained(recipe=replace(DEFAULT, n_count_steps=0))),
    "one_step": lambda task: _levels(task.trained({"max_steps": 1})),
    "no_coupling": lambda task: _levels(task.trained(recipe=replace(DEFAULT, coupling_weight=0))),
}
DEFAULT_METHODS = ["cplmix", "leiden", "leiden_0.5"]
GIVEN_K = ["cplmix_k", "leiden_k", "kmeans", "paper", "jointvae", "cascadevae"]
WITHOUT_SUBSETS = ["scvi_leiden", "shipped", "one_step"]


def jobs(options: Namespace) -> list[Job]:
    """By default the cell suite if the folder holds all of it, and else every h5ad file there."""
    present = sorted(path.stem for path in options.data.glob("*.h5ad"))
    if not present:
        sys.exit(f"There is no h5ad file in {options.data}.")
    datasets = chosen("data set", options.datasets, present, SUITE * (set(SUITE) <= set(present)))
    if options.thin:
        datasets = [
            f"{name}@{share}" for share in options.thin for name in datasets if name not in NOT_UMIS
        ]
    return grid(options, datasets, chosen("method", options.methods, METHODS, DEFAULT_METHODS))


def measure(options: Namespace, job: Job) -> dict[str, float]:
    """Run one job and score it."""
    task, method = Task.read(options.data, job, options.paper_epochs), METHODS[job.method]
    levels, seconds = timed(lambda: method(task))
    scores = [score_partition(task.truth, labels) for labels in levels]
    result = scores[0] | {"seconds": seconds}
    if len(levels) > 1:
        result |= {
            f"best_{name}": max(level[name] for level in scores) for name in ("ari", "macro_f1")
        }
    if len(levels) > 1 and "cell_class" in task.adata.obs:
        classes = task.adata.obs["cell_class"].to_numpy(str)
        result["class_ari"] = adjusted_rand_score(classes, levels[1])
    if not options.thin and job.method not in (*GIVEN_K, *WITHOUT_SUBSETS):
        result["subset_ari"] = _between_subsets(task, method)
    return result


def _between_subsets(task: Task, method: Callable[[Task], Levels]) -> float:
    """ARI between runs on two random subsets, with seeds of their own, on the cells in both."""
    rng, n_cells = np.random.default_rng(task.seed), task.adata.n_obs
    labels = np.full((2, n_cells), -1)
    for run, found in enumerate(labels):
        rows = np.sort(rng.permutation(n_cells)[: round(SUBSET * n_cells)])
        found[rows] = method(replace(task.on(rows), seed=2 * task.seed + run))[0]
    return adjusted_rand_score(*labels[:, (labels >= 0).all(0)])
